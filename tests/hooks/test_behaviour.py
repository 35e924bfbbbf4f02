"""What hooks can do to a turn: edit, skip, retry, recover, redirect and time out."""

import asyncio
import threading
from dataclasses import dataclass, replace

import pytest

from tests.hooks.support import Script, call, double, each_way, says
from turnbuckle import (
    Agent,
    AgentRunResult,
    CallToolsNode,
    End,
    FinalResult,
    ModelRequest,
    ModelRequestNode,
    ModelRetry,
    SkipModelRequest,
    SkipToolExecution,
    SkipToolValidation,
    UnexpectedModelBehavior,
    UserError,
    UserPromptNode,
)
from turnbuckle.capabilities import Hooks, HookTimeoutError
from turnbuckle.exceptions import TurnbuckleWarning


@dataclass
class Answer:
    value: int


def agent_with(model, tools=(double,), output_type=str, **hooks):
    return Agent(model, tools=tools, output_type=output_type, capabilities=[Hooks(**hooks)])


def raises(error):
    def hook(ctx, **_):
        raise error

    return hook


async def test_a_plain_dict_caches_responses():
    cache, hooks, model = {}, Hooks(), Script("first", "second")

    @hooks.on.before_model_request
    async def cache_hit(ctx, request_context):
        if cached := cache.get(request_context.messages):
            raise SkipModelRequest(cached)
        return request_context

    @hooks.on.after_model_request
    def keep(ctx, *, request_context, response):
        cache[request_context.messages] = response
        return response

    agent = Agent(model, capabilities=[hooks])
    results = [await agent.run(prompt) for prompt in ("a", "a", "b")]
    assert [result.output for result in results] == ["first", "first", "second"]
    assert [result.usage.requests for result in results] == [1, 0, 1]
    async with agent.run_stream("b") as stream:
        assert [delta async for delta in stream.stream_text(delta=True)] == ["second"]


async def test_each_tool_hook_passes_its_edit_on():
    model = Script(call("double", number="1"), "done")
    await agent_with(
        model,
        before_tool_validate=lambda ctx, args, **_: {"number": args["number"] + "0"},
        after_tool_validate=lambda ctx, args, **_: {"number": args["number"] + 1},
        tool_execute=lambda ctx, args, handler, **_: handler({"number": args["number"] * 10}),
        before_tool_execute=lambda ctx, args, **_: {"number": args["number"] + 2},
        after_tool_execute=lambda ctx, result, **_: -result,
    ).run("Go.")
    assert model.heard[-1] == -224
    assert model.sent[-1][1].tool_calls[0].args == {"number": "1"}


async def test_each_output_hook_passes_its_edit_on():
    agent = agent_with(
        Script(call("final_result", value="none")),
        output_type=Answer,
        before_output_validate=lambda ctx, **_: {"value": 1},
        after_output_validate=lambda ctx, output, **_: Answer(output.value + 1),
        before_output_process=lambda ctx, output, **_: Answer(output.value * 10),
        after_output_process=lambda ctx, output, **_: output.value + 3,
        after_run=lambda ctx, result: replace(result, output=-result.output),
    )
    assert (await agent.run("Go.")).output == -23


async def test_plain_text_is_processed_but_not_validated():
    hooks = {"after_output_process": lambda ctx, output, **_: output.upper()}
    agent = agent_with(Script("hi"), before_output_validate=raises(OSError()), **hooks)
    assert (await agent.run("Go.")).output == "HI"


@pytest.mark.parametrize(
    ("hooks", "heard"),
    [
        ({"before_tool_validate": raises(SkipToolValidation({"number": "ab"}))}, "abab"),
        ({"tool_validate_error": lambda ctx, **_: {"number": 4}}, 8),
        ({"before_tool_validate": raises(ModelRetry("Not now."))}, "Not now."),
    ],
)
async def test_hooks_can_settle_arguments_that_are_invalid(hooks, heard):
    model = Script(call("double", number="many"), "done")
    await agent_with(model, **hooks).run("Go.")
    assert model.heard[-1] == heard


async def test_skipping_execution_skips_the_tool_and_the_after_hooks():
    def boom() -> str:
        raise OSError

    model = Script(call("boom"), "done")
    skip, never = raises(SkipToolExecution("cached")), raises(OSError())
    await agent_with(model, [boom], before_tool_execute=skip, after_tool_execute=never).run("Go.")
    assert model.heard[-1] == "cached"


async def test_a_retry_is_not_a_failure_for_error_hooks():
    def picky() -> str:
        raise ModelRetry("Again.")

    model = Script(call("picky"), "done")
    await agent_with(model, [picky], tool_execute_error=lambda ctx, **_: "recovered").run("Go.")
    assert model.heard[-1] == "Again."


async def test_a_rejected_response_stays_in_history_and_spends_the_output_budget():
    model = Script(call("double", number=1), "two")
    with pytest.raises(UnexpectedModelBehavior, match="maximum retries"):
        await agent_with(model, after_model_request=raises(ModelRetry("No."))).run("Go.")
    assert model.heard == ["Go.", "No."]
    assert model.sent[1][1].tool_calls


@pytest.mark.parametrize(
    ("point", "value"),
    [
        ("model_request_error", says("mended")),
        ("node_run_error", End(FinalResult("mended"))),
        ("run_error", AgentRunResult("mended")),
    ],
)
@each_way
async def test_an_error_hook_recovers_by_returning(run, point, value):
    assert await run(agent_with(Script(OSError()), **{point: lambda ctx, **_: value}), "Go.") == "mended"


async def test_output_error_hooks_recover():
    agent = agent_with(
        Script(call("final_result", value="none")),
        output_type=Answer,
        output_validate_error=lambda ctx, **_: Answer(0),
        output_process_error=lambda ctx, output, error, **_: (output, type(error)),
    )
    agent.output_validator(lambda output: 1 / output.value)
    assert (await agent.run("Go.")).output == (Answer(0), ZeroDivisionError)


@pytest.mark.parametrize("point", ["before_model_request", "after_run", "node_run", "event"])
async def test_a_hook_that_returns_the_wrong_type_is_named(point):
    def careless(ctx, **_):
        return 7

    with pytest.raises(UserError, match=f"The {point} hook 'careless' returned int"):
        await agent_with("test", **{point: careless}).run("Go.")


async def test_cancelling_skips_after_and_error_hooks_but_unwinds_wraps():
    log, started = [], asyncio.Event()

    async def wait() -> str:
        started.set()
        await asyncio.Event().wait()

    async def wrap(ctx, *, handler):
        try:
            return await handler()
        finally:
            log.append("unwound")

    def note(ctx, **_):
        log.append("noted")

    agent = agent_with("test", [wait], run=wrap, after_run=note, run_error=note, tool_execute_error=note)
    running = asyncio.create_task(agent.run("Go."))
    await started.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert log == ["unwound"]


async def test_a_hook_that_outlasts_its_timeout_fails_the_run_even_if_it_blocks():
    release = threading.Event()

    async def waits(ctx, request_context):
        await asyncio.Event().wait()

    def blocks(ctx, request_context):
        release.wait()

    try:
        for hook in (waits, blocks):
            hooks = Hooks()
            hooks.on.before_model_request(timeout=0.01)(hook)
            with pytest.raises(HookTimeoutError) as raised:
                await Agent("test", capabilities=[hooks]).run("Go.")
            error = raised.value
            assert (error.hook_name, error.func_name, error.timeout) == (
                "before_model_request",
                hook.__name__,
                0.01,
            )
    finally:
        release.set()


async def test_a_hooks_own_timeout_error_is_not_mistaken_for_its_deadline():
    hooks = Hooks()
    hooks.on.before_run(timeout=60)(raises(TimeoutError("mine")))
    with pytest.raises(TimeoutError, match="mine"):
        await Agent("test", capabilities=[hooks]).run("Go.")


async def test_a_filter_narrows_a_hook_and_a_misspelt_one_is_reported():
    hooks, seen = Hooks(), []

    def other() -> str:
        return ""

    agent = Agent("test", tools=[double, other], capabilities=[hooks])
    hooks.on.before_tool_execute(tools=["double", "othr"])(lambda ctx, call, **_: seen.append(call.tool_name))
    with pytest.warns(TurnbuckleWarning, match="'othr'.*Did you mean 'other'"):
        await agent.run("Go.")
    assert seen == ["double"]


async def test_node_hooks_see_the_real_steps_and_after_hooks_a_current_context():
    steps = []
    await agent_with(
        Script(call("double", number=1), "done"),
        after_node_run=lambda ctx, node, result: steps.append((type(node), len(ctx.messages))),
        after_run=lambda ctx, result: steps.append(len(ctx.messages)),
    ).run("Go.")
    asked, acted = ModelRequestNode, CallToolsNode
    assert steps == [(UserPromptNode, 1), (asked, 2), (acted, 3), (asked, 4), (acted, 4), 4]


async def test_a_node_hook_can_end_the_turn_before_its_tools_run():
    def end(ctx, *, node, result):
        return End(FinalResult("stopped")) if isinstance(result, CallToolsNode) else result

    model = Script(call("double", number=1), "next")
    agent = agent_with(model, after_node_run=end)
    result = await agent.run("Go.", session_id="s")
    assert (result.output, list(result.receipts)) == ("stopped", [])
    agent.capabilities.clear()
    assert (await agent.run("Again.", session_id="s")).output == "next"


async def test_a_node_hook_can_send_an_answer_back():
    def insist(ctx, *, node, result):
        if isinstance(result, End) and result.output == "short":
            return ModelRequestNode(ModelRequest.user_text_prompt("Say more."))
        return result

    model = Script("short", "longer")
    assert (await agent_with(model, after_node_run=insist).run("Go.")).output == "longer"
    assert model.heard == ["Go.", "Say more."]


@each_way
async def test_a_masked_prompt_reaches_neither_the_model_nor_later_hooks(run):
    def mask(ctx, *, node):
        return (
            UserPromptNode(node.user_prompt.replace("BLUE-42", "***"))
            if type(node) is UserPromptNode
            else node
        )

    model, kept = Script("ok"), []
    agent = agent_with(
        model, before_node_run=mask, after_run=lambda ctx, result: kept.append(result.messages)
    )
    await run(agent, "It is BLUE-42.")
    assert model.heard == ["It is ***."]
    assert "BLUE" not in repr(kept)


@pytest.mark.parametrize(
    "point", ["before_run", "before_model_request", "after_model_request", "before_tool_execute"]
)
@each_way
async def test_no_tool_starts_until_a_slow_check_has_passed(run, point):
    ran = []

    async def scrap() -> None:
        ran.append(True)

    async def check(ctx, **_):
        for _ in range(200):  # ample turns of the loop for anything that runs beside it
            await asyncio.sleep(0)
        raise PermissionError

    with pytest.raises(PermissionError):
        await run(agent_with(Script(call("scrap"), "done"), [scrap], **{point: check}), "Go.")
    assert not ran
