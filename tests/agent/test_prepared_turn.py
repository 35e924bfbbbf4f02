"""The prepared turn: one frozen plan, which is what really runs."""

import dataclasses
import json

import pytest

from turnbuckle import Agent, PartDeltaEvent, ToolApproved, TurnSuspended, UserError, tool
from turnbuckle.capabilities import Hooks
from turnbuckle.config import RuntimeConfig
from turnbuckle.runtime import DeliveryChannels, RuntimeMode, SessionCorrelation, default_context_builder
from turnbuckle.runtime.example_harness import PluginHarnessRuntime
from turnbuckle.testing import Call, Reply

MODEL = "gpt-4o-mini"
build = default_context_builder.build_context


def lookup(topic: str) -> str:
    """Return a short fact about the topic."""
    return f"fact about {topic}"


def other() -> None:
    """Do something else."""


def test_a_plan_needs_no_model_or_key_and_is_json_without_secrets():
    agent = Agent(
        name="Researcher",
        instructions="Cite facts.",
        tools=[lookup],
        model_settings={"temperature": 0.2, "extra_headers": {"Authorization": "canary-1"}},
        runtime=RuntimeConfig(metadata={"env": {"KEY": "canary-2"}}),
    )
    context = build(agent, "Paris?", turn_metadata={"token": "canary-3"})
    plan = json.loads(json.dumps(context.to_dict()))

    assert (plan["tools_count"], plan["message_count"], plan["has_system_prompt"]) == (1, 1, True)
    assert (plan["runtime_mode"], plan["streaming_enabled"], plan["agent_id"]) == (
        "sync",
        False,
        "Researcher",
    )
    assert context.get_tool_by_name("lookup").parameters["required"] == ["topic"]
    assert (context.model_ref.temperature, context.runtime_metadata["env"]) == (0.2, {"KEY": "canary-2"})
    assert "canary" not in f"{plan} {context!r}"


@pytest.mark.parametrize(
    ("options", "names"),
    [({}, ["lookup"]), ({"tools": None}, ["lookup"]), ({"tools": []}, []), ({"tools": [other]}, ["other"])],
)
async def test_the_tools_of_the_plan_are_the_tools_that_are_sent(api, options, names):
    api.add("ok")
    context = build(Agent(MODEL, tools=[lookup]), "hi", **options)
    await PluginHarnessRuntime().run_turn(context)
    assert [tool.name for tool in context.tools] == api.requests[0].tool_names == names
    assert context.has_tools() == bool(names)


@pytest.mark.parametrize(
    "edit",
    [
        lambda c: setattr(c, "tools", ()),
        lambda c: setattr(c.model_ref, "model_id", "x"),
        lambda c: setattr(c.transcript, "system_prompt", "x"),
        lambda c: setattr(c.transcript.messages[0].parts[0], "content", "x"),
        lambda c: c.transcript.messages.append(None),
        lambda c: c.tools[0].parameters["properties"]["topic"].update(type="integer"),
        lambda c: c.tools[0].parameters["required"].append("x"),
        lambda c: c.model_ref.model_config.update(temperature=2),
        lambda c: c.turn_metadata["tags"].append("x"),
        lambda c: c.correlation.trace_metadata.update(a=1),
        lambda c: c.delivery.callbacks.append(print),
        lambda c: c.required_features["tool_loop"].clear(),
    ],
)
def test_it_is_frozen_all_the_way_down(edit):
    context = build(Agent(MODEL, tools=[lookup]), "hi", turn_metadata={"tags": []}, callbacks=[print])
    with pytest.raises((AttributeError, TypeError)):
        edit(context)


@pytest.mark.parametrize("mode", list(RuntimeMode))
def test_the_streaming_modes_need_streaming_delivery(mode):
    streaming = DeliveryChannels(enable_streaming=True)
    assert build(Agent(MODEL), "hi", runtime_mode=mode, delivery=streaming).runtime_mode is mode
    if mode in (RuntimeMode.STREAM, RuntimeMode.ASYNC_STREAM):
        with pytest.raises(ValueError, match="enable_streaming=True"):
            build(Agent(MODEL), "hi", runtime_mode=mode)


async def test_every_delivery_channel_delivers(api):
    api.add(Reply(["a", "b", "c"]))
    emitted, called, awaited = [], [], []

    async def later(event):
        awaited.append(event)

    delivery = DeliveryChannels(emitted.append, str.upper, [called.append], [later], True, True)
    context = build(Agent(MODEL), "hi", runtime_mode=RuntimeMode.STREAM, delivery=delivery)

    assert await PluginHarnessRuntime().run_turn(context) == "ABC"
    assert emitted == called == awaited
    assert [e.delta.content_delta for e in emitted if isinstance(e, PartDeltaEvent)] == ["b", "c"]
    assert (emitted[-1].event_kind, emitted[-1].requests) == ("turn_metrics", 1)


async def test_the_harness_runs_a_whole_turn_through_the_hooks_and_the_gate(api):
    api.add(Call("lookup", {"topic": "Paris"}), "Done.")
    started = []
    agent = Agent(
        MODEL,
        tools=[tool(effects="library.read")(lookup)],
        capabilities=[Hooks(before_run=lambda ctx: started.append(ctx.run_id))],
    )
    context = build(agent, "Paris?", correlation=SessionCorrelation(session_id="s", turn_id="t-1"))
    with pytest.raises(TurnSuspended) as waiting:
        await PluginHarnessRuntime().run_turn(context)
    result = await agent.resume("s", {waiting.value.pending[0].id: ToolApproved()})

    assert (result.output, api.requests[1].tool_results) == ("Done.", ["fact about Paris"])
    assert started == ["t-1", "t-1"]
    assert result.receipts[0].turn_id == "t-1"
    with pytest.raises(UserError, match="runs once"):
        await PluginHarnessRuntime().run_turn(context)


async def test_each_step_derives_from_the_context_that_was_run(api):
    api.add(Call("lookup", {"topic": "x"}), "ok")
    context = build(Agent(MODEL, instructions="Old.", tools=[lookup, other]), "hi")
    edited = dataclasses.replace(
        context,
        tools=context.tools[1:],
        transcript=dataclasses.replace(context.transcript, system_prompt="New."),
        model_ref=dataclasses.replace(context.model_ref, model_id="gpt-4o", model_config={"seed": 7}),
    )
    await PluginHarnessRuntime().run_turn(edited)

    sent = api.requests[1]
    assert (sent.model, sent.instructions, sent.tool_names, sent.body["seed"]) == (
        "gpt-4o",
        "New.",
        ["other"],
        7,
    )
    assert "There is no tool 'lookup'" in sent.tool_results[0]


async def test_start_and_run_execute_the_very_object_that_the_builder_made(monkeypatch):
    built, ran = [], []

    def spy(*args, **options):
        built.append(build(*args, **options))
        return built[-1]

    class Echo:
        async def run_turn(self, context):
            ran.append(context)
            return f"{context.runtime_mode} with {context.get_message_count()}"

    monkeypatch.setattr(default_context_builder, "build_context", spy)
    agent = Agent(runtime=Echo(), tools=[lookup])

    assert [agent.start("a"), agent.start("b")] == ["sync with 1", "sync with 3"]
    assert (await agent.run("c")).output == "async with 1"
    assert [id(context) for context in ran] == [id(context) for context in built]
    assert build(agent, "next").get_message_count() == 5


async def test_a_host_outside_a_turn_says_how_to_open_one():
    with pytest.raises(UserError, match="hosted"):
        await build(Agent("test"), "hi").host.request_model()
