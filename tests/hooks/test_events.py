"""Event hooks, stream handlers, and what is held back while a check is pending."""

import asyncio
from dataclasses import replace

import pytest

from tests.hooks.support import Script, call, double, each_way, says
from turnbuckle import (
    Agent,
    FinalResultEvent,
    FunctionToolCallEvent,
    FunctionToolResultEvent,
    ModelRetry,
    PartStartEvent,
    TextPart,
    ToolApproved,
    UserError,
    tool,
)
from turnbuckle.capabilities import Hooks, ProcessEventStream
from turnbuckle.models.function import FunctionModel


def streaming(*answers):
    waiting = list(answers)

    async def stream(messages, info):
        for piece in waiting.pop(0):
            yield piece

    return FunctionModel(stream_function=stream)


async def deltas(agent):
    async with agent.run_stream("Go.") as stream:
        return [delta async for delta in stream.stream_text(delta=True)]


async def events_of(agent, **options):
    async with agent.run_stream_events("Go.", **options) as events:
        return [event async for event in events][:-1]


def checked(text):
    if "RED-7" in text:
        raise ModelRetry("Leave the code out.")
    return text


async def wrap_check(ctx, *, request_context, handler):
    return says(checked((await handler(request_context)).text))


CHECKS = {
    "after_model_request": lambda ctx, response, **_: says(checked(response.text)),
    "model_request": wrap_check,
    "before_output_process": lambda ctx, output, **_: checked(output),
    "after_output_process": lambda ctx, output, **_: checked(output),
}


@pytest.mark.parametrize("point", CHECKS)
async def test_a_rejected_response_is_never_streamed(point):
    agent = Agent(streaming(["RE", "D-7"], ["fi", "ne"]), capabilities=[Hooks(**{point: CHECKS[point]})])
    assert await deltas(agent) == ["fi", "ne"]


async def test_a_validator_holds_deltas_back_too():
    agent = Agent(streaming(["RE", "D-7"], ["fi", "ne"]))
    agent.output_validator(checked)
    assert await deltas(agent) == ["fi", "ne"]


@pytest.mark.parametrize(
    "hooks",
    [{"after_model_request": lambda ctx, **_: says("***")}, {"after_output_process": lambda ctx, **_: "***"}],
)
async def test_only_the_redacted_text_is_streamed(hooks):
    assert await deltas(Agent(streaming(["RE", "D-7"]), capabilities=[Hooks(**hooks)])) == ["***"]


async def test_hooks_that_only_observe_do_not_hold_deltas_back():
    heard = asyncio.Event()

    async def stream(messages, info):
        yield "first"
        await heard.wait()

    hooks = Hooks(observes_only=True, after_model_request=lambda ctx, **_: None)
    async with Agent(FunctionModel(stream_function=stream), capabilities=[hooks]).run_stream("Go.") as result:
        async for _ in result.stream_text(delta=True):
            heard.set()
        assert await result.get_output() == "first"


def using_a_tool(*capabilities):
    return Agent(Script(call("double", number=1), "done"), tools=[double], capabilities=capabilities)


@each_way
async def test_an_event_hook_can_name_the_events_that_it_wants(run):
    hooks, seen = Hooks(), []
    hooks.on.event(FunctionToolCallEvent, FinalResultEvent, timeout=60)(
        lambda ctx, event: seen.append(type(event))
    )
    await run(using_a_tool(hooks), "Go.")
    assert seen == [FunctionToolCallEvent, FinalResultEvent]


async def test_a_transformer_changes_what_listeners_see_and_nothing_else():
    def adding(mark):
        async def transform(ctx, events):
            async for event in events:
                if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    yield replace(event, part=TextPart(event.part.content + mark))

        return ProcessEventStream(transform)

    async with using_a_tool(adding(" outer"), adding(" inner")).run_stream_events("Go.") as events:
        shown, last = [event async for event in events]
    assert (shown.part.content, last.result.output) == ("done inner outer", "done")


@pytest.mark.parametrize("stay_for", [0, 1, 1000])
async def test_a_watcher_sees_events_without_taking_them_from_listeners(stay_for):
    seen = []

    async def watch(ctx, events):
        while len(seen) < stay_for and (event := await anext(events, None)):
            seen.append(event)

    shown = await events_of(using_a_tool(ProcessEventStream(watch)))
    assert list(map(type, shown)) == list(map(type, await events_of(using_a_tool())))
    assert seen == shown[:stay_for]


async def test_a_watcher_that_raises_stops_the_turn_before_the_tool_runs():
    ran = []

    async def watch(ctx, events):
        async for event in events:
            if isinstance(event, FunctionToolCallEvent):
                raise PermissionError

    tasks = asyncio.all_tasks()
    with pytest.raises(PermissionError):
        await Agent("test", tools=[tool(lambda: ran.append(1), name="act")]).run(
            "Go.", event_stream_handler=watch
        )
    assert not ran
    assert asyncio.all_tasks() == tasks


async def test_a_failed_turn_leaves_no_watcher_running():
    async def watch(ctx, events):
        await asyncio.Event().wait()

    tasks = asyncio.all_tasks()
    with pytest.raises(OSError, match="down"):
        await Agent(Script(OSError("down"))).run("Go.", event_stream_handler=watch)
    assert asyncio.all_tasks() == tasks


async def test_a_runs_stream_handler_is_not_needed_to_resume_it():
    seen = []

    async def watch(ctx, events):
        seen.extend([type(event) async for event in events])

    agent = Agent("test", tools=[tool(double, requires_approval=True)])
    waiting = await agent.run("Go.", event_stream_handler=watch)
    assert FunctionToolCallEvent in seen
    assert FunctionToolResultEvent not in seen
    assert (
        await agent.resume(waiting.session_id, {waiting.pending[0].id: ToolApproved()})
    ).status == "completed"


async def test_a_stream_hook_that_stops_early_leaves_event_hooks_on():
    seen = []

    async def first_only(ctx, *, stream):
        yield await anext(stream)

    hooks = Hooks(run_event_stream=first_only, event=lambda ctx, event: seen.append(event))
    assert len(await events_of(using_a_tool(hooks))) == 1
    assert isinstance(seen[-1], FinalResultEvent)


async def test_loading_a_capability_does_not_split_the_stream():
    streams, late = [], []

    async def watch(ctx, events):
        streams.append([event async for event in events])

    hooks = Hooks(id="late", defer_loading=True, event=lambda ctx, event: late.append(type(event)))
    agent = Agent(Script(call("load_capability", id="late"), "done"), capabilities=[hooks])
    await agent.run("Go.", event_stream_handler=watch)
    assert len(streams) == 1
    assert FinalResultEvent in late
    assert FunctionToolResultEvent not in late


@pytest.mark.parametrize(
    ("capability", "message"),
    [
        (ProcessEventStream(lambda ctx, events: None), "async def"),
        (Hooks(run_event_stream=lambda ctx, stream: None), "must yield"),
    ],
)
async def test_a_handler_of_the_wrong_kind_is_explained(capability, message):
    with pytest.raises(UserError, match=message):
        await using_a_tool(capability).run("Go.")
