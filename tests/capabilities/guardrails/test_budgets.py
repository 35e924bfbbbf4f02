"""Cost limits for a turn and for a session."""

import asyncio
from decimal import Decimal

import pytest

from tests.capabilities.guardrails.support import Outside
from turnbuckle import Agent, ToolApproved, UserError, sessions, tool
from turnbuckle.capabilities import Guardrails
from turnbuckle.exceptions import UsageLimitExceeded
from turnbuckle.store import open_store
from turnbuckle.testing import Call, Reply, Usage
from turnbuckle.usage import RequestUsage

MODEL, PRICES = "openai-chat:house-1", {"house": [1, 0]}
DOLLAR = Usage(1_000_000, 1)
CALL, ANSWER = Reply(calls=[Call("work", {})], usage=DOLLAR), Reply("Done.", usage=DOLLAR)


def agent_with(ran=None, *, asks=False, model=MODEL, store=None, **limits):
    @tool(requires_approval=asks)
    def work() -> str:
        ran.append(1)
        return "ok"

    return Agent(model, tools=[work], capabilities=[Guardrails(**{"prices": PRICES, **limits})], store=store)


async def test_a_turn_stops_before_the_tools_of_the_response_that_spends_its_budget(api):
    ran = []
    api.add(CALL, CALL, CALL, ANSWER)
    agent = agent_with(ran, max_turn_cost=2.5)
    with pytest.raises(UsageLimitExceeded, match=r"turn has cost \$3.0000"):
        await agent.run("Go", session_id="s")
    assert (len(api.requests), len(ran)) == (3, 2)
    assert (await agent.run("Again", session_id="s")).output == "Done."


async def test_a_session_keeps_its_total_and_refuses_before_storing_the_prompt(api, tmp_path):
    store = open_store(f"sqlite:///{tmp_path}/agent.db")
    api.respond(lambda request: ANSWER)
    for _ in range(2):
        assert (
            await agent_with(store=store, max_session_cost=1.5).run("Go", session_id="s")
        ).output == "Done."
    with pytest.raises(UsageLimitExceeded, match="max_session_cost"):
        await agent_with(store=store, max_session_cost=1.5).run("Go", session_id="s")
    assert len((await sessions.read(store, "s")).messages) == 4


async def test_a_turn_is_counted_once_across_a_resume(api):
    api.add(CALL, CALL)
    agent = agent_with([], asks=True, max_turn_cost=2)
    asked = await agent.run("Go")
    with pytest.raises(UsageLimitExceeded, match=r"\$2.0000"):
        await agent.resume(asked.session_id, {asked.pending[0].id: ToolApproved()})
    assert len(api.requests) == 2


async def test_concurrent_runs_have_their_own_budgets(api):
    api.respond(lambda request: ANSWER if request.tool_results else CALL)
    agent = agent_with([], max_turn_cost=1.5, max_session_cost=1.5)
    assert {r.output for r in await asyncio.gather(*(agent.run("Go") for _ in range(5)))} == {"Done."}


async def test_a_handoff_counts(api):
    api.add(Reply(calls=[Call("transfer_to_helper", {})], usage=DOLLAR), ANSWER)
    guard = Guardrails(max_turn_cost=2, prices=PRICES)
    with pytest.raises(UsageLimitExceeded, match=r"\$2.0000"):
        await Agent(MODEL, handoffs=[Agent(MODEL, name="helper")], capabilities=[guard]).run("Go")


@pytest.mark.slow
async def test_a_listed_model_needs_no_price(api):
    api.add(CALL)
    with pytest.raises(UsageLimitExceeded, match=r"\$2.5000"):
        await agent_with(model="openai-chat:gpt-4o", max_turn_cost=1).run("Go")


@pytest.mark.parametrize("step", [CALL, ANSWER])
async def test_a_model_with_no_price_is_not_free(api, step):
    api.add(step)
    with pytest.raises(UserError, match="'house-1' has no known price"):
        await agent_with(max_turn_cost=100, prices=None).run("Go")


async def test_a_runtime_must_report_its_tokens_or_its_cost():
    guard = Guardrails(max_session_cost=1, prices={"far": [1, 1]})
    with pytest.raises(UserError, match="reports no usage"):
        await Agent(runtime=Outside(["Hi"], usage=RequestUsage()), capabilities=[guard]).run("Go")
    agent = Agent(runtime=Outside(["Hi"], usage=RequestUsage(reported_cost=Decimal(2))), capabilities=[guard])
    assert await agent.achat("Go") == "Hi"
    with pytest.raises(UsageLimitExceeded):
        await agent.achat("Go")
