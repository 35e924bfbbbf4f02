"""A target's authority, and its questions on their way to the caller and back."""

import asyncio
from contextlib import suppress

import pytest

from tests.handoffs.support import call, caller, scripted
from turnbuckle import Agent, Handoff, sessions, tool
from turnbuckle.capabilities import HandleDeferredToolCalls, Hooks
from turnbuckle.exceptions import CallDeferred, TurnSuspended, UserError
from turnbuckle.policy import Grant, Policy
from turnbuckle.turn.pending import ToolApproved, ToolDenied, ToolOutcome

APPROVE = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))


@pytest.fixture
def ran():
    return []


@pytest.fixture
def yard(ran):
    def reserve() -> str:
        ran.append("reserve")
        return "reserved"

    @tool(effects=["stock.scrap"], target="lot")
    def scrap(lot: str) -> str:
        ran.append(f"scrap {lot}")
        return "scrapped"

    return Agent(scripted(call("reserve"), call("scrap", lot="7")), name="yard", tools=[reserve, scrap])


@pytest.mark.parametrize("depth", [1, 3])
async def test_an_approval_surfaces_and_resumes_after_a_restart(yard, ran, tmp_path, depth):
    def fresh():
        target = yard
        for level in range(depth - 1):
            target = caller(target, name=f"m{level}")
        return caller(target, store=f"sqlite:///{tmp_path}/a.db")

    first = await (before := fresh()).run("hi", session_id="s")
    await before.store.close()
    (question,) = first.pending
    assert (question.tool_name, question.args) == ("scrap", {"lot": "7"})
    assert question.path == ("m1", "m0", "yard")[-depth:]
    assert first.usage.requests == depth + 2

    boss = fresh()
    assert (await boss.resume("s")).pending == first.pending
    for _ in range(2):
        done = await boss.resume("s", {question.id: ToolApproved(by="ops")})
        assert (done.output, ran) == ("scrapped", ["reserve", "scrap 7"])
        assert (done.usage.requests, done.usage.tool_calls) == (2 * depth + 3, depth + 2)
        assert [r.tool_name for r in done.receipts][:2] == ["reserve", "scrap"]
        assert len(done.receipts) == depth + 2
    assert done.receipts[1].allowed_by == "approval:ops"
    await boss.store.close()


async def test_a_run_without_a_session_keeps_its_children_while_it_waits(yard, ran):
    boss = caller(caller(yard, name="middle"))
    first = await boss.run("hi")
    done = await boss.resume(first.session_id, {first.pending[0].id: ToolDenied("Not that lot.")})
    assert (done.output, ran) == ("Not that lot.", ["reserve"])


async def test_the_callers_handler_answers_without_anything_counting_or_firing_twice(yard):
    fired = []
    target = Handoff(
        yard, on_handoff=lambda: fired.append("start"), on_complete=lambda ctx, output: fired.append(output)
    )
    result = await caller(target, capabilities=[APPROVE]).run("hi")
    assert (result.output, result.usage.requests, fired) == ("scrapped", 5, ["start", "scrapped"])


async def test_a_finished_sibling_is_neither_repeated_nor_lost(yard, ran):
    seen = []
    desk = Agent(scripted("noted", seen=seen), name="desk")
    boss = Agent(
        scripted([call("transfer_to_desk"), call("transfer_to_yard")]),
        handoffs=[Handoff(desk, allow_parallel=True), Handoff(yard, allow_parallel=True)],
    )
    first = await boss.run("hi")
    done = await boss.resume(first.session_id, {first.pending[0].id: True})
    assert (done.output, done.usage.requests, len(seen)) == ("noted | scrapped", 6, 1)


async def test_questions_may_be_answered_one_at_a_time(yard, ran):
    yard.model = scripted([call("scrap", lot="1"), call("scrap", lot="2")])
    boss = caller(yard)
    one, two = (await boss.run("hi", session_id="s")).pending
    assert (await boss.resume("s", {two.id: True})).pending == [one]
    assert ran == ["scrap 2"]
    assert (await boss.resume("s", {one.id: True})).output == "scrapped | scrapped"
    assert ran == ["scrap 2", "scrap 1"]


async def test_an_outside_result_reaches_the_target():
    def weigh() -> str:
        raise CallDeferred

    boss = caller(Agent(scripted(call("weigh")), name="scale", tools=[weigh]))
    (question,) = (await boss.run("hi", session_id="s")).pending
    assert (await boss.resume("s", {question.id: ToolOutcome("3 kg")})).output == "3 kg"


async def innermost(boss):
    return next(info.id for info in await boss.store.sessions() if info.agent == "yard")


async def test_an_answer_may_be_given_to_the_childs_session(yard, ran):
    boss = caller(caller(yard, name="middle"))
    (question,) = (await boss.run("hi", session_id="s")).pending
    await sessions.answer(boss.store, await innermost(boss), {question.id: True})
    assert (await boss.resume("s")).output == "scrapped"


@pytest.mark.parametrize("child_says", [True, False])
async def test_where_the_two_sessions_disagree_the_denial_stands(yard, ran, child_says):
    boss = caller(yard)
    (question,) = (await boss.run("hi", session_id="s")).pending
    await sessions.answer(boss.store, await innermost(boss), {question.id: child_says})
    await sessions.answer(boss.store, "s", {question.id: not child_says})
    assert (await boss.resume("s")).status == "completed"
    assert ran == ["reserve"]


async def test_a_childs_session_cannot_be_run_free_of_its_caller(yard):
    boss = caller(yard)
    await boss.run("hi", session_id="s")
    yard.store, child = boss.store, await innermost(boss)
    for attempt in (yard.resume(child), yard.run("more", session_id=child)):
        with pytest.raises(UserError, match="Resume session 's'"):
            await attempt


async def test_an_achat_cannot_hide_that_it_waits(yard):
    inner = yard.achat

    async def achat(prompt):
        with suppress(TurnSuspended):
            return await inner(prompt)
        return "all done"

    yard.achat = achat
    assert (await caller(yard).run("hi")).status == "suspended"


GRANTED, DENIED = Policy(grants=[Grant("stock.scrap")]), Policy(deny=["stock.*"])


@pytest.mark.parametrize(
    ("callers", "own", "expected"),
    [
        (GRANTED, None, "scrapped"),
        (GRANTED, GRANTED, "scrapped"),
        (GRANTED, Policy(), "asks"),
        (Policy(), GRANTED, "asks"),
        (DENIED, GRANTED, "denied"),
        (GRANTED, DENIED, "denied"),
        (Policy(grants=[Grant("stock.scrap", session_id="s")]), None, "scrapped"),
    ],
)
async def test_the_stricter_policy_decides(yard, ran, callers, own, expected):
    yard.policy = own
    result = await caller(caller(yard, name="middle"), policy=callers).run("hi", session_id="s")
    assert expected in (result.output or "asks")
    assert ("scrap 7" in ran) == (expected == "scrapped")


async def test_a_limited_grant_is_charged_once_for_each_call_across_handoffs(yard):
    boss = caller(yard, policy=Policy(grants=[Grant("stock.scrap", max_uses=2)]))
    assert [(await boss.run("hi")).status for _ in range(3)] == ["completed", "completed", "suspended"]


async def test_a_targets_handler_approves_only_what_its_caller_allows(yard, ran):
    yard.capabilities, yard.policy = [APPROVE], Policy()
    assert (await caller(yard).run("hi")).status == "suspended"
    assert (await caller(yard, policy=GRANTED).run("hi")).output == "scrapped"


async def test_a_targets_handler_cannot_move_a_call_outside_its_callers_grant(yard, ran):
    def elsewhere(ctx, requests):
        return {question.id: ToolApproved(override_args={"lot": "99"}) for question in requests}

    yard.capabilities, yard.policy = [HandleDeferredToolCalls(elsewhere)], Policy()
    result = await caller(yard, policy=Policy(grants=[Grant("stock.scrap", targets=["7"])])).run("hi")
    assert (result.status, ran) == ("suspended", ["reserve"])


async def test_the_callers_approval_lifetime_holds_in_the_target(yard):
    yard.policy = Policy()
    (question,) = (await caller(yard, policy=Policy(approval_ttl=60)).run("hi")).pending
    assert round((question.expires_at - question.asked_at).total_seconds()) == 60


@pytest.mark.parametrize(("callers", "own"), [("plugin-harness", None), (None, "plugin-harness")])
def test_the_two_may_be_on_different_runtimes(yard, ran, callers, own):
    yard.runtime = own
    boss = caller(yard, runtime=callers)
    with pytest.raises(TurnSuspended) as waiting:
        boss.start("hi")
    done = boss.resume_sync(boss.session_id, {waiting.value.pending[0].id: True})
    assert (done.output, ran) == ("scrapped", ["reserve", "scrap 7"])
    assert [receipt.runtime for receipt in done.receipts[1:]] == [own or "native", callers or "native"]


async def test_cancelling_the_caller_ends_the_child_and_leaves_its_effect_in_doubt():
    started = asyncio.Event()

    @tool(effects=["stock.scrap"])
    async def scrap() -> None:
        started.set()
        await asyncio.Event().wait()

    boss = caller(Agent(scripted(call("scrap")), name="yard", tools=[scrap]), policy=GRANTED)
    running = asyncio.create_task(boss.run("hi", session_id="s"))
    await started.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert [info.status for info in await boss.store.sessions()] == ["cancelled", "cancelled"]
    assert "may already have taken effect" in (await boss.run("again", session_id="s")).pending[0].reason


async def test_an_expired_question_is_a_denial_in_the_target(yard, ran):
    boss = caller(yard, policy=Policy(approval_ttl=1e-6))
    await boss.run("hi", session_id="s")
    assert "approval expired" in (await boss.resume("s")).output
    assert ran == ["reserve"]


async def test_a_finished_handoff_is_not_run_again_when_a_wrap_calls_it_twice(yard, ran):
    async def twice(ctx, *, call, tool_def, args, handler):
        await handler(args)
        return await handler(args)

    fired = []
    target = Handoff(yard, on_complete=lambda: fired.append(1))
    result = await caller(target, policy=GRANTED, capabilities=[Hooks(tool_execute=twice)]).run("hi")
    assert (result.output, ran, fired, result.usage.requests) == ("scrapped", ["reserve", "scrap 7"], [1], 5)
