"""Leases, restarts and lost connections, on a real server."""

import asyncio
import gc
import os
import signal
import threading
import traceback
import tracemalloc
from contextlib import suppress

import psycopg
import pytest

from tests.store.postgres import PostgresServer, query
from tests.store.relay import relayed
from tests.store.samples import LATE, STARTED, intent, said, texts, write
from turnbuckle.exceptions import SessionBusyError, StoreError
from turnbuckle.store import _jobs, _postgres_pool, _postgres_schema
from turnbuckle.turn.journal import GrantUse, TurnEnded

pytestmark = pytest.mark.slow

HEARTBEATS = """SELECT pid FROM pg_locks JOIN pg_database ON pg_database.oid = database
    WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND datname = current_database()"""


async def open_when_free(store, session_id):
    async with asyncio.timeout(20):
        while True:
            try:
                return await store.open(session_id)
            except SessionBusyError:
                await asyncio.sleep(0.05)


@pytest.fixture(scope="module")
def own_server(postgres_server):
    """One that no other module's tests mind being crashed."""
    with PostgresServer() as server:
        yield server


async def test_heartbeats_keep_a_lease_and_a_pause_loses_it(postgres_url, connect, spawn):
    store, worker = connect(postgres_url), spawn(f"{postgres_url}?lease=1.5")
    assert [worker("open", "s"), worker("open", "other"), worker("say", "s", "first")] == ["ok"] * 3
    [(began,)] = query(postgres_url, "SELECT CAST(now() AS text)")
    while not query(postgres_url, f"SELECT 1 WHERE now() - '{began}' > interval '2 s'"):
        with pytest.raises(SessionBusyError):
            await store.open("s")
    worker.pause()
    journal = await open_when_free(store, "s")
    worker.resume()
    assert worker("say", "s", "stale").startswith("SessionBusyError")
    assert [worker("late", "s"), worker("close", "s"), worker("say", "other", "kept")] == ["ok"] * 3
    await journal.append([said("second")])
    await journal.close()
    assert await store.entries("s") == [said("first"), LATE, said("second")]


@pytest.mark.parametrize("marker", [b"COMMIT", b"payload"], ids=["between statements", "within one"])
async def test_a_worker_stalled_in_a_transaction_blocks_nobody_for_long(
    postgres_server, postgres_url, connect, marker
):
    url, grant = f"{postgres_url}?lease=1", [GrantUse("g", 2)]
    other = connect(url)
    async with relayed(postgres_server, url) as (relay, through):
        stalled = connect(through)
        journal = await stalled.open("s")
        await journal.append([said("title")])
        relay.at(marker, "stall")
        append = asyncio.create_task(journal.append([said("payload")], grant))
        await relay.tripped.wait()
        await other.record_late("s", LATE)
        await write(other, "t", intent(), spend=grant)
        await append
        await journal.close()
        await stalled.close()
    assert await other.entries("s", start=1) in ([LATE, said("payload")], [said("payload"), LATE])


@pytest.mark.parametrize("fault", ["lose request", "lose reply"])
async def test_a_commit_in_doubt_happens_once(postgres_server, postgres_url, connect, fault):
    async with relayed(postgres_server, postgres_url) as (relay, through):
        store = connect(through)
        await write(store, "warm")

        async def despite_the_fault(call, committing=b"COMMIT"):
            relay.at(committing, fault)
            result = await call
            assert relay.tripped.is_set()
            return result

        journal = await despite_the_fault(store.open("s"), b"INSERT INTO leases")
        await despite_the_fault(journal.append([said("once")], [GrantUse("g", 9)]))
        await despite_the_fault(journal.append([], [GrantUse("g", 9)]))
        await despite_the_fault(store.record_late("s", LATE))
        await despite_the_fault(journal.close(), b"DELETE FROM leases")
        assert texts(journal.state) == ["once"]
        assert await store.entries("s") == [said("once"), LATE]
        assert await despite_the_fault(store.delete("s")) is True
        await store.close()
    assert query(postgres_url, "SELECT uses FROM turnbuckle.grant_uses") == [(2,)]
    assert query(postgres_url, "SELECT * FROM turnbuckle.leases") == []


async def test_a_worker_starts_while_a_day_old_record_of_a_commit_is_locked(postgres_url, connect):
    """After an idle day, the transaction that starts the heartbeat is itself the one that has locked it."""
    await write(connect(postgres_url), "old", STARTED)
    query(postgres_url, "UPDATE turnbuckle.commits SET made_at = now() - interval '2 days'")
    with psycopg.connect(postgres_url) as other:
        assert other.execute("SELECT 1 FROM turnbuckle.commits FOR UPDATE").fetchall()
        await write(store := connect(f"{postgres_url}?retry=0&lease=1"), "s", STARTED)
    assert await store.entries("s") == [STARTED]


async def test_a_connection_keeps_no_copy_of_a_large_message(postgres_url, connect):
    store = connect(f"{postgres_url}?pool=1")
    await write(store, "warm", STARTED)
    tracemalloc.start()
    try:
        await write(store, "s", STARTED, said("x" * 4_000_000))
        await store.delete("s")
        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 1_000_000


async def test_a_restart_loses_nothing_and_repeats_nothing(own_server, connect):
    url = own_server.new_database()
    store, restarted, counts = connect(url), asyncio.Event(), [0] * 6
    journals = [await store.open(str(number)) for number in range(6)]

    async def talk(number):
        while not restarted.is_set():
            await journals[number].append([said(str(counts[number]))], [GrantUse("g", 10**6)])
            counts[number] += 1

    talking = asyncio.gather(*map(talk, range(6)))
    while min(counts) < 3:
        await store.sessions()
    await asyncio.to_thread(own_server.crash)
    await asyncio.to_thread(own_server.start)
    with pytest.raises(SessionBusyError):
        await connect(url).open("0")
    restarted.set()
    await talking
    for number, journal in enumerate(journals):
        await journal.close()
        assert await store.entries(str(number)) == [said(str(n)) for n in range(counts[number])]
    assert query(url, "SELECT uses FROM turnbuckle.grant_uses") == [(sum(counts),)]


async def test_a_long_outage_is_an_error_and_leaves_no_lease_behind(own_server, connect):
    url = own_server.new_database()
    store = connect(f"{url}?retry=0&lease=4")
    journal, kept = await store.open("s"), await store.open("kept")
    await journal.append([STARTED])
    own_server.crash()
    try:
        with pytest.raises(StoreError, match="that the server is running"):
            await journal.append([intent()])
        await journal.close()
    finally:
        own_server.start()
    journal = await open_when_free(connect(url), "s")
    assert (journal.state.turn, journal.state.calls) == (STARTED, {})
    with pytest.raises(SessionBusyError):
        await connect(url).open("kept")
    await journal.close()
    await kept.close()


class Clock:
    """Moves only when the store pauses between tries, and not before the test lets it."""

    def __init__(self):
        self.now, self.may_move = 100.0, threading.Event()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.may_move.wait()
        self.now += seconds


async def test_work_that_queues_in_an_outage_waits_for_it_once(own_server, connect, monkeypatch):
    clock = Clock()
    for module in (_jobs, _postgres_pool):
        monkeypatch.setattr(module, "time", clock)
    store = connect(f"{own_server.new_database()}?retry=1&pool=1")
    journals = [await store.open(str(number)) for number in range(30)]
    own_server.crash()
    try:
        began = clock.now
        appends = asyncio.gather(*(journal.append([STARTED]) for journal in journals), return_exceptions=True)
        await asyncio.sleep(0)
        clock.may_move.set()
        errors = await appends
        assert 1 <= clock.now - began < 2
        assert all(isinstance(error, StoreError) and "server is running" in str(error) for error in errors)
        began = clock.now
        with pytest.raises(StoreError):
            await store.sessions()
        assert clock.now - began >= 1, "later work gets a wait of its own"
    finally:
        own_server.start()
    for journal in journals:
        await journal.append([STARTED])
        await journal.close()


async def test_a_server_that_goes_silent_is_given_up_on(postgres_server, postgres_url, connect):
    async with relayed(postgres_server, postgres_url) as (relay, through):
        store = connect(f"{through}?retry=1&lease=2")
        journal = await store.open("s")
        await journal.append([STARTED])
        relay.speaking.clear()
        async with asyncio.timeout(60):  # Only so that a failure cannot hang the suite.
            errors = await asyncio.gather(
                journal.append([intent()]), store.sessions(), return_exceptions=True
            )
            await journal.close()
            await store.close()
        assert all(isinstance(error, StoreError) and "server is running" in str(error) for error in errors)
    await (await open_when_free(connect(postgres_url), "s")).close()
    assert await connect(postgres_url).entries("s") == [STARTED]


async def test_one_connection_that_goes_silent_is_replaced(postgres_server, postgres_url, connect):
    async with relayed(postgres_server, postgres_url) as (relay, through):
        store = connect(f"{through}?retry=4")
        await write(store, "s", STARTED)
        relay.at(b"wanted", "stall")
        async with asyncio.timeout(60):
            assert await store.entries("wanted") == []
        assert relay.tripped.is_set()
        await store.close()


@pytest.mark.parametrize("step", ["open", "append", "clean up"])
async def test_a_cancellation_ends_the_wait_for_a_silent_server(postgres_server, postgres_url, connect, step):
    async def run():
        journal = await store.open("s")
        try:
            await journal.append([STARTED])
            relay.speaking.clear()
            await (journal.append([intent()]) if step == "append" else asyncio.Future())
        finally:
            with suppress(StoreError):
                await journal.append([TurnEnded("cancelled")])
            await journal.close()

    async with relayed(postgres_server, postgres_url) as (relay, through):
        store = connect(f"{through}?retry=3600")
        await write(store, "warm", STARTED)
        if step == "open":
            relay.speaking.clear()
        task = asyncio.create_task(run())
        await relay.held_back.wait()
        task.cancel()
        await asyncio.wait([task], timeout=60)
        was_cancelled = task.cancelled()
        relay.speaking.set()
        assert was_cancelled
        await (await open_when_free(store, "s")).close()
        await store.close()


async def test_a_session_is_kept_when_the_server_restarts_itself(own_server, connect, spawn):
    """It does so when one of its processes is killed, as for lack of memory."""
    url = own_server.new_database()
    worker = spawn(url)
    assert worker("open", "s") == "ok"
    worker.pause()
    with psycopg.connect(url, autocommit=True) as witness:
        os.kill(query(url, HEARTBEATS)[0][0], signal.SIGKILL)
        with pytest.raises(psycopg.OperationalError):
            witness.execute("SELECT pg_sleep(20)")
    async with asyncio.timeout(20):
        while True:
            with suppress(StoreError):
                await connect(url).sessions()
                break
            await asyncio.sleep(0.05)
    with pytest.raises(SessionBusyError):
        await connect(url).open("s")
    worker.resume()
    assert worker("say", "s", "kept") == "ok"


async def test_a_worker_never_takes_a_session_from_itself(postgres_url, connect):
    store = connect(postgres_url)
    journal = await store.open("s")
    query(postgres_url, f"SELECT pg_terminate_backend(pid) FROM ({HEARTBEATS}) AS heartbeats")
    while query(postgres_url, HEARTBEATS):
        pass
    for call in (store.open, store.delete):
        with pytest.raises(SessionBusyError):
            await call("s")
    await journal.append([STARTED])
    await journal.close()


async def test_queries_leave_the_heartbeat_a_connection(postgres_url, connect):
    query(postgres_url, "CREATE ROLE limited LOGIN CONNECTION LIMIT 3")
    query(postgres_url, "CREATE SCHEMA turnbuckle AUTHORIZATION limited")
    store = connect(f"{postgres_url.replace('postgres@', 'limited@')}?retry=10")
    await store.sessions()
    while query(postgres_url, "SELECT count(*) < 3 FROM pg_stat_activity WHERE usename = 'limited'")[0][0]:
        await asyncio.gather(*(store.sessions() for _ in range(50)))
    await asyncio.gather(*(write(store, str(number), STARTED) for number in range(20)))
    assert len(await store.sessions()) == 20


async def test_a_migration_runs_once_and_a_newer_format_is_refused(postgres_url, connect, monkeypatch):
    await write(connect(postgres_url), "s", STARTED)
    with monkeypatch.context() as patch:
        step = ("ALTER TABLE sessions ADD COLUMN label text",)
        patch.setattr(_postgres_schema, "MIGRATIONS", [*_postgres_schema.MIGRATIONS, step])
        assert (
            await asyncio.gather(*(connect(postgres_url).entries("s") for _ in range(6))) == [[STARTED]] * 6
        )
    with pytest.raises(StoreError, match="has format 3.*Upgrade"):
        await connect(postgres_url).open("s")


async def test_a_schema_of_the_same_name_is_refused(postgres_url, connect):
    query(postgres_url, "CREATE SCHEMA turnbuckle; CREATE TABLE turnbuckle.store (a int)")
    with pytest.raises(StoreError, match="not a Turnbuckle store"):
        await connect(postgres_url).open("s")


async def test_a_user_needs_only_to_own_the_schema(postgres_url, connect):
    query(postgres_url, "CREATE ROLE modest LOGIN")
    store = connect(postgres_url.replace("postgres@", "modest@"))
    with pytest.raises(StoreError, match="create the schema 'turnbuckle'"):
        await store.open("s")
    query(postgres_url, "CREATE SCHEMA turnbuckle AUTHORIZATION modest")
    assert texts(await write(store, "s", said("hi"))) == ["hi"]


async def test_a_user_without_rights_to_the_schema_is_told_which_to_get(postgres_url, connect):
    query(postgres_url, "CREATE ROLE guest LOGIN; CREATE SCHEMA turnbuckle")
    store = connect(postgres_url.replace("postgres@", "guest@"))
    with pytest.raises(StoreError, match="permission denied for schema turnbuckle.*owner"):
        await store.open("s")
    await write(connect(postgres_url), "s", said("one"))
    with pytest.raises(StoreError, match="permission denied for schema turnbuckle.*USAGE"):
        await store.open("s")
    query(postgres_url, "GRANT USAGE ON SCHEMA turnbuckle TO guest")
    query(postgres_url, "GRANT SELECT ON ALL TABLES IN SCHEMA turnbuckle TO guest")
    assert await store.entries("s") == [said("one")]
    with pytest.raises(StoreError, match="permission denied for table.*INSERT, UPDATE and DELETE"):
        await store.open("s")
    query(postgres_url, "GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA turnbuckle TO guest")
    assert texts(await write(store, "s", said("two"))) == ["one", "two"]


async def test_a_database_that_cannot_hold_all_text_is_refused(postgres_server, postgres_url, connect):
    for encoding in ("latin1", "sql_ascii"):
        query(postgres_url, f"CREATE DATABASE {encoding} ENCODING '{encoding}' TEMPLATE template0")
    with pytest.raises(StoreError, match="encoding LATIN1.*UTF8"):
        await connect(postgres_server.url("latin1")).open("s")
    unchecked = connect(postgres_server.url("sql_ascii"))
    note = await unchecked.remember("n", "東京")
    assert await unchecked.search("n", "東京") == [note]


async def test_a_malformed_host_is_a_store_error(connect):
    with pytest.raises(StoreError, match="127..0.1.*Check the URL"):
        await connect("postgresql://127..0.1/db").sessions()


async def test_errors_hold_no_password(postgres_server, connect):
    missing = postgres_server.url("missing")
    for url in (missing.replace("@", ":hunter2@"), f"{missing}?password=hunter2"):
        store = connect(url)
        with pytest.raises(StoreError, match='database "missing" does not exist') as raised:
            await store.open("s")
        assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + repr(store)
