"""What holds across a resume: the approved call, the name on its receipt, and the turn's counts."""

import asyncio

import pytest
from pydantic import BaseModel

from tests.gate.shop import Shop, calling, refund, statuses
from turnbuckle import (
    Agent,
    FunctionToolset,
    ModelResponse,
    ModelRetry,
    RunContext,
    RunUsage,
    ToolApproved,
    ToolCallPart,
    UnexpectedModelBehavior,
    UserError,
    sessions,
    tool,
)
from turnbuckle.capabilities import Capability, Guardrails, HandleDeferredToolCalls, Hooks
from turnbuckle.exceptions import TurnbuckleWarning
from turnbuckle.models.function import FunctionModel


@tool(effects=["payments.refund"], name="refund")
def renamed_parameter(order: str, amount: int) -> None: ...


def listed_later(*tools):
    return {"capabilities": [Capability(id="shop", toolsets=[lambda ctx: FunctionToolset(tools)])]}


@pytest.mark.parametrize("answered", ["with the resume", "before it"])
@pytest.mark.parametrize(
    "given", [lambda *tools: {"tools": tools}, listed_later], ids=["fixed", "listed later"]
)
@pytest.mark.parametrize("change", ["tool", "parameter"])
async def test_an_approved_call_that_a_new_version_cannot_run_still_waits(change, given, answered):
    shop = Shop()
    old = Agent(calling(refund()), **given(shop.refund))
    answers = {(await old.run("go", session_id="s")).pending[0].id: ToolApproved()}
    changed = shop.refund.replace(name="give_back") if change == "tool" else renamed_parameter
    new = Agent(calling(refund()), store=old.store, **given(changed))
    if answered == "before it":
        await sessions.answer(old.store, "s", answers)

    with pytest.raises(UserError, match="still waits"):
        await new.resume("s", answers)
    assert (shop.refunds, (await sessions.read(old.store, "s")).ended) == ([], None)
    assert statuses(await old.resume("s", answers)) == ["passed"]


def failing_once_approved(stage, error):
    errors = [error]

    async def hook(ctx, *, args, **_):
        if ctx.tool_call_approved and errors:
            raise errors.pop()
        return args

    return Hooks(**{stage: hook})


@pytest.mark.parametrize("error", [ConnectionError, asyncio.CancelledError])
@pytest.mark.parametrize("stage", ["before_tool_validate", "before_tool_execute"])
async def test_an_approval_outlives_a_hook_that_fails_before_the_call_runs(stage, error):
    shop = Shop()
    agent = Agent(
        calling(refund()), tools=[shop.refund], capabilities=[failing_once_approved(stage, error())]
    )
    (question,) = (await agent.run("go", session_id="s")).pending
    with pytest.raises(error):
        await agent.resume("s", {question.id: ToolApproved()})
    assert shop.refunds == []
    assert (statuses(await agent.resume("s")), len(shop.refunds)) == (["passed"], 1)


async def test_an_approved_call_that_a_hook_sends_back_leaves_a_receipt():
    shop, hooks = Shop(), failing_once_approved("before_tool_execute", ModelRetry("The order is closed."))
    agent = Agent(calling(refund()), tools=[shop.refund], capabilities=[hooks])
    (question,) = (await agent.run("go", session_id="s")).pending
    (receipt,) = (await agent.resume("s", {question.id: ToolApproved()})).receipts
    assert (receipt.status, shop.refunds) == ("denied", [])


async def test_a_hook_that_fails_after_a_handlers_approval_ends_the_turn_with_a_receipt():
    handler = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    hooks = failing_once_approved("before_tool_execute", ConnectionError())
    agent = Agent(calling(refund()), tools=[Shop().refund], capabilities=[handler, hooks])
    with pytest.raises(ConnectionError):
        await agent.run("go", session_id="s")
    state = await sessions.read(agent.store, "s")
    assert (state.status, statuses(state)) == ("failed", ["denied"])


async def test_a_delegates_approved_call_that_a_new_version_cannot_run_still_waits():
    def version(refund_tool, store=None):
        billing = Agent(calling(refund()), name="billing", tools=[refund_tool])
        return Agent(calling(("transfer_to_billing", {"task": "Refund."})), handoffs=[billing], store=store)

    shop = Shop()
    old = version(shop.refund)
    answers = {(await old.run("go", session_id="s")).pending[0].id: ToolApproved()}
    with pytest.raises(UserError, match="still waits"):
        await version(renamed_parameter, old.store).resume("s", answers)
    assert (await old.resume("s")).output == "refunded 50"


async def test_a_call_whose_tool_is_gone_can_be_denied():
    old = Shop().agent()
    (call,) = (await old.run("go", session_id="s")).pending
    assert statuses(await Agent(calling(), store=old.store).resume("s", {call.id: False})) == ["denied"]


async def test_a_receipt_names_the_agent_that_ran_the_call():
    shop = Shop()
    first = shop.agent(name="first")
    (call,) = (await first.run("go", session_id="s")).pending
    with pytest.warns(TurnbuckleWarning, match="'first'.*'second'"):
        result = await shop.agent(name="second", store=first.store).resume("s", {call.id: True})
    assert result.receipts[0].agent == "second"


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize("same_total", [False, True])
async def test_a_resumed_turn_is_counted_once(same_total, sequential):
    agent, usage = Shop(sequential=sequential).agent(refund(), refund("B-2")), RunUsage()
    result = await agent.run("go", session_id="s", usage=usage)
    while result.pending:
        result = await agent.resume("s", {result.pending[0].id: True}, usage=usage if same_total else None)
    assert (result.usage.requests, result.usage.tool_calls) == (2, 2)


async def test_resuming_a_completed_typed_turn_counts_no_call():
    class Answer(BaseModel):
        text: str

    agent = Agent("test", output_type=Answer)
    first = await agent.run("go", session_id="s")
    assert (await agent.resume("s")).usage.tool_calls == first.usage.tool_calls == 0


async def test_a_tools_retries_are_counted_across_approvals():
    runs = []

    @tool(requires_approval=True, max_retries=1)
    async def picky() -> None:
        runs.append(1)
        raise ModelRetry("Again.")

    agent = Agent(
        FunctionModel(lambda messages, info: ModelResponse([ToolCallPart("picky", {})])), tools=[picky]
    )
    result = await agent.run("go", session_id="s")
    result = await agent.resume("s", {result.pending[0].id: True})
    with pytest.raises(UnexpectedModelBehavior, match="max retries count of 1"):
        await agent.resume("s", {result.pending[0].id: True})
    assert len(runs) == 2


async def test_a_users_values_do_not_clash_with_a_capabilitys():
    async def note(ctx: RunContext) -> int:
        before = ctx.turn.get_value("cost", 0)
        await ctx.turn.set_value("cost", 5)
        return before

    guard = Guardrails(max_session_cost=1, prices={"": [0, 0]})
    agent = Agent(calling(("note", {})), tools=[note], capabilities=[guard])
    assert [(await agent.run("go", session_id="s")).output for _ in range(2)] == ["0", "5"]
    assert (await sessions.read(agent.store, "s")).values == {"cost": 5}


async def test_why_a_turn_failed_is_stored_without_secrets(tmp_path):
    async def model(messages, info):
        raise ConnectionError(
            "No route for ann@example.com with Authorization: Bearer abcdef0123456789abcdef"
        )

    agent = Agent(
        FunctionModel(model), capabilities=[Guardrails(mask=["email"])], store=tmp_path / "agent.db"
    )
    with pytest.raises(ConnectionError):
        await agent.run("go", session_id="s")
    reason = (await sessions.read(agent.store, "s")).ended.reason
    assert reason.startswith("ConnectionError: No route for ")
    assert "ann@" not in reason
    assert "abcdef" not in reason
    await agent.store.close()
