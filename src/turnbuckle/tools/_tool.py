"""`Tool`: a function, the definition that a model sees, and the options that the gate enforces."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, Concatenate, Generic, Self, TypeAlias, TypedDict, Unpack, overload
from weakref import WeakKeyDictionary

import msgspec
from typing_extensions import ParamSpec, TypeVar

from turnbuckle._callables import layers
from turnbuckle._effects import name_fault
from turnbuckle._ported import TOOL_OPTIONS, advice_on
from turnbuckle._text import did_you_mean, to_json, to_plain
from turnbuckle._threads import in_thread
from turnbuckle.exceptions import UserError
from turnbuckle.tools._defaults import pinned
from turnbuckle.tools._reading import parse_json
from turnbuckle.tools._signature import Signature, function_signature, schema_signature
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.frozen import freeze
from turnbuckle.turn.run_context import RunContext

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
Q = ParamSpec("Q", default=...)

Prepare: TypeAlias = Callable[
    [RunContext[Any], ToolDefinition], ToolDefinition | Awaitable[ToolDefinition | None] | None
]
Target: TypeAlias = str | Callable[[dict[str, Any]], Any]


class _Terms(TypedDict, total=False):
    max_retries: int | None
    prepare: Prepare | None
    args_validator: Callable[..., object] | None
    strict: bool | None
    sequential: bool
    metadata: dict[str, Any] | None
    defer_loading: bool
    effects: str | Iterable[str]
    target: Target | None
    folder: str | None
    requires_approval: bool
    idempotent: bool
    once: bool
    untrusted: bool
    timeout: float | None


class ToolOptions(_Terms, total=False):
    """The keywords that `Tool` and every tool decorator take."""

    name: str | None
    description: str | None


_LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_DEFINITION_FIELDS = frozenset(ToolDefinition.__struct_fields__) - {"parameters_json_schema", "kind"}
_FLAGS = ("requires_approval", "idempotent", "once", "untrusted")
_GATE_FIELDS = (
    "max_retries",
    "prepare",
    "args_validator",
    "asks_when",
    "effects",
    "target",
    "folder",
    "timeout",
    *_FLAGS,
)
_FIELDS = _DEFINITION_FIELDS | {*_GATE_FIELDS, "brings_grant", "safe_to_repeat"}

_PROXY_MARKS = ("__name__", "__wrapped__", "__signature__")
"""An object with one of these attributes is a proxy for another function, which may differ by instance."""
_MEMO = "__turnbuckle_tool__"
_by_class: WeakKeyDictionary[Any, Tool] = WeakKeyDictionary()
"""Caches the tool for each method and callable class, without holding on to any instance."""


class Tool(Generic[P, R]):
    """A function that a model may call. Calling it yourself calls the plain function, with no gate.

    Agents share tools, so change one with `replace`, never by assignment. A tool made from another tool,
    or from a wrapper or partial of one, keeps that tool's options unless they are given again.
    """

    function: Callable[P, R]
    name: str
    definition: ToolDefinition
    takes_ctx: bool
    is_async: bool
    max_retries: int | None = None
    prepare: Prepare | None = None
    args_validator: Callable[..., object] | None = None
    """Called with `(ctx, **args)` after schema validation and before any approval.

    It may raise `ModelRetry`.
    """
    effects: tuple[str, ...] = ()
    target: Target | None = None
    folder: str | None = None
    """The absolute directory where the tool's shell commands start, so grants can cover `> out.txt`."""
    requires_approval: bool = False
    asks_when: tuple[Callable[[RunContext[Any], dict[str, Any]], Awaitable[bool]], ...] = ()
    """Set by `toolset.approval_required`.

    A call needs approval if any of these is true of its final arguments.
    """
    idempotent: bool = False
    once: bool = False
    """If true, a call needs approval when the tool has acted on its target in any of a tenant's sessions."""
    untrusted: bool = False
    """If true, the tool's results may hold text that strangers wrote, so they label the session."""
    timeout: float | None = None
    brings_grant: bool = False
    """Set by a built-in capability when adding that capability to an agent grants this tool's effects."""
    safe_to_repeat: bool = False
    """Set by `MCP(safe_to_repeat=...)`. An earlier attempt that is in doubt does not make a call ask."""

    __name__: str
    _signature: Signature
    _may_await: bool

    def __init__(
        self, function: Callable[P, R], *, takes_ctx: bool | None = None, **options: Unpack[ToolOptions]
    ) -> None:
        self._set_up(function, takes_ctx, None, options)

    @classmethod
    def from_schema(
        cls,
        function: Callable[..., Any],
        name: str,
        description: str | None,
        json_schema: Mapping[str, Any],
        takes_ctx: bool = False,
        **options: Unpack[_Terms],
    ) -> Tool:
        """Make a tool whose arguments are checked against `json_schema` and passed as keywords."""
        made: Tool = object.__new__(Tool)
        made._set_up(function, takes_ctx, json_schema, {"name": name, "description": description, **options})
        return made

    @staticmethod
    def of(function: Callable[..., Any]) -> Tool:
        """Return `function` as a tool.

        The result is cached, and the cache does not keep the function alive.
        """
        made: Tool | None
        if isinstance(function, Tool):
            made = function
        elif isinstance(function, FunctionType | partial):
            made = function.__dict__.get(_MEMO)
            if made is None or made.function is not function:  # functools.wraps copies the memo
                made = function.__dict__[_MEMO] = Tool(function)
        else:
            made = _of_instance(function)
        if made._signature.needs_instance:
            raise UserError(f"Tool {made.name!r} is a method. Pass it from an instance, not from the class.")
        return made

    def _set_up(
        self,
        function: Any,
        takes_ctx: bool | None,
        schema: Mapping[str, Any] | None,
        options: Mapping[str, Any],
    ) -> None:
        if not callable(function):
            raise UserError(
                f"A tool must be a function, not {function!r}. Pass the function without calling it."
            )
        chain = list(layers(function))
        named = next((each for each in chain if not isinstance(each, partial)), function)
        self.__name__ = getattr(named, "__name__", type(named).__name__)
        self.__doc__ = named.__doc__
        self.function = function
        self._may_await, self.is_async = _awaiting(chain)

        base = next((each for each in chain if isinstance(each, Tool)), None)
        given = {key: value for key, value in options.items() if value is not None}
        if base is not None:
            inherited = {key: getattr(base.definition, key) for key in _DEFINITION_FIELDS}
            given = inherited | {key: getattr(base, key) for key in _GATE_FIELDS} | given
        name = given.setdefault("name", self.__name__)
        try:
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise UserError("It is a generator, but a call has one result. Return a list.")
            if schema is not None:
                self._signature = schema_signature(schema, bool(takes_ctx))
            elif isinstance(function, Tool) and takes_ctx in (None, function.takes_ctx):
                self._signature = function._signature
            else:
                self._signature = function_signature(function, takes_ctx)
        except UserError as error:
            raise UserError(f"Cannot make a tool of {name!r}. {error}") from error.__cause__
        self.takes_ctx = self._signature.takes_ctx
        self.definition = ToolDefinition(
            name, freeze(self._signature.arguments.json_schema), self._signature.description
        )
        self._apply(
            given, ToolOptions.__optional_keys__ | ({"capability_id", "asks_when"} if base else set())
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other options, or another `brings_grant` or `capability_id`."""
        copy = self._copy()
        copy._apply(changes, _FIELDS)
        return copy

    def _copy(self, **attributes: Any) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__ = self.__dict__ | attributes
        return copy

    def _apply(self, options: Mapping[str, Any], allowed: frozenset[str]) -> None:
        shown = {key: freeze(value) for key, value in options.items() if key in _DEFINITION_FIELDS}
        self.definition = msgspec.structs.replace(self.definition, **shown) if shown else self.definition
        self.name = self.definition.name
        for key, value in options.items():
            if key not in allowed:
                raise UserError(
                    f"Tool {self.name!r} has no option {key!r}. {advice_on(key, TOOL_OPTIONS, allowed)}"
                )
            if key == "effects" and isinstance(value, Iterable):
                value = (value,) if isinstance(value, str) else tuple(dict.fromkeys(value))
                value = tuple(each.value if isinstance(each, Enum) else each for each in value)
            if fault := self._fault(key, value):
                raise UserError(f"Tool {self.name!r} has {key}={value!r}. {fault}")
            if key not in shown:
                setattr(self, key, value)

    def _fault(self, key: str, value: Any) -> str | None:
        if key == "name" and not (isinstance(value, str) and _LEGAL_NAME.fullmatch(value)):
            return "Pass name= with 1 to 64 ASCII letters, digits, underscores or hyphens."
        if key == "effects" and not (
            isinstance(value, tuple) and all(isinstance(e, str) and e for e in value)
        ):
            return "Give a list of names, such as ['payments.refund']."
        if key == "effects":
            return next(filter(None, map(name_fault, value)), None)
        if value is None:
            return None
        if key == "timeout" and not (type(value) in (int, float) and 0 < value < math.inf):
            return "Give a number of seconds above zero, or None."
        if key == "max_retries" and not (type(value) is int and value >= 0):
            return "Give a whole number from 0 up, or None."
        if key in _FLAGS and not isinstance(value, bool):
            return "Give True or False."
        if key == "folder" and not (isinstance(value, str) and PurePath(value).is_absolute()):
            return "Give an absolute path as a string, or None."
        if key == "prepare" and not callable(value):
            return "Give a function of (ctx, tool_def)."
        if key == "args_validator" and not callable(value):
            return "Give a function of (ctx, **args)."
        if key == "target" and not callable(value) and value not in (names := self._signature.targetable):
            return f"Give an argument's name, or a function of the arguments. {did_you_mean(value, names)}"
        return None

    @property
    def description(self) -> str | None:
        return self.definition.description

    @property
    def is_method(self) -> bool:
        """Whether the tool was defined in a class body and is not yet bound to an instance."""
        return self._signature.needs_instance

    def validate(
        self, args: str | Mapping[str, Any] | None, earlier: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Validate `args` and return the function's arguments by name, with defaults. Raises `ModelRetry`.

        Validating the result again gives the same result, even after a round trip through JSON. A generated
        default, such as a new id, is taken from `earlier`, the JSON of an earlier result for the same call.
        """
        value: Any = args
        for _ in range(2):  # some servers encode the arguments twice
            if isinstance(value, str):
                value = parse_json(value) if value.strip() else None
        value = {} if value is None else value
        convert = self._signature.arguments.validate_python
        if earlier:
            forms: list[Any] = [earlier, to_plain(convert(value)), to_plain(convert(value))]
            if (whole := self._signature.flattened) and list(value) != [whole]:
                forms = [form.get(whole) for form in forms]
            value = pinned(value, *forms)
        validated: dict[str, Any] = convert(value)
        return validated

    def targets(self, args: Mapping[str, Any]) -> tuple[str, ...]:
        """Return what a call with these validated arguments acts on.

        Grants are matched against these targets.
        """
        if self.target is None:
            return ()
        if callable(self.target):
            return _as_targets(self.target(dict(args)))
        whole = self._signature.flattened
        if whole and self.target in self._signature.arguments.json_schema["properties"]:
            args = to_plain(args[whole])
        return _as_targets(args.get(self.target))

    def as_in_schema(self, args: Mapping[str, Any]) -> Any:
        """Return validated arguments under the names that the model sees.

        If the function's only parameter is a data model, those names are its fields.
        """
        whole = self._signature.flattened
        return args[whole] if whole and whole in args else args

    def invoke(self, ctx: RunContext[Any], args: Mapping[str, Any]) -> Any:
        """Call the function on validated arguments. Await the result if `is_async`."""
        signature = self._signature
        leading = [ctx] if self.takes_ctx else []
        if signature.positional or signature.variadic:
            args = dict(args)
            leading += [args.pop(name) for name in signature.positional]
            leading += args.pop(signature.variadic, ()) if signature.variadic else ()
        function: Callable[..., Any] = self.function
        if self._may_await:
            return _call_then_await(partial(function, *leading, **args))
        return function(*leading, **args)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[P, R]:
        return self.function

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Tool[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> Tool[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not self._signature.needs_instance:
            return self
        bound = self._signature._replace(needs_instance=False)
        return self._copy(function=MethodType(self.function, instance), _signature=bound)

    def __repr__(self) -> str:
        return f"Tool({self.name!r}{f', effects={self.effects!r}' if self.effects else ''})"


def _of_instance(function: Any) -> Tool:
    """Return the tool for a bound method or a callable object. It is cached for all instances."""
    key = function.__func__ if isinstance(function, MethodType) else type(function)
    if isinstance(key, Tool):  # a classmethod over a tool
        return key._copy(function=function, _signature=key._signature._replace(needs_instance=False))
    if not isinstance(key, FunctionType) and any(hasattr(function, mark) for mark in _PROXY_MARKS):
        return Tool(function)
    known = _by_class.get(key)
    if known is None:
        known = _by_class[key] = Tool(function)._copy(function=None)
    return known._copy(function=function)


def _awaiting(chain: list[Any]) -> tuple[bool, bool]:
    """Return whether a sync wrapper hides an async function, and whether any layer is async."""
    written = [each for each in chain if not isinstance(each, partial | MethodType | Tool)]
    is_async = [inspect.iscoroutinefunction(each) for each in written]
    if True not in is_async:
        return False, False
    return any(map(inspect.isfunction, written[: is_async.index(True)])), True


async def _call_then_await(call: Callable[[], Any]) -> Any:
    """Call a sync wrapper of an async function, whether it returns the coroutine or blocks on it."""
    result = await in_thread(call)
    return await result if inspect.isawaitable(result) else result


def _as_targets(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    if type(value) is str:
        return (value,)
    if isinstance(value, list | tuple | set | frozenset):
        found = [target for item in value for target in _as_targets(item)]
        return tuple(sorted(found) if isinstance(value, set | frozenset) else found)
    plain = to_plain(value)
    return (plain if isinstance(plain, str) else to_json(plain).decode(),)


@overload
def tool(
    function: Callable[P, R], /, *, takes_ctx: bool | None = None, **options: Unpack[ToolOptions]
) -> Tool[P, R]: ...
@overload
def tool(
    *, takes_ctx: bool | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, *, takes_ctx: bool | None = None, **options: Unpack[ToolOptions]) -> Any:
    """Make a `Tool` from a function or method. Use it as `@tool`, or as `@tool(effects=[...], ...)`."""
    make = partial(Tool, takes_ctx=takes_ctx, **options)
    return make if function is None else make(function)
