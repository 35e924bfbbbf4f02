"""Taking a turn node by node, and streaming one from sync code."""

import asyncio
import gc
import threading

import pytest

from turnbuckle import (
    Agent,
    End,
    FinalResult,
    FunctionToolCallEvent,
    ModelHTTPError,
    Tool,
    TurnSuspended,
    UserError,
)
from turnbuckle.capabilities import AbstractCapability
from turnbuckle.sessions import read
from turnbuckle.testing import Call, Error


def shop(ran, **options):
    def stock(item: str) -> int:
        ran.append(item)
        return 3

    return Agent("gpt-4o", tools=[Tool(stock, **options)])


async def test_each_node_is_seen_before_its_step_is_taken(api):
    api.add(Call("stock", {"item": "rope"}), "Three.")
    ran, seen = [], []
    async with shop(ran).iter("Any rope?") as run:
        async for node in run:
            seen.append((type(node).__name__, len(api.requests), len(ran), run.result is not None))
    assert seen == [
        ("UserPromptNode", 0, 0, False),
        ("ModelRequestNode", 0, 0, False),
        ("CallToolsNode", 1, 0, False),
        ("ModelRequestNode", 1, 1, False),
        ("CallToolsNode", 2, 1, False),
        ("End", 2, 1, True),
    ]
    assert (node.data.output, run.result.output, run.usage.requests) == ("Three.", "Three.", 2)
    assert len(run.new_messages()) == 4


async def test_a_node_streams_its_own_events_and_runs_once(api):
    api.add(Call("stock", {"item": "rope"}), "Three coils.")
    ran, said, calls = [], [], []
    async with shop(ran).iter("Any rope?") as run:
        async for node in run:
            if Agent.is_model_request_node(node):
                async with node.stream(run.ctx) as stream:
                    said.append("".join([text async for text in stream.stream_text(delta=True)]))
            elif Agent.is_call_tools_node(node):
                async with node.stream(run.ctx) as events:
                    calls += [e.part.tool_name async for e in events if isinstance(e, FunctionToolCallEvent)]
    assert (said, calls, ran, len(api.requests)) == (["", "Three coils."], ["stock"], ["rope"], 2)


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
async def test_ending_or_leaving_before_the_calls_runs_none_and_the_session_goes_on(api, ending):
    api.add(Call("stock", {"item": "rope"}), "Hello again.")
    agent = shop(ran := [])
    async with agent.iter("Any rope?", session_id="s") as run:
        node = run.next_node
        while not Agent.is_call_tools_node(node):
            node = await run.next(node)
        if ending == "completed":
            await run.next(End(FinalResult("Closed today.")))
            assert run.result.output == "Closed today."
    assert ((await read(agent.store, "s")).status, ran) == (ending, [])
    assert (await agent.run("Hello", session_id="s")).output == "Hello again."


async def test_a_call_that_asks_ends_the_iteration_and_is_resumed_as_usual(api):
    api.add(Call("stock", {"item": "rope"}), "Three.")
    agent = shop(ran := [], requires_approval=True)
    async with agent.iter("Any rope?") as run:
        nodes = [node async for node in run]
    assert (nodes[-1].output, run.result.status, ran) == (None, "suspended", [])
    assert (await agent.resume(run.result.session_id, {run.result.pending[0].id: True})).output == "Three."


async def test_an_error_is_raised_at_its_step(api):
    api.add(Error(400, "no"))
    with pytest.raises(ModelHTTPError):
        async with shop([]).iter("Any rope?") as run:
            [node async for node in run]
    assert (run.result, len(run.all_messages())) == (None, 1)
    with pytest.raises(UserError, match="async with"):
        [node async for node in shop([]).iter("Any rope?")]


def test_a_sync_stream_runs_its_async_tools_on_the_readers_thread(api):
    threads = []

    async def stock() -> int:
        threads.append(threading.get_ident())
        return 3

    api.add(Call("stock", {}), "Three coils of rope.")
    with Agent("gpt-4o", tools=[stock]).run_stream_sync("Any rope?") as stream:
        assert "".join(stream.stream_text(delta=True)) == "Three coils of rope."
    assert (stream.get_output(), len(stream.all_messages())) == ("Three coils of rope.", 4)
    assert threads == [threading.get_ident()]


async def test_a_sync_stream_works_inside_a_running_loop_and_without_a_block(api):
    api.add(Call("final_result", {"response": [1, 2]}))
    stream = Agent("gpt-4o", output_type=list[int]).run_stream_sync("Count.")
    assert list(stream.stream_output())[-1] == [1, 2]


def test_a_sync_stream_raises_what_the_turn_does(api):
    api.add(Error(400, "no"), Call("stock", {"item": "rope"}))
    with pytest.raises(ModelHTTPError):
        shop([]).run_stream_sync("Any rope?")
    with pytest.raises(TurnSuspended):
        shop([], requires_approval=True).run_stream_sync("Any rope?").get_output()


@pytest.mark.parametrize("leave", ["close", "drop"])
def test_a_sync_stream_that_is_left_cancels_its_turn(api, leave):
    ended = threading.Event()

    class Noting(AbstractCapability):
        async def wrap_run(self, ctx, *, handler):
            try:
                return await handler()
            finally:
                ended.set()

    async def wait() -> None:
        await asyncio.Event().wait()

    api.add(Call("wait", {}))
    stream = Agent("gpt-4o", tools=[wait], capabilities=[Noting()]).run_stream_sync("Wait.")
    if leave == "close":
        stream.close()
    else:
        del stream
        gc.collect()
    assert ended.wait(30)
