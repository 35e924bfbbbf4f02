"""Hooks that walk away from a call, or make it wait, leave the record whole and skip no other hook."""

import asyncio

import pytest

from tests.gate.shop import Shop, refund, statuses
from turnbuckle import (
    Grant,
    Policy,
    RunContext,
)
from turnbuckle.capabilities import Hooks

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
