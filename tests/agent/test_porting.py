"""Programs as they are written for PydanticAI, with only the import changed."""

import asyncio
import json
from dataclasses import dataclass
from datetime import date
from importlib import import_module
from pathlib import Path
from typing import get_args

import jsonschema
import pytest
from pydantic import BaseModel, Field, SecretStr

import turnbuckle
from turnbuckle import (
    Agent,
    AgentSpec,
    Capability,
    ModelHTTPError,
    ModelMessagesTypeAdapter,
    ModelRetry,
    RunContext,
    Tool,
    UserError,
    UserPromptPart,
    _ported,
    capture_run_messages,
    format_as_xml,
)
from turnbuckle.capabilities import Caching, Hooks
from turnbuckle.exceptions import TurnbuckleWarning
from turnbuckle.models.fallback import FallbackModel
from turnbuckle.testing import Call, Error


def test_a_tool_decorator_takes_retries():
    agent = Agent("test")

    @agent.tool(retries=3)
    def knock(ctx: RunContext) -> int:
        if not ctx.last_attempt:
            raise ModelRetry("Nobody came.")
        return ctx.retry

    assert agent.start("Knock.") == '{"knock":3}'


async def test_a_validator_that_skips_partial_outputs_sees_the_whole_one():
    agent = Agent("test")

    @agent.output_validator
    def shout(ctx: RunContext, output: str) -> str:
        return output if ctx.partial_output else output.upper()

    async with agent.run_stream("Hello") as stream:
        assert (await stream.get_output()).isupper()


def test_the_fallback_model_is_among_the_models(api):
    api.add(Error(503, "busy"), "From the second.")
    assert Agent(FallbackModel("gpt-4o", "claude-sonnet-4-5")).start("Hello") == "From the second."


def test_every_kind_of_part_is_named_by_the_package():
    for part in get_args(turnbuckle.ModelRequestPart | turnbuckle.ModelResponsePart):
        assert getattr(turnbuckle, part.__name__) is part


def test_a_retry_prompt_gives_the_text_that_the_model_was_sent(api):
    def knock() -> str:
        raise ModelRetry("Nobody came.")

    api.add(Call("knock", {}), "I will come back.")
    [retry] = Agent("gpt-4o", tools=[knock]).run_sync("Knock.").messages[2].parts
    assert retry.model_response() == api.requests[1].body["messages"][-1]["content"]


def system(request):
    return request.body["messages"][0]["content"]


@pytest.mark.parametrize(
    "path",
    [
        "capabilities.hooks:Hooks",
        "capabilities.combined:CombinedCapability",
        "capabilities.wrapper:WrapperCapability",
        "capabilities.native_or_local:NativeOrLocalTool",
        "run:AgentRun",
        "result:StreamedRunResult",
    ],
)
def test_a_class_lives_at_the_same_path(path):
    module, name = f"turnbuckle.{path}".split(":")
    assert getattr(import_module(module), name).__module__ == module


def test_the_agent_module_has_the_nodes_and_the_capture():
    for name in ("CallToolsNode", "ModelRequestNode", "UserPromptNode", "capture_run_messages"):
        assert getattr(turnbuckle.agent, name) is getattr(turnbuckle, name)


@pytest.mark.parametrize(
    "options",
    [{"model": "gpt-4o"}, {"model": "local"}, {"runtime": "claude-code"}],
    ids=["provider", "local", "cli"],
)
def test_a_test_suite_can_forbid_real_models(api, monkeypatch, options):
    monkeypatch.setattr("turnbuckle.models.ALLOW_MODEL_REQUESTS", False)
    with pytest.raises(UserError, match="ALLOW_MODEL_REQUESTS is False"):
        Agent(**options).run_sync("Hi")
    assert Agent("test").run_sync("Hi").status == "completed"
    assert not api.requests


@pytest.mark.parametrize("name", _ported.AGENT_SETTINGS)
def test_assigning_a_setting_that_nothing_reads_gets_a_warning(name):
    with pytest.warns(TurnbuckleWarning, match=f"agent.{name} has no effect"):
        setattr(Agent("test"), name, True)


def test_a_hook_point_that_we_lack_names_its_replacement():
    with pytest.raises(UserError, match="Use before_model_request, or use ProcessHistory"):
        Hooks(process_history=print)


def test_a_system_prompt_comes_before_the_instructions_and_the_request_knows_both(api):
    api.add("Hello.")
    agent = Agent("gpt-4o", system_prompt=["One.", "Two."], instructions="Three.", description="Counts.")
    request = agent.run_sync("Hi").all_messages()[0]
    assert system(api.requests[0]) == request.instructions == "One.\n\nTwo.\n\nThree."
    assert agent.description == "Counts."


async def test_parts_and_streams_have_timestamps_that_survive_saving():
    async with Agent("test").run_stream("Hi") as stream:
        stamps = {stream.timestamp async for _ in stream.stream_output()}
    request = stream.all_messages()[0]
    [loaded] = ModelMessagesTypeAdapter.validate_json(stream.new_messages_json())[0].parts
    assert loaded.timestamp == request.parts[0].timestamp == request.timestamp
    assert loaded == UserPromptPart("Hi")
    assert stamps == {stream.timestamp}


def test_the_model_can_be_told_something_else_about_its_answer(api):
    api.add(Call("final_result", {"response": 1}), Call("final_result", {"response": 2}), "Text.")
    agent = Agent("gpt-4o", output_type=int)
    first = agent.run_sync("Pick.")
    agent.run_sync("Pick.", message_history=first.all_messages(output_tool_return_content="Not that one."))
    assert api.requests[1].body["messages"][2]["content"] == "Not that one."
    assert b"Not that one." not in first.all_messages_json()
    with pytest.raises(UserError, match="did not end with an output tool"):
        Agent("gpt-4o").run_sync("Hi").new_messages(output_tool_return_content="No.")


async def test_an_override_wins_in_its_own_task_and_block_alone():
    def who(ctx: RunContext[str]) -> str:
        return ctx.deps

    agent = Agent("vllm:unreachable")

    async def as_(name):
        with agent.override(model="test", deps=name), agent.override(tools=[who]):
            await asyncio.sleep(0)
            return (await agent.run("Who?", deps="nobody", model="vllm:other")).output

    assert await asyncio.gather(as_("ann"), as_("bo")) == ['{"who":"ann"}', '{"who":"bo"}']
    assert (agent.model, agent.tools) == ("vllm:unreachable", [])
    with pytest.raises(UserError, match="Did you mean 'model'"), agent.override(modle="test"):
        pass


def test_an_overridden_agent_keeps_its_conversation_and_reaches_through_a_delegation(api):
    api.add("One.", "Two.", "Three.")
    agent = Agent("gpt-4o", name="clerk", instructions="Old.")
    with agent.override(instructions="New."):
        agent.chat("first")
        Agent("test", handoffs=[agent]).run_sync("Delegate.")
    agent.chat("second")
    assert list(map(system, api.requests)) == ["New.", "New.", "Old."]
    assert len(api.requests[2].body["messages"]) == 4


def test_the_first_turns_messages_are_captured_though_it_fails(api):
    def ask_another() -> str:
        return Agent("test").run_sync("Inner.").output

    api.add(Call("ask_another", {}), Error(400, "no"))
    with capture_run_messages() as messages:
        with pytest.raises(ModelHTTPError):
            Agent("gpt-4o", tools=[ask_another]).run_sync("Outer.")
        Agent("test").run_sync("Later.")
    assert [message.parts[0].part_kind for message in messages] == ["user-prompt", "tool-call", "tool-return"]
    assert messages[0].parts[0].content == "Outer."


def test_a_spec_adds_to_one_run(api):
    api.add("One.", "Two.")
    agent = Agent("gpt-4o", instructions="Own.")
    spec = {"model": "gpt-4o-mini", "instructions": "Added.", "model_settings": {"seed": 1, "top_p": 0.5}}
    agent.run_sync("Hi", spec=spec, model_settings={"seed": 2})
    agent.run_sync("Hi")
    sent = [(system(r), *map(r.body.get, ("model", "seed", "top_p"))) for r in api.requests]
    assert sent == [("Own.\n\nAdded.", "gpt-4o-mini", 2, 0.5), ("Own.", "gpt-4o", None, None)]
    with pytest.raises(UserError, match="cannot set 'policy'"):
        agent.run_sync("Hi", spec={"policy": {"deny": ["shell.*"]}})


@pytest.mark.parametrize("name", ["agent.yaml", "agent.json"])
def test_a_spec_is_written_with_its_schema_and_reads_back_the_same(tmp_path, name):
    data = {
        "model": "${MODEL:-test}",
        "name": "no",
        "instructions": ["Grüße:\n  # not a comment", "1.10", "2026-01-01", "null"],
        "capabilities": [{"Thinking": {"effort": "low"}}, "Caching"],
    }
    AgentSpec.from_dict(data).to_file(tmp_path / name)
    assert AgentSpec.from_file(tmp_path / name).to_dict() == data
    assert Agent.from_file(tmp_path / name).model == "test"
    schema = json.loads((tmp_path / "agent_schema.json").read_text())
    assert schema == AgentSpec.model_json_schema_with_capabilities()
    jsonschema.validate(data, schema)
    with pytest.raises(UserError, match="holds a function"):
        AgentSpec(tools=[system]).to_file(tmp_path / name)
    assert AgentSpec.from_file(tmp_path / name).to_dict() == data


def test_a_context_names_its_tools_and_capabilities():
    notes, seen = Capability(id="notes"), []

    @notes.tool
    def look(ctx: RunContext) -> None:
        seen.extend([ctx.tools["look"].capability_id, ctx.available_tool_names, ctx.capabilities["notes"]])

    Agent("test", capabilities=[notes]).run_sync("Look.")
    assert seen == ["notes", {"look"}, notes]


@pytest.mark.parametrize("point", ["after_output_validate", "before_output_process", "after_output_process"])
def test_a_validation_error_in_an_output_hook_asks_the_model_again(api, point):
    class Seat(BaseModel):
        row: int = Field(le=30)

    api.add(Call("final_result", {"response": 31}), Call("final_result", {"response": 3}))
    hooks = Hooks(**{point: lambda ctx, *, output, **_: Seat(row=output).row})
    assert Agent("gpt-4o", output_type=int, capabilities=[hooks]).run_sync("Seat?").output == 3
    assert "row: Input should be less than or equal to 30" in api.requests[1].body["messages"][-1]["content"]


def test_caching_can_be_turned_off(api):
    api.add("One.", "Two.")
    for caching in (Caching(), Caching(False)):
        Agent("claude-sonnet-5-5", capabilities=[caching]).run_sync("Hi")
    assert ["cache_control" in json.dumps(request.body) for request in api.requests] == [True, False]
    with pytest.raises(UserError, match="extra_body"):
        Caching("1h")


def test_data_is_written_as_xml_and_stays_text():
    class Login(BaseModel):
        user: str = Field(description="Who")
        key: SecretStr = Field(exclude=True)

    @dataclass
    class Visit:
        day: date
        notes: dict

    data = [Visit(date(2026, 1, 2), {"a><b": "</notes>", "tags": [None, True]}), Login(user="ann", key="k")]
    assert format_as_xml(data, indent=None, include_field_info=True) == (
        '<Visit><day>2026-01-02</day><notes><item key="a&gt;&lt;b">&lt;/notes&gt;</item>'
        "<tags><item>null</item><item>True</item></tags></notes></Visit>"
        '<Login><user description="Who">ann</user></Login>'
    )
    assert format_as_xml({"n": 1}, root_tag="all") == "<all>\n  <n>1</n>\n</all>"
    with pytest.raises(UserError, match="cannot write a value of type object"):
        format_as_xml([object()])


@pytest.mark.parametrize(
    ("table", "use"),
    [
        (_ported.AGENT_PARAMETERS, lambda name: Agent("test", **{name: None})),
        (_ported.RUN_KEYWORDS, lambda name: Agent("test").run_sync("Hi", **{name: None})),
        (_ported.TOOL_OPTIONS, lambda name: Tool(system, **{name: True})),
        (
            _ported.TOOLSET_METHODS,
            lambda name: type("T", (turnbuckle.WrapperToolset,), {name: lambda ctx: 0}),
        ),
        (_ported.AGENT_ATTRIBUTES, lambda name: getattr(Agent("test"), name)),
        (_ported.CONTEXT_ATTRIBUTES, lambda name: getattr(RunContext(deps=None), name)),
        (_ported.IMPORTS, lambda name: exec(f"from turnbuckle.capabilities import {name}")),
        (_ported.IMPORTS, lambda name: exec(f"from turnbuckle.messages import {name}")),
        (_ported.SPEC_KEYS, lambda name: Agent.from_spec({"model": "test", name: True})),
        (
            _ported.CAPABILITY_METHODS,
            lambda name: Agent("test", capabilities=[type("C", (Capability,), {name: print})()]),
        ),
    ],
)
def test_what_we_lack_is_refused_with_advice_and_is_in_the_guide(table, use):
    guide = (Path(__file__).parents[2] / "docs" / "porting.md").read_text(encoding="utf-8")
    for name, advice in table.items():
        with pytest.raises((UserError, AttributeError, ImportError)) as refusal:
            use(name)
        assert name in str(refusal.value)
        assert advice in str(refusal.value)
        assert f"`{name}`" in guide
