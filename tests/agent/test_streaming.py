"""Listening to a turn."""

import asyncio
import threading
from typing import TypedDict

import pytest

from turnbuckle import Agent, AgentRunResultEvent, ModelHTTPError, TurnSuspended, tool
from turnbuckle.models.function import DeltaToolCall, FunctionModel
from turnbuckle.testing import Call, Drop, Error, Hold, Reply

MODEL = "gpt-4o-mini"


def stock(sku: str) -> int:
    return 4


async def test_each_delta_is_yielded_before_the_next_is_sent(api):
    heard = threading.Semaphore(0)

    def deltas():
        for delta in ("We ", "have ", "four."):
            yield delta
            assert heard.acquire(timeout=10)

    api.add(Call("stock", {"sku": "K1"}), Reply(deltas()))
    seen = []
    async with Agent(MODEL, tools=[stock]).run_stream("K1?") as stream:
        async for delta in stream.stream_text(delta=True):
            seen.append(delta)
            heard.release()
        assert await stream.get_output() == "We have four."
    assert seen == ["We ", "have ", "four."]
    assert (stream.usage().requests, len(stream.all_messages()), stream.status) == (2, 4, "completed")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["a", "ab", "abc"]),
        ({"debounce_by": 60}, ["a", "abc"]),
        ({"delta": True, "debounce_by": 60}, ["a", "bc"]),
    ],
)
async def test_text_so_far_and_debouncing(api, options, expected):
    api.add(Reply(["a", "b", "c"]))
    async with Agent(MODEL).run_stream("go") as stream:
        assert [text async for text in stream.stream_text(**options)] == expected


@pytest.mark.parametrize(
    ("second_try", "expected"),
    [(["The", " shelf", " is full."], "The shelf is full."), (["The", " bin."], "The sh\nThe bin.")],
)
async def test_a_retried_response_does_not_double_its_text(api, second_try, expected):
    api.add(Reply(["The ", "sh"], then=Drop()), Reply(second_try))
    async with Agent(MODEL).run_stream("go") as stream:
        assert "".join([delta async for delta in stream.stream_text(delta=True)]) == expected
    assert stream.output == "".join(second_try)


async def test_events_come_in_order_and_end_with_the_result(api):
    api.add(Call("stock", {"sku": "K1"}), Reply(["Fo", "ur."]))
    events = [event async for event in Agent(MODEL, tools=[stock]).run_stream_events("K1?")]

    kinds = [event.event_kind for event in events]
    assert kinds[kinds.index("function_tool_call") :] == [
        *("function_tool_call", "gate_decision", "function_tool_result"),
        *("part_start", "part_delta", "part_end", "final_result", "agent_run_result"),
    ]
    assert isinstance(events[-1], AgentRunResultEvent)
    assert events[-1].result.output == "Four."


async def test_typed_output_streams_as_it_becomes_valid():
    class Note(TypedDict, total=False):
        title: str
        body: str

    async def write(messages, info):
        yield {0: DeltaToolCall(name="final_result", json_args='{"title": "Hi"')}
        for piece in (', "body": "th', 'ere"}'):
            yield {0: DeltaToolCall(json_args=piece)}

    async with Agent(FunctionModel(stream_function=write), output_type=Note).run_stream("go") as stream:
        assert [note.get("body") async for note in stream.stream_output()] == [None, "th", "there"]


async def test_an_error_is_raised_to_the_reader(api):
    api.add(Error(400, "no such model"))
    with pytest.raises(ModelHTTPError, match="no such model"):
        async with Agent(MODEL).run_stream("go"):
            pass


async def test_leaving_early_cancels_the_turn_and_frees_the_session(api):
    api.add(Reply("Once upon", then=Hold()), "Hello.")
    agent, before = Agent(MODEL), asyncio.all_tasks()
    async with agent.run_stream("go", session_id="s") as stream:
        assert await anext(stream.stream_text(delta=True)) == "Once"

    assert asyncio.all_tasks() <= before
    assert (await agent.run("hi", session_id="s")).output == "Hello."


async def test_a_streamed_turn_can_suspend(api):
    api.add(Call("stock", {"sku": "K1"}))
    async with Agent(MODEL, tools=[tool(requires_approval=True)(stock)]).run_stream("go") as stream:
        with pytest.raises(TurnSuspended) as waiting:
            await stream.get_output()
    assert stream.pending == waiting.value.pending
    assert stream.pending[0].args == {"sku": "K1"}
