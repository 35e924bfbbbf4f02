"""What the gate promises of one call, whether an agent makes it or a guarded function does."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from tests.gate.callers import SESSION, Failed, Ran, Refused, Waits
from tests.gate.shop import Crash
from turnbuckle import (
    ApprovalRequired,
    CallDeferred,
    Grant,
    Policy,
    ToolApproved,
    ToolDenied,
    ToolFailed,
    ToolOutcome,
    UserError,
    sessions,
)
from turnbuckle.policy import verify

GRANTED = Policy(grants=[Grant("payments.pay")])
LOST_REPLY = TimeoutError("The bank's reply was lost.")


async def test_a_call_waits_is_approved_crashes_and_is_repeated_on_every_store(way, store):
    caller = way(store, Policy(receipt_key="k" * 32))
    asked = await caller.pay()
    assert (asked.question.kind, asked.question.targets, caller.bank.paid) == ("approval", ("A-17",), [])
    assert await caller.carry_on() == asked
    assert [info.id for info in await store.sessions(status="suspended")] == [SESSION]

    caller.bank.then = Crash()
    assert await caller.answer(asked, ToolApproved(by="ann")) == Failed()
    (unknown,) = await sessions.pending(store, SESSION)
    assert (unknown.kind, unknown.repeats.args["amount"]) == ("outcome_unknown", 50)
    assert (await caller.carry_on()).question.id == unknown.id
    assert await caller.answer(Waits(unknown), ToolApproved(by="bo")) == Ran("paid 50")

    first, second = receipts = await caller.receipts()
    assert (first.status, first.in_doubt, first.allowed_by) == ("unknown", True, "approval:ann")
    assert (second.status, second.repeats, second.answered_by) == (
        "passed",
        first.tool_call_id,
        ("ann", "bo"),
    )
    assert caller.bank.keys[0] == caller.bank.keys[1]
    assert verify(receipts, "k" * 32)
    assert (await sessions.read(store, SESSION)).status == "completed"


async def test_a_granted_call_runs_each_time_under_a_new_key(new_caller):
    caller = new_caller(GRANTED)
    assert [await caller.pay(), await caller.pay()] == [Ran("paid 50")] * 2
    assert len(set(caller.bank.keys)) == 2
    assert await caller.statuses() == ["passed", "passed"]


async def test_a_denial_beats_a_grant_and_leaves_a_receipt(new_caller):
    caller = new_caller(Policy(grants=[Grant("payments.pay")], deny=["payments.*"]))
    assert isinstance(await caller.pay(), Refused)
    assert (caller.bank.paid, await caller.statuses()) == ([], ["denied"])


async def test_a_limited_grant_runs_out(new_caller):
    caller = new_caller(Policy(grants=[Grant("payments.pay", max_uses=1)]))
    assert await caller.pay() == Ran("paid 50")
    assert "used up" in (await caller.pay()).question.reason


async def test_an_approval_is_good_for_one_call(new_caller):
    caller = new_caller()
    asked = await caller.pay()
    assert await caller.answer(asked, True) == Ran("paid 50")
    again = await caller.pay()
    assert (again.question.id != asked.question.id, again.question.repeats) == (True, None)
    assert await caller.answer(asked, True) == again
    assert len(caller.bank.paid) == 1


async def test_a_persons_denial_ends_the_call_and_the_next_asks_afresh(new_caller):
    caller = new_caller()
    assert await caller.answer(await caller.pay(), ToolDenied("Not today.", "ann")) == Refused("Not today.")
    assert [receipt.reason for receipt in await caller.receipts()] == ["Denied by ann: Not today."]
    assert isinstance(await caller.pay(), Waits)


async def test_the_first_answer_stands(new_caller):
    caller = new_caller()
    asked = await caller.pay()
    await sessions.answer(caller.store, SESSION, {asked.question.id: False})
    with pytest.raises(UserError, match="stands"):
        await caller.answer(asked, True)
    assert isinstance(await caller.carry_on(), Refused)


async def test_an_approver_may_change_the_arguments(new_caller):
    caller = new_caller()
    edit = ToolApproved(override_args={"order": "A-17", "amount": 20})
    assert await caller.answer(await caller.pay(), edit) == Ran("paid 20")
    assert (await caller.receipts())[0].args["amount"] == 20


@pytest.mark.parametrize("override", [None, {"order": "A-17", "amount": 20}])
async def test_an_approval_does_not_survive_a_change_of_effects(new_caller, override):
    caller = new_caller()
    asked = await caller.pay()
    caller.terms["effects"] = ["payments.pay", "accounts.close"]
    again = await caller.answer(asked, ToolApproved(override_args=override))
    assert (again.question.effects, caller.bank.paid) == (("payments.pay", "accounts.close"), [])


async def test_a_policy_that_denies_by_now_beats_the_approval(new_caller):
    caller = new_caller()
    asked = await caller.pay()
    caller.policy = Policy(deny=["payments.pay"])
    assert isinstance(await caller.answer(asked, True), Refused)


async def test_an_approval_that_has_expired_asks_again(new_caller):
    caller = new_caller()
    late = ToolApproved(expires_at=datetime.now(UTC) - timedelta(seconds=1))
    assert "expired" in (await caller.answer(await caller.pay(), late)).question.reason


async def test_a_default_that_is_new_each_time_keeps_the_value_that_was_approved(new_caller):
    caller = new_caller(function="pay_now")
    asked = await caller.pay()
    assert await caller.answer(asked, True) == Ran("paid 50")
    assert (await caller.receipts())[0].args["at"] == asked.question.args["at"]


async def test_a_reported_result_takes_the_place_of_the_tool(new_caller):
    caller = new_caller()
    assert await caller.answer(await caller.pay(), ToolOutcome("paid by hand", "ann")) == Ran("paid by hand")
    assert (caller.bank.paid, (await caller.receipts())[0].reported) == ([], True)


@pytest.mark.parametrize(("signal", "kind"), [(ApprovalRequired, "approval"), (CallDeferred, "external")])
async def test_a_tool_may_ask_to_wait(new_caller, signal, kind):
    caller = new_caller(GRANTED)
    caller.bank.then = signal({"ticket": 7})
    asked = await caller.pay()
    assert (asked.question.kind, asked.question.metadata) == (kind, {"ticket": 7})
    assert await caller.answer(asked, ToolOutcome("done")) == Ran("done")


async def test_a_receipt_names_both_people_who_answered_a_calls_two_questions(new_caller):
    caller = new_caller()
    asked = await caller.pay()
    caller.bank.then = ApprovalRequired()
    await caller.answer(await caller.answer(asked, ToolApproved(by="ann")), ToolApproved(by="bo"))
    assert [receipt.answered_by for receipt in await caller.receipts()] == [("ann", "bo")]


async def test_cancelling_a_waiting_call_leaves_a_receipt(new_caller):
    caller = new_caller()
    await caller.pay()
    assert await sessions.cancel(caller.store, SESSION)
    (receipt,) = await caller.receipts()
    assert (receipt.status, receipt.cancelled, receipt.targets) == ("denied", True, ("A-17",))
    assert (await caller.pay()).question.repeats is None


async def test_a_tool_that_says_nothing_happened_leaves_no_doubt(new_caller):
    caller = new_caller(GRANTED)
    caller.bank.then = ToolFailed("The card was declined.")
    assert await caller.pay() == Failed()
    assert await caller.pay() == Ran("paid 50")
    assert [receipt.in_doubt for receipt in await caller.receipts()] == [False, False]


@pytest.mark.parametrize(
    "again", [{}, {"amount": 50.0}, {"amount": 51}, {"memo": "retry"}, {"order": " a-17"}]
)
@pytest.mark.parametrize("fault", ["raises", "times out"])
async def test_after_a_lost_reply_any_call_on_that_target_asks(new_caller, fault, again):
    caller = new_caller(GRANTED, timeout=0.001 if fault == "times out" else None)
    caller.bank.then = LOST_REPLY if fault == "raises" else asyncio.Event().wait
    assert await caller.pay() == Failed()
    (receipt,) = await caller.receipts()
    assert (receipt.status, receipt.in_doubt) == ("failed" if fault == "raises" else "unknown", True)

    assert await caller.pay("B-2") == Ran("paid 50")
    repeats = (await caller.pay(**again)).question.repeats
    assert (repeats.session_id, repeats.tool_call_id) == (SESSION, receipt.tool_call_id)
    assert caller.bank.paid == [("A-17", 50), ("B-2", 50)]


@pytest.mark.parametrize(
    ("function", "again", "asks"),
    [
        ("pay", {"amount": 50.0}, True),
        ("pay", {"memo": "retry"}, True),
        ("pay_now", {}, True),
        ("pay", {"amount": 51}, False),
        ("pay_now", {"order": "B-2"}, False),
    ],
)
async def test_with_no_target_the_arguments_are_compared_as_they_were_sent(new_caller, function, again, asks):
    caller = new_caller(GRANTED, function, target=None)
    caller.bank.then = LOST_REPLY
    await caller.pay()
    assert isinstance(await caller.pay(**again), Waits if asks else Ran)


@pytest.mark.parametrize("idempotent", [False, True])
async def test_an_approved_repeat_has_the_first_key_and_ends_the_doubt(new_caller, idempotent):
    caller = new_caller(GRANTED, idempotent=idempotent)
    caller.bank.then = LOST_REPLY
    await caller.pay()
    assert await caller.answer(await caller.pay(), True) == Ran("paid 50")
    assert await caller.pay() == Ran("paid 50")
    first, repeat, later = caller.bank.keys
    assert first == repeat != later


async def test_a_denial_or_a_second_failure_does_not_end_the_doubt(new_caller):
    caller = new_caller(GRANTED)
    caller.bank.then = LOST_REPLY
    await caller.pay()
    assert isinstance(await caller.answer(await caller.pay(), False), Refused)
    for error in (ToolFailed("Declined."), LOST_REPLY):
        asked = await caller.pay()
        caller.bank.then = error
        assert await caller.answer(asked, True) == Failed()
    assert await caller.answer(await caller.pay(), True) == Ran("paid 50")
    assert len(set(caller.bank.keys)) == 1
    assert await caller.pay() == Ran("paid 50")


@pytest.mark.parametrize("effect", ["file.read", "memory.read"])
async def test_a_read_is_never_in_doubt(new_caller, effect):
    caller = new_caller(Policy(grants=[Grant(effect)]), effects=[effect])
    caller.bank.then = LOST_REPLY
    await caller.pay()
    assert await caller.pay() == Ran("paid 50")
    assert not any(receipt.in_doubt for receipt in await caller.receipts())


@pytest.mark.parametrize(
    ("answer", "outcome", "next_call"),
    [
        (ToolOutcome("It was paid."), Ran, Ran),
        (ToolOutcome("It was not.", failed=True), Failed, Ran),
        (ToolDenied(), Refused, Waits),
    ],
)
async def test_after_a_crash_a_report_ends_the_doubt_and_a_denial_does_not(
    new_caller, answer, outcome, next_call
):
    caller = new_caller(GRANTED)
    caller.bank.then = Crash()
    await caller.pay()
    unknown = await caller.carry_on()
    assert unknown.question.kind == "outcome_unknown"
    assert isinstance(await caller.answer(unknown, answer), outcome)
    assert (len(caller.bank.paid), await caller.statuses()) == (1, ["unknown"])
    assert isinstance(await caller.pay(), next_call)


async def test_an_idempotent_call_goes_on_after_a_crash_under_the_same_key(new_caller):
    caller = new_caller(Policy(grants=[Grant("payments.pay", max_uses=1)]), idempotent=True)
    caller.bank.then = Crash()
    await caller.pay()
    assert await caller.carry_on() == Ran("paid 50")
    assert (len(set(caller.bank.keys)), await caller.statuses()) == (1, ["unknown", "passed"])
    assert (await caller.pay()).question.repeats is None
