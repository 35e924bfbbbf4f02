"""Events, and their delivery."""

import asyncio
from datetime import timedelta

import pytest
from msgspec.structs import replace

from tests.store.postgres import query
from tests.store.samples import ENDED, STARTED, answered, asked, question, receipted, said, started_by, write
from tests.store.test_durable import tamper
from tests.store.test_sqlite import run
from turnbuckle.exceptions import UserError
from turnbuckle.store import GrantSpent, GrantUse, MemoryStore
from turnbuckle.turn.journal import CallClosed, TurnEnded

NOW = timedelta()


def count(address, table):
    if address.startswith("postgres"):
        return query(address, f"SELECT count(*) FROM turnbuckle.{table}")[0][0]
    return run(address, f"SELECT count(*) FROM {table}")[0][0]


async def drain(store, destination="hook"):
    events = []
    while claimed := await store.claim_deliveries(destination, limit=3):
        for delivery in claimed:
            assert await store.settle_delivery(delivery, "delivered")
            events.append(delivery.event)
    return events


async def test_each_thing_that_happens_is_one_event(store):
    await write(store, "before", STARTED, asked())
    await store.subscribe("hook")
    timed_out = receipted("s", tool_call_id="c9", status="failed", in_doubt=True)
    crashed = receipted("s", tool_call_id="c2", status="unknown", effects=("pay",))
    seen = []
    for batch in [
        [started_by("ann", "acme"), said("Refund it"), asked("c1", "q1")],
        [asked("c1", "q1")],
        [answered("q1")],
        [timed_out],
        [question("q2", "c2", kind="outcome_unknown"), crashed],
        [TurnEnded("failed", reason="Down.")],
    ]:
        await write(store, "s", *batch)
        seen += await drain(store)
    assert [(event.kind, event.subject) for event in seen] == [
        ("asked", "q1"),
        ("answered", "q1"),
        ("in_doubt", "c9"),
        ("in_doubt", "q2"),
        ("withdrawn", "q2"),
        ("ended", "t1"),
    ]
    assert {(e.session_id, e.agent, e.owner, e.tenant, e.title) for e in seen} == {
        ("s", "clerk", "ann", "acme", "Refund it")
    }
    assert (seen[0].question, seen[1].answer) == (asked().questions[0], answered().answer)
    assert (seen[2].receipt, seen[5].status, seen[5].reason) == (timed_out.receipt, "failed", "Down.")


async def test_what_is_not_news_makes_no_event(store):
    await store.subscribe("hook")
    with pytest.raises(GrantSpent):
        await write(store, "refused", STARTED, asked(), spend=[GrantUse("g", 0)])
    await write(store, "child", STARTED, asked(), ENDED, parent_id="top")
    await write(store, "gate", replace(STARTED, standalone=True), CallClosed("c1"), ENDED)
    await write(store, "deleted", STARTED, asked())
    await store.delete("deleted")
    assert await drain(store) == []


async def test_each_destination_has_its_own_terms_and_state(store):
    await store.subscribe("all")
    await store.subscribe("acme", ["ended"])
    await store.subscribe("acme", ["asked"], tenant="acme")
    await write(store, "a", started_by("ann", "acme"), asked())
    await write(store, "z", started_by("zoe", "zeta"), asked())
    await write(store, "a", ENDED)
    [event] = await drain(store, "acme")
    assert event in [delivery.event for delivery in await store.deliveries("all", status="pending")]
    assert len(await drain(store, "all")) == 4
    assert [await store.unsubscribe("all"), await store.unsubscribe("all")] == [True, False]
    assert (await store.subscriptions(), await store.deliveries("all")) == (["acme"], [])


async def test_a_delivery_is_retried_and_holds_up_only_its_own_subject(store):
    await store.subscribe("hook")
    await write(store, "s", STARTED, asked("c1", "q1"), answered("q1"))
    [lost] = await store.claim_deliveries("hook", hold=NOW)
    [again] = await store.claim_deliveries("hook")
    assert (again.event, again.event.kind, again.attempts) == (lost.event, "asked", 2)
    assert not await store.settle_delivery(lost, "delivered")
    assert await store.settle_delivery(again, "pending", note="503")
    [third] = await store.claim_deliveries("hook")
    assert third.note == "503"
    await write(store, "s", asked("c2", "q2"))
    [other] = await store.claim_deliveries("hook")
    assert await store.settle_delivery(other, "pending", retry_in=timedelta(hours=1))
    assert await store.settle_delivery(third, "delivered", note="message 7")
    [last] = await store.claim_deliveries("hook")
    assert await store.settle_delivery(last, "failed", note="410")
    assert await store.claim_deliveries("hook") == []
    history = await store.deliveries("hook", session_id="s", subject="q1")
    assert [(d.event.kind, d.status, d.note) for d in history] == [
        ("answered", "failed", "410"),
        ("asked", "delivered", "message 7"),
    ]


async def test_workers_share_the_deliveries_of_another_process(address, connect):
    await connect(address).subscribe("hook")
    await write(connect(address), "s", STARTED, *(asked(f"c{n}", f"q{n}") for n in range(40)))
    shares = await asyncio.gather(*(drain(connect(address)) for _ in range(4)))
    assert sorted(event.subject for share in shares for event in share) == sorted(f"q{n}" for n in range(40))


async def test_the_outbox_does_not_grow_when_nobody_reads_it(address, connect):
    store = connect(address)
    await write(store, "s", STARTED, ENDED)
    assert count(address, "deliveries") == 0
    await store.subscribe("forgotten", keep=timedelta(microseconds=1))
    for _ in range(30):
        await write(store, "s", STARTED, ENDED)
    assert count(address, "deliveries") <= 1
    assert await store.claim_deliveries("forgotten") == []


async def test_a_damaged_event_holds_up_no_other(address, connect):
    store = connect(address)
    await store.subscribe("hook")
    for name in "ab":
        await write(store, name, STARTED, ENDED)
    tamper(address, "UPDATE deliveries SET data = '{]' WHERE session_id = 'a'")
    assert [event.session_id for event in await drain(store)] == ["b"]


async def test_a_mistake_in_a_subscription_is_named():
    with pytest.raises(UserError, match="Did you mean 'asked'"):
        await MemoryStore().subscribe("hook", ["ask"])
    with pytest.raises(UserError, match="timedelta of zero or more, not 7"):
        await MemoryStore().subscribe("hook", keep=7)
