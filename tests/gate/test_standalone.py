"""What is particular to a `Gate` with no agent: Python calls, threads, processes, and the two halves."""

import asyncio
import inspect
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from tests.gate.shop import Shop
from turnbuckle import (
    Grant,
    Policy,
    Principal,
    RunContext,
    ToolApproved,
    ToolFailed,
    UserError,
    sessions,
    tool,
)
from turnbuckle.exceptions import OutcomeUnknown
from turnbuckle.gate import Admitted, CallDenied, CallWaiting, Denied, Gate, Waiting
from turnbuckle.policy import Budget, Review, verify

GRANTED = Policy(grants=[Grant("pay")])
PAY = {"effects": "pay", "target": "order"}


def waiting(function, *args, **kwargs):
    with pytest.raises(CallWaiting) as raised:
        function(*args, **kwargs)
    return raised.value.question


def answer(gate, question, given=True):
    asyncio.run(sessions.answer(gate.store, "s", {question.id: given}))


@tool(**PAY)
def elsewhere(order: str, amount: int = 1) -> None: ...


def test_a_sync_function_runs_on_its_callers_thread_and_returns_its_own_value():
    gate, value = Gate(GRANTED), object()

    @gate.guard(**PAY)
    def pay(order: str):
        """Pay an order."""
        return value, threading.get_ident()

    with gate.session("s"):
        assert pay("A") == (value, threading.get_ident())
    assert (pay.__name__, pay.__doc__) == ("pay", "Pay an order.")


def test_a_call_is_the_same_however_its_arguments_are_passed():
    gate = Gate()
    pay = gate.guard(
        lambda order, /, amount=1, *notes, **tags: (order, amount, notes, tags), name="pay", effects="pay"
    )
    with gate.session("s"):
        assert waiting(pay, "A", 5).id == waiting(pay, "A", amount=5.0).id != waiting(pay, "A", 6).id
        answer(gate, waiting(pay, "A", 5, "x", "y", desk=2))
        assert pay("A", 5, "x", "y", desk=2) == ("A", 5, ("x", "y"), {"desk": 2})
        with pytest.raises(TypeError, match="order"):
            pay()


def test_an_approved_call_may_be_made_again_with_its_questions_arguments():
    gate = Gate()
    pay = gate.guard(lambda order, amount=1: amount, name="pay", effects="pay")
    with gate.session("s", principal=Principal("ann")):
        answer(gate, question := waiting(pay, "A"))
    assert question.args == {"order": "A", "amount": 1}
    with gate.session("s", principal=Principal("bo")):
        waiting(pay, **question.args)
    with gate.session("s", principal=Principal("ann")):
        assert pay(**question.args) == 1
        assert waiting(pay, "A").id != question.id


async def test_methods_models_and_contexts_are_guarded():
    gate = Gate(Policy(grants=[Grant("pay", when={"amount": {"max": 50}})]))

    class Payment(BaseModel):
        order: str
        amount: int

    class Bank:
        @gate.guard(**PAY)
        async def pay(self, ctx: RunContext, payment: Payment):
            return self, ctx.principal.id, ctx.session_id, payment

    bank, payment = Bank(), Payment(order="A", amount=50)
    assert list(inspect.signature(bank.pay).parameters) == ["payment"]
    async with gate.session("s", principal=Principal("ann")):
        assert await bank.pay(payment) == (bank, "ann", "s", payment)
        with pytest.raises(CallWaiting, match="51 is over the 50"):
            await bank.pay(Payment(order="A", amount=51))


def test_mistakes_are_refused_by_name_and_record_nothing():
    gate = Gate(GRANTED)
    pay = gate.guard(elsewhere.function, name="pay", **PAY)
    with pytest.raises(UserError, match=r"with gate\.session"):
        pay("A")
    with Gate(GRANTED).session("s"), pytest.raises(UserError, match=r"with gate\.session"):
        pay("A")
    with gate.session("s"), pytest.raises(UserError, match="amount"):
        pay("A", "lots")
    with pytest.raises(UserError, match="Principal"):
        gate.session("s", principal="ann")
    assert asyncio.run(gate.store.sessions()) == []

    misspelt = Gate(Policy(grants=[Grant("pay", when={"amout": {"max": 5}})]))
    misspelt.guard(elsewhere.function, **PAY)
    with pytest.raises(UserError, match="amount"):
        misspelt.session("s")


def test_an_approvers_invalid_arguments_deny_the_call():
    gate = Gate()
    pay = gate.guard(elsewhere.function, **PAY)
    with gate.session("s"):
        answer(gate, waiting(pay, "A"), ToolApproved(override_args={"amount": 2}))
        with pytest.raises(CallDenied, match="approver"):
            pay("A")


def test_an_approval_is_only_for_the_person_who_asked():
    gate = Gate()
    pay = gate.guard(elsewhere.function, **PAY)
    with gate.session("s", principal=Principal("ann")):
        answer(gate, waiting(pay, "A"))
        with gate.session("s", principal=Principal("bo")):
            assert waiting(pay, "A").requester == Principal("bo")
        pay("A")


def test_a_call_whose_question_expired_gets_a_receipt_and_asks_afresh():
    gate = Gate(Policy(approval_ttl=1e-6))
    pay = gate.guard(elsewhere.function, **PAY)
    with gate.session("s"):
        assert waiting(pay, "A").id != waiting(pay, "A").id
    (receipt,) = asyncio.run(sessions.receipts(gate.store, "s"))
    assert (receipt.status, "expired" in receipt.reason) == ("denied", True)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_an_interrupted_sync_call_is_in_doubt(error):
    gate = Gate(GRANTED)

    @gate.guard(**PAY)
    def pay(order: str):
        raise error

    with gate.session("s"):
        with pytest.raises(error):
            pay("A")
        assert waiting(pay, "A").repeats.targets == ("A",)


def test_a_sync_call_past_its_timeout_is_in_doubt():
    gate, done = Gate(GRANTED), threading.Event()
    pay = gate.guard(lambda order: done.wait(), name="pay", timeout=0.001, **PAY)
    with gate.session("s"):
        with pytest.raises(OutcomeUnknown):
            pay("A")
        done.set()
        assert waiting(pay, "A").repeats


async def test_a_cancelled_call_is_in_doubt_and_a_running_one_blocks_nobody():
    gate, started = Gate(Policy(grants=[Grant("pay", targets=["A"])])), asyncio.Event()

    @gate.guard(**PAY)
    async def pay(order: str):
        started.set()
        await asyncio.Event().wait()

    async with gate.session("s"):
        running = asyncio.create_task(pay("A"))
        await started.wait()
        with pytest.raises(CallWaiting):
            await pay("B")
        assert [call.targets for call in await sessions.pending(gate.store, "s")] == [("B",)]
        running.cancel()
        await asyncio.wait([running])
        with pytest.raises(CallWaiting, match="interrupted"):
            await pay("A")


async def test_agents_and_gates_keep_out_of_each_others_sessions():
    gate, shop = Gate(), Shop()
    agent = shop.agent(store=gate.store)
    await agent.run("go", session_id="theirs")
    await gate.session("s").admit(elsewhere, {"order": "A"})
    with pytest.raises(UserError, match="belongs to an agent"):
        await gate.session("theirs").admit(elsewhere, {"order": "A"})
    for turn in (agent.run("go", session_id="s"), agent.resume("s")):
        with pytest.raises(UserError, match="belongs to a Gate"):
            await turn


def test_the_errors_cross_process_boundaries_whole():
    gate = Gate()
    with gate.session("s"), pytest.raises(CallWaiting) as raised:
        gate.guard(elsewhere.function, **PAY)("A")
    assert pickle.loads(pickle.dumps(raised.value)).pending == raised.value.pending


async def test_one_process_admits_and_another_reports(store):
    admitted = (
        await Gate(GRANTED, store=store).session("s").admit(elsewhere, {"order": "A"}, report_within=60)
    )
    assert (admitted.args, await sessions.pending(store, "s")) == ({"order": "A", "amount": 1}, [])
    for error in (None, RuntimeError("A second report changes nothing.")):
        await Gate(GRANTED, store=store).session("s").report(admitted.id, error)
    assert [(each.status, each.reported) for each in await sessions.receipts(store, "s")] == [
        ("passed", True)
    ]


@pytest.mark.parametrize(("seconds", "amount"), [(0, 1), (60, 1), (60, 2)])
async def test_an_attempt_that_is_not_reported_is_not_silently_repeated(seconds, amount):
    session = Gate(GRANTED).session("s")
    await session.admit(elsewhere, {"order": "A", "amount": 1}, report_within=seconds)
    again = await session.admit(elsewhere, {"order": "A", "amount": amount}, report_within=60)
    assert again.questions[0].kind == ("outcome_unknown" if amount == 1 else "approval")
    assert again.questions[0].repeats.args["amount"] == 1


@pytest.mark.parametrize(("error", "left"), [(None, ["B"]), (ToolFailed("No."), ["A", "B"])])
async def test_an_approved_repeat_with_other_arguments_ends_the_question_if_it_succeeds(store, error, left):
    session = Gate(GRANTED, store=store).session("s")
    for order in "AB":
        await session.admit(elsewhere, {"order": order}, report_within=0)
    repeat = {"order": "A", "amount": 2}
    [question] = (await session.admit(elsewhere, repeat)).questions
    await sessions.answer(store, "s", {question.id: True})
    await session.report((await session.admit(elsewhere, repeat)).id, error)
    pending = await sessions.pending(store, "s")
    assert [(each.kind, *each.targets) for each in pending] == [("outcome_unknown", order) for order in left]
    assert [each.status for each in await sessions.receipts(store, "s")][:2] == ["unknown", "unknown"]


@pytest.mark.parametrize(
    "stricter", [Policy(reviews=[Review("pay")]), Policy(budgets=[Budget("pay", limit=0, over="ask")])]
)
async def test_an_approval_that_new_rules_outgrow_is_not_said_to_be_used_or_expired(stricter):
    gate = Gate()
    [question] = (await gate.session("s").admit(elsewhere, {"order": "A"})).questions
    await sessions.answer(gate.store, "s", {question.id: True})
    again = await Gate(stricter, store=gate.store).session("s").admit(elsewhere, {"order": "A"})
    assert again.questions[0].reason.startswith("It was approved, but a review or a budget now needs more")


@pytest.mark.parametrize(("error", "then"), [(ToolFailed("No."), Admitted), (None, Denied)])
async def test_a_late_report_that_nothing_happened_returns_the_budget_and_the_target(store, error, then):
    once = tool(elsewhere.function, once=True, **PAY)
    policy = Policy(GRANTED.grants, budgets=[Budget("pay", sum="amount", limit=100)])
    session = Gate(policy, store=store).session("s")
    call = {"order": "A", "amount": 100}
    admitted = await session.admit(once, call, report_within=0)
    assert (await session.admit(once, call, report_within=60)).questions[0].kind == "outcome_unknown"
    for _ in range(2):
        await session.report(admitted.id, error)
    assert isinstance(await session.admit(once, call, report_within=60), then)
    assert isinstance(await session.admit(once, {"order": "B"}, report_within=60), Denied)


@pytest.mark.parametrize(
    ("error", "then"), [(None, Admitted), (ToolFailed("No."), Admitted), (OSError(), Waiting)]
)
@pytest.mark.parametrize("noticed_by", ["the inbox", "a call"])
async def test_a_late_report_that_says_what_happened_ends_the_doubt(error, then, noticed_by):
    gate = Gate(GRANTED)
    session = gate.session("s")
    admitted = await session.admit(elsewhere, {"order": "A"}, report_within=0)
    if noticed_by == "a call":
        await session.admit(elsewhere, {"order": "A"}, report_within=60)
    assert len(await sessions.pending(gate.store, "s")) == 1
    await session.report(admitted.id, error)
    assert isinstance(await session.admit(elsewhere, {"order": "A"}, report_within=60), then)


@pytest.mark.slow
def test_threads_share_a_session_and_use_an_approval_once(store):
    gate, paid = Gate(Policy(grants=[Grant("pay", targets=["ok-*"])]), store=store), []
    pay = gate.guard(lambda order: paid.append(order), name="pay", **PAY)
    with gate.session("s"):
        answer(gate, waiting(pay, "big"))

    def work(number):
        with gate.session("s"):
            pay(f"ok-{number}")
            try:
                pay("big")
            except CallWaiting as again:
                return again.question.id

    with ThreadPoolExecutor(8) as pool:
        questions = list(pool.map(work, range(8)))
    assert sorted(paid) == ["big", *(f"ok-{number}" for number in range(8))]
    assert (questions.count(None), len(set(questions))) == (1, 2)
    assert verify(asyncio.run(sessions.receipts(store, "s"))).count == 9


PAYER = """
import sys
from turnbuckle import Grant, Policy
from turnbuckle.gate import Gate

gate = Gate(Policy(grants=[Grant("pay")]), store=sys.argv[1])

@gate.guard(effects="pay", target="order")
def pay(order: str) -> None:
    print("paid", flush=True)
    sys.stdin.read()

with gate.session("s"):
    pay("A")
"""


@pytest.mark.slow
async def test_a_killed_process_leaves_a_question_and_a_live_one_does_not(address, connect):
    gate, paid = Gate(GRANTED, store=connect(address)), []

    @gate.guard(**PAY)
    async def pay(order: str) -> None:
        paid.append(order)

    command = [sys.executable, "-c", PAYER, address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as payer:
        assert payer.stdout.readline() == b"paid\n"
        assert await sessions.pending(gate.store, "s") == []
        payer.kill()
    async with gate.session("s"):
        with pytest.raises(CallWaiting) as raised:
            await pay("A")
    assert (raised.value.question.kind, paid) == ("outcome_unknown", [])
    assert [info.id for info in await gate.store.sessions()] == ["s"]


@pytest.mark.slow
def test_the_gate_loads_nothing_of_agents_models_or_hooks():
    code = "from turnbuckle.gate import Gate; Gate(); import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    packages = {name.split(".")[1] for name in loaded.split() if name.startswith("turnbuckle.")}
    assert packages.isdisjoint({"agent", "capabilities", "hooks", "host", "llm", "models", "runtime"})
