"""One working day at the support desk, which must go the same way whatever makes the calls."""

import asyncio
import json
from contextlib import suppress

import pytest

from tests.rules.desk import ANN, BO, CY, DI, READ, ZED, making, refund, send
from turnbuckle import Agent, Policy, ToolApproved, ToolDenied, ToolOutcome, UserError, sessions
from turnbuckle.audit import verify_store
from turnbuckle.capabilities import CodeExecution, HandleDeferredToolCalls, SubAgents
from turnbuckle.gate import CallDenied, CallWaiting, Gate
from turnbuckle.runtime import PromptHandoffRuntime
from turnbuckle.temporal import TemporalWorker

SESSION = "ticket"
DAY = [
    refund("A-1", 20),
    refund("A-2", 1500),
    refund("A-3", 3481),
    send("lee@customer.example"),
    READ,
    send("bo@acme.example"),
    refund("A-1", 5),
    send("kim@customer.example"),
]


class Direct:
    """Runs an agent in this process. Each method gives the questions that wait afterwards."""

    def __init__(self, agent):
        self.agent, self.store = agent, agent.store

    async def start(self):
        return (await self.agent.run("Go.", session_id=SESSION, principal=ANN)).pending

    async def record(self, answers):
        return await sessions.answer(self.store, SESSION, answers)

    async def carry_on(self, answers):
        return (await self.agent.resume(SESSION, answers)).pending


async def check_the_day(way, desk):
    [large] = await way.start()
    assert desk.done == [refund("A-1", 20)]
    assert (large.args["amount"], large.requester) == (1500, ANN)
    assert "1,500 is over the 50 that runs alone" in large.reason
    assert "4,980 of today's 5,000 is left" in large.reason
    for who, why in [(ANN, "asked for this"), (DI, "no such role"), (ZED, "tenant"), (None, "no principal")]:
        with pytest.raises(UserError, match=why):
            await way.record({large.id: ToolApproved(principal=who)})
    for _ in range(2):
        [large] = await way.record({large.id: ToolApproved(principal=BO)})
        assert [vote.by for vote in large.votes] == ["bo"]

    [again] = await way.carry_on({large.id: ToolApproved(principal=CY)})
    done = [refund("A-1", 20), refund("A-2", 1500), send("lee@customer.example"), send("bo@acme.example")]
    assert desk.done == done
    assert (again.args["amount"], again.repeats.kind) == (5, "once")

    [outside] = await way.carry_on({again.id: ToolDenied(principal=BO)})
    assert outside.targets == ("kim@customer.example",)
    assert "untrusted text from read_mail" in outside.reason
    await way.record({outside.id: ToolDenied()})
    assert desk.done == done

    store = way.store
    [(account, total)] = (await store.accounts()).items()
    assert (account.tenant, total) == ("acme", 1520)
    chains = [await sessions.receipts(store, session.id) for session in await store.sessions()]
    refunds = [receipt for chain in chains for receipt in chain if receipt.tool_name == "refund"]
    assert [each.status for each in refunds] == ["passed", "passed", "denied", "denied"]
    assert refunds[0].allowed_by == "grant:small-refunds" or "small-refunds" in refunds[0].grants
    assert (refunds[1].allowed_by, refunds[1].requested_by) == ("approval:bo, approval:cy", "ann")
    assert "3,481 is over the 3,480 that is left" in refunds[2].reason
    assert await verify_store(store)


async def test_on_the_native_runtime(desk, policy, store):
    agent = Agent(making([*DAY]), tools=desk.tools, policy=policy, store=store)
    await check_the_day(Direct(agent), desk)


@pytest.mark.slow
async def test_on_an_agent_cli(desk, policy, rig):
    rig.api.add(*(rig.call(name, **args) for name, args in DAY))
    await check_the_day(Direct(rig.agent(tools=desk.tools, policy=policy)), desk)


class Pasted(Direct):
    """A person carries each prompt to a chat window, and each reply back."""

    def __init__(self, agent):
        super().__init__(agent)
        self.calls = [*DAY]

    async def paste(self, pending):
        while pending[0].kind == "handoff":
            name, args = self.calls.pop(0)
            reply = json.dumps({"actions": [{"tool": name, "args": args}]})
            pending = await super().carry_on({pending[0].id: ToolOutcome(reply)})
        return pending

    async def start(self):
        return await self.paste(await super().start())

    async def carry_on(self, answers):
        return await self.paste(await super().carry_on(answers))


async def test_in_a_prompt_handoff(desk, policy):
    runtime = PromptHandoffRuntime("a-chat-window")
    await check_the_day(Pasted(Agent(runtime=runtime, tools=desk.tools, policy=policy)), desk)


LAX = Policy.from_dict({"grants": [{"effect": "payments.refund"}, {"effect": "mail.send"}]})
OBSERVING = Policy(mode="observe")


@pytest.mark.parametrize("own", [None, LAX, OBSERVING], ids=["none", "lax", "observing"])
async def test_through_two_delegations_whatever_the_delegates_policy(desk, policy, own):
    clerk = Agent(making([*DAY]), name="clerk", tools=desk.tools, policy=own)
    task = "delegate_task", {"agent": "clerk", "task": "Go."}
    manager = Agent(making([task]), name="manager", capabilities=[SubAgents([clerk])], policy=own)
    front = Agent(making([("transfer_to_manager", {})]), handoffs=[manager], policy=policy)
    await check_the_day(Direct(front), desk)


async def test_in_a_delegate_whose_caller_is_lax(desk, policy):
    clerk = Agent(making([*DAY]), name="clerk", tools=desk.tools, policy=policy)
    front = Agent(making([("transfer_to_clerk", {})]), handoffs=[clerk], policy=LAX)
    await check_the_day(Direct(front), desk)


class WithNoAgent:
    def __init__(self, desk, policy, store):
        self.store, self.calls = store, [*DAY]
        self.tools = {tool.name: tool for tool in desk.tools}
        self.session = Gate(policy, store=store).session(SESSION, principal=ANN)

    async def start(self):
        while True:
            name, args = self.calls[0]
            try:
                with suppress(CallDenied):
                    await self.session.call(self.tools[name], args)
            except CallWaiting as waiting:
                return waiting.pending
            del self.calls[0]

    async def record(self, answers):
        return await sessions.answer(self.store, SESSION, answers)

    async def carry_on(self, answers):
        await self.record(answers)
        return await self.start()


async def test_with_no_agent(desk, policy, store):
    await check_the_day(WithNoAgent(desk, policy, store), desk)


class OnTemporal:
    def __init__(self, client, store):
        self.client, self.store = client, store

    async def start(self):
        await self.client.submit("desk", "Go.", session_id=SESSION, principal=ANN)
        return (await self.client.wait(SESSION)).pending

    async def record(self, answers):
        await self.client.answer(SESSION, answers)
        return (await self.client.wait(SESSION)).pending

    carry_on = record


@pytest.mark.slow
async def test_on_temporal(desk, policy, temporal, tmp_path):
    agent = Agent(making([*DAY]), name="desk", tools=desk.tools, policy=policy, store=tmp_path / "desk.db")
    async with TemporalWorker(temporal, [agent], grace=0):
        await check_the_day(OnTemporal(temporal, agent.store), desk)

        await temporal.submit("desk", "What did Ann ask?", session_id=SESSION, principal=ZED)
        outcome = await temporal.wait(SESSION)
        assert (outcome.status, "another tenant" in outcome.error) == ("failed", True)
        same_key = {await temporal.submit("desk", "Hello.", key="k", principal=who) for who in (ANN, BO, ZED)}
        assert len(same_key) == 2
        await asyncio.gather(*map(temporal.wait, same_key))


@pytest.mark.slow
async def test_in_a_script_which_cannot_wait_but_has_a_handler(desk, policy):
    calls = [*DAY, refund("A-4", 1000), refund("A-5", 3981)]
    lines = (f"try:\n    await {name}(**{args})\nexcept PermissionError:\n    pass" for name, args in calls)
    asked = []

    def bo_approves_refunds(ctx, requests):
        [question] = requests
        asked.append(question.targets[0])
        return {question.id: ToolApproved(principal=BO)} if question.reviews else None

    model = making([("run_code", {"code": "\n".join(lines)})])
    capabilities = [CodeExecution(), HandleDeferredToolCalls(bo_approves_refunds)]
    agent = Agent(model, tools=desk.tools, policy=policy, capabilities=capabilities)
    await agent.run("Go.", principal=ANN)

    # Bo alone is not enough for the two large refunds, nor does his plain approval repeat the first one.
    assert desk.done == [calls[0], calls[3], calls[5], calls[8]]
    assert asked == ["A-2", "A-3", "A-1", "kim@customer.example", "A-4"]
    assert list((await agent.store.accounts()).values()) == [1020]
