"""Writing, combining, wrapping and ordering capabilities."""

import asyncio
from dataclasses import dataclass, field

import pytest

from tests.hooks.support import Script, call, double
from turnbuckle import Agent, CapabilityValidationError, FunctionToolset, RunContext, UserError, WebSearchTool
from turnbuckle.capabilities import (
    AbstractCapability,
    Capability,
    CapabilityOrdering,
    CombinedCapability,
    DynamicCapability,
    Hooks,
    WrapperCapability,
)
from turnbuckle.models.function import FunctionModel


@dataclass
class Settings(AbstractCapability):
    settings: object

    def get_model_settings(self):
        return self.settings


async def test_a_capability_brings_instructions_and_tools_also_after_the_agent_was_made():
    def listed() -> None: ...
    def chosen() -> None: ...

    toolsets = [FunctionToolset([listed]), lambda ctx: FunctionToolset([chosen]), lambda ctx: None]
    capability = Capability(instructions="Fixed.", tools=[double], toolsets=toolsets)
    model = Script(call("whose"), "done")
    agent = Agent(model, instructions="Own.", capabilities=[capability])

    @capability.tool
    def whose(ctx: RunContext[str]) -> str:
        return f"{ctx.deps} {ctx.capability_loaded}"

    @capability.tool_plain
    def plain() -> None: ...

    @capability.instructions
    async def at_each_step(ctx):
        return f"Step {ctx.run_step}."

    capability.instructions()(lambda text="No context.": text)
    agent.system_prompt(dynamic=True)(lambda ctx: f"For {ctx.deps}.")
    await agent.run("Go.", deps="ada")
    assert model.offered[0] == ["double", "whose", "plain", "listed", "chosen"]
    assert model.heard[1] == "ada True"
    assert model.infos[1].instructions.split("\n\n") == [
        "Own.",
        "Fixed.",
        "For ada.",
        "Step 2.",
        "No context.",
    ]


async def test_a_tool_that_is_added_during_a_turn_is_offered_at_the_next_step():
    toolset = FunctionToolset()
    toolset.add_function(lambda: toolset.add_function(double).name, name="grow")
    model = Script(call("grow"), call("double", number=2), "done")
    await Agent(model, capabilities=[Capability(toolsets=[toolset])]).run("Go.")
    assert model.heard[-1] == 4


async def test_later_settings_win_whether_fixed_or_computed():
    model = Script("done")
    layers = [
        Settings(lambda ctx: {"seed": 1, "top_p": 0.1, "max_tokens": 1}),
        Settings({"seed": 2, "max_tokens": 2}),
    ]
    agent = Agent(model, model_settings={"temperature": 0.5, "top_p": 0.9}, capabilities=layers)
    await agent.run("Go.", model_settings={"max_tokens": 3})
    assert model.infos[0].model_settings == {"temperature": 0.5, "top_p": 0.1, "seed": 2, "max_tokens": 3}


async def test_a_runs_capabilities_come_after_the_agents_and_last_one_run():
    model = Script("one", "two")
    agent = Agent(model, capabilities=[Capability(instructions="Always.")])
    await agent.run("Go.", capabilities=[Capability(instructions="Once.", tools=[double])])
    await agent.run("Go.")
    assert [info.instructions for info in model.infos] == ["Always.\n\nOnce.", "Always."]
    assert model.offered == [["double"], []]


@dataclass
class Notes(AbstractCapability):
    notes: list = field(default_factory=list)

    async def for_run(self, ctx):
        return Notes()

    async def before_model_request(self, ctx, request_context):
        self.notes.append(ctx.deps)

    async def after_output_process(self, ctx, **_):
        return self.notes


@pytest.mark.parametrize(
    "hold",
    [
        lambda notes: notes,
        WrapperCapability,
        lambda notes: CombinedCapability([notes.prefix_tools("a")]),
        lambda notes: DynamicCapability(lambda ctx: notes),
    ],
)
async def test_state_and_loads_stay_with_their_run(hold):
    together, shared = asyncio.Barrier(6), Notes()

    async def model(messages, info):
        await together.wait()
        wanted = messages[0].parts[0].content
        if len(messages) == 1:
            return call("load_capability", id=wanted)
        assert ("double" in [tool.name for tool in info.function_tools]) == (wanted == "odd")
        return "done"

    deferred = [
        Capability(id="odd", tools=[double], defer_loading=True),
        Capability(id="even", defer_loading=True),
    ]
    agent = Agent(FunctionModel(model), capabilities=[hold(shared), *deferred])
    results = await asyncio.gather(*(agent.run("odd" if n % 2 else "even", deps=n) for n in range(6)))
    assert [result.output for result in results] == [[n, n] for n in range(6)]
    assert shared.notes == []


async def test_a_function_chooses_a_capability_for_each_run():
    async def choose(ctx):
        return Capability(tools=[double]) if ctx.deps == "admin" else None

    model = Script("one", "two")
    agent = Agent(model, capabilities=[choose])
    await agent.run("Go.", deps="admin")
    await agent.run("Go.", deps="guest")
    assert model.offered == [["double"], []]


async def test_a_wrapper_keeps_all_that_it_does_not_override():
    class Everything(Settings):
        def get_instructions(self):
            return "Inner."

        def get_toolset(self):
            return FunctionToolset([double])

        def get_native_tools(self):
            return [WebSearchTool()]

        async def after_tool_execute(self, ctx, *, result, **_):
            return result + 1

    class Louder(WrapperCapability):
        calls = 0

        def get_instructions(self):
            return super().get_instructions().upper()

        async def after_tool_execute(self, ctx, **values):
            self.calls += 1
            return await super().after_tool_execute(ctx, **values) * 10

    model, louder = Script(call("double", number=1), "done"), Louder(Everything({"seed": 1}))
    await Agent(model, capabilities=[louder, lambda ctx: None]).run("Go.")
    info = model.infos[0]
    assert (info.instructions, info.model_settings, model.heard[1], louder.calls) == (
        "INNER.",
        {"seed": 1},
        30,
        1,
    )
    assert info.model_request_parameters.native_tools == (WebSearchTool(),)


class Demanding(AbstractCapability):
    def get_required_features(self):
        return ["native_hooks"]


@pytest.mark.parametrize(
    ("capability", "named"),
    [
        (Demanding(), "Demanding"),
        (WrapperCapability(CombinedCapability([Demanding(id="later", defer_loading=True)])), "later"),
        (Hooks(before_model_request=lambda ctx, request: request), "before_model_request"),
    ],
)
def test_a_runtime_that_lacks_what_a_capability_needs_is_refused(capability, named):
    with pytest.raises(CapabilityValidationError, match=named):
        Agent("test", runtime="plugin-harness", capabilities=[capability])


def overriding(**methods):
    return type("Custom", (AbstractCapability,), methods)()


@pytest.mark.parametrize(
    ("capabilities", "message"),
    [
        ([Hooks], r"Write Hooks\(\)"),
        (["Hooks"], "not a capability"),
        ([Capability(defer_loading=True)], "explicit id"),
        ([Hooks(id="a"), CombinedCapability([Hooks(id="a")])], "Two capabilities have the id 'a'"),
        (
            [Capability(id="a", tools=[double], defer_loading=True), Capability(id="b", tools=[double])],
            "from a and b",
        ),
        (
            [overriding(get_wrapper_toolset=lambda self, toolset: toolset)],
            "never be called.*wrap_tool_execute",
        ),
        ([overriding(get_toolset=lambda self: [double])], "FunctionToolset"),
        ([Capability(description=["text"])], "must be text"),
        ([Hooks(ordering=CapabilityOrdering(requires=[Notes]))], "requires Notes"),
        (
            [Notes(), Hooks(ordering=CapabilityOrdering("outermost", wrapped_by=[Notes]))],
            "Notes, Hooks contradict",
        ),
    ],
)
def test_mistakes_are_refused_when_the_agent_is_made(capabilities, message):
    with pytest.raises(UserError, match=message):
        Agent("test", capabilities=capabilities)


async def test_instructions_with_a_wrong_signature_are_explained():
    with pytest.raises(UserError, match=r"takes \(a, b\), but must take \(\) or \(ctx\)"):
        await Agent("test", instructions=lambda a, b: "").run("Go.")


async def test_orderings_move_capabilities_and_the_rest_stay_as_listed():
    log = []

    def noting(name, **ordering):
        return Hooks(before_run=lambda ctx: log.append(name), ordering=CapabilityOrdering(**ordering))

    class Group(CombinedCapability):
        def get_ordering(self):
            return CapabilityOrdering(wraps=[Hooks], position="outermost")

    b = noting("b")
    listed = [
        WrapperCapability(noting("last", position="innermost")),
        noting("after b", wrapped_by=[b]),
        noting("a"),
        b,
        CombinedCapability([noting("before b", wraps=[b], requires=[Group])]),
    ]
    await Agent("test", capabilities=[*listed, Group([noting("first"), noting("second")])]).run("Go.")
    assert log == ["first", "second", "a", "before b", "b", "after b", "last"]
