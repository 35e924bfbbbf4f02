"""Starting, answering, resuming and cancelling turns over HTTP."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest
from fastapi import HTTPException

from tests.server.shop import Shop
from tests.server.support import APPROVE, status_is, until
from turnbuckle import Agent, ModelResponse, Policy, RunContext, sessions
from turnbuckle.messages import TextPart
from turnbuckle.models import ModelRequestParameters
from turnbuckle.models.function import FunctionModel
from turnbuckle.server import Limits

pytestmark = pytest.mark.slow


async def test_one_token_starts_a_refund_and_another_approves_it(client, shop):
    session = await client.turn("refund A-17", by="app")
    [call] = session["pending"]
    assert (session["status"], shop.done) == ("suspended", [])
    [waiting] = (await client.get("pending"))["sessions"]
    assert waiting == {"session_id": "s", "agent": "shop", "prompt": "refund A-17", "calls": [call]}

    assert (await client.answer(call, by="app", expect=403))["error"] == "missing_scope"
    assert (await client.answer(call, {**APPROVE, "by": "ops"}, by="lead", expect=422))[
        "error"
    ] == "invalid_request"
    session = await client.answer(call, by="lead")

    assert (session["status"], session["output"], shop.done) == ("completed", "Refunded A-17.", ["A-17"])
    assert session["usage"] == {"requests": 2, "input_tokens": 2000, "output_tokens": 200, "cost": "0.0070"}
    [chain] = (await client.get("receipts", session_id="s"))["chains"]
    assert chain["verification"]["ok"]
    assert [receipt["allowed_by"] for receipt in chain["receipts"]] == ["approval:lead"]
    assert (await client.get("pending"))["sessions"] == []


async def test_the_first_answer_stands_and_the_call_runs_once(client, shop):
    [call] = (await client.turn("refund A-17"))["pending"]
    body = {"session_id": "s", "answers": {call["id"]: APPROVE}, "wait": True}

    async def race():
        async with client.request("POST", "/v1/answers", json=body) as response:
            return response.status

    assert set(await asyncio.gather(*(race() for _ in range(8)))) - {409} == {200}
    assert (await client.answer(call))["status"] == "completed"
    assert "already has its answer" in (await client.answer(call, {"kind": "denied"}, expect=422))["message"]
    assert "Nothing" in (await client.answer({"id": "ask_0"}, expect=422))["message"]
    assert shop.done == ["A-17"]


async def test_a_turn_goes_on_when_its_last_call_is_answered(client, shop):
    first, second = (await client.turn("refund A B"))["pending"]
    session = await client.answer(first)
    assert (session["status"], session["pending"], shop.done) == ("suspended", [second], [])

    session = await client.answer(second, {"kind": "denied", "message": "Too late."})
    assert shop.done == ["A"]
    assert "Too late." in session["output"]


async def test_a_turn_is_on_record_when_the_reply_comes_and_a_second_is_refused(client, shop):
    assert (await client.turn("ship", wait=False))["status"] == "running"
    assert await shop.agent.store.entries("s")
    assert (await client.turn("say hi", expect=409))["error"] == "busy"
    assert [row["status"] for row in (await client.get("sessions"))["sessions"]] == ["running"]
    shop.shipped.set()
    assert (await client.events())[-1].data["output"] == "Shipped."


async def test_a_turn_that_another_writer_runs_is_busy_and_not_in_the_inbox(client, shop):
    elsewhere = asyncio.create_task(shop.agent.run("ship", session_id="s"))
    await shop.shipping.wait()
    assert (await client.get("session", session_id="s"))["status"] == "open"
    assert (await client.get("pending"))["sessions"] == []
    assert (await client.turn("say hi", expect=409))["error"] == "busy"
    assert (await client.post("cancel", session_id="s", expect=409))["error"] == "busy"
    shop.shipped.set()
    assert (await elsewhere).output == "Shipped."


async def test_cancelling_a_waiting_turn_withdraws_its_question(client, shop):
    [call] = (await client.turn("refund A-17"))["pending"]
    assert (await client.turn("say hi", expect=409))["error"] == "suspended"
    assert (await client.post("cancel", session_id="s"))["status"] == "cancelled"
    assert "no longer waits" in (await client.answer(call, expect=422))["message"]
    assert (await client.turn("say hi"))["output"] == "hi"
    assert (await client.post("cancel", session_id="s"))["status"] == "completed"
    assert shop.done == []


async def test_cancelling_a_running_call_leaves_an_unknown_receipt(client, shop):
    await client.turn("ship", wait=False)
    await shop.shipping.wait()
    assert (await client.post("cancel", session_id="s"))["status"] == "cancelled"
    [chain] = (await client.get("receipts"))["chains"]
    assert [receipt["status"] for receipt in chain["receipts"]] == ["unknown"]


async def test_a_turn_that_is_cancelled_before_the_server_sees_its_start_is_not_refused(
    client, shop, monkeypatch
):
    read, stalled = shop.agent.store.entries, asyncio.Event()

    async def stall_at_the_first_sight_of_the_turn(*arguments, **options):
        entries = await read(*arguments, **options)
        if entries and not stalled.is_set():
            stalled.set()
            await asyncio.Event().wait()
        return entries

    monkeypatch.setattr(shop.agent.store, "entries", stall_at_the_first_sight_of_the_turn)
    starting = asyncio.create_task(client.turn("ship"))
    await stalled.wait()
    await shop.shipping.wait()
    assert (await client.post("cancel", session_id="s"))["status"] == "cancelled"
    assert (await starting)["status"] == "cancelled"


async def test_a_failed_turn_says_why_and_can_be_resumed(client, shop, caplog):
    failed = await client.turn("fail")
    assert failed["status"] == "failed"
    assert "The model is down." in failed["error"]

    crashed = await client.turn("crash")
    assert "RuntimeError" in crashed["error"]
    assert "hunter2" not in crashed["error"]
    assert "RuntimeError" in caplog.text

    shop.agent.model = FunctionModel(lambda messages, info: "Back.")
    resumed = await client.post("resume", session_id="s", wait=True)
    assert (resumed["status"], resumed["output"], resumed["error"]) == ("completed", "Back.", None)


async def test_a_turn_that_cannot_start_is_refused_and_leaves_no_session(serve):
    client = await serve(
        Agent("openai:gpt-4o", name="a", runtime={"preferred_runtime": "nope", "fallback_allowed": False})
    )
    assert "nope" in (await client.turn("hi", wait=False, expect=422))["message"]
    await client.get("session", session_id="s", expect=404)


@pytest.mark.parametrize("session_id", ["a/b/../c", "..", "x?y#z&%2F+ é✓", "n" * 400])
async def test_any_printable_id_names_a_session(client, session_id):
    [call] = (await client.turn("refund A", session_id))["pending"]
    await client.answer(call, session_id=session_id)
    assert (await client.events(session_id))[-1].data["session_id"] == session_id
    assert (await client.get("receipts", session_id=session_id))["chains"][0]["session_id"] == session_id


async def test_a_handoff_is_listed_once_and_answered_through_its_caller(serve):
    shop = Shop(policy=Policy(receipt_key="k" * 32))
    client = await serve(shop.agent)
    await client.turn("hand A-17")
    [waiting] = (await client.get("pending"))["sessions"]
    [call] = waiting["calls"]
    assert (waiting["session_id"], call["path"]) == ("s", ["billing"])
    listed = await client.get("sessions", limit=1)
    assert ([row["session_id"] for row in listed["sessions"]], listed["more"]) == (["s"], False)

    [child] = (await client.get("sessions", parent_id="s"))["sessions"]
    assert (await client.answer(call, session_id=child["session_id"], expect=409))["error"] == "handoff"
    assert (await client.answer(call))["status"] == "completed"
    chains = (await client.get("receipts", session_id="s"))["chains"]
    assert [chain["session_id"] for chain in chains] == ["s", child["session_id"]]
    assert all(chain["verification"]["ok"] and chain["receipts"][0]["keyed"] for chain in chains)


async def test_an_altered_receipt_breaks_its_chain(client, tmp_path):
    await client.answer((await client.turn("refund A-17"))["pending"][0])
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
        database.execute(
            "UPDATE entries SET data = CAST(replace(data, 'approval:ops', 'approval:eve') AS BLOB)"
        )
    [chain] = (await client.get("receipts"))["chains"]
    assert (chain["verification"]["ok"], chain["verification"]["problem"]) == (False, "altered")


async def test_agents_are_chosen_by_name_and_then_by_session(serve, shop):
    client = await serve(shop.agent, Agent("test", name="other"), store=shop.agent.store)
    assert "shop, other" in (await client.turn("say hi", expect=422))["message"]
    assert "'shop'" in (await client.turn("say hi", agent="shp", expect=404))["message"]
    await client.turn("say hi", agent="shop")
    assert (await client.turn("say again"))["output"] == "again"

    stranger = Shop(name="stranger", store=shop.agent.store)
    [call] = (await stranger.agent.run("refund A", session_id="theirs")).pending
    assert (await client.get("pending"))["sessions"] == []
    assert (await client.answer({"id": call.id}, session_id="theirs", expect=409))["error"] == "other_agent"
    await stranger.agent.resume("theirs", {call.id: False})
    assert (await client.turn("say hi", "theirs", agent="shop", expect=409))["error"] == "other_agent"


async def test_the_inbox_is_oldest_first_and_says_when_it_is_cut(client):
    for name in "abc":
        await client.turn("refund A", name)
    inbox = await client.get("pending", limit=2)
    assert ([each["session_id"] for each in inbox["sessions"]], inbox["more"]) == (["a", "b"], True)


async def test_deps_are_made_for_each_request(serve, shop):
    async def deps(asked):
        if asked.session_id == "private":
            raise HTTPException(int(asked.request.query_params.get("status", 403)), "Not yours.")
        return f"{asked.caller} {asked.agent} {asked.session_id} {asked.request.url.path}"

    client = await serve(shop.agent, deps=deps)
    assert (await client.turn("whoami", by="app"))["output"] == "app shop s /v1/turns"
    assert (await client.turn("whoami", "private", expect=403))["message"] == "Not yours."
    hidden = await client.post("turns?status=404", prompt="whoami", session_id="private", expect=404)
    assert (hidden["error"], (await client.get("nothing", expect=404))["error"]) == ("refused", "no_route")


async def test_past_the_limit_a_turn_is_refused_and_an_answer_is_not_used_up(serve, shop):
    client = await serve(shop.agent, limits=Limits(turns=1))
    [call] = (await client.turn("refund A"))["pending"]
    await client.turn("ship", "busy", wait=False)
    assert (await client.turn("say hi", "third", expect=429))["error"] == "too_many_turns"
    await client.answer(call, expect=429)
    shop.shipped.set()
    await client.events("busy")
    assert (await client.answer(call))["status"] == "completed"


@pytest.mark.parametrize(("grace", "status"), [(60, "completed"), (0, "cancelled")])
async def test_shutdown_gives_a_running_tool_the_grace_period(serve, shop, grace, status):
    client = await serve(shop.agent, limits=Limits(grace_seconds=grace))
    await client.turn("ship", wait=False)
    await shop.shipping.wait()
    async with client.stream(follow="true") as events:
        stopping = asyncio.create_task(client.app.shutdown())
        assert (await client.send("GET", "/health", 503))["error"] == "shutting_down"
        await client.turn("say hi", "new", expect=503)
        shop.shipped.set()
        await stopping
        await until(events, status_is(status))
        assert [event async for event in events] == []


@pytest.mark.parametrize("waits_for", ["model", "tool"])
async def test_a_turn_that_a_shutdown_stopped_needs_attention_and_one_that_a_person_cancelled_does_not(
    serve, shop, waits_for
):
    async def slow(messages, info):
        shop.shipping.set()
        await shop.shipped.wait()
        return ModelResponse([TextPart("Shipped.")])

    if waits_for == "model":
        shop.agent = Shop(store=shop.agent.store, model=FunctionModel(slow)).agent
    client = await serve(shop.agent, limits=Limits(grace_seconds=0))
    for session_id in ("unwanted", "s"):
        shop.shipping.clear()
        await client.turn("ship", session_id, wait=False)
        await shop.shipping.wait()
    await client.post("cancel", session_id="unwanted")
    await client.app.shutdown()

    client = await serve(shop.agent)
    [row] = (await client.get("attention", attention="failed"))["sessions"]
    assert (row["session_id"], row["status"]) == ("s", "cancelled")
    assert row["reason"] == "The server was shut down before the turn ended."
    shop.shipped.set()
    assert (await client.post("resume", session_id="s", wait=True))["status"] == "completed"
    assert (await client.get("attention", attention="failed"))["sessions"] == []


async def test_the_runtime_table(client):
    table = {runtime["id"]: runtime for runtime in (await client.get("runtimes"))["runtimes"]}
    assert "native_hooks" in table["native"]["features"]
    assert table["native"]["matrix"]["runner"]["id"] == "native"
    assert "native_hooks" not in table["plugin-harness"]["features"]
    assert "command" in table["acp"]["problem"]


async def test_a_store_that_cannot_be_read_is_a_503(serve, tmp_path):
    (tmp_path / "broken.db").write_text("This is not a database. " * 100)
    client = await serve(Shop(store=tmp_path / "broken.db").agent)
    assert "broken.db" not in (await client.send("GET", "/health", 503, by=None))["message"]
    assert (await client.turn("say hi", expect=503))["error"] == "unavailable"
    assert (await client.get("pending", expect=503))["error"] == "unavailable"


async def test_a_repeated_answer_carries_on_only_a_turn_that_has_yet_to_act_on_it(client, shop):
    store = shop.agent.store
    [call] = (await client.turn("refund A"))["pending"]
    await sessions.answer(store, "s", {call["id"]: True})  # as if a server had died just after
    assert (await client.answer(call, by="lead"))["status"] == "completed"

    await client.turn("say hi")
    crashed = await store.open("crashed")
    await crashed.append((await store.entries("s"))[:-2])
    await crashed.close()
    assert (await client.answer(call, session_id="crashed", by="lead"))["status"] == "open"


async def test_an_approval_that_comes_too_late_is_refused(serve):
    shop = Shop(policy=Policy(approval_ttl=timedelta(microseconds=1)))
    client = await serve(shop.agent)
    [call] = (await shop.agent.run("refund A", session_id="s")).pending
    assert "too late" in (await client.answer({"id": call.id}, expect=422))["message"]
    assert (await client.answer({"id": call.id}, {"kind": "denied"}))["status"] == "completed"
    assert shop.done == []


async def test_people_who_answer_a_call_each_at_once_are_all_heard(client, shop):
    calls = (await client.turn("refund A B C D"))["pending"]
    names = ["ops", "lead"] * 2
    await asyncio.gather(*(client.answer(call, by=name) for call, name in zip(calls, names, strict=True)))
    [chain] = (await client.get("receipts", session_id="s"))["chains"]
    approvers = {receipt["args"]["order_id"]: receipt["allowed_by"] for receipt in chain["receipts"]}
    assert approvers == {order: f"approval:{name}" for order, name in zip("ABCD", names, strict=True)}
    assert sorted(shop.done) == list("ABCD")


async def test_a_failure_is_shown_past_a_refused_request_and_not_on_a_later_turn(client, shop):
    await client.turn("fail")
    await client.answer({"id": "ask_0"}, expect=422)
    assert (await client.get("session", session_id="s"))["error"] == "The model is down."
    await shop.agent.run("refund A", session_id="s")
    assert (await client.get("session", session_id="s"))["error"] is None


async def test_a_sessions_usage_counts_requests_outside_its_transcript(serve):
    async def consult(ctx: RunContext) -> str:
        return (await ctx.turn.ask_model(ctx.model, ctx.messages[:1], ModelRequestParameters())).text

    client = await serve(Agent("test", name="asker", tools=[consult]))
    assert (await client.turn("Go."))["usage"]["requests"] == 3


@pytest.mark.filterwarnings("ignore:.*cut off")
async def test_a_reply_says_whether_the_answer_was_cut_off(serve):
    answers = iter([ModelResponse([TextPart("The first ha")], finish_reason="length"), "All of it."])
    client = await serve(Agent(FunctionModel(lambda messages, info: next(answers)), name="writer"))
    assert [(await client.turn("Go."))["truncated"] for _ in range(2)] == [True, False]
