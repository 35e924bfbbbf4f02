"""A handoff that needs no answer: what runs, what the target sees, and the limits."""

import asyncio
from dataclasses import dataclass

import pytest

from tests.handoffs.support import call, caller, results, scripted
from turnbuckle import Agent, Handoff, handoff, tool
from turnbuckle.capabilities import Hooks
from turnbuckle.exceptions import (
    HandoffCycleError,
    HandoffDepthError,
    HandoffTimeoutError,
    UsageLimitExceeded,
    UserError,
)
from turnbuckle.llm.llm import LLM
from turnbuckle.messages import ModelRequest, ModelResponse, TextPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import Grant, Policy, verify
from turnbuckle.runtime import clear_runtime_cache, get_runtime_cache
from turnbuckle.testing import Call, Reply, ScriptedAPI
from turnbuckle.turn.run_context import RunContext
from turnbuckle.usage import UsageLimits


def look(what: str = "") -> str:
    return f"saw {what}"


def words(messages):
    return [getattr(p, "content", None) or f"call {p.tool_name}" for m in messages for p in m.parts]


async def test_the_target_runs_with_its_own_tools_and_hooks_and_the_callers_deps():
    fired = []

    def whoami(ctx: RunContext) -> str:
        return f"{ctx.agent_name} for {ctx.deps}"

    hooks = Hooks(before_run=lambda ctx: fired.append(ctx.prompt))
    clerk = Agent(scripted(call("whoami")), name="clerk", tools=[whoami], capabilities=[hooks])
    result = await caller(clerk, policy=Policy(receipt_key="k" * 32)).run("hi", deps="acme")

    assert result.output == "clerk for acme"
    assert fired == ["go"]
    assert (result.usage.requests, result.usage.input_tokens, result.usage.tool_calls) == (4, 40, 2)
    assert [(r.agent, r.tool_name) for r in result.receipts] == [
        ("clerk", "whoami"),
        ("boss", "transfer_to_clerk"),
    ]
    assert verify(result.receipts, "k" * 32).ok


async def test_a_target_with_its_own_policy_still_signs_with_the_callers_key():
    clerk = Agent(scripted(call("look")), name="clerk", tools=[look], policy=Policy(deny=["x.y"]))
    result = await caller(clerk, policy=Policy(receipt_key="k" * 32)).run("hi")
    assert len(result.receipts) == 2
    assert verify(result.receipts, "k" * 32).ok


async def test_a_typed_output_is_the_calls_result():
    @dataclass
    class Quote:
        price: int

    pricer = Agent(scripted(call("final_result", price=3)), name="pricer", output_type=Quote)
    assert results(await caller(pricer).run("hi"))[0].content == {"price": 3}


async def test_the_callers_limits_cover_the_target():
    clerk = Agent(scripted(*[call("look")] * 9), name="clerk", tools=[look])
    with pytest.raises(UsageLimitExceeded, match="request_limit of 4"):
        await caller(clerk).run("hi", usage_limits=UsageLimits(request_limit=4))


async def test_the_agent_is_compiled_once():
    boss = caller(Agent("test", name="clerk"))
    assert boss._compiled() is boss._compiled()


async def test_a_finished_run_without_a_session_leaves_nothing_behind():
    clear_runtime_cache()
    boss = caller(caller(Agent("test", name="clerk"), name="middle"))
    assert (await boss.run("hi")).session_id is None
    assert boss.store._sessions == {}
    assert get_runtime_cache() == {}


async def test_conversations_through_one_target_never_see_each_other():
    seen = []
    clerk = Agent(scripted("ok", seen=seen), name="clerk")
    await clerk.achat("private")
    boss = caller(clerk)
    await asyncio.gather(boss.run("from a", session_id="a"), boss.run("from b", session_id="b"))
    await clerk.achat("again")

    assert sorted(map(words, seen[1:3])) == [["from a", "go"], ["from b", "go"]]
    assert words(seen[3]) == ["private", "ok", "again"]


async def test_each_turn_of_a_conversation_gets_a_new_child():
    seen = []
    boss = caller(Agent(scripted("ok", seen=seen), name="clerk"))
    boss.model = scripted(call("transfer_to_clerk"))
    await boss.achat("one")
    await boss.achat("two")
    assert [words(messages)[-1] for messages in seen] == ["one", "two"]


async def test_a_subclass_wraps_the_targets_achat():
    class Loud(Agent):
        async def achat(self, prompt, **options):
            return (await super().achat(f"{prompt}!", **options)).upper()

    loud = Loud(scripted(), name="loud")
    assert (await caller(loud).run("hi")).output == "GO!"
    assert loud.store._sessions == {}


async def test_an_achat_that_asks_twice_is_refused():
    class Twice(Agent):
        async def achat(self, prompt, **options):
            await super().achat(prompt)
            return await super().achat("and again")

    with pytest.raises(UserError, match="one turn"):
        await caller(Twice("test", name="twice")).run("hi")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, "transfer_to_agent"),
        ("Billing Team (EU)", "transfer_to_billing_team_eu"),
        ("Café", "transfer_to_cafe"),
    ],
)
def test_tool_names(name, expected):
    assert Handoff(Agent("test", name=name)).tool_name == expected


async def test_names_with_no_ascii_form_stay_apart():
    names = ["経理", "営業", "!!!", "x" * 99, "x" * 100]
    targets = [Handoff(Agent(scripted(name), name=name), allow_parallel=True) for name in names]
    result = await Agent("test", handoffs=targets).run("hi")
    assert [part.content for part in results(result)] == names


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a: Agent("test", handoffs=[a, Agent("test")]), "its own name="),
        (lambda a: Agent("test", handoffs=["billing"]), "target is an Agent"),
        (lambda a: Handoff(a, context_policy="sumary"), "Did you mean 'summary'"),
        (lambda a: Handoff(a, max_depth=0), "max_depth"),
        (lambda a: Handoff(a, timeout_seconds=0), "timeout_seconds"),
        (lambda a: Handoff(a, blocked_tools="look"), "list of names"),
        (lambda a: Handoff(a, on_handoff="log"), "is a function"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(UserError, match=message):
        make(Agent("test"))


EARLIER = [ModelRequest.user_text_prompt("first"), ModelResponse([TextPart("reply")])]


async def shown(task="go", **options):
    seen = []
    target = handoff(Agent(scripted("ok", seen=seen), name="clerk"), **options)
    model = scripted(call("look", what="a"), call("look", what="b"), call("transfer_to_clerk", task=task))
    await Agent(model, name="boss", tools=[look], handoffs=[target]).run("now", message_history=EARLIER)
    return words(seen[0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["first", "reply", "now", "go"]),
        ({"task": ""}, ["first", "reply", "now"]),
        ({"context_policy": "none"}, ["go"]),
        ({"context_policy": "none", "task": ""}, ["now"]),
        ({"max_context_messages": 1}, ["now", "go"]),
        (
            {"context_policy": "full"},
            ["first", "reply", "now", "call look", "saw a", "call look", "saw b", "go"],
        ),
        ({"context_policy": "last_n", "max_context_messages": 3}, ["now", "call look", "saw b", "go"]),
        ({"context_policy": "last_n", "max_context_messages": 1}, ["now", "go"]),
    ],
)
async def test_context(options, expected):
    assert await shown(**options) == expected


async def test_a_filter_cannot_separate_a_call_from_its_result():
    def drop_last(data):
        assert (data.source_agent, data.handoff_depth) == ("boss", 1)
        data.messages = data.messages[2:-1]
        return data

    assert await shown(context_policy="full", input_filter=drop_last) == ["now", "call look", "saw a", "go"]


async def test_a_filter_also_covers_the_prompt_that_is_passed_on():
    async def mask(data):
        return [ModelRequest.user_text_prompt("masked")]

    assert await shown(task="", input_filter=mask) == ["masked"]


async def test_input_type_is_the_tools_arguments():
    @dataclass
    class Ticket:
        order: str
        urgent: bool = False

    got = []
    target = Handoff(
        Agent(scripted(), name="clerk"), input_type=Ticket, on_handoff=lambda ctx, task: got.append(task)
    )
    model = scripted(
        call("transfer_to_clerk", urgent=True), call("transfer_to_clerk", order="A-1", urgent=True)
    )
    result = await Agent(model, handoffs=[target]).run("hi")
    assert got == [Ticket("A-1", urgent=True)]
    assert result.output == '{"order":"A-1","urgent":true}'


async def test_a_blocked_tool_cannot_run():
    ran = []

    def erase() -> None:
        ran.append(1)

    clerk = Agent(scripted(call("erase")), name="clerk", tools=[look, erase])
    assert "no tool 'erase'" in (await caller(Handoff(clerk, blocked_tools=["erase"])).run("hi")).output
    with pytest.raises(UserError, match="Did you mean 'erase'"):
        await caller(Handoff(clerk, blocked_tools=["erace"])).run("hi")
    assert ran == []


async def test_a_cycle_is_refused_and_the_model_is_told():
    errors = []
    a = Agent(scripted(call("transfer_to_b")), name="a")
    b = Agent(scripted(call("transfer_to_a")), name="b")
    a.handoffs, b.handoffs = [b], [Handoff(a, on_error=lambda ctx, error: errors.append(error))]
    assert "a -> b -> a would go in a circle" in (await a.run("hi")).output
    assert [type(error) for error in errors] == [HandoffCycleError]


async def test_depth_is_limited_where_cycles_are_allowed():
    errors = []
    a = Agent(scripted(call("transfer_to_a")), name="a")
    a.handoffs = [Handoff(a, detect_cycles=False, max_depth=2, on_error=lambda _, e: errors.append(e))]
    assert "a -> a -> a -> a is past the max_depth of 2" in (await a.run("hi")).output
    assert [type(error) for error in errors] == [HandoffDepthError]


async def test_after_a_timeout_the_same_effect_asks_even_in_a_new_handoff():
    errors, ran = [], []

    @tool(effects=["bank.pay"])
    async def pay() -> None:
        ran.append(1)
        await asyncio.Event().wait()

    clerk = Agent(scripted(call("pay")), name="clerk", tools=[pay])
    target = Handoff(clerk, timeout_seconds=0.2, on_error=lambda _, error: errors.append(error))
    boss = caller(target, policy=Policy(grants=[Grant("bank.pay")]))
    first = await boss.run("hi", session_id="s")
    assert [part.outcome for part in results(first)] == ["interrupted"]
    assert [receipt.status for receipt in first.receipts] == ["unknown", "unknown"]
    assert [type(error) for error in errors] == [HandoffTimeoutError]

    second = await boss.run("try again", session_id="s")
    assert "may already have taken effect" in second.pending[0].reason
    assert ran == [1]


async def test_what_a_failed_target_did_is_not_silently_done_again():
    errors, ran = [], []

    @tool(effects=["bank.pay"])
    def pay() -> None:
        ran.append(1)

    def pays_then_breaks(messages, info):
        if messages[-1].parts[0].part_kind == "tool-return":
            raise ConnectionError("down")
        return ModelResponse([call("pay")])

    clerk = Agent(FunctionModel(pays_then_breaks), name="clerk", tools=[pay])
    target = Handoff(clerk, on_error=lambda _, error: errors.append(str(error)))
    boss = caller(target, policy=Policy(grants=[Grant("bank.pay")]))
    with pytest.raises(ConnectionError):
        await boss.run("hi", session_id="s")
    assert errors == ["down"]
    assert (await boss.run("try again", session_id="s")).status == "suspended"
    assert ran == [1]


async def test_of_two_handoffs_at_once_the_first_runs_and_gets_no_foreign_reasoning():
    both = [Call("transfer_to_billing", {"task": "bill"}), Call("transfer_to_freight", {"task": "ship"})]
    thinking = [
        Reply(calls=[Call("look", {"what": "a"})], reasoning="secret plan", signature="c2ln"),
        Reply(calls=both, reasoning="secret plan", signature="c2ln"),
        "done",
    ]
    with ScriptedAPI(thinking) as theirs, ScriptedAPI(["billed"]) as ours:
        billing = Agent(LLM("openai-responses:gpt-4o-mini", api_base=ours.url, api_key="k"), name="billing")
        boss = Agent(
            LLM("openai-responses:gpt-5", api_base=theirs.url, api_key="k"),
            tools=[look],
            handoffs=[Handoff(billing, context_policy="full"), Agent(scripted("shipped"), name="freight")],
        )
        result = await boss.run("hi")

    _, won, lost = results(result)
    assert (won.content, lost.outcome) == ("billed", "success")
    assert "one at a time" in lost.content
    assert len(theirs.requests[2].tool_results) == 3
    assert "transfer_to_freight" not in [receipt.tool_name for receipt in result.receipts]
    sent = ours.requests[0]
    assert sent.tool_results == ["saw a"]
    assert not [item for item in sent.body["input"] if item.get("type") == "reasoning" or "id" in item]
    assert "secret plan" not in str(sent.body)
