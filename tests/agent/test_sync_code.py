"""Agents in plain programs: which thread runs what, signals, copies and misspelt attributes."""

import asyncio
import copy
import os
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from turnbuckle import Agent, Grant, Policy, TextOutput, Tool
from turnbuckle.capabilities import (
    MCP,
    HandleDeferredToolCalls,
    PrepareTools,
    ProcessEventStream,
    ThreadExecutor,
)
from turnbuckle.sessions import read


def on_a_loop():
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def test_an_async_tool_uses_the_connection_that_the_script_opened():
    with closing(sqlite3.connect(":memory:")) as database:

        async def count() -> int:
            return database.execute("select 41 + 1").fetchone()[0]

        assert Agent("test", tools=[count]).run_sync("Count.").output == '{"count":42}'


def test_a_task_that_a_tool_starts_goes_on_after_the_call_returns():
    returned, finished, tasks = threading.Event(), threading.Event(), []

    async def later():
        await asyncio.to_thread(returned.wait)
        finished.set()

    async def begin() -> None:
        tasks.append(asyncio.create_task(later()))

    Agent("test", tools=[begin]).run_sync("Begin.")
    returned.set()
    assert finished.wait(30)


def test_sync_calls_from_many_threads_each_run_on_their_own():
    async def where() -> int:
        return threading.get_ident()

    agent = Agent("test", tools=[where])

    def ask(_):
        return agent.run_sync("Where?").output == f'{{"where":{threading.get_ident()}}}'

    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(ask, range(120)))


class TimeLimit(Exception):
    pass


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="It needs POSIX signals.")
@pytest.mark.parametrize(("name", "raised"), [("SIGINT", KeyboardInterrupt), ("SIGUSR1", TimeLimit)])
def test_a_signal_cancels_the_turn_and_leaves_its_records_closed(name, raised):
    def time_is_up(*_):
        raise TimeLimit

    def signal_once_idle(thread_id):
        while sys._current_frames()[thread_id].f_code.co_name != "select":
            os.sched_yield()
        os.kill(os.getpid(), getattr(signal, name))

    async def wait() -> None:
        threading.Thread(target=signal_once_idle, args=[threading.get_ident()], daemon=True).start()
        await asyncio.Event().wait()

    agent = Agent(
        "test", tools=[Tool(wait, effects="clock.wait")], policy=Policy(grants=[Grant("clock.wait")])
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)  # An earlier test may have left another.
    before = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with pytest.raises(raised):
            agent.run_sync("Wait.", session_id="job")
    finally:
        signal.signal(signal.SIGUSR1, before)
    state = asyncio.run(read(agent.store, "job"))
    assert (state.status, [receipt.status for receipt in state.receipts]) == ("cancelled", ["unknown"])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


async def test_plain_functions_run_off_the_loop():
    seen = {}

    def noting(name, function):
        def noted(ctx, *args):
            seen[name] = on_a_loop()
            return function(*args)

        return noted

    class Lazy:
        def __str__(self):
            seen["result"] = on_a_loop()
            return "rows"

    async def rows() -> dict:
        return {"rows": Lazy()}

    agent = Agent(
        "test",
        instructions=noting("instructions", str),
        tools=[Tool(rows, requires_approval=True, prepare=noting("prepare", lambda tool: tool))],
        output_type=TextOutput(noting("output", str)),
        capabilities=[
            noting("capability", lambda: PrepareTools(noting("prepare_tools", list))),
            HandleDeferredToolCalls(noting("handler", lambda calls: {call.id: True for call in calls})),
        ],
    )
    agent.output_validator(noting("validator", str))
    assert "rows" in (await agent.run("Go.")).output
    assert len(seen) == 8
    assert not any(seen.values()), seen


@pytest.mark.parametrize("reads", [0, 1])
async def test_a_turn_goes_on_while_a_watcher_that_closed_its_stream_is_still_at_work(reads):
    ran, done = asyncio.Event(), []

    async def watch(ctx, events):
        for _ in range(reads):
            await anext(events)
        await events.aclose()
        await ran.wait()
        done.append(True)

    async def work() -> str:
        ran.set()
        return "worked"

    agent = Agent("test", tools=[work], capabilities=[ProcessEventStream(watch)])
    async with asyncio.timeout(30), agent.run_stream("Work.") as stream:
        assert "worked" in "".join([text async for text in stream.stream_text(delta=True)])
    assert done


def test_a_deep_copy_carries_on_the_conversation_by_itself(api):
    api.add("One.", "Two.", "Three.")
    agent = Agent("gpt-4o")
    agent.chat("first")
    twin = copy.deepcopy(agent)
    twin.instructions = "Be brief."
    twin.chat("to the twin")
    agent.chat("to the original")
    said = [[message["content"] for message in request.body["messages"]] for request in api.requests]
    assert said[1:] == [["Be brief.", "first", "One.", "to the twin"], ["first", "One.", "to the original"]]


def test_a_deep_copy_shares_databases_servers_and_threads(tmp_path):
    with ThreadPoolExecutor(1) as threads:
        shared = [ThreadExecutor(threads), MCP(command="unused", defer_loading=True, id="books")]
        agent = Agent("test", store=tmp_path / "agent.db", capabilities=shared)
        agent.run_sync("Hello", tools=[])
        twin = copy.deepcopy(agent)
        assert twin.run_sync("Hello", tools=[]).status == "completed"
    assert (twin.store, twin.capabilities) == (agent.store, shared)


def test_a_misspelt_attribute_is_refused_and_ones_own_are_kept():
    agent = Agent("test")
    with pytest.raises(AttributeError, match="Did you mean 'policy'"):
        agent.polcy = Policy()
    agent.team = "billing"
    assert agent.team == "billing"
