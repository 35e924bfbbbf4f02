"""Faults that lie between the wire, the loop and the store, each followed through a whole turn."""

import asyncio

import pytest

from tests.llm.support import ANTHROPIC, VLLM, delta, sse, whole
from turnbuckle import Agent, Grant, Policy, UsageLimits, sessions, tool
from turnbuckle.capabilities import Hooks
from turnbuckle.exceptions import ModelHTTPError, StoreError, UnexpectedModelBehavior, UsageLimitExceeded
from turnbuckle.messages import ModelRequest, UserPromptPart
from turnbuckle.testing import Call, Reply


async def test_cut_off_calls_end_the_turn_and_the_journal_keeps_their_text(api):
    ran, cut = [], '{"bins":["A1","A2"'

    def clear(bins: list[str]) -> None:
        ran.append(bins)

    api.respond(lambda request: Reply(calls=[Call("clear", cut)], finish="length"))
    agent = Agent(VLLM, tools=[clear], retries=2)
    with pytest.raises(UnexpectedModelBehavior):
        await agent.run("Clear them.", session_id="s")

    assert (ran, len(api.requests)) == ([], 3)
    assert "cut off" in api.requests[1].tool_results[0]
    messages = (await sessions.read(agent.store, "s")).messages
    assert [part.args for each in messages for part in each.parts if part.part_kind == "tool-call"] == [
        cut
    ] * 3


async def test_an_error_inside_a_stream_stores_no_answer(api):
    api.add(sse(delta(content="The sh"), {"error": {"code": 503, "message": "busy"}}, "[DONE]"))
    agent = Agent(VLLM, model_settings={"max_retries": 0})
    with pytest.raises(ModelHTTPError):
        await agent.run("Count.", session_id="s")

    session = await sessions.read(agent.store, "s")
    assert (session.status, [message.kind for message in session.messages]) == ("failed", ["request"])


async def test_a_turn_that_pauses_for_ever_meets_the_request_limit(api):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    api.respond(lambda request: whole({"content": [search], "stop_reason": "pause_turn"}))
    with pytest.raises(UsageLimitExceeded):
        await Agent(ANTHROPIC).run("Count.", usage_limits=UsageLimits(request_limit=3))
    assert len(api.requests) == 3


async def test_results_that_end_out_of_order_lead_a_hooks_note_in_call_order(api):
    b_ended, hooks = asyncio.Event(), Hooks()

    async def a() -> None:
        await b_ended.wait()

    async def b() -> None:
        b_ended.set()

    @hooks.on.before_model_request
    def note(ctx, request_context):
        request_context.messages = [*request_context.messages, ModelRequest([UserPromptPart("A note.")])]
        return request_context

    api.add(Reply(calls=[Call("a", id="a"), Call("b", id="b")]), "done")
    await Agent(ANTHROPIC, tools=[a, b], capabilities=[hooks]).run("Go.")
    blocks = api.requests[1].body["messages"][-1]["content"]
    assert [block.get("tool_use_id") or block["text"] for block in blocks] == ["a", "b", "A note."]


async def test_a_tool_that_outlives_its_lease_is_not_run_again(tmp_path):
    shipped, began, may_end = [], asyncio.Event(), asyncio.Event()

    @tool(effects=["orders.ship"])
    async def ship() -> None:
        shipped.append(7)
        began.set()
        await may_end.wait()

    agent = Agent("test", tools=[ship], policy=Policy(grants=[Grant("orders.ship")]), store=tmp_path / "a.db")
    first = asyncio.create_task(agent.run("Ship it.", session_id="s"))
    await began.wait()
    (tmp_path / "a.db-lock").unlink()
    taken_over = await agent.resume("s")
    may_end.set()
    with pytest.raises(StoreError):
        await first
    assert ([call.kind for call in taken_over.pending], shipped) == (["outcome_unknown"], [7])
