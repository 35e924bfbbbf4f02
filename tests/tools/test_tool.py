"""Making tools of every kind of callable. Every hint in this module is a string."""

from __future__ import annotations

import asyncio
import enum
import functools
import gc
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.tools import RunContext, Tool, tool
from turnbuckle.toolsets import FunctionToolset

if TYPE_CHECKING:
    from sqlite3 import Connection

Context = RunContext[int]
CTX = RunContext(deps=10)


class Zone(enum.Enum):
    EU = "eu"


def add(a: int, b: int = 2) -> int:
    """Add."""
    return a + b


async def add_later(a: int, b: int = 2) -> Connection:
    """Add."""
    return a + b


def wrap(function, finish=lambda result: result):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return finish(function(*args, **kwargs))

    return wrapper


class Adder:
    """Add."""

    def __init__(self, b=2):
        self.b = b

    async def __call__(self, a: int):
        return a + self.b

    def method(self, a: int):
        """Add."""
        return a + self.b

    @tool(effects="sums.write")
    def decorated(self, ctx: RunContext[int], a: int):
        """Add."""
        return a + self.b

    @classmethod
    @tool(effects="sums.write")
    def on_class(cls, a: int):
        """Add."""
        return a + 2

    @staticmethod
    @tool
    def static(a: int):
        """Add."""
        return a + 2


@pytest.mark.parametrize(
    ("function", "name", "is_async"),
    [
        (add, "add", False),
        (add_later, "add_later", True),
        (wrap(add), "add", False),
        (wrap(add_later), "add_later", True),
        (wrap(add_later, asyncio.run), "add_later", True),
        (functools.cache(add), "add", False),
        (functools.partial(add_later, b=2), "add_later", True),
        (Adder(), "Adder", True),
        (Adder().method, "method", False),
        (Adder().decorated, "decorated", False),
        (Adder.on_class, "on_class", False),
        (Adder.static, "static", False),
        (Tool(tool(add_later), name="renamed"), "renamed", True),
    ],
)
async def test_kinds_of_callable(function, name, is_async):
    made = Tool.of(function)
    assert (made.name, made.is_async, made.description) == (name, is_async, "Add.")
    assert made.definition.parameters_json_schema["required"] == ["a"]
    result = made.invoke(CTX, made.validate('{"a": "1"}'))
    assert (await result if is_async else result) == 3


def test_a_tool_is_still_its_function():
    made = tool(add)
    assert (made(1, b=5), made.__name__, made.__doc__) == (6, "add", "Add.")
    assert inspect.signature(made) == inspect.signature(add)
    assert Adder(7).decorated(CTX, 1) == 8


def test_every_kind_of_parameter():
    @tool
    def mixed(ctx: Context, a: int, /, b: int = 2, *rest: int, c: int, **more: float):
        return ctx.deps, a, b, rest, c, more

    args = mixed.validate({"a": 1, "rest": ["3"], "c": 4, "d": "5"})
    assert mixed.invoke(CTX, args) == (10, 1, 2, (3,), 4, {"d": 5.0})
    with pytest.raises(ModelRetry, match="ctx: There is no such"):
        mixed.validate({"a": 1, "c": 4, "ctx": 1})


def test_the_model_cannot_override_what_a_partial_bound():
    def query(connection: Connection, text: str, tenant: str, **more): ...

    made = Tool(functools.partial(query, None, tenant="secret"))
    assert "secret" not in repr(made.definition)
    with pytest.raises(ModelRetry, match="tenant"):
        made.validate({"text": "a", "tenant": "other"})


def test_wrapping_a_tool_keeps_its_terms():
    guarded = Tool(add, effects=["sums.write"], target="a", requires_approval=True, name="total")
    toolset = FunctionToolset()
    assert toolset.tool_plain(guarded) is guarded
    for again in (
        toolset.tools["total"],
        wrap(guarded),
        functools.partial(guarded, b=1),
        Tool(guarded, timeout=1),
    ):
        made = Tool.of(again)
        assert (made.name, made.effects, made.requires_approval) == ("total", ("sums.write",), True)
        assert made.targets({"a": 1}) == ("1",)
    assert Tool.of(Adder.on_class).effects == ("sums.write",)


def test_local_types_and_a_context_whose_deps_cannot_be_resolved():
    @dataclass
    class Leaf:
        size: int

    @dataclass
    class Tree:
        leaves: list[Leaf]

    @tool
    def grow(ctx: RunContext[Connection], trees: list[Tree], leaf: Leaf): ...

    assert grow.takes_ctx
    args = grow.validate({"trees": [{"leaves": [{"size": 1}]}], "leaf": {"size": 2}})
    assert args == {"trees": [Tree([Leaf(1)])], "leaf": Leaf(2)}


def test_of_remembers_without_keeping_anything_alive():
    assert Tool.of(add) is Tool.of(add)
    assert Tool.of(wrap(add, str))(1) == "3"
    assert Tool.of(Adder().method).definition is Tool.of(Adder(5).method).definition
    assert Tool.of(Adder(5).method)(1) == 6

    def use():
        held = Adder()

        def closure():
            return held

        for each in (closure, held, held.method, held.decorated):
            Tool.of(each)
        return weakref.ref(held)

    reference = use()
    gc.collect()
    assert reference() is None


def test_replace_leaves_the_original_alone():
    original = Tool(add, metadata={"a": 1})
    copy = original.replace(name="plus", effects="sums.write", brings_grant=True, defer_loading=True)
    assert (copy.name, copy.definition.name, copy.effects, copy.brings_grant) == (
        "plus",
        "plus",
        ("sums.write",),
        True,
    )
    assert (copy.definition.defer_loading, copy.definition.metadata) == (True, {"a": 1})
    assert (original.definition.name, original.effects, original.brings_grant) == ("add", (), False)


@pytest.mark.parametrize(
    ("value", "targets"),
    [
        ("A-1", ("A-1",)),
        (None, ()),
        (7, ("7",)),
        (Zone.EU, ("eu",)),
        ([Path("a"), Zone.EU], ("a", "eu")),
        ({"b", "a"}, ("a", "b")),
    ],
)
def test_targets(value, targets):
    assert Tool(add, target="a").targets({"a": value}) == targets
    assert Tool(add, target=lambda args: args["b"]).targets({"b": value}) == targets
    assert Tool(add).targets({"a": value}) == ()


def unresolved(db: Connection): ...
def unsupported(callback: Callable[[], None]): ...
def opaque(adder: Adder): ...
def late_context(a: int, ctx: RunContext[int]): ...
def generator():
    yield 1


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda: 1, {}, "name='<lambda>'. Pass name="),
        (add, {"name": "a.b"}, "Pass name="),
        (add, {"name": "a\n"}, "Pass name="),
        (add, {"name": "a" * 65}, "1 to 64"),
        (add, {"timeout": 0}, "above zero"),
        (add, {"timeout": float("nan")}, "above zero"),
        (add, {"timeout": "5"}, "seconds"),
        (add, {"max_retries": -1}, "whole number"),
        (add, {"effects": [""]}, "list of names"),
        (add, {"effects": 1}, "list of names"),
        (add, {"effect": "a"}, "Did you mean 'effects'"),
        (add, {"brings_grant": True}, "no option 'brings_grant'"),
        (add, {"idempotent": "no"}, "True or False"),
        (add, {"target": "bb"}, "Did you mean 'b'"),
        (add, {"takes_ctx": True}, "tool_plain"),
        (late_context, {}, "'ctx' is a RunContext"),
        (unresolved, {}, "'db' cannot be resolved.*TYPE_CHECKING"),
        (unsupported, {}, "'callback'.*no JSON Schema"),
        (opaque, {}, "'adder'.*no JSON Schema"),
        (generator, {}, "generator"),
        (Adder.method, {}, "from an instance"),
        ("add", {}, "must be a function"),
    ],
)
def test_mistakes_are_refused_with_the_fix(function, options, message):
    with pytest.raises(UserError, match=message):
        Tool.of(Tool(function, **options))


GOOGLE = """Add.

    Args:
        a (dict(str, int)): The first,
            note: wrapped.

        b: The second.

    Raises:
        ValueError: Never.

    Returns:
        The sum.
    """
NUMPY = """Add.

    Parameters
    ----------
    a : int
        The first,
        note: wrapped.
    b
        The second.

    Returns
    -------
    The sum.
    """
SPHINX = """Add.

    :param int a: The first,
        note: wrapped.
    :type a: int
    :param b: The second.
    :returns: The sum.
    """
UNINDENTED = "Add.\n\nArguments:\n- a: The first,\n  note: wrapped.\n- b: The second.\n\nThe sum."


@pytest.mark.parametrize(
    ("doc", "rest"),
    [
        (GOOGLE, "Returns:\n    The sum."),
        (NUMPY, "Returns\n-------\nThe sum."),
        (SPHINX, ":returns: The sum."),
        (UNINDENTED, "The sum."),
    ],
)
def test_docstrings(doc, rest):
    def documented(a, b): ...

    documented.__doc__ = doc
    definition = Tool(documented).definition
    assert definition.description == f"Add.\n\n{rest}"
    assert definition.parameters_json_schema["properties"] == {
        "a": {"description": "The first, note: wrapped."},
        "b": {"description": "The second."},
    }


async def test_function_toolset():
    toolset = FunctionToolset([add], id="sums")
    seen = []
    toolset.on_change.append(lambda: seen.append(list(toolset.tools)[-1]))
    async with toolset as entered:
        before = await entered.get_tools(CTX)
        assert await toolset.get_tools(CTX) is before

    @toolset.tool(name="deps", effects="a.b")
    def read(ctx):
        return ctx.deps

    toolset.add_function(add_later, timeout=1)
    assert inspect.isfunction(read)
    assert toolset.tools["deps"].invoke(CTX, {}) == 10
    with pytest.raises(UserError, match="two tools named 'add'"):
        toolset.tool_plain(add)
    assert seen == ["deps", "add_later"]
    assert [each.name for each in await toolset.get_tools(CTX)] == ["add", *seen]
