"""Answers that are malformed or that disagree are refused, and leave the question open."""

import pytest

from tests.gate.shop import Crash, Shop, calling, statuses
from turnbuckle import (
    Agent,
    Grant,
    Policy,
    ToolApproved,
    ToolDenied,
    ToolOutcome,
    UserError,
    sessions,
)
from turnbuckle.exceptions import ApprovalRequired, CallDeferred, ModelRetry
from turnbuckle.policy import verify

GRANTED = Policy(grants=[Grant("payments.refund")])


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (ToolApproved(by=7), "`str | null`, got `int`.*by"),
        (ToolApproved(expires_at="tomorrow"), "expires_at"),
        (ToolApproved(override_args=[50]), "override_args"),
        (ToolDenied(None), "message"),
        (ToolOutcome("x", failed="no"), "failed"),
    ],
)
async def test_a_malformed_answer_is_refused_by_name(answer, says):
    shop = Shop()
    agent = shop.agent()
    (waiting,) = (await agent.run("go", session_id="s")).pending
    with pytest.raises(UserError, match=says):
        await agent.resume("s", {waiting.id: answer})
    assert (shop.refunds, await sessions.pending(agent.store, "s")) == ([], [waiting])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ToolApproved(), ToolApproved(override_args={"order_id": "A-17", "amount": 5})),
        (ToolOutcome("done"), ToolOutcome("done", failed=True)),
        (ToolOutcome("paid 50"), ToolOutcome("paid 5")),
    ],
)
async def test_a_second_answer_that_says_something_else_is_refused(first, second):
    shop = Shop()
    agent = shop.agent()
    (waiting,) = (await agent.run("go", session_id="s")).pending
    await sessions.answer(agent.store, "s", {waiting.id: first})
    with pytest.raises(UserError, match="already has its answer"):
        await agent.resume("s", {waiting.id: second})
    assert shop.refunds == []


async def test_an_exception_given_as_an_outside_result_is_a_failure():
    shop = Shop()
    shop.fail_once(CallDeferred())
    agent = shop.agent(policy=GRANTED)
    pending = (await agent.run("go", session_id="s")).pending
    done = await agent.resume("s", pending.build_results(calls={pending[0].id: ModelRetry("Card expired.")}))
    assert (done.output, statuses(done)) == ("Card expired.", ["failed"])


async def test_cancelling_signs_with_the_key_in_the_environment(monkeypatch):
    monkeypatch.setenv("TURNBUCKLE_RECEIPT_KEY", "k")
    shop = Shop()
    shop.fail_once(Crash())
    agent = shop.agent(policy=Policy(grants=GRANTED.grants))
    with pytest.raises(Crash):
        await agent.run("go", session_id="s")
    await sessions.cancel(agent.store, "s")
    assert verify(await sessions.receipts(agent.store, "s"), "k").count == 1


@pytest.mark.parametrize("signal", [ApprovalRequired, CallDeferred])
async def test_metadata_that_is_no_mapping_is_refused_and_leaves_nothing_in_doubt(signal, tmp_path):
    def scrap() -> None:
        raise signal("ask the manager")

    agent = Agent(calling(("scrap", {})), tools=[scrap], store=tmp_path / "a.db")
    with pytest.raises(UserError, match="takes a dict"):
        await agent.run("go", session_id="s")
    assert await sessions.pending(agent.store, "s") == []


async def test_an_approvers_invalid_arguments_go_back_to_the_approver():
    agent = Shop().agent()
    (waiting,) = (await agent.run("go", session_id="s")).pending
    with pytest.raises(UserError, match=r"(?s)override_args.*order_id"):
        await agent.resume("s", {waiting.id: ToolApproved(override_args={"amount": 20})})
    answer = ToolApproved(override_args={**waiting.args, "amount": 20})
    assert (await agent.resume("s", {waiting.id: answer})).output == "refunded 20"
