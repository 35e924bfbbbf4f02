"""Requests that are sent twice, and requests that meet in one session."""

import asyncio

import pytest

from tests.server.shop import Shop
from turnbuckle import audit
from turnbuckle.policy import Grant, Policy, Review
from turnbuckle.temporal import TemporalWorker

pytestmark = pytest.mark.slow


def paying(folder):
    return Shop(store=folder / "shop.db", policy=Policy(grants=[Grant("payments.refund")]))


async def send(client, key, prompt="refund A", expect=200, by="ops", **more):
    body = {"prompt": prompt, "wait": True, **more}
    return await client.send("POST", "/v1/turns", expect, by=by, headers={"Idempotency-Key": key}, json=body)


async def test_a_key_runs_once_at_once_later_and_after_a_restart(serve, tmp_path):
    shop, restarted = paying(tmp_path), paying(tmp_path)
    client = await serve(shop.agent)
    replies = await asyncio.gather(*(send(client, "k") for _ in range(5)))
    await client.turn("say something else", replies[0]["session_id"])
    replies += [await send(client, "k"), await send(await serve(restarted.agent), "k")]
    assert replies == [replies[0]] * 7
    assert (replies[0]["output"], shop.done + restarted.done) == ("Refunded A.", ["A"])


async def test_a_repeat_at_another_server_waits_for_the_first(serve, tmp_path):
    shop, other = paying(tmp_path), paying(tmp_path)
    await send(await serve(shop.agent), "k", "ship", wait=False)
    await shop.shipping.wait()
    second = await serve(other.agent)
    assert (await send(second, "k", "ship", wait=False))["status"] == "open"
    repeat = asyncio.create_task(send(second, "k", "ship"))
    shop.shipped.set()
    assert ((await repeat)["output"], shop.done + other.done) == ("Shipped.", ["shipment"])


async def test_a_key_is_its_callers_own_and_for_one_request(serve, tmp_path):
    shop = paying(tmp_path)
    client = await serve(shop.agent)
    first = await send(client, "k")
    assert (await send(client, "k", "refund B", 422))["error"] == "key_reused"
    assert (await send(client, "k", by="app"))["session_id"] != first["session_id"]
    await audit.erase(shop.agent.store, first["session_id"])
    await send(client, "k", expect=410)
    assert shop.done == ["A", "A"]


async def test_a_request_that_was_refused_can_be_sent_again_with_its_key(client, shop):
    await client.turn("ship", wait=False)
    await send(client, "k", "say hello", 409, session_id="s")
    shop.shipped.set()
    await client.events()
    assert (await send(client, "k", "say hello", session_id="s"))["output"] == "hello"


async def test_each_client_that_waits_gets_its_own_turn(serve, tmp_path):
    clients = [await serve(paying(tmp_path).agent) for _ in range(2)]

    async def say(client, word):
        while True:
            body = {"prompt": f"say {word}", "session_id": "s", "wait": True}
            async with client.request("POST", "/v1/turns", json=body) as reply:
                if reply.status != 409:
                    session = await reply.json()
                    return session["status"], session["output"]

    words = [f"word{number}" for number in range(12)]
    said = await asyncio.gather(*(say(clients[number % 2], word) for number, word in enumerate(words)))
    assert said == [("completed", word) for word in words]


async def test_on_temporal_a_key_runs_once_and_the_turn_has_its_principal(
    serve_people, postgres_url, temporal
):
    shop = Shop(store=postgres_url, policy=Policy(reviews=[Review("payments.refund", roles=["lead"])]))
    clients = [await serve_people(shop.agent, temporal=temporal) for _ in range(2)]
    queued = [await send(client, "k", by="ann", wait=False) for client in (*clients, clients[0])]
    [session_id] = {each["session_id"] for each in queued}
    await clients[0].get("session", by="al", session_id=session_id, expect=404)
    async with TemporalWorker(temporal, [shop.agent]):
        [call] = (await send(clients[1], "k", by="ann"))["pending"]
        assert call["requester"] == {"id": "ann", "tenant": "acme"}
        await clients[0].events(session_id)
        await clients[0].answer(call, session_id=session_id, by="cy", expect=422)
        await clients[0].answer(call, session_id=session_id, by="bo")
        assert (await send(clients[1], "k", by="ann"))["output"] == "Refunded A."
    assert shop.done == ["A"]
    await shop.agent.store.close()
