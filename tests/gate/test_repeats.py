"""What counts as the same call, and the less direct ways in which an effect could happen twice."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, SecretStr

from tests.gate.shop import Crash, Shop, calling, refund, statuses
from turnbuckle import (
    Agent,
    Grant,
    Policy,
    RunContext,
    sessions,
    tool,
)
from turnbuckle.capabilities import Hooks
from turnbuckle.exceptions import CallDeferred, OutcomeUnknown

GRANTED = Policy(grants=[Grant("payments.refund")])


ASK_ABOUT_SETS = """
import enum, pydantic
from turnbuckle import Agent, tool
from tests.gate.shop import calling

Right = enum.Enum("Right", {name: name for name in "abcdefgh"})

class Share(pydantic.BaseModel):
    people: set[str]

@tool(effects="share")
def share(what: Share, note: str): ...

@tool(effects="share")
def allow(rights: set[Right]): ...

names = list("abcdefgh")
model = calling(("share", {"what": {"people": names}, "note": ""}), ("allow", {"rights": names}))
print(*(call.digest for call in Agent(model, tools=[share, allow]).run_sync("go").pending))
"""


@pytest.mark.slow
def test_a_call_with_sets_in_its_arguments_is_the_same_call_in_another_process(pytestconfig):
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", ASK_ABOUT_SETS],
            env={**os.environ, "PYTHONHASHSEED": seed},
            cwd=pytestconfig.rootpath,
        ).split()
        for seed in "12"
    )
    assert (len(first), first) == (2, second)


class Line(BaseModel):
    sku: str
    id: UUID = Field(default_factory=uuid4)
    token: SecretStr = Field(default_factory=lambda: SecretStr("canary"))


@dataclass
class Order:
    lines: list[Line]
    id: UUID = field(default_factory=uuid4)


@pytest.mark.parametrize("alone", [True, False])
async def test_a_default_that_is_new_each_time_keeps_the_value_that_was_approved(alone):
    placed = []

    def place(order: Order) -> None:
        placed.append(order)

    def place_with_note(order: Order, note: str = "") -> None:
        placed.append(order)

    order = {"lines": [{"sku": "K1"}]}
    placing = tool(name="place", effects="order")(place if alone else place_with_note)
    agent = Agent(calling(("place", order if alone else {"order": order})), tools=[placing])
    (waiting,) = (await agent.run("go", session_id="s")).pending
    assert (await agent.resume("s", {waiting.id: True})).status == "completed"

    shown, (line,) = waiting.args["order"], placed[0].lines
    assert (str(placed[0].id), str(line.id)) == (shown["id"], shown["lines"][0]["id"])
    assert line.token.get_secret_value() == "canary"


async def test_an_idempotent_call_asks_if_it_would_run_again_under_another_key():
    shop, amounts = Shop(idempotent=True), count(50)
    drift = Hooks(before_tool_execute=lambda ctx, *, args, **_: {**args, "amount": next(amounts)})
    agent = shop.agent(policy=GRANTED, capabilities=[drift])
    shop.fail_once(Crash())
    with pytest.raises(Crash):
        await agent.run("go", session_id="s")
    again = await agent.resume("s")
    assert shop.refunds == [("A-17", 50)]
    assert "with other arguments" in again.pending[0].reason


@pytest.mark.parametrize("change", [{"target": "amount"}, {"effects": ["payments.refund", "mail.send"]}])
@pytest.mark.parametrize("allowed_by", ["approval", "earlier attempt"])
async def test_what_allowed_a_call_does_not_cover_new_targets_or_effects(change, allowed_by):
    shop, answers = Shop(idempotent=True), {}
    before = shop.agent(policy=Policy(grants=[Grant("payments.refund", targets=["A-*"])]))
    if allowed_by == "approval":
        before.policy = None
        answers = {(await before.run("go", session_id="s")).pending[0].id: True}
    else:
        shop.fail_once(Crash())
        with pytest.raises(Crash):
            await before.run("go", session_id="s")

    shop.refund, shop.refunds = shop.refund.replace(**change), []
    result = await shop.agent(policy=before.policy, store=before.store).resume("s", answers)
    assert (result.status, shop.refunds) == ("suspended", [])


@pytest.mark.parametrize("ending", [Crash(), OutcomeUnknown("It timed out.")], ids=["crash", "timeout"])
async def test_what_an_interrupted_tool_had_called_is_not_silently_called_again(ending):
    endings = [ending]

    @tool(idempotent=True)
    async def script(ctx: RunContext) -> str:
        result = await ctx.turn.call_tool(ctx, *refund())
        if endings:
            raise endings.pop()
        return result.outcome

    shop = Shop()
    agent = shop.agent(("script", {}), tools=[script], policy=GRANTED)
    with suppress(Crash):
        await agent.run("go", session_id="s")
    again = await (agent.resume("s") if isinstance(ending, Crash) else agent.run("go", session_id="s"))
    assert (again.output, len(shop.refunds)) == ("denied", 1)


async def test_a_timeout_is_unknown_even_if_the_tool_fails_as_it_is_stopped():
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            raise ConnectionError("closed while a request was out")

    shop = Shop(timeout=0.001)
    shop.after_refund = hang
    assert statuses(await shop.agent(policy=GRANTED).run("go")) == ["unknown"]


@pytest.mark.parametrize("ending", ["denied", "cancelled"])
async def test_a_tool_that_ran_and_whose_outside_result_never_came_is_unknown(ending):
    shop = Shop()
    shop.fail_once(CallDeferred())
    agent = shop.agent(policy=GRANTED)
    (waiting,) = (await agent.run("go", session_id="s")).pending
    await (
        agent.resume("s", {waiting.id: False}) if ending == "denied" else sessions.cancel(agent.store, "s")
    )

    (receipt,) = await sessions.receipts(agent.store, "s")
    assert (receipt.status, receipt.allowed_by) == ("unknown", f"grant:{GRANTED.grants[0].id}")
    assert (await agent.run("go", session_id="s")).pending[0].kind == "approval"
