"""What both durable stores promise across processes."""

import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from tests.store.postgres import query
from tests.store.samples import STARTED, intent, said, texts, write
from turnbuckle import Agent
from turnbuckle.exceptions import SessionBusyError, StoreError
from turnbuckle.store import _folded, open_store
from turnbuckle.turn.journal import Intent, TurnEnded, ValueSet
from turnbuckle.turn.session import SessionState


def tamper(address, statement):
    if address.startswith("postgres"):
        query(address, f"SET search_path = turnbuckle; {statement}")
    else:
        with closing(sqlite3.connect(address, isolation_level=None)) as connection:
            connection.execute(statement)


@pytest.fixture
def applied(monkeypatch):
    """Every entry that is folded from here on."""
    seen, apply = [], SessionState.apply
    monkeypatch.setattr(SessionState, "apply", lambda state, entry: (seen.append(entry), apply(state, entry)))
    return seen


async def test_opening_again_folds_only_what_is_new(address, connect, applied):
    here, there = connect(address), connect(address)
    await write(here, "s", *[said("old")] * 50)
    await write(there, "s", said("new"))
    applied.clear()
    await here.sessions()
    assert texts(await write(here, "s")) == [*["old"] * 50, "new"]
    assert applied == [said("new")]


@pytest.mark.parametrize("length", [1, 2, 3])
async def test_a_session_that_was_made_again_is_not_taken_for_the_old_one(address, connect, length):
    here, there = connect(address), connect(address)
    await write(here, "s", said("old"), said("old"))
    await there.delete("s")
    await write(there, "s", *[said("new")] * length)
    assert texts(await write(here, "s")) == ["new"] * length


@pytest.mark.parametrize(("limit", "value"), [("MAX_SESSIONS", 1), ("MAX_BYTES", 10)])
async def test_the_cache_is_bounded(address, connect, applied, monkeypatch, limit, value):
    monkeypatch.setattr(_folded, limit, value)
    store = connect(address)
    for name in "ab":
        await write(store, name, said(name))
    applied.clear()
    assert [texts(await write(store, name)) for name in "ba"] == [["b"], ["a"]]
    assert applied == [said("a")]


async def test_only_a_large_session_that_nobody_named_takes_a_place_in_the_cache(
    address, connect, applied, monkeypatch
):
    monkeypatch.setattr(_folded, "MAX_SESSIONS", 1)
    agent = Agent("test", store=connect(address))
    large = await agent.run("x" * 100_000)
    await agent.run("small")
    applied.clear()
    assert len((await write(agent.store, large.session_id)).messages) == 2
    assert applied == []


async def test_an_entry_that_could_not_be_read_back_is_refused(address, connect):
    store = connect(address)
    loop = []
    loop.append(loop)
    journal = await store.open("s")
    for entry in (TurnEnded("exploded"), ValueSet("k", loop)):
        with pytest.raises(StoreError, match="entry cannot be stored"):
            await journal.append([said("lost"), entry])
    await journal.append([STARTED])
    await journal.close()
    assert await store.entries("s") == [STARTED]


@pytest.mark.parametrize("damage", ["UPDATE entries SET data = '{]'", "DELETE FROM entries"])
async def test_a_damaged_session_is_named_and_can_be_deleted(address, connect, damage):
    await write(connect(address), "s", STARTED, said("a"), said("b"))
    tamper(address, f"{damage} WHERE position = 1")
    store = connect(address)
    for call in (store.entries, store.open):
        with pytest.raises(StoreError, match="'s' is damaged at entry 1"):
            await call("s")
    assert await store.delete("s")


async def test_a_store_that_is_named_often_is_one_store(address):
    before = set(threading.enumerate())
    for number in range(20):
        await write(open_store(address), str(number), STARTED)
    started = set(threading.enumerate()) - before
    assert 1 <= len(started) <= 9
    await open_store(address).close()
    for thread in started:
        thread.join(5)
        assert not thread.is_alive()


@pytest.mark.slow
async def test_thousands_of_open_sessions_share_a_few_descriptors(address, connect):
    store, count = connect(address), 1000 if address.startswith("postgres") else 5000
    before = len(list(Path("/dev/fd").iterdir()))
    journals = await asyncio.gather(*(store.open(str(number)) for number in range(count)))
    await asyncio.gather(*(journal.append([intent()]) for journal in journals))
    assert len(list(Path("/dev/fd").iterdir())) - before <= 10
    await asyncio.gather(*(journal.close() for journal in journals))
    assert len(await store.sessions()) == count


async def open_once_dead(store, address, session_id):
    """PostgreSQL takes a moment to see a socket close. This allows far less than a lease's 30 seconds."""
    async with asyncio.timeout(5):
        while True:
            try:
                return await store.open(session_id)
            except SessionBusyError:
                if not address.startswith("postgres"):
                    raise


@pytest.mark.slow
async def test_a_killed_writer_loses_nothing_committed_and_is_replaced_at_once(address, connect, spawn):
    store, writer = connect(address), spawn(address)
    assert writer("open", "s") == "ok"
    writer.send("say_for_ever", "s")
    assert [writer.receive() for _ in range(30)] == list(range(30))
    for call in (store.open, store.delete):
        with pytest.raises(SessionBusyError):
            await call("s")
    writer.kill()
    journal = await open_once_dead(store, address, "s")
    intents = [entry for entry in await store.entries("s") if isinstance(entry, Intent)]
    assert len(intents) >= 30
    assert texts(journal.state) == [str(entry.attempt) for entry in intents]
    await journal.close()


@pytest.mark.slow
async def test_a_forked_child_neither_has_nor_keeps_its_parents_session(address, connect, spawn):
    store, parent = connect(address), spawn(address)
    assert [parent("open", "s"), parent("say", "s", "before")] == ["ok", "ok"]
    parent.send("fork", "s", "own")
    lines = {type(line): line for line in (parent.receive() for _ in range(3))}
    try:
        assert [line.partition(":")[0] for line in lines[list]] == ["SessionBusyError"] * 2 + ["ok"] * 4
        assert parent("say", "s", "after") == "ok"
        with pytest.raises(SessionBusyError):
            await store.open("s")
        parent.kill()
        journal = await open_once_dead(store, address, "s")
    finally:
        os.kill(lines[int], signal.SIGKILL)
    assert texts(journal.state) == ["before", "after"]
    assert texts(await write(store, "own")) == ["child"]
    await journal.close()


@pytest.mark.slow
async def test_a_subprocess_does_not_keep_a_session(address, connect, spawn):
    store = connect(address)
    journal = await store.open("s")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, close_fds=False) as child:
        await journal.close()
        assert spawn(address)("open", "s") == "ok"
        child.communicate(b"\n")


@pytest.mark.slow
async def test_processes_that_start_together_share_a_grant_exactly(address, connect, spawn):
    writers = [spawn(address) for _ in range(4)]
    assert [writer("ready") for writer in writers] == ["ok"] * 4
    for number, writer in enumerate(writers):
        writer.send("open", str(number))
    assert [writer.receive() for writer in writers] == ["ok"] * 4
    for number, writer in enumerate(writers):
        writer.send("use_up", str(number), 101)
    uses = [writer.receive() for writer in writers]
    store = connect(address)
    assert sum(uses) == 101
    assert [len(await store.entries(str(number))) for number in range(4)] == uses
