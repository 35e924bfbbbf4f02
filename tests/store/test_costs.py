"""Guards with counts that work costs what is new, never what is stored."""

import asyncio
import sqlite3
import sys
import threading
from functools import partial

import pytest

from tests.store.postgres import query
from tests.store.samples import ENDED, STARTED, asked, intent, question, receipted, said, started_by, write
from tests.store.test_outbox import count
from tests.store.test_rules import charge, grant
from turnbuckle.store import ATTENTION, Account, Filter, _postgres_connection, _search

FILTERS = [
    Filter(),
    Filter(tenant="acme", agent="clerk"),
    Filter(text="kettle"),
    Filter(text="first"),
    Filter(target="first", tool="refund"),
    Filter(person="nobody"),
]


async def fill(store, names):
    def entries(name):
        start = [started_by("ann", "acme"), said(f"kettle {name}")]
        facts = {"targets": (name,), "args": {"item": "kettle"}}
        return [*start, receipted(name, **facts), question(f"ask {name}", **facts)]

    def rules(name):
        account = Account("refunds", "acme", f"kettle {name}")
        return [charge(1, account=account), grant(name, tenant="acme", targets=(account.scope,))]

    await asyncio.gather(*(write(store, name, *entries(name), spend=rules(name)) for name in names))


async def read_pages(store):
    for read in (store.list_sessions, store.list_waiting, store.list_receipts):
        for where in FILTERS:
            page = await read(where, limit=5)
            await read(where, limit=5, cursor=page.cursor)
    await store.list_sessions(Filter(attention=ATTENTION), limit=5)
    for read in (partial(store.list_accounts, "refunds", ""), store.list_grants):
        for where in ({}, {"tenant": "acme"}, {"tenant": "zenith"}, {"text": "kettle"}, {"text": "first"}):
            page = await read(**where, limit=5)
            await read(**where, limit=5, cursor=page.cursor)
    await store.read_journals({"first": 0, "1": 2})
    await store.descendants(["first", "1"])


@pytest.mark.slow
async def test_a_page_takes_no_more_steps_in_a_larger_sqlite_store(tmp_path, connect, monkeypatch):
    steps, real, taken = [], sqlite3.connect, []

    def counted(*arguments, **options):
        connection = real(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 50)
        return connection

    monkeypatch.setattr(sqlite3, "connect", counted)
    store = connect(tmp_path / "agent.db")
    for names in (["first", *map(str, range(100))], map(str, range(100, 1000))):
        await fill(store, names)
        await store.purge_indexes()
        await read_pages(store)
        steps.clear()
        await read_pages(store)
        taken.append(len(steps))
    assert 0 < taken[1] < 1.5 * taken[0]


@pytest.mark.slow
async def test_a_page_scans_no_table_in_postgres(postgres_url, connect, monkeypatch):
    monkeypatch.setattr(_search, "_WINDOW", 50)
    store, plans, real = connect(postgres_url), [], _postgres_connection.Connection.sql
    await fill(store, ["first", *map(str, range(20))])
    for table in ("session_list", "waiting_list", "receipt_list"):
        query(
            postgres_url,
            f"SET search_path = turnbuckle; INSERT INTO {table} SELECT n, 'old' || n, key, terms, data"
            f" FROM {table}, generate_series(1, 20000) AS n WHERE session_id = '0'; ANALYZE {table}",
        )

    for table in ("account_list", "grant_list"):
        query(
            postgres_url,
            f"SET search_path = turnbuckle; INSERT INTO {table}"
            " SELECT number - n, '', 'old' || n, terms, data"
            f" FROM (SELECT min(number) AS number FROM {table}) AS oldest, generate_series(1, 20000) AS n,"
            f" (SELECT terms, data FROM {table} WHERE terms @@ '7') AS model; ANALYZE {table}",
        )

    await write(store, "s", spend=[charge(1, account=Account("newer", scope=str(n))) for n in range(60)])

    def explained(connection, statement, values=(), **options):
        if "_list" in statement:
            plans.append(
                real(connection, f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}", values).fetchall()[0][0]
            )
        return real(connection, statement, values, **options)

    def rows_read(node):
        own = (node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"]
        return max([own, *map(rows_read, node.get("Plans", []))])

    monkeypatch.setattr(_postgres_connection.Connection, "sql", explained)
    await read_pages(store)
    assert 0 < max(rows_read(plan["Plan"]) for [plan] in plans) < 200


async def test_a_question_costs_the_same_however_many_wait(tmp_path, connect, statements):
    async def ask(number):
        calls = []
        sys.setprofile(lambda frame, *_: "turnbuckle/store" in frame.f_code.co_filename and calls.append(1))
        statements.clear()
        try:
            await journal.append([asked(f"c{number}", f"q{number}")])
        finally:
            sys.setprofile(None)
        return len(calls), sum(not line.startswith("--") for line in statements)

    journal = await connect(tmp_path / "agent.db").open("s")
    await journal.append([STARTED, *(question(f"x{n}", f"x{n}", asked_at=None) for n in range(10))])
    await ask(0)
    early = await ask(1)
    await journal.append([question(f"y{n}", f"y{n}", asked_at=None) for n in range(150)])
    late = await ask(2)
    assert late[0] < 1.2 * early[0]
    assert late[1] == early[1]
    await journal.close()


async def test_a_step_in_the_middle_of_a_turn_touches_no_list(tmp_path, connect, statements):
    journal = await connect(tmp_path / "agent.db").open("s")
    await journal.append([STARTED, said("Go")])
    statements.clear()
    await journal.append([said("x"), intent()])
    assert [line for line in statements if "_list" in line or "subscriptions" in line] == []
    await journal.append([ENDED])
    assert any("session_list" in line for line in statements)
    await journal.close()


async def test_an_empty_session_leaves_nothing_behind(address, connect):
    store = connect(address)
    for number in range(20):
        await (await store.open(f"witness {number}")).close()
    tables = ["sessions", "entries", "session_list", *["leases"] * address.startswith("postgres")]
    assert [count(address, table) for table in tables] == [0] * len(tables)


async def test_an_empty_session_writes_nothing_to_a_sqlite_store(tmp_path, connect):
    store = connect(tmp_path / "agent.db")
    await write(store, "s", STARTED)
    before = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    for number in range(20):
        await (await store.open(f"witness {number}")).close()
    assert {file.name: file.stat().st_size for file in tmp_path.iterdir()} == before


async def test_a_slow_read_holds_up_no_write(address, connect, monkeypatch):
    store, began, written = connect(address), threading.Event(), threading.Event()
    await write(store, "s", STARTED)
    real = store._search.rows

    def slow(*arguments):
        began.set()
        assert written.wait(30)
        return real(*arguments)

    monkeypatch.setattr(store._search, "rows", slow)
    reading = asyncio.create_task(store.list_sessions())
    await asyncio.to_thread(began.wait)
    await write(store, "s", ENDED)
    written.set()
    assert [session.status for session in (await reading).items] == ["completed"]
