"""Every point fires, however it is written, and the table agrees with what editors are told."""

import inspect
import subprocess
import sys
import typing
from dataclasses import dataclass

import pytest

from tests.hooks.support import WAYS, Script, call, double
from turnbuckle import Agent, ModelRetry, ToolApproved, UserError, tool
from turnbuckle.capabilities import AbstractCapability, Hooks, WrapperCapability
from turnbuckle.hooks import _signatures
from turnbuckle.hooks._methods import HookMethods
from turnbuckle.hooks._table import POINTS


@dataclass
class Answer:
    value: int


@tool(requires_approval=True)
def crash() -> str:
    raise OSError("tool")


class Approve(AbstractCapability):
    async def handle_deferred_tool_calls(self, ctx, *, requests):
        return {request.id: ToolApproved() for request in requests}


def eventful(*capabilities):
    """An agent whose one turn reaches all 33 points, and then fails."""
    model = Script(
        call("double", number="many"),
        call("double", number=2),
        call("crash"),
        OSError("model"),
        call("final_result", value="none"),
        call("final_result", value=1),
        call("final_result", value=2),
    )
    ends = []

    def again(ctx, *, output_context, output, error):
        raise ModelRetry("Once more.")

    async def retry_once(ctx, *, handler):
        with pytest.raises(OSError, match="model"):
            await handler()
        return await handler()

    helpers = Hooks(run=retry_once, tool_execute_error=lambda ctx, **_: "mended", output_process_error=again)
    agent = Agent(
        model,
        tools=[double, crash],
        output_type=Answer,
        retries=3,
        capabilities=[helpers, *capabilities, Approve()],
    )

    @agent.output_validator
    def check(output):
        ends.append(output)
        if len(ends) == 1:
            raise OSError("validator")
        return output

    return agent


def recorder(point, log, *, is_async):
    """A hook that notes its arguments and changes nothing."""

    def hook(ctx, *given, **values):
        values.update(zip(point.keywords, given, strict=False))
        assert ctx.capability_loaded is True
        assert tuple(values) == point.keywords
        log.append(point.name)
        if point.phase == "error":
            raise values["error"]
        if point.phase == "wrap":
            return values["handler"](*([values[point.stage.value]] if point.stage.value else []))
        return values.get(point.passes_on or "stream")

    async def async_hook(ctx, *given, **values):
        result = hook(ctx, *given, **values)
        return await result if inspect.isawaitable(result) else result

    return async_hook if is_async else hook


def by_decorator(point, hook):
    hooks = Hooks()
    assert getattr(hooks.on, point.name)(hook) is hook
    return hooks


def by_method(point, hook):
    return type("Custom", (AbstractCapability,), {point.method: staticmethod(hook)})()


def through_super(point, hook):
    def method(self, ctx, *given, **values):
        return getattr(WrapperCapability, point.method)(self, ctx, *given, **values)

    return type("Around", (WrapperCapability,), {point.method: method})(Hooks(**{point.name: hook}))


@pytest.mark.parametrize("name", POINTS)
async def test_a_point_fires_alike_as_decorator_and_method_sync_and_async(name):
    point, logs = POINTS[name], []
    for attach, is_async in [
        (by_decorator, False),
        (by_decorator, True),
        (by_method, False),
        (by_method, True),
        (through_super, True),
    ]:
        logs.append(log := [])
        result = await eventful(attach(point, recorder(point, log, is_async=is_async))).run("Go.")
        assert result.output == Answer(2)
    assert logs[0]
    assert all(log == logs[0] for log in logs)


async def test_the_same_hooks_fire_in_the_same_order_sync_async_and_streamed():
    logs = []
    for run in WAYS.values():
        logs.append(log := [])
        hooks = Hooks(**{name: recorder(point, log, is_async=True) for name, point in POINTS.items()})
        assert await run(eventful(hooks), "Go.") == Answer(2)
    assert set(logs[0]) == set(POINTS)
    assert logs[0] == logs[1] == logs[2]


def test_the_table_the_methods_and_the_decorator_types_agree():
    on = typing.get_type_hints(_signatures.On)
    assert len(POINTS) == 33
    assert set(on) == set(POINTS) == set(dir(Hooks().on))
    assert {name for name in vars(HookMethods) if name[0] != "_"} == {p.method for p in POINTS.values()}
    for name, point in POINTS.items():
        (protocol,) = typing.get_args(on[name]) or [_signatures.EventHook]
        method = getattr(HookMethods, point.method)
        for function in (method, protocol.__call__):
            assert tuple(inspect.signature(function).parameters) == ("self", "ctx", *point.keywords), name
        assert all(method.__annotations__[k] == protocol.__call__.__annotations__[k] for k in point.keywords)
        assert (typing.get_origin(on[name]) is _signatures.ToolRegistrar) == ("call" in point.keywords)


@pytest.mark.parametrize("name", POINTS)
def test_a_wrong_signature_is_refused_with_the_right_one(name):
    with pytest.raises(UserError) as refused:
        getattr(Hooks().on, name)(lambda ctx, some, other, things: None)
    assert "takes (ctx, some, other, things)" in str(refused.value)
    assert POINTS[name].signature in str(refused.value)


def test_a_wrong_method_is_refused_when_the_agent_is_made():
    class Audit(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call): ...

    with pytest.raises(UserError, match=r"Audit.before_tool_execute.*\(ctx, \*, call, tool_def, args\)"):
        Agent("test", capabilities=[Audit()])


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda on, f: Hooks(before_tool_exec=f), "Did you mean 'before_tool_execute'"),
        (lambda on, f: on.before_run(tools=["a"])(f), "tool hooks only"),
        (lambda on, f: on.tool_execute(tools=[])(f), "never fire"),
        (lambda on, f: on.tool_execute("a", "b"), r"tools=\["),
        (lambda on, f: on.before_run(timeout=0)(f), "timeout=0"),
        (lambda on, f: on.before_run(timeout="5")(f), "timeout='5'"),
        (lambda on, f: on.before_run("f"), "must be a function"),
    ],
)
def test_bad_registrations_name_their_cause(register, message):
    with pytest.raises(UserError, match=message):
        register(Hooks().on, lambda ctx, **_: None)


def test_a_stage_without_hooks_has_no_chain():
    chains = (
        Agent("test", capabilities=[Hooks(before_run=lambda ctx: None)])._compiled().active_after(()).chains
    )
    assert {name for name, chain in vars(chains).items() if chain} == {"run"}


TYPED = """
from typing import Any
from turnbuckle import ModelRequestContext, PartStartEvent, RunContext, ToolCallPart, ToolDefinition
from turnbuckle.capabilities import AbstractCapability, Hooks

hooks: Hooks[int] = Hooks()

@hooks.on.before_model_request(timeout=1)
async def right(ctx: RunContext[int], request: ModelRequestContext) -> ModelRequestContext:
    return request

@hooks.on.before_tool_execute(tools=["a"])
def plain(
    ctx: RunContext[int], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any]
) -> dict[str, Any]:
    return args

@hooks.on.event(PartStartEvent)
def narrowed(ctx: RunContext[int], event: PartStartEvent) -> None:
    print(event.part)

@hooks.on.before_model_request  # wrong
async def returns_text(ctx: RunContext[int], request: ModelRequestContext) -> str:
    return ""

@hooks.on.before_tool_execute(tools=["a"])  # wrong
def lacks_keywords(ctx: RunContext[int], *, args: dict[str, Any]) -> dict[str, Any]:
    return args

hooks.on.before_run(tools=["a"])  # wrong
hooks.on.befor_run  # wrong

class Custom(AbstractCapability[int]):
    async def before_run(self, ctx: RunContext[int], more: int) -> None: ...  # wrong
"""


@pytest.mark.slow
def test_mypy_accepts_right_hooks_and_rejects_wrong_ones(tmp_path):
    (tmp_path / "user.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "user.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    flagged = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert flagged == {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}, report
