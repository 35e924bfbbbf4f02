"""Leases, restarts and lost connections, on a real server."""

import asyncio
import traceback

import pytest

from tests.store.postgres import PostgresServer, query
from tests.store.relay import relayed
from tests.store.samples import LATE, STARTED, intent, said, texts, write
from turnbuckle.exceptions import SessionBusyError, StoreError
from turnbuckle.store import _postgres_schema
from turnbuckle.turn.journal import GrantUse

pytestmark = pytest.mark.slow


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
        await journal.append([STARTED])
        relay.at(marker, "stall")
        append = asyncio.create_task(journal.append([said("payload")], grant))
        await relay.tripped.wait()
        await other.record_late("s", LATE)
        await write(other, "t", intent(), spend=grant)
        await append
        await journal.close()
        await stalled.close()
    assert await other.entries("s") in ([STARTED, LATE, said("payload")], [STARTED, said("payload"), LATE])


@pytest.mark.parametrize("fault", ["lose request", "lose reply"])
async def test_a_commit_in_doubt_happens_once(postgres_server, postgres_url, connect, fault):
    async with relayed(postgres_server, postgres_url) as (relay, through):
        store = connect(through)
        await write(store, "warm")

        async def despite_the_fault(call):
            relay.at(b"COMMIT", fault)
            result = await call
            assert relay.tripped.is_set()
            return result

        journal = await despite_the_fault(store.open("s"))
        await despite_the_fault(journal.append([said("once")], [GrantUse("g", 9)]))
        await despite_the_fault(journal.append([], [GrantUse("g", 9)]))
        await despite_the_fault(store.record_late("s", LATE))
        await despite_the_fault(journal.close())
        assert texts(journal.state) == ["once"]
        assert await store.entries("s") == [said("once"), LATE]
        assert await despite_the_fault(store.delete("s")) is True
        await store.close()
    assert query(postgres_url, "SELECT uses FROM turnbuckle.grant_uses") == [(2,)]
    assert query(postgres_url, "SELECT * FROM turnbuckle.leases") == []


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


async def test_a_migration_runs_once_and_a_newer_format_is_refused(postgres_url, connect, monkeypatch):
    await write(connect(postgres_url), "s", STARTED)
    with monkeypatch.context() as patch:
        step = ("ALTER TABLE sessions ADD COLUMN label text",)
        patch.setattr(_postgres_schema, "MIGRATIONS", [*_postgres_schema.MIGRATIONS, step])
        assert (
            await asyncio.gather(*(connect(postgres_url).entries("s") for _ in range(6))) == [[STARTED]] * 6
        )
    with pytest.raises(StoreError, match="has format 2.*Upgrade"):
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


async def test_errors_hold_no_password(postgres_server, connect):
    missing = postgres_server.url("missing")
    for url in (missing.replace("@", ":hunter2@"), f"{missing}?password=hunter2"):
        store = connect(url)
        with pytest.raises(StoreError, match='database "missing" does not exist') as raised:
            await store.open("s")
        assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + repr(store)
