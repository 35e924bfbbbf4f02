"""Guards with counts that a request costs what it asks for, never what is stored."""

import asyncio
import sys
from contextlib import contextmanager
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.server.shop import Shop
from tests.store.samples import ENDED, question, receipted, started_by, write
from tests.store.test_rules import charge, grant
from turnbuckle.policy import Budget, Policy
from turnbuckle.store import Account, MemoryStore, SQLiteStore, open_store

pytestmark = pytest.mark.slow

LISTS = ("sessions", "attention", "calls", "pending", "receipts", "receipts/search")


class Watched(SQLiteStore):
    """Counts the journal entries that are read, and the sessions that are opened for writing."""

    read = opened = 0

    async def entries(self, session_id, *, start=0):
        self.read += len(found := await super().entries(session_id, start=start))
        return found

    async def open(self, session_id, **options):
        self.opened += 1
        return await super().open(session_id, **options)


@contextmanager
def our_calls():
    """On the event loop's thread."""
    calls = []
    sys.setprofile(lambda frame, event, _: "/turnbuckle/" in frame.f_code.co_filename and calls.append(event))
    try:
        yield calls
    finally:
        sys.setprofile(None)


async def copy_turns(store, source, target, times):
    entries, journal = await store.entries(source), await store.open(target)
    await journal.append(entries * times)
    await journal.close()


async def test_one_more_turn_costs_the_same_in_a_long_session(serve, tmp_path):
    store = Watched(tmp_path / "shop.db")
    client = await serve(Shop(store=store).agent)
    await client.turn("say hi", "model")

    async def converse(session_id, last_id):
        [call] = (await client.turn("refund A", session_id))["pending"]
        await client.get("call", session_id=session_id, question_id=call["id"])
        await client.answer(call, session_id=session_id)
        await client.get("session", session_id=session_id)
        return (await client.events(session_id, last_id))[-1].id

    costs = []
    for turns in (10, 1000):
        await copy_turns(store, "model", str(turns), turns)
        last_id, store.read = await converse(str(turns), None), 0
        with our_calls() as calls:
            await converse(str(turns), last_id)
        costs.append((len(calls), store.read))
    assert costs[1][0] < 1.3 * costs[0][0]
    assert costs[1][1] < 200  # of 4,000


async def test_a_page_costs_the_same_in_a_larger_store_and_takes_no_lease(serve, tmp_path):
    store = Watched(tmp_path / "shop.db")
    shop = Shop(store=store)
    client = await serve(shop.agent)
    await client.answer((await client.turn("refund A"))["pending"][0])
    await client.turn("refund B")
    elsewhere = asyncio.create_task(shop.agent.run("ship", session_id="running"))
    await shop.shipping.wait()

    costs = []
    for numbers in (range(20), range(20, 400)):
        await asyncio.gather(*(copy_turns(store, "s", str(number), 1) for number in numbers))
        store.opened = 0
        for _ in range(2):
            with our_calls() as calls:
                for path in LISTS:
                    assert (await client.get(path, limit=5))["more"]
                await client.get("session", session_id="running")
        costs.append(len(calls))
        assert store.opened == 0
    assert costs[1] < 1.2 * costs[0]
    shop.shipped.set()
    await elsewhere


@pytest.fixture(params=["memory", "sqlite", "postgres"])
async def store(request, tmp_path):
    if request.param == "memory":
        yield MemoryStore()
        return
    is_file = request.param == "sqlite"
    yield (made := open_store(tmp_path / "shop.db" if is_file else request.getfixturevalue("postgres_url")))
    await made.close()


@pytest.fixture
def queries(store, monkeypatch):
    """How many rows each statement that the store reads with gave."""
    seen = []

    def counting(real):
        def run(sql, *arguments):
            seen.append(len(rows := sql(*arguments).fetchall()))
            return SimpleNamespace(fetchall=lambda: rows)

        return lambda work: real(lambda sql: work(partial(run, sql)))

    for name in ("_read", "_scan"):
        monkeypatch.setattr(store, name, counting(getattr(store, name)))
    return seen


async def test_a_longer_page_takes_no_more_queries(serve, store, queries):
    start = started_by("ann", "acme", "shop")
    for name in map(str, range(30)):
        await write(store, name, start, receipted(name, status="unknown"), question(f"ask {name}"))
        for child, parent in ((f"{name}/a", name), (f"{name}/a/b", f"{name}/a")):
            entries = replace(start, caller=name), receipted(child, status="unknown"), ENDED
            await write(store, child, *entries, parent_id=parent)
    client = await serve(Shop(store=store).agent)

    for path in LISTS:
        counts = []
        for limit in (2, 25):
            queries.clear()
            assert (await client.get(path, limit=limit))["more"]
            counts.append(len(queries))
        assert 0 < counts[1] <= counts[0], path
    chains = (await client.get("receipts", limit=2))["chains"]
    assert [chain["session_id"] for chain in chains] == ["29", "29/a", "29/a/b", "28", "28/a", "28/a/b"]


async def test_a_page_of_accounts_or_grants_costs_the_same_among_more_of_them(serve, store, queries):
    policy = Policy(budgets=[Budget("payments.refund", limit=9, per="target", id="b")])
    client = await serve(Shop(store=store, policy=policy).agent)
    costs = []
    for numbers in (range(20), range(20, 300)):
        accounts = [charge(1, account=Account("b", "acme", f"order {n}")) for n in numbers]
        await write(store, "s", spend=[*accounts, *(grant(f"g{n}", targets=("order",)) for n in numbers)])
        for number in numbers[:2]:
            queries.clear()
            with our_calls() as calls:
                for path, text in product(("budgets", "grants"), ("", "refund order")):
                    assert (await client.get(path, text=text, limit=5))["more"]
                await client.post("grants/revoke", id=f"g{number}")
        costs.append((len(calls), len(queries), sum(queries)))
    assert costs[1][0] < 1.2 * costs[0][0]
    assert costs[1][1:] == costs[0][1:]
