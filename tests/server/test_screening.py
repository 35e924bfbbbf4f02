"""An end user cannot read, on any route, the words that the agent's hooks kept from them."""

import pytest
from msgspec.structs import replace

from tests.server.test_tenants import requests_for, samples
from tests.store.samples import ENDED, started_by, write
from turnbuckle import Agent, ModelRetry, RunContext, tool
from turnbuckle.capabilities import Guardrails
from turnbuckle.messages import (
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)
from turnbuckle.models.function import FunctionModel
from turnbuckle.turn.journal import MessageAdded

pytestmark = pytest.mark.slow

HIDDEN = "lead@shop.example"
REFUND = ToolCallPart("refund", {"order_id": "A-17"})


@tool(effects=["payments.refund"])
def refund(order_id: str) -> str:
    return "Refunded."


def saying(*responses):
    left = list(responses)
    return FunctionModel(lambda messages, info: ModelResponse(left.pop(0)))


async def routes_that_show(client, name, session_id, question_id="none"):
    found = set()
    document = await client.send("GET", "/openapi.json")
    for method, path, options in requests_for(document, samples(session_id, question_id, "none")):
        if method == "get":
            async with client.request(method, path, name, **options) as reply:
                found |= {path} if HIDDEN in await reply.text() else set()
    return found


async def entries_for(client, name):
    async with client.stream(by=name) as events:
        return [event.data async for event in events if event.kind == "entry"]


def refuse_addresses(output: str) -> str:
    if HIDDEN in output:
        raise ModelRetry(f"Leave out {HIDDEN}.")
    return output


@pytest.mark.parametrize("screen", ["mask", "block", "validator"])
async def test_what_was_masked_blocked_or_refused_is_for_staff_alone(serve_people, tmp_path, screen):
    responses = [[TextPart(f"Ask {HIDDEN}.")], [TextPart("Ask a lead.")], [REFUND]]
    if screen != "validator":
        responses[1:] = [[ThinkingPart(HIDDEN), TextPart(f"I will tell {HIDDEN}."), REFUND]]
    rules = {"mask": [Guardrails(mask="email")], "block": [Guardrails(block_output=HIDDEN)], "validator": []}
    agent = Agent(
        saying(*responses), name="shop", tools=[refund], capabilities=rules[screen], store=tmp_path / "s.db"
    )
    if screen == "validator":
        agent.output_validator(refuse_addresses)
    client = await serve_people(agent)
    first = await client.turn("Who can help?", by="ann")
    [call] = (await client.turn("Refund A-17", by="ann"))["pending"]

    assert first["output"] == {"mask": "Ask [email].", "block": None, "validator": "Ask a lead."}[screen]
    assert await routes_that_show(client, "ann", "s", call["id"]) == set()
    for name in ("bo", "auditor"):
        assert await routes_that_show(client, name, "s", call["id"]) == {"/v1/events", "/v1/call/context"}
    [ended] = [entry for entry in await entries_for(client, "ann") if entry["entry"] == "turn_ended"]
    assert ended.get("output") == first["output"]

    elsewhere = await serve_people(Agent("test", name="other", store=agent.store))
    assert await routes_that_show(elsewhere, "ann", "s", call["id"]) == set()


async def test_a_structured_output_is_masked_on_every_route(serve_people, tmp_path):
    model = saying(*([ToolCallPart("final_result", {"response": value})] for value in (HIDDEN, [HIDDEN])))
    rules = [Guardrails(mask="email")]
    agent = Agent(model, name="shop", output_type=list[str], capabilities=rules, store=tmp_path / "s.db")
    client = await serve_people(agent)
    assert (await client.turn("Who can help?", by="ann"))["output"] == ["[email]"]
    assert await routes_that_show(client, "ann", "s") == set()


async def test_a_delegates_words_reach_an_end_user_only_through_its_caller(serve_people, tmp_path):
    billing = Agent(saying([TextPart(f"Ask {HIDDEN}.")]), name="billing")
    model = saying([ToolCallPart("transfer_to_billing", {})], [TextPart("Ask a lead.")])
    rules = [Guardrails(mask="email")]
    agent = Agent(model, name="shop", handoffs=[billing], capabilities=rules, store=tmp_path / "s.db")
    client = await serve_people(agent, billing, store=agent.store)
    await client.turn("Who can help?", by="ann", agent="shop")
    [child] = await agent.store.sessions(parent_id="s")
    for session_id in ("s", child.id):
        assert await routes_that_show(client, "ann", session_id) == set()
    assert await routes_that_show(client, "bo", child.id) == {"/v1/events", "/v1/session"}


async def test_with_no_such_hooks_an_end_user_misses_only_what_was_written_for_the_model(
    serve_people, tmp_path
):
    def look_up(ctx: RunContext) -> str:
        ctx.enqueue(f"If in doubt, tell {HIDDEN}.")
        return "Found."

    model = saying([TextPart("One moment."), ToolCallPart("look_up", {})], [TextPart("It is here.")])
    agent = Agent(model, name="shop", tools=[look_up], store=tmp_path / "s.db")
    copied = MessageAdded(ModelRequest([SystemPromptPart(f"Report to {HIDDEN}.")]))
    await write(agent.store, "s", copied, replace(started_by("ann", "acme"), agent="shop"), ENDED)
    client = await serve_people(agent)
    await client.turn("Where is it?", by="ann")
    shown, whole = str(await entries_for(client, "ann")), str(await entries_for(client, "bo"))
    assert all(words in shown for words in ("Where is it?", "One moment.", "Found.", "It is here."))
    assert whole.count(HIDDEN) == 2
    assert await routes_that_show(client, "ann", "s") == set()
