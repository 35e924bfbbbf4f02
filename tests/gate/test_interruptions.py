"""Crashes, timeouts, cancellation and store faults: nothing is silently repeated or run unrecorded."""

import asyncio
import threading

import pytest

from tests.gate.shop import Crash, Shop, calling, refund, statuses
from turnbuckle import (
    Agent,
    Grant,
    Policy,
    SessionBusyError,
    ToolApproved,
    ToolDenied,
    ToolOutcome,
    TurnSuspended,
    sessions,
    tool,
)
from turnbuckle.capabilities import Hooks
from turnbuckle.exceptions import StoreError
from turnbuckle.store import MemoryStore
from turnbuckle.turn.journal import Intent, LateOutcome, Outcome

GRANTED = Policy(grants=[Grant("payments.refund")])


async def crashed(shop, **options):
    agent = shop.agent(**{"policy": GRANTED, **options})
    shop.fail_once(Crash())
    with pytest.raises(Crash):
        await agent.run("go", session_id="s")
    return agent


@pytest.mark.parametrize(
    ("answer", "refunds", "told", "receipts"),
    [
        (ToolOutcome("it went through"), 1, "it went through", ["unknown"]),
        (ToolDenied(), 1, "not run again", ["unknown"]),
        (ToolApproved(), 2, "refunded 50", ["unknown", "passed"]),
    ],
)
async def test_a_call_that_was_running_waits_for_an_answer(answer, refunds, told, receipts):
    shop = Shop()
    agent = await crashed(shop)
    (seen_by_operator,) = await sessions.pending(agent.store, "s")
    with pytest.raises(TurnSuspended):
        await agent.run("go", session_id="s")
    (call,) = (await agent.resume("s")).pending
    assert (call.kind, call.id, len(shop.refunds)) == ("outcome_unknown", seen_by_operator.id, 1)

    done = await agent.resume("s", {call.id: answer})
    assert (len(shop.refunds), statuses(done)) == (refunds, receipts)
    assert told in done.output


@pytest.mark.parametrize("key", ["id", "tool_call_id"])
async def test_sending_the_same_approval_again_after_a_crash_does_not_repeat_the_call(key):
    shop = Shop()
    agent = shop.agent()
    answers = {getattr((await agent.run("go", session_id="s")).pending[0], key): ToolApproved()}
    shop.fail_once(Crash())
    with pytest.raises(Crash):
        await agent.resume("s", answers)

    assert (await agent.resume("s", answers)).pending[0].kind == "outcome_unknown"
    assert len(shop.refunds) == 1


async def test_an_idempotent_call_runs_again_unasked_under_the_same_key_and_grant_use():
    shop = Shop(idempotent=True)
    agent = await crashed(shop, policy=Policy(grants=[Grant("payments.refund", max_uses=2)]))
    assert statuses(await agent.resume("s")) == ["unknown", "passed"]
    assert statuses(await agent.run("again", session_id="s")) == ["passed"]
    assert shop.keys[0] == shop.keys[1] != shop.keys[2]


async def test_an_idempotent_call_that_keeps_killing_its_process_asks_in_the_end():
    shop = Shop(idempotent=True)
    agent = await crashed(shop)
    for _ in range(4):
        shop.fail_once(Crash())
        with pytest.raises(Crash):
            await agent.resume("s")
    [call] = (await agent.resume("s")).pending
    assert (call.kind, len(shop.refunds)) == ("outcome_unknown", 5)
    assert statuses(await agent.resume("s", {call.id: True})) == ["unknown"] * 5 + ["passed"]


async def test_a_result_that_the_hooks_had_not_finished_with_never_reaches_the_model_or_the_journal():
    def crash(ctx, **_):
        raise Crash

    shop = Shop()
    agent = shop.agent(policy=GRANTED, capabilities=[Hooks(after_tool_execute=crash)])
    with pytest.raises(Crash):
        await agent.run("go", session_id="s")
    done = await agent.resume("s")

    assert "ran and succeeded" in done.output
    assert "refunded 50" not in repr(await agent.store.entries("s"))
    assert (len(shop.refunds), statuses(done)) == (1, ["passed"])


async def test_asking_again_after_a_crash_does_not_repeat_what_had_finished():
    def crash_on_second_step(ctx, request):
        if ctx.run_step == 2:
            raise Crash

    shop = Shop()
    agent = shop.agent(policy=GRANTED)
    with pytest.raises(Crash):
        await agent.run("go", session_id="s", capabilities=[Hooks(before_model_request=crash_on_second_step)])
    again = await agent.run("go", session_id="s")
    assert (again.status, len(shop.refunds)) == ("suspended", 1)


async def test_after_a_timeout_an_identical_call_asks_even_under_a_grant():
    shop = Shop(timeout=0.001)
    shop.after_refund = asyncio.Event().wait
    agent = shop.agent(policy=GRANTED)
    first = await agent.run("go", session_id="s")
    assert (statuses(first), first.pending) == (["unknown"], [])
    assert "not known whether" in first.output

    shop.after_refund = None
    assert statuses(await agent.run("go", session_id="s", model=calling(refund("B-2")))) == ["passed"]
    assert (await agent.run("go", session_id="s")).status == "suspended"
    assert statuses(await agent.run("go", session_id="elsewhere")) == ["passed"]


async def test_a_wrap_that_retries_a_timeout_has_to_ask():
    async def retry(ctx, *, args, handler, **_):
        try:
            return await handler(args)
        except Exception:
            return await handler(args)

    shop = Shop(timeout=0.001)
    shop.after_refund = asyncio.Event().wait
    result = await shop.agent(policy=GRANTED, capabilities=[Hooks(tool_execute=retry)]).run("go")
    assert (result.status, len(shop.refunds)) == ("suspended", 1)


async def test_a_tools_own_timeout_error_is_a_failure_not_an_unknown_outcome():
    shop = Shop(timeout=60)
    shop.fail_once(TimeoutError())
    agent = shop.agent(policy=GRANTED)
    with pytest.raises(TimeoutError):
        await agent.run("go", session_id="s")
    assert [receipt.status for receipt in await sessions.receipts(agent.store, "s")] == ["failed"]


async def test_cancelling_keeps_finished_results_closes_the_rest_and_records_a_late_outcome():
    started, release, recorded = threading.Event(), threading.Event(), threading.Event()

    class Watched(MemoryStore):
        async def record_late(self, session_id, outcome):
            await super().record_late(session_id, outcome)
            recorded.set()

    def slow() -> None:
        started.set()
        release.wait(30)

    async def fast() -> str:
        return "quick"

    agent = Agent(calling(("fast", {}), ("slow", {})), tools=[fast, slow], store=Watched())
    turn = asyncio.create_task(agent.run("go", session_id="s"))
    await asyncio.to_thread(started.wait, 30)
    with pytest.raises(SessionBusyError):
        await agent.run("me too", session_id="s")
    assert await sessions.pending(agent.store, "s") == []
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn

    after = await agent.run("next", session_id="s", model=calling(("fast", {})))
    assert [part.outcome for part in after.all_messages()[2].parts] == ["success", "interrupted"]
    assert [r.status for r in await sessions.receipts(agent.store, "s")] == ["passed", "unknown", "passed"]
    release.set()
    await asyncio.to_thread(recorded.wait, 30)
    late = (await agent.store.entries("s"))[-1]
    assert (type(late), late.tool_name, late.status) == (LateOutcome, "slow", "passed")


async def test_a_turn_that_is_cancelled_after_a_crash_keeps_its_unknown_outcome_open():
    shop = Shop()
    agent = await crashed(shop)

    def cancel(ctx):
        raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await agent.resume("s", capabilities=[Hooks(before_run=cancel)])
    assert [call.kind for call in await sessions.pending(agent.store, "s")] == ["outcome_unknown"]


class Faulty(MemoryStore):
    """Fails the first append that holds an entry of one kind."""

    def __init__(self, kind, error):
        super().__init__()
        self.fault = kind, error

    async def open(self, session_id, **options):
        store, journal = self, await super().open(session_id, **options)

        class Journal:
            state, close = journal.state, journal.close

            async def append(self, entries, spend=()):
                if store.fault and any(isinstance(entry, store.fault[0]) for entry in entries):
                    error, store.fault = store.fault[1], None
                    raise error
                await journal.append(entries, spend)

        return Journal()


@pytest.mark.parametrize("error", [StoreError("The disk is full."), OSError("The disk is full.")])
async def test_a_tool_does_not_run_if_its_intent_cannot_be_written_whatever_the_hooks_do(error):
    shop, recover = Shop(), Hooks(tool_execute_error=lambda ctx, **_: "fine")
    agent = shop.agent(policy=GRANTED, store=Faulty(Intent, error), capabilities=[recover])
    with pytest.raises(StoreError, match="disk is full"):
        await agent.run("go", session_id="s")
    assert shop.refunds == []
    assert (await agent.resume("s")).output == "refunded 50"


@pytest.mark.parametrize("error", [StoreError("The disk is full."), SessionBusyError("s")])
async def test_an_outcome_that_cannot_be_written_becomes_unknown(error):
    shop = Shop()
    agent = shop.agent(policy=GRANTED, store=Faulty(Outcome, error))
    with pytest.raises(StoreError):
        await agent.run("go", session_id="s")

    assert (await agent.resume("s")).pending[0].kind == "outcome_unknown"
    late = [entry.status for entry in await agent.store.entries("s") if isinstance(entry, LateOutcome)]
    assert (len(shop.refunds), late) == (1, ["passed"] if isinstance(error, SessionBusyError) else [])


async def test_two_resumes_of_one_approval_run_it_once(tmp_path):
    shop = Shop()
    waiting = await shop.agent(store=tmp_path / "a.db").run("go", session_id="s")
    resumes = [
        shop.agent(store=tmp_path / "a.db").resume("s", {waiting.pending[0].id: True}) for _ in range(4)
    ]
    results = await asyncio.gather(*resumes, return_exceptions=True)

    assert len(shop.refunds) == 1
    assert {getattr(result, "output", type(result)) for result in results} <= {
        "refunded 50",
        SessionBusyError,
    }


async def test_a_call_from_inside_a_tool_passes_the_gate_and_cannot_suspend():
    async def both(ctx):
        results = [await ctx.turn.call_tool(ctx, *refund(order)) for order in ("A-1", "B-1")]
        return [result.outcome for result in results]

    shop, policy = Shop(), Policy(grants=[Grant("payments.refund", targets=["A-*"])])
    result = await shop.agent(("both", {}), tools=[tool(takes_ctx=True)(both)], policy=policy).run("go")
    assert (result.output, shop.refunds) == ("['success', 'denied']", [("A-1", 50)])
    assert statuses(result) == ["passed", "denied", "passed"]
