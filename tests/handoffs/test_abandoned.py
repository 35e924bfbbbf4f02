"""A handoff that its caller gives up on: its effects stay in doubt, and its session is closed."""

import asyncio
from contextlib import suppress

import pytest

from tests.gate.shop import Crash, Shop
from tests.handoffs.support import call, caller, scripted
from turnbuckle import (
    Agent,
    Grant,
    Handoff,
    Policy,
    RunContext,
    sessions,
)
from turnbuckle.capabilities import HandleDeferredToolCalls, Hooks
from turnbuckle.exceptions import OutcomeUnknown, ToolFailed
from turnbuckle.store import MemoryStore

GRANTED = Policy(grants=[Grant("payments.refund")])


REFUND = call("refund", order_id="A-17", amount=50)


def billing(shop, *steps, **options):
    return Agent(scripted(REFUND, *steps), name="billing", tools=[shop.refund], **options)


async def test_what_a_waiting_target_had_done_is_in_doubt_once_its_caller_is_cancelled():
    def cancel(ctx, requests):
        raise asyncio.CancelledError

    shop = Shop()
    target = billing(shop, call("refund", order_id="B-1", amount=50))
    boss = caller(target, policy=Policy(grants=[Grant("payments.refund", targets=["A-*"])]))
    with pytest.raises(asyncio.CancelledError):
        await boss.run("go", session_id="s", capabilities=[HandleDeferredToolCalls(cancel)])
    again = await boss.run("go", session_id="s")
    assert (shop.refunds, again.pending[0].targets) == ([("A-17", 50)], ("A-17",))


@pytest.mark.parametrize(
    "ending", [ConnectionError(), asyncio.CancelledError()], ids=["fails", "is cancelled"]
)
async def test_what_a_target_did_is_in_doubt_if_its_answer_never_reached_the_caller(ending):
    def lose():
        raise ending

    shop = Shop()
    boss = caller(Handoff(billing(shop), on_complete=lose), policy=GRANTED)
    with pytest.raises(type(ending)):
        await boss.run("go", session_id="s")
    boss.handoffs = [billing(shop)]
    assert ((await boss.run("go", session_id="s")).status, len(shop.refunds)) == ("suspended", 1)


@pytest.mark.parametrize("target", ["waits", "crashed"])
async def test_cancelling_a_session_ends_its_handoffs_and_receipts_what_they_left_running(target):
    shop = Shop()
    shop.fail_once(Crash())
    boss = caller(billing(shop), policy=GRANTED if target == "crashed" else None)
    with suppress(Crash):
        await boss.run("go", session_id="s")
    await sessions.cancel(boss.store, "s")

    (child,) = await boss.store.sessions(parent_id="s")
    receipts = await sessions.receipts(boss.store, child.id)
    assert (child.status, [receipt.status for receipt in receipts]) == (
        "cancelled",
        ["unknown" if target == "crashed" else "denied"],
    )


async def test_a_targets_handler_cannot_agree_to_repeat_a_call_that_is_in_doubt():
    shop = Shop()
    shop.fail_once(OutcomeUnknown("The line dropped."))
    yes = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    boss = caller(billing(shop, capabilities=[yes]), policy=GRANTED)
    await boss.run("go", session_id="s")
    assert ((await boss.run("go", session_id="s")).status, len(shop.refunds)) == ("suspended", 1)


async def test_a_target_whose_session_was_deleted_while_it_waited_does_not_start_again():
    shop = Shop()
    target = billing(shop, call("refund", order_id="B-1", amount=50))
    boss = caller(target, policy=Policy(grants=[Grant("payments.refund", targets=["A-*"])]))
    (waiting,) = (await boss.run("go", session_id="s")).pending
    (child,) = await boss.store.sessions(parent_id="s")
    await boss.store.delete(child.id)

    done = await boss.resume("s", {waiting.id: True})
    assert shop.refunds == [("A-17", 50)]
    assert "deleted" in done.output


async def statuses_under(store, session_id):
    found = []
    for child in await store.sessions(parent_id=session_id):
        found += [child.status, *await statuses_under(store, child.id)]
    return found


async def test_a_handoff_from_inside_a_tool_is_cancelled_when_it_is_denied_for_having_to_wait():
    async def relay(ctx: RunContext) -> str:
        return (await ctx.turn.call_tool(ctx, "transfer_to_desk", {"task": "go"})).outcome

    shop = Shop()
    desk = caller(billing(shop), name="desk")
    boss = Agent(scripted(call("relay"), REFUND), tools=[relay, shop.refund], handoffs=[desk])
    assert [question.path for question in (await boss.run("go", session_id="s")).pending] == [()]
    assert await statuses_under(boss.store, "s") == ["cancelled", "cancelled"]


async def test_a_waiting_target_is_cancelled_when_a_hook_ends_its_call():
    def refuse(ctx, **_):
        raise ToolFailed("Billing is closed.")

    shop = Shop()
    model = scripted(call("transfer_to_billing", task="go"), REFUND)
    boss = Agent(model, tools=[shop.refund], handoffs=[billing(shop)])
    (waiting,) = (await boss.run("go", session_id="s")).pending
    hooks = Hooks()
    hooks.on.before_tool_execute(tools=["transfer_to_billing"])(refuse)
    assert (await boss.resume("s", {waiting.id: True}, capabilities=[hooks])).status == "suspended"
    assert await statuses_under(boss.store, "s") == ["cancelled"]


class Interrupting(MemoryStore):
    """Calls `interrupt` before it opens a handoff's session."""

    interrupt = None

    async def open(self, session_id, *, parent_id=None):
        if parent_id and self.interrupt:
            self.interrupt()
            await asyncio.sleep(0)
        return await super().open(session_id, parent_id=parent_id)


async def test_a_second_cancellation_does_not_leave_the_target_waiting():
    async def cancel_twice(ctx, requests):
        store.interrupt = running.cancel
        running.cancel()
        await asyncio.Event().wait()

    store = Interrupting()
    boss = caller(billing(Shop()), store=store, capabilities=[HandleDeferredToolCalls(cancel_twice)])
    running = asyncio.create_task(boss.run("go", session_id="s"))
    with pytest.raises(asyncio.CancelledError):
        await running
    assert await statuses_under(store, "s") == ["cancelled"]


async def test_cancelling_again_ends_a_target_that_a_crash_left_waiting():
    def die():
        raise ConnectionError

    store = Interrupting()
    await caller(billing(Shop()), store=store).run("go", session_id="s")
    store.interrupt = die
    with pytest.raises(ConnectionError):
        await sessions.cancel(store, "s")
    store.interrupt = None
    assert not await sessions.cancel(store, "s")
    assert await statuses_under(store, "s") == ["cancelled"]
