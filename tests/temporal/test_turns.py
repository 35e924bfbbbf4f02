"""Turns through a real Temporal server, on workers in this process."""

import asyncio
import time
from dataclasses import dataclass

import pytest
from temporalio import activity

from tests.temporal.shop import Shop
from turnbuckle import Agent, RunContext, sessions, tool
from turnbuckle.exceptions import ModelHTTPError, SessionBusyError, UserError
from turnbuckle.messages import ModelResponse, ToolCallPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import verify
from turnbuckle.temporal import TemporalClient, TemporalError, TemporalWorker, TurnOutcome
from turnbuckle.turn.journal import TurnStarted
from turnbuckle.turn.pending import ToolApproved, ToolDenied, ToolOutcome
from turnbuckle.usage import UsageLimits

pytestmark = pytest.mark.slow


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "shop.db")


@pytest.fixture
async def worker(temporal, shop):
    async with TemporalWorker(temporal, [shop.agent], grace=0):
        yield


async def run(temporal, prompt, agent="shop", **options):
    return await temporal.wait(await temporal.submit(agent, prompt, **options))


async def ending(temporal, session):
    while (outcome := await temporal.wait(session)).status == "suspended":
        await asyncio.sleep(0.1)
    return outcome


async def turns(shop, session):
    return sum(isinstance(entry, TurnStarted) for entry in await shop.agent.store.entries(session))


async def statuses(shop, session):
    receipts = await sessions.receipts(shop.agent.store, session)
    assert verify(receipts, shop.agent.policy.receipt_key).ok
    return [receipt.status for receipt in receipts]


async def test_a_turn_waits_in_the_queue_for_a_worker(temporal, shop):
    session = await temporal.submit("shop", "o1")
    async with TemporalWorker(temporal, [shop.agent]):
        assert await temporal.wait(session) == TurnOutcome("completed", "refunded o1")
    assert await statuses(shop, session) == ["passed"]


async def test_a_key_runs_once_however_late_it_comes_again(temporal, shop, worker):
    [session] = set(await asyncio.gather(*(temporal.submit("shop", "slow", key="k") for _ in range(3))))
    with pytest.raises(SessionBusyError):
        await temporal.submit("shop", "o1", session_id=session, key="other")
    with pytest.raises(SessionBusyError):
        await temporal.submit("shop", "o1", session_id=session)
    shop.release.set()
    first = await temporal.wait(session)
    assert await run(temporal, "slow", key="k") == first
    assert (await run(temporal, "o2", session_id=session)).output == "refunded o2"
    assert await run(temporal, "slow", key="k") == first == TurnOutcome("completed", "refunded slow")
    assert shop.refunds == ["slow", "o2"]
    assert await turns(shop, session) == 2


async def test_a_suspended_turn_holds_no_worker(temporal, shop):
    async with TemporalWorker(temporal, [shop.agent], max_turns=1):
        outcome = await run(temporal, "ask1", session_id="s")
        assert (await run(temporal, "o1")).status == "completed"
    assert await temporal.wait("s") == outcome
    [call] = outcome.pending
    assert (outcome.status, call.kind, call.args) == ("suspended", "approval", {"order": "ask1"})
    async with TemporalWorker(temporal, [shop.agent]):
        await temporal.answer("s", {call.id: ToolApproved(by="ops")})
        assert (await temporal.wait("s")).output == "refunded ask1"
    [receipt] = await sessions.receipts(shop.agent.store, "s")
    assert receipt.allowed_by == "approval:ops"


async def test_wrong_answers_are_refused_and_harm_nothing(temporal, shop, worker):
    outcome = await run(temporal, "ask1 ask2", session_id="s")
    one, two = outcome.pending
    with pytest.raises(UserError, match="Nothing in this session waits on 'nope'"):
        await temporal.answer("s", {one.id: True, "nope": True})
    with pytest.raises(UserError, match="not ToolApproved"):
        await temporal.answer("s", {one.id: "yes"})
    assert await temporal.wait("s") == outcome
    await temporal.answer("s", {one.id: ToolDenied("No.")})
    with pytest.raises(UserError, match="already has its answer"):
        await temporal.answer("s", {one.id: True})
    assert (await temporal.wait("s")).pending == [two]
    await temporal.answer("s", {two.id: True})
    assert (await temporal.wait("s")).output == "No.; refunded ask2"
    assert shop.refunds == ["ask2"]
    with pytest.raises(UserError, match="no open turn"):
        await temporal.answer("s", {two.id: True})


async def test_an_answer_that_comes_while_the_turn_runs_is_taken(temporal, shop, worker):
    slow, other = (await run(temporal, "ask-slow ask2", session_id="s")).pending
    await temporal.answer("s", {slow.id: True})
    await shop.running.wait()
    late = asyncio.create_task(temporal.answer("s", {other.id: True}))
    await temporal.answer("s", {slow.id: True})  # a repeat does not wait for the session
    shop.release.set()
    await late
    assert (await temporal.wait("s")).output == "refunded ask-slow; refunded ask2"


async def test_a_full_worker_still_takes_answers_and_cancellations(temporal, shop):
    async with TemporalWorker(temporal, [shop.agent], max_turns=1):
        [call] = (await run(temporal, "ask1", session_id="s")).pending
        await temporal.submit("shop", "slow")
        await shop.running.wait()
        await temporal.answer("s", {call.id: True})
        assert await temporal.cancel("s")
        shop.release.set()
    assert (await sessions.read(shop.agent.store, "s")).status == "cancelled"
    assert shop.refunds == ["slow"]


async def test_a_long_wait_goes_on_in_new_runs(temporal, shop, worker):
    outcome = await run(temporal, "ask1", session_id="s", key="k")
    workflow = temporal.temporal.get_workflow_handle(f"{temporal.task_queue}/s")
    first = (await workflow.describe()).run_id
    while (await workflow.describe()).run_id == first:
        await temporal.resume("shop", "s")
        assert await temporal.wait("s") == outcome
    assert await run(temporal, "ask1", session_id="s", key="k") == outcome
    await temporal.answer("s", {outcome.pending[0].id: True})
    assert (await temporal.wait("s")).output == "refunded ask1"


async def test_an_expiry_wakes_the_turn(temporal, tmp_path):
    shop = Shop(tmp_path / "shop.db", approval_ttl=0.5)
    async with TemporalWorker(temporal, [shop.agent]):
        outcome = await ending(temporal, await temporal.submit("shop", "ask1"))
    assert "approval expired" in outcome.output
    assert shop.refunds == []


async def test_what_is_done_straight_in_the_store_is_noticed(temporal, shop, worker):
    names = ("answered", "resumed", "cancelled")
    outcomes = await asyncio.gather(*(run(temporal, f"ask-{name}", session_id=name) for name in names))
    answered, resumed, _ = ({outcome.pending[0].id: True} for outcome in outcomes)
    await sessions.answer(shop.agent.store, "answered", answered)
    await shop.agent.resume("resumed", resumed)
    await shop.agent.run("o1", session_id="resumed")
    await sessions.cancel(shop.agent.store, "cancelled")
    assert [await ending(temporal, name) for name in names] == [
        TurnOutcome("completed", "refunded ask-answered"),
        TurnOutcome("completed", "refunded ask-resumed"),
        TurnOutcome("cancelled"),
    ]
    assert sorted(shop.refunds) == ["ask-answered", "ask-resumed", "o1"]


@pytest.mark.parametrize(("order", "receipts"), [("ask1", ["denied"]), ("slow", ["unknown"])])
async def test_a_cancelled_turn_leaves_a_usable_session(temporal, shop, worker, order, receipts):
    await temporal.submit("shop", order, session_id="s")
    await (shop.running.wait() if order == "slow" else temporal.wait("s"))
    assert await temporal.cancel("s")
    assert await temporal.wait("s") == TurnOutcome("cancelled")
    assert (await sessions.read(shop.agent.store, "s")).status == "cancelled"
    assert await statuses(shop, "s") == receipts
    assert not await temporal.cancel("s")
    assert (await run(temporal, "o1", session_id="s")).output == "refunded o1"


async def test_a_turn_that_is_cancelled_in_the_queue_never_runs(temporal, shop):
    await temporal.submit("shop", "o1", session_id="s")
    await temporal.temporal.get_workflow_handle(f"{temporal.task_queue}/s").cancel()
    async with TemporalWorker(temporal, [shop.agent]):
        assert await temporal.wait("s") == TurnOutcome("cancelled")
    assert shop.refunds == []


async def test_a_passing_model_error_resumes_the_turn(temporal, shop, worker):
    shop.faults = [ModelHTTPError(503, "m")]
    assert (await run(temporal, "o1", session_id="s")).output == "refunded o1"
    assert (shop.refunds, await turns(shop, "s")) == (["o1"], 1)


async def test_a_session_deleted_before_a_retry_is_not_started_again(temporal, shop, worker, monkeypatch):
    store, open_session = shop.agent.store, shop.agent.store.open

    async def delete_first(session_id, **options):
        monkeypatch.undo()
        if not await store.delete(session_id):
            monkeypatch.setattr(store, "open", delete_first)
        return await open_session(session_id, **options)

    monkeypatch.setattr(store, "open", delete_first)
    shop.faults = [ModelHTTPError(503, "m")]
    outcome = await run(temporal, "o1")
    assert shop.refunds == ["o1"]
    assert "was deleted" in outcome.error


async def test_no_tool_runs_until_temporal_knows_that_the_turn_began(temporal, shop, worker, monkeypatch):
    async def refuse(*_):
        raise ConnectionError

    monkeypatch.setattr("temporalio.client.AsyncActivityHandle.heartbeat", refuse)
    monkeypatch.setattr("turnbuckle.temporal._workflow.MAX_RETRIES", 0)
    assert (await run(temporal, "o1", session_id="s")).status == "failed"
    assert shop.refunds == []
    await temporal.resume("shop", "s")
    assert ((await temporal.wait("s")).output, await turns(shop, "s")) == ("refunded o1", 1)


@pytest.mark.parametrize("gets_further", [False, True])
async def test_a_turn_that_outlives_worker_after_worker_fails_unless_it_gets_further(
    temporal, shop, monkeypatch, gets_further
):
    stuck, steps = asyncio.Queue(), [1, 1, 1, 0] if gets_further else [0, 0, 0, 0]

    async def reply(messages, info):
        if len(steps) == 1:
            return "done"
        if steps[0]:
            steps[0] -= 1
            return ModelResponse([ToolCallPart("refund", {"order": f"o{len(messages)}"})])
        stuck.put_nowait(steps.pop(0))
        return await asyncio.Event().wait()

    monkeypatch.setattr("turnbuckle.temporal._progress.MAX_TAKEOVERS", 2)
    shop.agent.model = FunctionModel(reply)
    await temporal.submit("shop", "Go", session_id="s")
    for _ in range(3):
        async with TemporalWorker(temporal, [shop.agent], grace=0):
            await stuck.get()
    async with TemporalWorker(temporal, [shop.agent]):
        if not gets_further:
            assert "got no further" in (await temporal.wait("s")).error
            await temporal.resume("shop", "s")
        assert (await temporal.wait("s")).output == "done"


async def test_retries_come_to_an_end(temporal, shop, worker, monkeypatch):
    monkeypatch.setattr("turnbuckle.temporal._workflow.MAX_RETRIES", 1)
    shop.faults = [ModelHTTPError(503, "m") for _ in range(3)]
    outcome = await run(temporal, "o1")
    assert (outcome.status, len(shop.faults)) == ("failed", 1)
    assert "503" in outcome.error


async def test_a_lasting_error_fails_the_turn_until_it_is_resumed(temporal, shop, worker):
    key = "sk-ant-api03-" + "a1B2" * 10
    shop.faults = [ModelHTTPError(400, "m", f"bad \ud800 {key}")]
    outcome = await run(temporal, "o1", session_id="s", key="k")
    assert outcome.status == "failed"
    assert "HTTP 400" in outcome.error
    assert key not in outcome.error
    assert (await run(temporal, "o1", session_id="s", key="k")).status == "failed"
    await temporal.resume("shop", "s")
    assert (await temporal.wait("s")).output == "refunded o1"
    assert shop.refunds == ["o1"]


async def test_a_busy_session_is_waited_for(temporal, shop, worker):
    outside = asyncio.create_task(shop.agent.run("slow", session_id="s"))
    await shop.running.wait()
    await temporal.submit("shop", "o1", session_id="s")
    workflow = temporal.temporal.get_workflow_handle(f"{temporal.task_queue}/s")
    while not any(a.attempt > 1 for a in (await workflow.describe()).raw_description.pending_activities):
        await asyncio.sleep(0.05)
    shop.release.set()
    await outside
    assert (await temporal.wait("s")).output == "refunded o1"


@pytest.mark.parametrize("handed_off", [False, True])
async def test_a_call_that_outlasts_a_shutdown_waits_as_unknown(temporal, shop, handed_off):
    async def delegate(messages, info):
        if len(messages) > 1:
            return str(messages[-1].parts[0].content)
        [offered] = info.function_tools
        [argument, *_] = offered.parameters_json_schema["properties"]
        return ModelResponse([ToolCallPart(offered.name, {argument: "slow"})])

    agent = shop.agent
    if handed_off:
        agent = Agent(
            FunctionModel(delegate), name="desk", handoffs=[agent], store=agent.store, policy=agent.policy
        )
    async with TemporalWorker(temporal, [agent], grace=0):
        await temporal.submit(agent.name, "slow", session_id="s")
        await shop.running.wait()
    async with TemporalWorker(temporal, [agent]):
        [call] = (await temporal.wait("s")).pending
        assert (call.kind, call.tool_name) == ("outcome_unknown", "refund")
        await temporal.answer("s", {call.id: ToolOutcome("it went through")})
        assert "it went through" in (await temporal.wait("s")).output
    assert shop.refunds.count("slow") == 1


async def test_a_missed_heartbeat_is_not_a_cancellation(temporal, shop):
    runs = []

    async def stall() -> str:
        """Block the worker's loop for longer than Temporal waits, and then never finish."""
        runs.append(True)
        time.sleep(3.5)
        await asyncio.Event().wait()

    agent = Agent("test", name="stalls", tools=[stall], store=shop.agent.store)
    impatient = TemporalClient(temporal.temporal, task_queue=temporal.task_queue, heartbeat_timeout=2)
    async with TemporalWorker(temporal, [agent], grace=0):
        outcome = await run(impatient, "Go", "stalls")
    assert ([call.kind for call in outcome.pending], runs) == (["outcome_unknown"], [True])


async def test_a_shutdown_lets_a_running_call_finish(temporal, shop):
    finished = []

    async def pack() -> str:
        """Pack the order."""
        shop.running.set()
        await activity.wait_for_cancelled()
        for _ in range(100):  # A worker that gave no grace would cancel this call within these iterations.
            await asyncio.sleep(0)
        finished.append(True)
        return "packed"

    agent = Agent("test", name="packer", tools=[pack], store=shop.agent.store)
    async with TemporalWorker(temporal, [agent]):
        await temporal.submit("packer", "Go", session_id="s")
        await shop.running.wait()
    async with TemporalWorker(temporal, [agent]):
        assert "packed" in (await temporal.wait("s")).output
    assert finished == [True]


async def test_deps_limits_typed_output_and_other_runtimes(temporal, tmp_path):
    @dataclass
    class Total:
        amount: int

    class Echo:
        async def run_turn(self, context):
            return f"echo {context.correlation.session_id}"

    async def deps(agent, session):
        return f"{agent} in {session}"

    def whoami(ctx: RunContext[str]) -> str:
        """Say who this is."""
        return ctx.deps

    async def endless(messages, info):
        return ModelResponse([ToolCallPart("whoami", {})])

    agents = [
        Agent("test", name="who", tools=[whoami]),
        Agent("test", name="typed", output_type=Total),
        Agent(name="echo", runtime=Echo()),
        Agent(FunctionModel(endless), name="endless", tools=[whoami]),
        Agent(FunctionModel(lambda *_: "x" * 3_000_000), name="wordy"),
    ]
    limits = UsageLimits(request_limit=2)
    async with TemporalWorker(temporal, agents, store=tmp_path / "s.db", deps=deps, usage_limits=limits):
        assert "who in s1" in (await run(temporal, "Hi", "who", session_id="s1")).output
        assert (await run(temporal, "Hi", "typed")).output.keys() == {"amount"}
        assert (await run(temporal, "Hi", "echo", session_id="é" * 400)).output == "echo " + "é" * 400
        assert "limit of 2" in (await run(temporal, "Hi", "endless")).error
        assert await run(temporal, "Hi", "wordy") == TurnOutcome("completed", truncated=True)
        assert "Did you mean 'echo'?" in (await run(temporal, "Hi", "ecko")).error


async def test_mistakes_are_named(temporal, temporal_server, shop, worker):
    for problem, prompt, options in [
        ("empty", " ", {}),
        ("is text", ["a"], {}),
        ("limit of 1 MB", "x" * 2**20, {}),
        ("session id", "o1", {"session_id": "a\nb"}),
        ("A key", "o1", {"key": ""}),
    ]:
        with pytest.raises(UserError, match=problem):
            await temporal.submit("shop", prompt, **options)
    with pytest.raises(UserError, match="no open turn"):
        await temporal.wait("never")
    assert not await temporal.cancel("never")
    await temporal.resume("shop", "never")
    assert "no session 'never'" in (await temporal.wait("never")).error
    with pytest.raises(UserError, match="in memory"):
        TemporalWorker(temporal, [Agent("test", name="a")])
    with pytest.raises(UserError, match="name= of its own"):
        TemporalWorker(temporal, [shop.agent, shop.agent])
    with pytest.raises(TemporalError, match="Cannot reach Temporal"):  # this server speaks no TLS
        await TemporalClient.connect(temporal_server.address, api_key="dummy")
    lost = await TemporalClient.connect(temporal_server.address, namespace="nowhere")
    with pytest.raises(TemporalError, match="nowhere"):
        await lost.wait("s")


async def test_a_passing_error_inside_a_tool_that_has_paid_does_not_pay_again(temporal, shop):
    paid = []

    @tool(effects=["payments.refund"], target="order")
    async def pay(order: str) -> None:
        paid.append(order)
        raise ModelHTTPError(529, "the tool's own model")

    model = FunctionModel(lambda messages, info: ModelResponse([ToolCallPart("pay", {"order": "o1"})]))
    agent = Agent(model, name="shop", tools=[pay], policy=shop.agent.policy, store=shop.agent.store)
    async with TemporalWorker(temporal, [agent]):
        outcome = await run(temporal, "Pay.", session_id="s")
    assert (paid, outcome.status) == (["o1"], "suspended")
    assert outcome.pending[0].repeats.tool_name == "pay"
