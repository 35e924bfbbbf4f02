"""Toolsets that are made of other toolsets, and a tool's own check of its arguments."""

from dataclasses import replace

import pytest

from turnbuckle import (
    Agent,
    CombinedToolset,
    FunctionToolset,
    Grant,
    ModelRetry,
    Policy,
    SkipToolValidation,
    Tool,
    UserError,
    WrapperToolset,
)
from turnbuckle.capabilities import Hooks, Thinking, Toolset
from turnbuckle.gate import Gate
from turnbuckle.testing import Call


@pytest.fixture
def paid():
    return []


@pytest.fixture
def bank(paid):
    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    def balance() -> int:
        return 7

    return FunctionToolset([Tool(pay, effects="bank.pay"), balance])


def agent_with(*toolsets, **parts):
    return Agent("gpt-4o", toolsets=toolsets, **{"policy": Policy(grants=[Grant("bank.pay")]), **parts})


def offered(request):
    return {tool["function"]["name"]: tool["function"] for tool in request.body.get("tools", ())}


def test_combinators_chain_and_a_renamed_tool_still_meets_the_gate(api, bank, paid):
    toolset = CombinedToolset([bank.prefixed("eu"), bank.renamed({"send": "pay"})])
    api.add(Call("send", {"amount": 3}), "Sent.")
    agent = agent_with(toolset, policy=None)
    result = agent.run_sync("Pay.")
    assert list(offered(api.requests[0])) == ["eu_pay", "eu_balance", "send", "balance"]
    assert (result.status, paid) == ("suspended", [])
    agent.resume_sync(result.session_id, {result.pending[0].id: True})
    assert paid == [3]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_filtered_tool_is_not_offered_and_cannot_run(api, bank, paid, is_async):
    def keeps(ctx, tool):
        return tool.name in ctx.deps and tool.metadata["area"] == "bank"

    async def keeps_later(ctx, tool):
        return keeps(ctx, tool)

    api.add(Call("pay", {"amount": 3}), "No.")
    toolset = bank.with_metadata(area="bank").filtered(keeps_later if is_async else keeps)
    agent_with(toolset).run_sync("Pay.", deps=["balance"])
    assert (list(offered(api.requests[0])), paid) == (["balance"], [])


def test_preparing_edits_and_drops_but_cannot_rename(api, bank):
    api.add("Hello.")
    agent_with(bank.prepared(lambda ctx, tools: [replace(tools[0], description="Zahlt.")])).run_sync("Hi")
    assert {name: tool["description"] for name, tool in offered(api.requests[0]).items()} == {"pay": "Zahlt."}
    with pytest.raises(UserError, match="renamed"):
        agent_with(bank.prepared(lambda ctx, tools: [replace(tools[0], name="x")])).run_sync("Hi")


def test_approval_can_be_required_of_every_call_despite_a_grant(api, bank):
    api.add(Call("pay", {"amount": 1}))
    assert agent_with(bank.approval_required()).run_sync("Pay.").status == "suspended"


def skip(ctx, *, args, **_):
    raise SkipToolValidation({"amount": 500})


@pytest.mark.parametrize(
    ("sent", "hooks"),
    [
        (500, {}),
        (5, {"before_tool_execute": lambda ctx, **_: {"amount": 500}}),
        (5, {"before_tool_validate": skip}),
    ],
)
def test_approval_by_function_judges_the_final_arguments(api, bank, paid, sent, hooks):
    toolset = bank.approval_required(lambda ctx, tool, args: args["amount"] > 100).prefixed("eu")
    api.add(Call("eu_pay", {"amount": 2}), "Paid.", Call("eu_pay", {"amount": sent}), "Paid.")
    assert agent_with(toolset).run_sync("Pay a little.").status == "completed"
    agent = agent_with(toolset, capabilities=[Hooks(**hooks)])
    result = agent.run_sync("Pay a lot.")
    assert (result.status, paid) == ("suspended", [2])
    assert agent.resume_sync(result.session_id, {result.pending[0].id: True}).status == "completed"
    assert paid == [2, 500]


def test_deferred_tools_wait_to_be_found(api, bank):
    api.add("Hello.")
    agent_with(bank.defer_loading(["pay"])).run_sync("Hi")
    assert sorted(offered(api.requests[0])) == ["balance", "search_tools"]


def test_a_toolset_comes_from_a_capability_or_a_decorated_function(api, bank):
    api.add("One.", "Two.")
    agent = Agent("gpt-4o", capabilities=[Toolset(bank.prefixed("eu"))])
    agent.toolset(lambda ctx: bank if ctx.deps else None)
    for deps in (False, True):
        agent.run_sync("Hi", deps=deps)
    assert [len(offered(request)) for request in api.requests] == [2, 4]


def test_a_function_toolset_gives_its_options_to_its_tools():
    toolset = FunctionToolset(requires_approval=True, max_retries=3)
    toolset.tool_plain(name="wipe", retries=2)(lambda: None)
    assert (toolset.tools["wipe"].requires_approval, toolset.tools["wipe"].max_retries) == (True, 2)


async def test_an_agent_holds_its_toolsets_open_between_turns(bank):
    class Counted(WrapperToolset):
        holders = 0

        async def __aenter__(self):
            self.holders += 1

        async def __aexit__(self, *_):
            self.holders -= 1

    class Broken(WrapperToolset):
        async def __aenter__(self):
            raise ConnectionError

    counted = Counted(bank)
    async with Agent("test", toolsets=[CombinedToolset([counted.prefixed("eu")])]) as agent:
        await agent.run("Hi")
        assert counted.holders == 1
    with pytest.raises(ConnectionError):
        await Agent("test", toolsets=[CombinedToolset([counted, Broken(bank)])]).__aenter__()
    assert counted.holders == 0


def test_what_would_be_ignored_is_refused(bank):
    with pytest.raises(UserError, match="wrap_tool_execute"):

        class Logging(WrapperToolset):
            async def call_tool(self, name, tool_args, ctx, tool): ...

    class Guard:
        async def call_tool(self, name, tool_args, ctx, tool): ...

    with pytest.raises(UserError, match="wrap_tool_execute"):
        type("Guarded", (Guard, WrapperToolset), {})

    class ByName(WrapperToolset):
        async def get_tools(self, ctx):
            return {tool.name: tool for tool in await super().get_tools(ctx)}

    with pytest.raises(UserError, match="ByName.get_tools must return a list"):
        Agent("test", toolsets=[ByName(bank)]).run_sync("Go.")
    with pytest.raises(UserError, match="Put it in capabilities="):
        Agent("test", toolsets=[Thinking()])
    with pytest.raises(UserError, match="Use Capability"):
        FunctionToolset(instructions="Be careful.")


def within_limit(ctx, amount):
    if amount > ctx.deps:
        raise ModelRetry(f"The most is {ctx.deps}.")


def test_a_validator_of_arguments_sends_a_call_back_before_anyone_is_asked(api, bank):
    api.add(Call("pay", {"amount": "900"}), Call("pay", {"amount": 9}))
    agent = Agent("gpt-4o", tools=[Tool(bank.tools["pay"], args_validator=within_limit)])
    result = agent.run_sync("Pay.", deps=10)
    assert "The most is 10." in api.requests[1].body["messages"][-1]["content"]
    assert [call.args for call in result.pending] == [{"amount": 9}]


def test_a_gate_alone_refuses_a_validator_that_it_would_not_run():
    gate = Gate()

    @gate.guard(args_validator=within_limit)
    def pay(amount: int) -> None: ...

    with gate.session("s"), pytest.raises(UserError, match="Check inside the function"):
        pay(1)
