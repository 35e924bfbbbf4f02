"""Hooks that walk away from a call, or make it wait, leave the record whole and skip no other hook."""

import asyncio
from itertools import count

import pytest

from tests.gate.shop import Crash, Shop, calling, refund, statuses
from turnbuckle import (
    Agent,
    Grant,
    Policy,
    RunContext,
    ToolOutcome,
    sessions,
)
from turnbuckle.capabilities import HandleDeferredToolCalls, Hooks
from turnbuckle.exceptions import ApprovalRequired, CallDeferred, ModelRetry, OutcomeUnknown

GRANTED = Policy(grants=[Grant("payments.refund")])


@pytest.mark.parametrize("then", ["cancels", "is_denied", "leaves_at_once"])
async def test_an_attempt_that_a_wrap_walks_away_from_has_one_receipt(then, tmp_path):
    shop, running, tasks = Shop(), asyncio.Event(), []

    async def hang():
        running.set()
        await asyncio.Event().wait()

    async def impatient(ctx, *, args, handler, **_):
        tasks.append(asyncio.ensure_future(handler(args)))
        await (asyncio.sleep(0) if then == "leaves_at_once" else running.wait())
        if then == "cancels":
            tasks[0].cancel()
        elif then == "is_denied":
            await handler({**args, "order_id": "unreadable"})
        return "too slow"

    shop.after_refund = hang
    shop.refund = shop.refund.replace(target=lambda args: {"A-17": "A-17"}[args["order_id"]])
    agent = shop.agent(policy=GRANTED, store=tmp_path / "a.db", capabilities=[Hooks(tool_execute=impatient)])
    result = await agent.run("go")
    tasks[0].cancel()
    await asyncio.wait(tasks)
    assert (len(shop.refunds), [status for status in statuses(result) if status != "denied"]) == (
        1,
        ["unknown"],
    )


async def test_an_inner_call_that_its_tool_walks_away_from_has_a_receipt():
    shop, running, tasks = Shop(), asyncio.Event(), []

    async def hang():
        running.set()
        await asyncio.Event().wait()

    async def outer(ctx: RunContext) -> None:
        tasks.append(asyncio.create_task(ctx.turn.call_tool(ctx, *refund())))
        await running.wait()

    shop.after_refund = hang
    result = await shop.agent(("outer", {}), tools=[outer], policy=GRANTED).run("go", session_id="s")
    tasks[0].cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert {r.tool_name: r.status for r in result.receipts} == {"outer": "passed", "refund": "unknown"}


@pytest.mark.parametrize("point", ["tool_execute", "node_run"])
@pytest.mark.parametrize(("deny", "status"), [([], "suspended"), (["payments.*"], "completed")])
async def test_a_wrap_may_call_its_handler_in_a_task_group(point, deny, status):
    async def grouped(ctx, *, handler, **given):
        async with asyncio.TaskGroup():
            return await handler(given.get("args") or given["node"])

    agent = Shop().agent(policy=Policy(deny=deny), capabilities=[Hooks(**{point: grouped})])
    result = await agent.run("go")
    assert (result.status, statuses(result)) == (status, ["denied"] * len(deny))


@pytest.mark.parametrize("masks_at", ["after_tool_execute", "tool_execute"])
@pytest.mark.parametrize("defers_at", ["after_tool_validate", "before_tool_execute", "tool_execute"])
async def test_an_outside_result_passes_the_other_hooks_when_one_defers_it_again(defers_at, masks_at):
    def defer(ctx, **_):
        raise CallDeferred

    async def mask(ctx, *, args, result=None, handler=None, **_):
        return (result or await handler(args)).replace("4242", "****")

    shop = Shop()
    agent = shop.agent(capabilities=[Hooks(**{defers_at: defer}), Hooks(**{masks_at: mask})])
    (waiting,) = (await agent.run("go", session_id="s")).pending
    done = await agent.resume("s", {waiting.id: ToolOutcome("to card 4242")})
    assert (done.output, shop.refunds) == ("to card ****", [])


async def test_a_reported_outcome_stands_when_the_call_has_made_its_own_arguments_invalid():
    shop = Shop()

    def not_yet_refunded(ctx, **_):
        if shop.refunds:
            raise ModelRetry("That order cannot be refunded. Try another.")

    agent = shop.agent(policy=GRANTED, capabilities=[Hooks(after_tool_validate=not_yet_refunded)])
    shop.fail_once(Crash())
    with pytest.raises(Crash):
        await agent.run("go", session_id="s")
    (waiting,) = await sessions.pending(agent.store, "s")
    assert (await agent.resume("s", {waiting.id: ToolOutcome("it went through")})).output == "it went through"


async def test_an_approver_is_told_when_a_hook_asks_about_a_call_that_has_run():
    def review(ctx, *, result, **_):
        raise ApprovalRequired

    agent = Shop().agent(policy=GRANTED, capabilities=[Hooks(after_tool_execute=review)])
    (waiting,) = (await agent.run("go", session_id="s")).pending
    assert "already ran" in waiting.reason
    assert "did run" in (await agent.resume("s", {waiting.id: False})).output


async def test_an_approver_is_told_when_a_hook_asks_about_a_call_that_is_in_doubt():
    def ask(ctx, **_):
        raise ApprovalRequired

    shop = Shop()
    shop.fail_once(OutcomeUnknown("The line dropped."))
    agent = shop.agent(policy=GRANTED)
    await agent.run("go", session_id="s")
    again = await agent.run("go", session_id="s", capabilities=[Hooks(before_tool_execute=ask)])
    assert "may already have taken effect" in again.pending[0].reason


@pytest.mark.parametrize(("failed", "told"), [(False, "ran and succeeded"), (True, "ran and failed")])
async def test_the_model_hears_that_a_reported_call_happened_even_if_a_hook_fails_on_it(failed, told):
    broken = Hooks(before_tool_execute=lambda ctx, **_: 1 / 0)
    agent = Shop().agent()
    (waiting,) = (await agent.run("go", session_id="s")).pending
    with pytest.raises(ZeroDivisionError):
        await agent.resume("s", {waiting.id: ToolOutcome("by hand", failed=failed)}, capabilities=[broken])
    assert told in (await agent.resume("s")).output


async def test_a_reported_failure_stays_one_when_its_tool_is_gone():
    agent = Shop().agent()
    (waiting,) = (await agent.run("go", session_id="s")).pending
    bare = Agent(calling(), store=agent.store)
    done = await bare.resume("s", {waiting.id: ToolOutcome("Declined.", failed=True)})
    assert done.all_messages()[2].parts[0].outcome == "failed"


async def test_a_call_that_never_stops_asking_suspends_with_a_question_open():
    amounts = count()
    drift = Hooks(before_tool_execute=lambda ctx, *, args, **_: {**args, "amount": next(amounts)})
    yes = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    result = await Shop().agent(capabilities=[drift, yes]).run("go")
    assert (result.status, len(result.pending)) == ("suspended", 1)
