"""Cards, and answers by several people."""

import asyncio

import pytest

from tests.server.people import CALLERS
from tests.server.shop import Shop
from tests.server.support import APPROVE
from turnbuckle import tool
from turnbuckle.exceptions import SessionBusyError
from turnbuckle.gate import CallWaiting, Gate
from turnbuckle.policy import Budget, Policy, Review
from turnbuckle.server._service import Service
from turnbuckle.turn.journal import Intent

pytestmark = pytest.mark.slow

DENY = {"kind": "denied"}


async def ask(client, prompt="refund A", session_id="s", by="ann"):
    return (await client.turn(prompt, session_id, by=by))["pending"][0]


async def card(client, call, session_id="s", by="bo"):
    return await client.get("call", by=by, session_id=session_id, question_id=call["id"])


async def crash_inside_a_refund(client, store, session_id):
    """Leaves a journal that ends at the refund's intent, as a kill would."""
    await client.answer(await ask(client, "refund LOST", "whole"), session_id="whole", by="bo")
    entries = await store.entries("whole")
    await store.delete("whole")
    journal = await store.open(session_id)
    await journal.append(entries[: 1 + [type(each) for each in entries].index(Intent)])
    await journal.close()


async def test_a_review_needs_its_people_and_the_card_shows_votes_and_budget(serve_people, tmp_path):
    policy = Policy(
        reviews=[Review("payments.refund", roles=["lead", "finance"], approvers=2)],
        budgets=[Budget("payments.refund", sum="amount", limit=100, per="tenant")],
    )
    shop = Shop(store=tmp_path / "shop.db", policy=policy)
    client = await serve_people(shop.agent)
    first, second = await ask(client), await ask(client, "refund B", "t")

    assert "no such role" in (await card(client, first, by="di"))["cannot_answer"]
    for outsider in ("di", "lead"):
        assert "no such role" in (await client.answer(first, by=outsider, expect=422))["message"]
    for _ in range(2):
        assert (await client.answer(first, by="bo"))["status"] == "suspended"
    shown = await card(client, first, by="cy")
    assert [vote["by"] for vote in shown["call"]["votes"]] == ["bo"]
    assert (shown["title"], shown["status"], shown["cannot_answer"]) == ("refund A", "waiting", None)
    assert (await client.answer(first, by="cy"))["output"] == "Refunded A."
    assert (await card(client, first))["receipt"]["answered_by"] == ["bo", "cy"]

    [left] = (await client.get("calls", by="bo"))["calls"]
    assert left["question_id"] == second["id"]
    assert [(each["spent"], each["left"], each["amount"]) for each in left["budgets"]] == [("40", "60", "40")]
    assert [each["left"] for each in (await client.get("budgets", by="bo"))["budgets"]] == ["60"]
    assert (await client.get("policy", by="bo"))["policies"] == [
        {"agent": "shop", "policy": policy.to_dict()}
    ]


@pytest.mark.parametrize("servers", [1, 2])
async def test_the_loser_of_two_answers_is_told_who_was_first(serve_people, tmp_path, servers):
    shops = [Shop(store=tmp_path / "shop.db") for _ in range(servers)]
    clients = [await serve_people(shop.agent) for shop in shops]

    async def send(client, name, session_id, answers):
        body = {"session_id": session_id, "answers": answers, "wait": True}
        async with client.request("POST", "/v1/answers", name, json=body) as reply:
            return reply.status, await reply.json()

    for session_id in "abcd":
        call = await ask(clients[0], f"refund {session_id}", session_id)
        sides = [(clients[0], "bo", APPROVE), (clients[-1], "cy", DENY)][:: 1 if session_id < "c" else -1]
        replies = await asyncio.gather(*(send(to, by, session_id, {call["id"]: it}) for to, by, it in sides))
        (won, _), (lost, refusal) = sorted(replies, key=lambda reply: reply[0])
        winner = refusal["answered"]["answer"]["by"]
        assert (won, lost, refusal["message"].split()[0]) == (200, 422, winner)
        assert (await card(clients[0], call, session_id))["status"] == {"bo": "passed", "cy": "denied"}[
            winner
        ]
        assert sum(shop.done.count(session_id) for shop in shops) == (winner == "bo")


async def test_a_card_follows_its_call_while_it_runs_and_when_it_fails(serve_people, tmp_path):
    started, release = asyncio.Event(), asyncio.Event()

    @tool(effects=["payments.refund"], target="order_id")
    async def refund(order_id: str, amount: int) -> str:
        started.set()
        await release.wait()
        raise ConnectionError("The bank hung up.")

    client = await serve_people(Shop(store=tmp_path / "shop.db", tools=[refund]).agent)
    call = await ask(client)
    await client.answer(call, by="bo", wait=False)
    await started.wait()
    assert (await card(client, call))["status"] == "running"
    assert (await client.answer(call, by="cy", wait=False))["status"] == "running"
    assert (await client.answer(call, DENY, by="cy", expect=422))["answered"]["answer"]["by"] == "bo"
    release.set()
    await client.events()
    shown = await card(client, call)
    assert (shown["status"], shown["answered"]["answer"]["by"]) == ("in_doubt", "bo")
    assert "hung up" in shown["receipt"]["reason"]


async def test_a_card_follows_a_delegated_call_and_a_cancelled_one(people):
    call = await ask(people, "hand A")
    assert (await card(people, call))["status"] == "waiting"
    await people.answer(call, by="bo")
    shown = await card(people, call)
    assert (shown["status"], shown["receipt"]["agent"]) == ("passed", "billing")

    call = await ask(people, "refund B")
    await people.post("cancel", session_id="s")
    assert (await card(people, call))["status"] == "withdrawn"


async def test_an_edit_runs_and_an_invalid_one_is_not_recorded(people, shop):
    call = await ask(people)
    refusal = await people.answer(call, APPROVE | {"override_args": {"amount": "lots"}}, by="bo", expect=422)
    assert "not valid" in refusal["message"]
    await people.answer(call, APPROVE | {"override_args": {"order_id": "B", "amount": 5}}, by="bo")
    assert shop.done == ["B"]
    assert (await card(people, call))["receipt"]["args"] == {"order_id": "B", "amount": 5}


async def test_always_allow_lasts_until_it_is_revoked(people, shop):
    always = APPROVE | {"always": {"scope": "tenant"}}
    await people.answer(await ask(people, by="al"), always, by="al", expect=403)
    await people.answer((await people.get("session", session_id="s"))["pending"][0], always, by="bo")
    assert (await people.turn("refund A", "t", by="ann"))["status"] == "completed"
    [grant] = (await people.get("grants", by="cy", text="refund bo"))["grants"]
    await people.post("grants/revoke", by="cy", id=grant["id"])
    await people.post("grants/revoke", by="cy", id=grant["id"], expect=404)
    assert (await people.turn("refund A", "u", by="ann"))["status"] == "suspended"


async def test_a_gates_call_is_in_the_inbox_and_is_answered_there(people, shop):
    gate = Gate(Policy(), store=shop.agent.store, name="billing service")

    @gate.guard(effects=["payments.refund"], target="order_id")
    async def refund(order_id: str) -> str:
        return "paid"

    async with gate.session("s", principal=CALLERS["ann"].principal):
        with pytest.raises(CallWaiting):
            await refund("A")
        [waiting] = (await people.get("pending", by="bo"))["sessions"]
        [call] = waiting["calls"]
        await people.answer(call, by="bo")
        assert (await card(people, call))["status"] == "answered"
        assert await refund("A") == "paid"
    assert (await card(people, call))["status"] == "passed"


async def test_a_doubt_comes_first_and_its_report_shows_beside_the_receipt(people, shop):
    for number in range(3):
        await ask(people, f"refund {number}", f"waits {number}")
    await crash_inside_a_refund(people, shop.agent.store, "crashed")
    await people.turn("fail", "failed", by="ann")

    cards = await people.all_of("calls", "calls", by="bo", limit=2)
    assert [each["session_id"] for each in cards] == ["crashed", "waits 0", "waits 1", "waits 2"]
    rows = await people.all_of("attention", "sessions", by="bo", limit=2)
    assert [row["attention"][0] for row in rows] == ["in_doubt", "waiting", "waiting", "waiting", "failed"]
    assert "The model is down." in rows[-1]["reason"]

    await people.answer(cards[0]["call"], {"kind": "outcome", "value": "Paid."}, "crashed", by="cy")
    [row] = (await people.get("receipts/search", by="bo", status="unknown"))["receipts"]
    assert (row["report"]["status"], row["report"]["by"]) == ("passed", "cy")
    assert (await people.get("receipts", session_id="crashed"))["chains"][0]["reports"] == [row["report"]]


async def test_an_answer_that_comes_before_the_asking_turn_has_stopped_is_taken(serve, shop, monkeypatch):
    """As from a program that answers as soon as a webhook tells it of the question."""
    asked, answered = asyncio.Event(), asyncio.Event()
    run, launch = shop.agent.run, Service.launch

    async def slow_to_stop(*arguments, **options):
        await run(*arguments, **options)
        asked.set()
        await answered.wait()

    async def noting_refusals(*arguments, **options):
        try:
            await launch(*arguments, **options)
        except SessionBusyError:
            answered.set()
            raise

    monkeypatch.setattr(shop.agent, "run", slow_to_stop)
    monkeypatch.setattr(Service, "launch", noting_refusals)
    client = await serve(shop.agent)
    await client.turn("refund A", wait=False)
    await asked.wait()
    [card] = (await client.get("calls"))["calls"]
    assert (await client.answer(card["call"]))["output"] == "Refunded A."
