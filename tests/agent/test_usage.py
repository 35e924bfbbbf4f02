"""What a turn used outside its transcript still counts once it is resumed."""

import pytest

from tests.handoffs.support import call, caller, scripted
from turnbuckle import Agent, RunContext, UsageLimits, tool
from turnbuckle.capabilities import Compaction, Guardrails, Hooks
from turnbuckle.exceptions import GuardrailBlocked, UsageLimitExceeded
from turnbuckle.messages import MessageList, ModelRequest
from turnbuckle.models import ModelRequestParameters

pay = tool(name="pay", effects=["payments.pay"])(lambda: "paid")


async def consult(ctx: RunContext) -> str:
    messages = MessageList([ModelRequest.user_text_prompt("Well?")])
    return (await ctx.turn.ask_model(scripted("Yes."), messages, ModelRequestParameters())).text


async def relay(ctx: RunContext) -> str:
    return (await ctx.turn.call_tool(ctx, "consult", {})).content


async def judge(ctx: RunContext, text: str) -> bool:
    return await consult(ctx) == "Yes." and text != "Scrap it."


async def best_of_two(ctx, *, request_context, handler):
    first, _ = await handler(request_context), await handler(request_context)
    return first


def payer(first="consult", **options):
    return Agent(scripted(call(first), call("pay")), name="payer", tools=[consult, relay, pay], **options)


@pytest.mark.parametrize(
    ("make", "requests"),
    [
        (payer, 3),
        (lambda **store: payer("relay", **store), 3),
        (lambda **store: caller(payer(), **store), 4),
        (lambda **store: payer(capabilities=[Guardrails(check_input=judge)], **store), 4),
        (lambda **store: payer(capabilities=[Hooks(model_request=best_of_two)], **store), 5),
    ],
    ids=["a tool", "a nested call", "a handoff's tool", "a check of the prompt", "a hook that asks twice"],
)
async def test_a_resumed_turn_has_used_what_it_had_when_it_stopped(tmp_path, make, requests):
    agent = make(store=tmp_path / "s.db")
    for _ in range(2):  # and nothing of the turn before
        waiting = await agent.run("Go.", session_id="s")
        assert waiting.usage.requests == requests
        again = await make(store=tmp_path / "s.db").resume("s")
        assert repr(again.usage) == repr(waiting.usage)
        approved = {waiting.pending[0].id: True}
        with pytest.raises(UsageLimitExceeded):
            await agent.resume("s", approved, usage_limits=UsageLimits(request_limit=requests))


async def test_a_summary_counts_after_a_resume():
    summariser = scripted("So far, so good.")
    agent = Agent(scripted("word " * 300), capabilities=[Compaction(1000, model=summariser)])
    while (result := await agent.run("Go on.", session_id="s")).usage.requests == 1:
        pass
    assert repr((await agent.resume("s")).usage) == repr(result.usage)


async def test_a_prompt_that_a_model_refused_leaves_no_session(tmp_path):
    agent = payer(capabilities=[Guardrails(check_input=judge)], store=tmp_path / "s.db")
    with pytest.raises(GuardrailBlocked):
        await agent.run("Scrap it.", session_id="s")
    assert await agent.store.sessions() == []
