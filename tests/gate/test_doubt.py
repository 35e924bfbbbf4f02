"""Doubt in an agent's turn: hooks, handlers, scripts, delegates and new prompts repeat nothing unasked."""

import asyncio
from contextlib import suppress

import pytest

from tests.gate.shop import Shop, calling, refund, statuses
from turnbuckle import (
    Agent,
    Grant,
    ModelResponse,
    ModelRetry,
    Policy,
    RunContext,
    ToolApproved,
    ToolCallPart,
    ToolFailed,
    sessions,
    tool,
)
from turnbuckle.capabilities import CodeExecution, HandleDeferredToolCalls, Hooks
from turnbuckle.models.function import FunctionModel

GRANTED = Policy(grants=[Grant("payments.refund")])


def insistent(call=None):
    """Makes the call again until it is told of a success or a denial."""

    async def model(messages, info):
        last = messages[-1].parts[0]
        if getattr(last, "outcome", None) in ("success", "denied"):
            return str(last.content)
        return ModelResponse([ToolCallPart(*call or refund())])

    return FunctionModel(model)


def raising(error):
    def hook(*_, **__):
        raise error

    return hook


def told(result):
    """What the model heard of its last finished call."""
    return [message for message in result.messages if message.kind == "request"][-1].parts[0].content


async def test_a_turn_that_is_resumed_after_its_tool_raised_warns_the_model_and_asks():
    shop = Shop()
    shop.fail_once(TimeoutError())
    agent = Agent(insistent(), tools=[shop.refund], policy=GRANTED)
    with pytest.raises(TimeoutError):
        await agent.run("go", session_id="s")
    again = await agent.resume("s")
    assert "may have taken effect" in told(again)
    assert (again.pending[0].repeats.targets, len(shop.refunds)) == (("A-17",), 1)


async def test_a_sessions_state_has_the_digests_of_its_calls_in_doubt():
    shop = Shop()
    shop.fail_once(TimeoutError())
    agent = Agent(insistent(), tools=[shop.refund], policy=GRANTED)
    with pytest.raises(TimeoutError):
        await agent.run("go", session_id="s")
    (question,) = (await agent.resume("s")).pending
    assert (await sessions.read(agent.store, "s")).in_doubt == {question.digest}
    await agent.resume("s", {question.id: ToolApproved()})
    assert (await sessions.read(agent.store, "s")).in_doubt == set()


@pytest.mark.parametrize("error", [ModelRetry("Again."), ToolFailed("No good.")])
async def test_a_result_that_a_hook_rejects_is_in_doubt(error):
    shop = Shop()
    hooks = Hooks(after_tool_execute=raising(error))
    result = await Agent(insistent(), tools=[shop.refund], capabilities=[hooks], policy=GRANTED).run("go")
    assert told(result).startswith(error.message)
    assert "may have taken effect" in told(result)
    assert (result.pending[0].repeats.tool_call_id, len(shop.refunds)) == (result.receipts[0].tool_call_id, 1)


async def test_an_error_that_a_hook_recovers_from_is_still_in_doubt():
    shop = Shop()
    shop.fail_once(TimeoutError())
    hooks = Hooks(tool_execute_error=lambda ctx, **_: "Try later.")
    agent = shop.agent(capabilities=[hooks], policy=GRANTED)
    assert "may have taken effect" in (await agent.run("go", session_id="s")).output
    assert (await agent.run("go", session_id="s")).pending[0].repeats


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_wrap_that_retries_an_error_asks_unless_the_tool_is_idempotent(idempotent):
    async def retry(ctx, *, args, handler, **_):
        with suppress(TimeoutError):
            return await handler(args)
        return await handler(args)

    shop = Shop(idempotent=idempotent)
    shop.fail_once(TimeoutError())
    agent = shop.agent(capabilities=[Hooks(tool_execute=retry)], policy=GRANTED)
    result = await agent.run("go", session_id="s")
    if not idempotent:
        assert (len(shop.refunds), bool(result.pending[0].repeats)) == (1, True)
        result = await agent.resume("s", {result.pending[0].id: True})
    assert (result.output, len(shop.refunds), len(set(shop.keys))) == ("refunded 50", 2, 1)
    assert (await sessions.read(agent.store, "s")).doubts == {}


@pytest.mark.parametrize(
    "handler",
    [
        lambda ctx, requests: {call.id: ToolApproved(by="rule") for call in requests.approvals},
        lambda ctx, requests: {call.tool_call_id: True for call in requests},
        lambda ctx, requests: requests.build_results(approve_all=True),
    ],
)
@pytest.mark.parametrize("next_handler_knows", [False, True])
async def test_a_handlers_plain_approval_leaves_a_repeat_to_whoever_comes_next(handler, next_handler_knows):
    def knowing(ctx, requests):
        return {call.id: ToolApproved(repeat=True) for call in requests} if next_handler_knows else None

    shop = Shop(timeout=0.001)

    async def hang_once():
        shop.after_refund = None
        await asyncio.Event().wait()

    shop.after_refund = hang_once
    handlers = [HandleDeferredToolCalls(handler), HandleDeferredToolCalls(knowing)]
    result = await Agent(insistent(), tools=[shop.refund], capabilities=handlers).run("go")
    assert statuses(result) == (["unknown", "passed"] if next_handler_knows else ["unknown"])
    assert result.status == ("completed" if next_handler_knows else "suspended")


async def test_an_approval_does_not_cover_a_doubt_that_arose_after_its_question():
    shop = Shop()
    agent = shop.agent(refund(amount=50), refund(amount=60))
    first, second = (await agent.run("go", session_id="s")).pending
    shop.fail_once(TimeoutError())
    with pytest.raises(TimeoutError):
        await agent.resume("s", {first.id: True})
    (again,) = (await agent.resume("s", {second.id: True})).pending
    assert (again.args["amount"], again.repeats.args["amount"], len(shop.refunds)) == (60, 50, 1)


@pytest.mark.parametrize("error", [asyncio.CancelledError, ConnectionError])
async def test_a_job_that_is_run_again_after_its_turn_failed_asks_before_it_pays_again(error):
    async def model(messages, info):
        if messages[-1].parts[0].part_kind == "user-prompt":
            return ModelResponse([ToolCallPart(*refund())])
        raise error

    shop = Shop()
    agent = shop.agent(policy=GRANTED)
    with pytest.raises(error):
        await agent.run("go", session_id="s", model=FunctionModel(model))

    assert statuses(await agent.run("go", session_id="s", model=calling(refund(amount=51)))) == ["passed"]
    (again,) = (await agent.run("go", session_id="s")).pending
    assert (again.repeats.kind, "failed or was cancelled" in again.reason) == ("finished", True)
    await agent.resume("s", {again.id: True})
    assert shop.keys[0] == shop.keys[2]
    assert statuses(await agent.run("go", session_id="s")) == ["passed"]


async def test_a_failed_turn_that_is_resumed_to_its_end_leaves_no_doubt():
    errors = [ConnectionError()]

    def fail_once(ctx, request_context):
        if ctx.run_step > 1 and errors:
            raise errors.pop()
        return request_context

    shop = Shop()
    agent = shop.agent(policy=GRANTED, capabilities=[Hooks(before_model_request=fail_once)])
    with pytest.raises(ConnectionError):
        await agent.run("go", session_id="s")
    await agent.resume("s")
    assert statuses(await agent.run("go", session_id="s")) == ["passed"]


@pytest.mark.parametrize("ending", ["{}['typo']", "while True: pass"])
async def test_a_script_that_fails_after_paying_says_what_ran_and_cannot_pay_again(ending):
    shop, pay = Shop(), "await refund(order_id='A-17', amount=50)"
    agent = shop.agent(capabilities=[CodeExecution(timeout=0.2)], policy=GRANTED)
    first = await agent.run("go", session_id="s", model=calling(("run_code", {"code": f"{pay}\n{ending}"})))
    assert 'refund with {"order_id":"A-17","amount":50}' in first.output
    second = await agent.run("go", session_id="s", model=calling(("run_code", {"code": pay})))
    assert "Call it directly" in second.output
    assert ((await agent.run("go", session_id="s")).pending[0].repeats.targets, len(shop.refunds)) == (
        ("A-17",),
        1,
    )


def delegating(shop, model, **options):
    billing = Agent(model, name="billing", tools=[shop.refund])
    return Agent(calling(("transfer_to_billing", {"task": "Refund it."})), handoffs=[billing], **options)


async def test_what_a_delegate_finished_before_it_failed_is_in_doubt_until_a_repeat_succeeds():
    errors = [ConnectionError()]

    async def model(messages, info):
        if messages[-1].parts[0].part_kind == "user-prompt":
            return ModelResponse([ToolCallPart(*refund())])
        if errors:
            raise errors.pop()
        return "done"

    shop = Shop()
    boss = delegating(shop, FunctionModel(model), policy=GRANTED)
    with pytest.raises(ConnectionError):
        await boss.run("go", session_id="s")
    assert "refund with" in (await boss.resume("s")).output

    (again,) = (await boss.run("go", session_id="s")).pending
    assert (again.path, again.repeats.session_id.startswith("handoff_")) == (("billing",), True)
    await boss.resume("s", {again.id: True})
    assert (await boss.run("go", session_id="s")).status == "completed"
    assert shop.keys[0] == shop.keys[1] != shop.keys[2]


async def test_a_delegates_receipt_names_its_callers_grant_too():
    shop = Shop()
    boss = delegating(
        shop, calling(refund()), policy=Policy(grants=[Grant("payments.*", id="boss", max_uses=1)])
    )
    boss.handoffs[0].policy = Policy(grants=[Grant("payments.refund", id="own")])
    receipt = (await boss.run("go")).receipts[0]
    assert (receipt.allowed_by, receipt.grants) == ("grant:own", ("own", "boss"))


async def test_the_same_call_id_and_arguments_in_another_turn_get_another_key():
    keys = []

    @tool(effects="payments.refund")
    async def pay(ctx: RunContext) -> None:
        keys.append((ctx.tool_call_id, ctx.idempotency_key))

    async def model(messages, info):
        return ModelResponse([ToolCallPart("pay", {}, "call_1")]) if len(messages) == 1 else "done"

    for _ in range(2):
        await Agent(FunctionModel(model), tools=[pay], policy=GRANTED).run("go")
    assert keys[0][0] == keys[1][0]
    assert keys[0][1] != keys[1][1]
