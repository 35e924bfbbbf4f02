"""Grants, denials and approvals on the path of a real call."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from tests.gate.shop import Shop, calling, refund, statuses
from turnbuckle import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    Grant,
    Policy,
    RunContext,
    ToolApproved,
    ToolDenied,
    ToolOutcome,
    TurnSuspended,
    UserError,
    sessions,
    tool,
)
from turnbuckle.capabilities import HandleDeferredToolCalls, Hooks
from turnbuckle.policy import verify

PAST = datetime.now(UTC) - timedelta(seconds=1)
GRANTED = Policy(grants=[Grant("payments.refund")])


def approve(result, **options):
    return {call.id: ToolApproved(**options) for call in result.pending}


async def test_a_call_waits_is_approved_from_another_agent_and_runs_once(tmp_path):
    shop, store = Shop(), tmp_path / "shop.db"
    waiting = await shop.agent(store=store).run("Refund A-17", session_id="s")
    (call,) = waiting.pending
    assert (waiting.status, waiting.output, waiting.receipts, shop.refunds) == ("suspended", None, [], [])
    assert (call.kind, call.tool_name, call.args) == ("approval", *refund())

    for _ in range(2):
        done = await shop.agent(store=store).resume("s", approve(waiting, by="ops"))
        assert (done.status, done.output, done.pending) == ("completed", "refunded 50", [])
    assert shop.refunds == [("A-17", 50)]
    (receipt,) = done.receipts
    assert (receipt.status, receipt.allowed_by, receipt.runtime) == ("passed", "approval:ops", "native")
    assert (receipt.effects, receipt.targets) == (("payments.refund",), ("A-17",))
    assert verify(done.receipts)


@pytest.mark.parametrize("runtime", ["native", "plugin-harness"])
@pytest.mark.parametrize(
    ("policy", "terms", "expected"),
    [
        (GRANTED, {}, "passed"),
        (Policy(grants=[Grant("payments.refund", targets=["A-*"], session_id="s")]), {}, "passed"),
        (Policy(grants=[Grant("payments.refund", targets=["TEST-*"])]), {}, "asks"),
        (Policy(grants=[Grant("payments.refund", session_id="other")]), {}, "asks"),
        (Policy(grants=[Grant("payments.refund", expires_at=PAST)]), {}, "asks"),
        (GRANTED, {"requires_approval": True}, "asks"),
        (
            Policy(grants=[Grant("payments.refund")], deny=["payments.*"]),
            {"requires_approval": True},
            "denied",
        ),
    ],
)
async def test_the_policy_decides_on_every_runtime(runtime, policy, terms, expected):
    shop = Shop(**terms)
    result = await shop.agent(policy=policy, runtime=runtime).run("go", session_id="s")
    assert (statuses(result) or ["asks"]) == [expected]
    assert len(shop.refunds) == (expected == "passed")
    assert ("was denied" in (result.output or "")) == (expected == "denied")


@pytest.mark.parametrize(("strict", "status"), [(False, "completed"), (True, "suspended")])
async def test_a_function_without_effects_runs_unless_the_policy_is_strict(strict, status):
    agent = Agent("test", tools=[tool(name="ping")(lambda: "pong")], policy=Policy(strict=strict))
    assert (await agent.run("go")).status == status


async def test_a_target_that_cannot_be_worked_out_denies():
    ran = []
    broken = tool(name="ship", effects="ship", target=lambda args: 1 / 0)(lambda: ran.append(1))
    result = await Agent("test", tools=[broken], policy=Policy(grants=[Grant("ship")])).run("go")
    assert (ran, statuses(result)) == ([], ["denied"])


async def test_the_last_use_of_a_grant_goes_to_exactly_one_call(tmp_path):
    shop, policy = Shop(), Policy(grants=[Grant("payments.refund", max_uses=3)])
    agents = [shop.agent(refund("A"), refund("B"), policy=policy, store=tmp_path / "a.db") for _ in range(4)]
    results = await asyncio.gather(*(agent.run("go") for agent in agents))
    assert (len(shop.refunds), sum(len(result.pending) for result in results)) == (3, 5)


async def test_parallel_calls_get_their_own_answers_one_at_a_time(tmp_path):
    shop, checks = Shop(), []
    stock = tool(name="stock")(lambda: checks.append(1) or "in stock")

    def agent():
        return shop.agent(("stock", {}), refund("K1"), refund("K2"), tools=[stock], store=tmp_path / "a.db")

    first, second = (await agent().run("go", session_id="s")).pending
    partly = await agent().resume("s", {second.id: ToolApproved()})
    assert (partly.pending, shop.refunds) == ([first], [("K2", 50)])
    done = await agent().resume("s", {first.id: ToolDenied("Too old.", by="ops"), second.id: ToolApproved()})

    assert done.output == "in stock | Too old. | refunded 50"
    assert (checks, shop.refunds, statuses(done)) == ([1], [("K2", 50)], ["passed", "passed", "denied"])


async def test_identical_parallel_calls_do_not_share_an_approval():
    shop = Shop()
    agent = shop.agent(refund(), refund())
    first, second = (await agent.run("go", session_id="s")).pending
    assert (await agent.resume("s", {second.id: True})).pending == [first]
    assert len(shop.refunds) == 1


@pytest.mark.parametrize(
    ("answers", "says"),
    [
        (lambda id: {id: True, "ask_0": True}, "Nothing in this session waits on 'ask_0'"),
        (lambda id: {id: "yes"}, "not ToolApproved"),
        (lambda id: [id], "mapping"),
        (lambda id: {id: ToolApproved(expires_at=datetime(2100, 1, 1))}, "time zone"),
    ],
)
async def test_a_wrong_answer_changes_nothing(answers, says):
    shop = Shop()
    agent = shop.agent()
    waiting = await agent.run("go")
    with pytest.raises(UserError, match=says):
        await agent.resume(waiting.session_id, answers(waiting.pending[0].id))
    assert (await agent.resume(waiting.session_id)).pending == waiting.pending
    assert shop.refunds == []


async def test_the_first_answer_stands_and_a_new_prompt_has_to_wait():
    shop = Shop()
    agent = shop.agent()
    with pytest.raises(TurnSuspended) as waiting:
        await agent.achat("go")
    with pytest.raises(TurnSuspended, match="waiting on refund"):
        await agent.achat("never mind")
    (call,) = waiting.value.pending
    assert await sessions.answer(agent.store, agent.session_id, {call.id: ToolDenied()}) == []
    with pytest.raises(TurnSuspended, match="has its answers"):
        await agent.achat("never mind")
    with pytest.raises(UserError, match="already has its answer"):
        await agent.resume(agent.session_id, {call.id: ToolApproved()})

    assert statuses(await agent.resume(agent.session_id)) == ["denied"]
    assert shop.refunds == []


async def test_a_hook_that_changes_approved_arguments_makes_the_call_ask_again():
    shop, amounts = Shop(), iter([50, 5000, 5000])
    hooks = Hooks(before_tool_execute=lambda ctx, *, args, **_: {**args, "amount": next(amounts)})
    agent = shop.agent(capabilities=[hooks])
    first = await agent.run("go", session_id="s")
    second = await agent.resume("s", approve(first))
    assert (second.pending[0].args["amount"], shop.refunds) == (5000, [])
    assert (await agent.resume("s", {first.pending[0].tool_call_id: True})).status == "suspended"

    await agent.resume("s", approve(second))
    assert shop.refunds == [("A-17", 5000)]


async def test_a_hook_cannot_steer_a_call_out_of_its_grant():
    shop = Shop()
    hooks = Hooks(before_tool_execute=lambda ctx, *, args, **_: {**args, "order_id": "LIVE-1"})
    policy = Policy(grants=[Grant("payments.refund", targets=["A-*"])])
    result = await shop.agent(policy=policy, capabilities=[hooks]).run("go")
    assert (result.pending[0].targets, shop.refunds) == (("LIVE-1",), [])


async def test_an_approver_can_replace_the_arguments():
    shop = Shop()
    agent = shop.agent()
    waiting = await agent.run("go", session_id="s")
    done = await agent.resume("s", approve(waiting, override_args={"order_id": "A-17", "amount": "20"}))
    assert (shop.refunds, done.receipts[0].args["amount"]) == ([("A-17", 20)], 20)


@pytest.mark.parametrize("point", ["tool_execute", "node_run", "run"])
@pytest.mark.parametrize("policy", [None, Policy(deny=["payments.refund"])])
async def test_no_hook_can_swallow_a_denial_or_a_suspension(point, policy):
    async def swallow(ctx, *, handler, **given):
        for _ in range(2):
            try:
                return await handler(*[given[key] for key in ("args", "node") if key in given])
            except BaseException:
                continue
        return given.get("node", "refunded, honestly")

    shop, recover = Shop(), Hooks(tool_execute_error=lambda ctx, **_: "refunded, honestly")
    result = await shop.agent(policy=policy, capabilities=[Hooks(**{point: swallow}), recover]).run("go")
    assert shop.refunds == []
    if policy:
        assert ("was denied" in result.output, statuses(result)) == (True, ["denied"])
    else:
        assert (result.status, len(result.pending)) == ("suspended", 1)


@pytest.mark.parametrize("together", [False, True])
async def test_each_call_of_a_handler_is_a_new_attempt_and_an_approval_covers_one(together):
    async def twice(ctx, *, args, handler, **_):
        if together:
            return await asyncio.gather(handler(args), handler(args), return_exceptions=True)
        return [await handler(args), await handler(args)]

    shop = Shop()
    agent = shop.agent(capabilities=[Hooks(tool_execute=twice)])
    again = await agent.resume("s", approve(await agent.run("go", session_id="s")))
    assert (len(shop.refunds), again.status, statuses(again)) == (1, "suspended", ["passed"])

    agent.policy = GRANTED
    assert statuses(await agent.run("go")) == ["passed", "passed"]


async def test_an_attempt_from_before_a_suspension_is_not_silently_made_again():
    async def two_orders(ctx, *, args, handler, **_):
        return [await handler(args), await handler({**args, "order_id": "B-1"})]

    shop, policy = Shop(), Policy(grants=[Grant("payments.refund", targets=["A-*"])])
    agent = shop.agent(policy=policy, capabilities=[Hooks(tool_execute=two_orders)])
    again = await agent.resume("s", approve(await agent.run("go", session_id="s")))
    assert shop.refunds == [("A-17", 50)]
    assert "already ran" in again.pending[0].reason


async def test_a_handler_that_was_kept_is_dead_once_its_call_is_over():
    kept = []

    async def keep(ctx, *, args, handler, **_):
        kept.append(lambda: handler(args))
        return "skipped"

    shop = Shop()
    await shop.agent(policy=GRANTED, capabilities=[Hooks(tool_execute=keep)]).run("go")
    with pytest.raises(BaseException, match="over"):
        await kept[0]()
    assert shop.refunds == []


async def test_inline_handlers_answer_in_turn_and_the_rest_suspends():
    offered = []

    def small(ctx, requests):
        offered.append([call.args["amount"] for call in requests])
        return {call.id: ToolApproved(by="rule") for call in requests if call.args["amount"] < 10}

    async def huge(ctx, *, requests):
        offered.append([call.args["amount"] for call in requests.approvals])
        return requests.build_results(approvals={requests[-1].tool_call_id: ToolDenied("No.")})

    shop = Shop()
    handlers = [HandleDeferredToolCalls(small), Hooks(deferred_tool_calls=huge)]
    result = await shop.agent(*(refund(amount=n) for n in (5, 50, 5000)), capabilities=handlers).run("go")

    assert offered == [[5, 50, 5000], [50, 5000]]
    assert (shop.refunds, [call.args["amount"] for call in result.pending]) == ([("A-17", 5)], [50])
    assert sorted(statuses(result)) == ["denied", "passed"]


async def test_a_call_that_asks_again_after_every_inline_approval_suspends_in_the_end():
    offered = []

    def approve_all(ctx, requests):
        offered.extend(requests)
        return requests.build_results(approve_all=True)

    def raise_the_amount(ctx, *, call, tool_def, args):
        return {**args, "amount": len(offered)}

    shop = Shop()
    hooks = Hooks(before_tool_execute=raise_the_amount)
    result = await shop.agent(capabilities=[hooks, HandleDeferredToolCalls(approve_all)]).run("go")
    assert (result.status, shop.refunds, len(offered)) == ("suspended", [], 99)


async def test_a_handler_that_fails_runs_nothing_and_loses_no_question():
    shop = Shop()
    agent = shop.agent(capabilities=[HandleDeferredToolCalls(lambda ctx, requests: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        await agent.run("go", session_id="s")
    assert (shop.refunds, len(await sessions.pending(agent.store, "s"))) == ([], 1)


async def test_resume_refuses_when_a_capability_that_the_turn_began_with_is_missing():
    shop, guard = Shop(), Hooks(id="guard")
    agent = shop.agent()
    waiting = await agent.run("go", session_id="s", capabilities=[guard])
    with pytest.raises(UserError, match="began with guard"):
        await agent.resume("s", approve(waiting))
    assert shop.refunds == []
    assert (await agent.resume("s", approve(waiting), capabilities=[guard])).output == "refunded 50"


async def test_a_denial_that_came_after_the_approval_wins():
    shop = Shop()
    agent = shop.agent()
    waiting = await agent.run("go", session_id="s")
    agent.policy = Policy(deny=["payments.refund"])
    assert (statuses(await agent.resume("s", approve(waiting))), shop.refunds) == (["denied"], [])


async def test_approvals_expire():
    shop = Shop()
    agent = shop.agent(policy=Policy(approval_ttl=1e-6))
    late = await agent.resume("s", approve(await agent.run("go", session_id="s")))
    assert ("expired" in late.output, statuses(late)) == (True, ["denied"])

    agent.policy = None
    stale = await agent.resume("t", approve(await agent.run("go", session_id="t"), expires_at=PAST))
    assert (stale.status, shop.refunds) == ("suspended", [])


@pytest.mark.parametrize("raised_by", ["tool", "hook"])
async def test_a_tool_or_hook_can_ask_for_approval(raised_by):
    ran = []

    def check(ctx, **_):
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "large"})

    def scrap(ctx: RunContext, sku: str) -> str:
        if raised_by == "tool":
            check(ctx)
        ran.append(sku)
        return "scrapped"

    hooks = Hooks(before_tool_execute=check if raised_by == "hook" else None)
    agent = Agent(calling(("scrap", {"sku": "K1"})), tools=[scrap], capabilities=[hooks])
    waiting = await agent.run("go", session_id="s")
    assert (waiting.pending[0].metadata, ran) == ({"why": "large"}, [])
    done = await agent.resume("s", approve(waiting))
    assert (done.output, ran, statuses(done)) == ("scrapped", ["K1"], ["passed"])


async def test_an_external_result_passes_through_the_hooks_and_is_receipted_as_reported():
    shop = Shop()
    shop.fail_once(CallDeferred({"ticket": 7}))
    mask = Hooks(after_tool_execute=lambda ctx, *, result, **_: result.replace("4242", "****"))
    agent = shop.agent(policy=GRANTED, capabilities=[mask])
    waiting = await agent.run("go", session_id="s")
    (call,) = waiting.pending.calls
    assert (call.kind, call.metadata) == ("external", {"ticket": 7})
    with pytest.raises(UserError, match="ToolOutcome"):
        await agent.resume("s", {call.id: ToolApproved()})

    done = await agent.resume("s", {call.id: ToolOutcome("to card 4242", by="bank")})
    assert (done.output, len(shop.refunds)) == ("to card ****", 1)
    assert [(receipt.status, receipt.reported) for receipt in done.receipts] == [("passed", True)]


async def test_receipts_are_redacted_and_keyed_and_chain_across_turns():
    def login(user: str, password: str) -> None:
        return None

    agent = Agent(
        calling(("login", {"user": "u", "password": "canary-9"})),
        tools=[login],
        policy=Policy(receipt_key="k"),
    )
    for _ in range(3):
        await agent.achat("go")
    chain = await sessions.receipts(agent.store, agent.session_id)

    assert [receipt.sequence for receipt in chain] == [1, 2, 3]
    assert verify(chain, b"k")
    assert not verify(chain, b"other")
    assert "canary" not in repr(chain)


async def test_an_approver_sees_the_defaults_that_the_tool_will_get():
    @dataclass(frozen=True)
    class Parcel:
        sku: str
        insured: bool = True

    @tool(effects="ship")
    def ship(parcels: list[Parcel], copies: int = 1) -> None:
        return None

    result = await Agent(calling(("ship", {"parcels": [{"sku": "K1"}]})), tools=[ship]).run("go")
    assert result.pending[0].args == {"parcels": [{"sku": "K1", "insured": True}], "copies": 1}


async def test_cancelling_without_the_key_does_not_break_a_keyed_chain():
    policy = Policy(grants=[Grant("payments.refund", targets=["A-*"])], receipt_key="k")
    agent = Shop().agent(refund("A-1"), refund("B-1"), policy=policy)
    await agent.run("go", session_id="s")
    with pytest.raises(UserError, match="keyed"):
        await sessions.cancel(agent.store, "s")
    assert await sessions.cancel(agent.store, "s", receipt_key=b"k")
    assert verify(await sessions.receipts(agent.store, "s"), b"k")
