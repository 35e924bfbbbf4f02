"""The same API, with turns on a real Temporal server and a journal in PostgreSQL."""

import asyncio
import socket

import pytest

from tests.server.shop import Shop
from tests.server.support import SHOP, command, status_is, until
from turnbuckle.temporal import TemporalClient, TemporalWorker

pytestmark = pytest.mark.slow


@pytest.fixture
async def shop(postgres_url):
    shop = Shop(store=postgres_url)
    yield shop
    await shop.agent.store.close()


@pytest.fixture
async def client(serve, shop, temporal):
    """The server's agent has no tools, so only a worker can have run one."""
    return await serve(Shop(store=shop.agent.store, tools=[]).agent, temporal=temporal)


async def test_the_command_submits_a_refund_and_a_worker_runs_it(
    tmp_path, shop, postgres_url, temporal, temporal_server
):
    options = (
        "--store",
        postgres_url,
        "--temporal",
        temporal_server.address,
        "--task-queue",
        temporal.task_queue,
    )
    async with command(tmp_path, SHOP, *options) as client:
        assert (await client.turn("refund A-17", wait=False))["status"] == "running"  # with no worker yet
        async with TemporalWorker(temporal, [shop.agent]), client.stream(follow="true") as events:
            [call] = (await until(events, status_is("suspended")))[-1].data["pending"]
            assert (await client.turn("say hi", expect=409))["error"] == "suspended"
            assert (await client.answer(call, by="lead"))["output"] == "Refunded A-17."
            seen = await until(events, status_is("completed"))
    assert shop.done == ["A-17"]
    assert [e.data["receipt"]["allowed_by"] for e in seen if "receipt" in e.data] == ["approval:lead"]


async def test_running_and_waiting_turns_are_cancelled(client, shop, temporal):
    async with TemporalWorker(temporal, [shop.agent]):
        await client.turn("ship", wait=False)
        await shop.shipping.wait()
        assert (await client.post("cancel", session_id="s"))["status"] == "cancelled"
        assert (await client.turn("refund A"))["status"] == "suspended"
        assert (await client.post("cancel", session_id="s"))["status"] == "cancelled"
        assert (await client.turn("say hi"))["output"] == "hi"
        assert "The model is down." in (await client.turn("fail"))["error"]
    assert shop.done == []


async def test_a_turn_outlives_the_server_and_one_begun_elsewhere_is_carried_on(
    client, serve, shop, temporal
):
    [call] = (await shop.agent.run("refund A", session_id="elsewhere")).pending
    async with TemporalWorker(temporal, [shop.agent]):
        assert (await client.answer({"id": call.id}, session_id="elsewhere"))["output"] == "Refunded A."
        await client.turn("ship", wait=False)
        await shop.shipping.wait()
        await client.app.shutdown()
        other = await serve(shop.agent, temporal=temporal)
        async with other.stream() as events:
            await until(events, status_is("open"))
            shop.shipped.set()
            assert [event async for event in events][-1].data["output"] == "Shipped."


async def test_with_temporal_out_of_reach_a_turn_is_refused(serve, shop):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = await serve(shop.agent, temporal=f"127.0.0.1:{closed.getsockname()[1]}")
        assert "Cannot reach Temporal" in (await client.turn("say hi", expect=503))["message"]
    await client.get("session", session_id="s", expect=404)


async def test_an_answer_is_confirmed_only_once_temporal_has_it(serve, shop, temporal):
    [call] = (await shop.agent.run("refund A", session_id="s")).pending
    lost = await TemporalClient.connect(temporal.temporal.service_client.config.target_host, namespace="none")
    await (await serve(shop.agent, temporal=lost)).answer({"id": call.id}, wait=False, expect=503)
    client = await serve(shop.agent, temporal=temporal)
    await client.answer({"id": call.id}, wait=False)
    await client.app.shutdown()
    async with TemporalWorker(temporal, [shop.agent]):
        assert (await temporal.wait("s")).output == "Refunded A."


async def test_a_waiting_turn_is_woken_though_the_server_stops_before_any_worker_hears(
    client, shop, temporal, monkeypatch
):
    monkeypatch.setattr("turnbuckle.temporal._reports._SOONEST_LOOK", 600)
    async with TemporalWorker(temporal, [shop.agent]):
        [call] = (await client.turn("refund A"))["pending"]
    await client.answer(call, wait=False)
    await client.app.shutdown()
    async with TemporalWorker(temporal, [shop.agent]), asyncio.timeout(20):
        while (outcome := await temporal.wait("s")).status == "suspended":
            await asyncio.sleep(0.05)
    assert outcome.output == "Refunded A."


async def test_a_question_that_temporal_has_not_heard_of_can_be_answered(client, shop, temporal):
    """As when a worker dies inside a call, and a notifier asks about it before another worker comes."""
    async with TemporalWorker(temporal, [shop.agent]):
        [call] = (await client.turn("refund A"))["pending"]
    assert (await client.post("resume", session_id="s"))["status"] == "running"  # with no worker to say more
    await client.answer(call, wait=False)
    async with TemporalWorker(temporal, [shop.agent]), client.stream(follow="true") as events:
        await until(events, status_is("completed"))
    assert shop.done == ["A"]
