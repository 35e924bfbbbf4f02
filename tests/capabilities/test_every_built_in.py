"""What is promised of every built-in capability, in one table."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from turnbuckle import Agent, capabilities
from turnbuckle.capabilities import AbstractCapability, SubAgents, Todo
from turnbuckle.exceptions import CapabilityValidationError, MissingExtraError, SpecError
from turnbuckle.models.test import TestModel
from turnbuckle.runtime import default_context_builder
from turnbuckle.testing import Call, Reply


class Row(NamedTuple):
    options: dict = {}
    effects: str = ""
    """Those of the tools that it has before a turn starts."""
    features: str = ""
    """Beyond what the reduced runtime has."""
    needs: tuple[str, str] | None = None
    """A module, and the extra that brings it."""
    described: bool = False
    """Whether it has a line of its own for the catalogue."""


BORROWING = {"native": False, "fallback_model": "openai-responses:gpt-5.4"}
IN_SPECS = {
    "Caching": Row(),
    "Capability": Row({"instructions": "Be brief."}),
    "CodeExecution": Row({}, "code.run", "code_execution", ("pydantic_monty", "code"), True),
    "Compaction": Row({}, "", "context_compaction native_hooks", None, True),
    "FileSystem": Row({}, "file.read file.write", described=True),
    "Guardrails": Row({"mask": "pii", "max_turn_cost": 1, "prices": {"test": [0, 0]}}, described=True),
    "ImageGeneration": Row(BORROWING, "network.access", "multi_modal", described=True),
    "Instrumentation": Row(needs=("opentelemetry", "otel"), described=True),
    "MCP": Row({"command": "never-started"}, "", "mcp_tools", ("mcp", "mcp")),
    "Memory": Row({}, "memory.read memory.write", "memory_management", described=True),
    "NativeOrLocalTool": Row({"native": "web_search"}, "", "native_hooks"),
    "NativeTool": Row({"tool": "web_search"}, "", "native_hooks"),
    "PrefixTools": Row(
        {"prefix": "a", "capability": "Memory"}, "memory.read memory.write", "memory_management"
    ),
    "ProjectInstructions": Row(described=True),
    "ReinjectSystemPrompt": Row({}, "", "native_hooks"),
    "SetToolMetadata": Row({"team": "ops"}),
    "Shell": Row({"sandbox": "none"}, "shell.execute network.access", described=True),
    "Skills": Row({"paths": "skills"}, "file.read", described=True),
    "SubAgents": Row({"agents": [{"name": "critic"}]}, described=True),
    "Thinking": Row(described=True),
    "Todo": Row(described=True),
    "ToolSearch": Row(),
    "WebFetch": Row({"native": False, "local": True}, "network.access", "", ("trafilatura", "web"), True),
    "WebSearch": Row({"native": False, "local": "duckduckgo"}, "network.access", "", ("ddgs", "web"), True),
    "XSearch": Row({**BORROWING, "fallback_model": "xai:grok-4"}, "network.access", described=True),
}
IN_PYTHON = {
    "CombinedCapability": ([Todo()],),
    "DynamicCapability": (lambda ctx: Todo(),),
    "HandleDeferredToolCalls": (lambda ctx, requests: None,),
    "Hooks": (),
    "PrepareOutputTools": (lambda ctx, tool_defs: tool_defs,),
    "PrepareTools": (lambda ctx, tool_defs: tool_defs,),
    "ProcessEventStream": (lambda ctx, events: events,),
    "ProcessHistory": (lambda messages: messages,),
    "SelectModel": (lambda ctx: ctx.model,),
    "ThreadExecutor": (ThreadPoolExecutor(1),),
    "Toolset": (lambda ctx: None,),
    "WrapperCapability": (Todo(),),
}
DEFERRED = {"id": "it", "defer_loading": True}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("skills/refunds").mkdir(parents=True)
    Path("skills/refunds/SKILL.md").write_text("---\nname: refunds\ndescription: For refunds.\n---\nBe fair.")


def built(name, **more):
    if name in IN_PYTHON:
        return getattr(capabilities, name)(*IN_PYTHON[name], **more)
    spec = {"model": "anthropic:claude-sonnet-4-5", "capabilities": [{name: IN_SPECS[name].options | more}]}
    return Agent.from_spec(spec).capabilities[0]


def test_the_tables_hold_every_built_in():
    exported = {name: getattr(capabilities, name) for name in capabilities.__all__}
    kinds = {name for name, kind in exported.items() if AbstractCapability in getattr(kind, "__mro__", ())}
    assert kinds == {*IN_SPECS, *IN_PYTHON, "AbstractCapability"}


@pytest.mark.parametrize("name", IN_PYTHON)
def test_one_that_takes_python_objects_says_how_a_spec_can_name_it(name):
    with pytest.raises(SpecError, match=r"\.py:"):
        Agent.from_spec({"capabilities": [name]})


@pytest.mark.parametrize("name", IN_SPECS)
def test_it_loads_from_a_spec_and_declares_its_effects_and_features(name):
    row, capability, missing = IN_SPECS[name], built(name), set()
    assert type(capability) is getattr(capabilities, name)
    tools = default_context_builder.build_context(Agent("test", capabilities=[capability]), "Go.").tools
    assert {effect for tool in tools for effect in tool.effects} == set(row.effects.split())
    try:
        Agent("test", capabilities=[capability], runtime="plugin-harness")
    except CapabilityValidationError as error:
        missing = error.missing_capabilities
    assert missing == set(row.features.split())


@pytest.mark.parametrize("name", [*IN_SPECS, *IN_PYTHON])
async def test_deferred_it_is_one_line_of_the_catalogue(name):
    model = TestModel(call_tools=[])
    await Agent(model, capabilities=[built(name, **DEFERRED, description="For this.")]).run("Go.")
    offered = model.last_model_request_parameters
    assert ([tool.name for tool in offered.tools], offered.native_tools) == (["load_capability"], ())
    assert offered.instructions.splitlines()[1] == "- it: For this."


@pytest.mark.parametrize("name", [name for name, row in IN_SPECS.items() if row.described])
def test_with_no_description_the_model_is_still_told_what_it_is_for(name):
    agent = Agent("test", capabilities=[built(name, **DEFERRED)])
    assert "\n- it: " in default_context_builder.build_context(agent, "Go.").transcript.system_prompt


@pytest.mark.parametrize("name", [name for name, row in IN_SPECS.items() if row.needs])
def test_a_missing_dependency_names_its_extra(name, monkeypatch):
    row = IN_SPECS[name]
    module, extra = row.needs
    for loaded in [
        each for each in sys.modules if each.startswith(f"{module}.") or "_instrumentation." in each
    ]:
        monkeypatch.delitem(sys.modules, loaded)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"turnbuckle\[{extra}\]"):
        getattr(capabilities, name)(**row.options)


@pytest.mark.slow
def test_importing_them_all_loads_no_dependency():
    program = "import sys; from turnbuckle.capabilities import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {"aiohttp", "pydantic", "genai_prices", *(row.needs[0] for row in IN_SPECS.values() if row.needs)}
    assert heavy.isdisjoint(loaded)


async def test_a_sub_agents_answer_is_bounded(api):
    api.add(Call("delegate_task", {"agent": "critic", "task": "Judge."}), Reply([f"A{'.' * 5000}Z"]), "Done.")
    await Agent("gpt-4o", capabilities=[SubAgents([Agent(name="critic")], max_output=100)]).run("Go.")
    [heard] = api.requests[-1].tool_results
    assert (heard[0], heard[-1], len(heard) < 200) == ("A", "Z", True)
