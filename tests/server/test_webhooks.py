"""Webhooks, checked by the Standard Webhooks project's own verifier."""

import asyncio
import base64
import itertools
import json

import pytest

from tests.server.people import CALLERS
from tests.server.receiver import SECRET
from tests.server.shop import Shop
from tests.server.support import SHOP, command
from turnbuckle import UserError
from turnbuckle.notify import Notifier, Webhook
from turnbuckle.store import MemoryStore
from turnbuckle.temporal import TemporalWorker

slow = pytest.mark.slow


async def eventually(check):
    while not await check():
        await asyncio.sleep(0.02)


@slow
async def test_a_call_is_followed_from_its_question_to_the_end_of_its_turn(serve_people, shop, receiver):
    old = "whsec_" + base64.b64encode(b"the key that is being replaced").decode()
    webhook = Webhook(receiver.url, [SECRET, old], tenant="acme", console_url="https://agents.example/ops/")
    client = await serve_people(shop.agent, notify=[webhook])
    await client.turn("refund THEIRS", "t", by="zed")
    arguments = json.dumps({"text": "<b>hi</b> password=hunter2"})
    [call] = (await client.turn(f"note {arguments}", "a/b", by="ann"))["pending"]

    _, asked = await receiver.next_event()
    question = asked["data"]["question"]
    assert (asked["type"], question["id"], question["requester"]["id"]) == ("call.asked", call["id"], "ann")
    assert question["args"]["text"].startswith("<b>hi</b>")
    assert "hunter2" not in str(asked)
    assert asked["data"]["url"] == "https://agents.example/ops/#sessions/a%2Fb"

    await client.answer({"id": question["id"]}, session_id="a/b", by="bo")
    later = {event["type"]: event["data"] for _, event in [await receiver.next_event(old) for _ in range(2)]}
    assert (later["call.answered"]["answer"]["by"], later["turn.ended"]["status"]) == ("bo", "completed")


@slow
async def test_a_refusal_or_redirect_is_tried_again_and_gone_ends_the_subscription(shop, receiver):
    receiver.refusals = [307, 500]
    store = shop.agent.store
    async with Notifier(store, [Webhook(receiver.url, SECRET, events=["asked"])]):
        await shop.agent.run("refund A")
        attempts = [await receiver.requests.get() for _ in range(3)]
        assert len({(request.path, request.headers["webhook-id"], body) for request, body in attempts}) == 1

        receiver.refusals = [410]
        await shop.agent.run("refund B")

        async def unsubscribed():
            return not await store.subscriptions()

        await eventually(unsubscribed)


@slow
async def test_after_a_kill_nothing_is_lost_and_the_doubt_is_told_unasked(tmp_path, receiver):
    (tmp_path / "hooks.py").write_text(
        f"from turnbuckle.notify import Webhook\nto = [Webhook({receiver.url!r}, {SECRET!r})]"
    )
    (tmp_path / "dying.py").write_text(
        "import os, signal\nfrom turnbuckle import tool\n"
        f"import runpy\nShop = runpy.run_path({SHOP.rpartition(':')[0]!r})['Shop']\n"
        "@tool(effects=['payments.refund'])\n"
        "def refund(order_id: str, amount: int):\n    os.kill(os.getpid(), signal.SIGKILL)\n"
        "agent = Shop(tools=[refund]).agent\n"
    )
    arguments = ("dying.py:agent", "--store", "shop.db", "--notify", "hooks.py:to")
    receiver.refusals = list(itertools.repeat(503, 100))
    async with command(tmp_path, *arguments) as client:
        [call] = (await client.turn("refund A"))["pending"]
        refused_id, _ = await receiver.next_event()
        while b"Attempt 1" not in await client.process.stderr.readline():
            pass
        with pytest.raises(Exception, match=r"disconnected|reset"):
            await client.answer(call, by="lead")
        assert await client.process.wait() == -9

    receiver.refusals, receiver.requests, seen = [], asyncio.Queue(), {}
    async with command(tmp_path, *arguments):
        while len(seen) < 3:
            id, event = await receiver.next_event()
            seen[event["type"]] = id, event["data"]
    assert [kind for kind in seen if kind != "call.in_doubt"] == ["call.asked", "call.answered"]
    assert seen["call.asked"][0] == refused_id
    assert seen["call.in_doubt"][1]["question"]["kind"] == "outcome_unknown"


@slow
async def test_a_worker_notifies_with_no_server_and_shares_the_work(postgres_url, temporal, receiver):
    shops, hooks = [Shop(store=postgres_url) for _ in range(2)], [Webhook(receiver.url, SECRET, name="hook")]
    store = shops[0].agent.store
    async with (
        TemporalWorker(temporal, [shops[0].agent], notify=hooks),
        Notifier(shops[1].agent.store, hooks),
    ):
        await temporal.submit("shop", "refund A B C D E F", principal=CALLERS["ann"].principal)
        events = [(await receiver.next_event())[1]["data"] for _ in range(6)]

        async def all_delivered():
            return len(await store.deliveries("hook", status="delivered")) == 6

        await eventually(all_delivered)
    assert sorted(each["question"]["targets"][0] for each in events) == list("ABCDEF")
    assert receiver.requests.empty()
    for shop in shops:
        await shop.agent.store.close()


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: Webhook("hooks.example/x", SECRET), "begins with https://"),
        (lambda: Webhook("https://hooks.example", "whsec_c2hvcnQ="), "at least 24 bytes"),
        (lambda: Webhook("https://hooks.example", None), "at least 24 bytes"),
        (lambda: Webhook("https://hooks.example", SECRET, events=["asekd"]), "Did you mean 'asked'"),
        (lambda: Notifier(MemoryStore(), [Webhook("https://hooks.example", SECRET)] * 2), "one name"),
        (lambda: Notifier(MemoryStore(), ["https://hooks.example"]), "is a Webhook"),
    ],
)
def test_wrong_settings_are_refused(make, problem):
    with pytest.raises(UserError, match=problem):
        make()
