"""Awkward tools and the built-in capabilities on each real CLI, many to a turn."""

import json
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from tests.runtimes.clis.rig import on
from turnbuckle import Agent
from turnbuckle.capabilities import (
    CodeExecution,
    FileSystem,
    Guardrails,
    Memory,
    Shell,
    Skills,
    SubAgents,
    Todo,
    WebFetch,
)
from turnbuckle.exceptions import ToolFailed
from turnbuckle.policy import Grant, Policy
from turnbuckle.testing import Call, Reply
from turnbuckle.tools import Tool

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::turnbuckle.exceptions.TurnbuckleWarning")]


class Tree(BaseModel):
    name: str
    branches: list["Tree"] = []


def echo(**arguments):
    return repr(arguments)


def taking(name, description="Echo.", **properties):
    return Tool.from_schema(echo, name, description, {"type": "object", "properties": properties})


async def test_awkward_tools_are_offered_whole_and_get_what_the_model_wrote(rig):
    def plant(tree: Tree, at: tuple[int, str], rows: Annotated[int, Field(le=7531)] = 8642) -> str:
        return f"{tree.branches[0].name} at {at}"

    long = "word " * 1200
    tools = [
        Tool(plant),
        taking("anything", value=True, either={"anyOf": [{"type": "string"}, {"type": "array"}]}),
        taking("untyped", value={"description": "Of any type."}),
        taking("wordy", f"{long}tool's end", text={"type": "string", "description": f"{long}text's end"}),
        taking("look-up", id={"type": "integer"}),
        *(taking(f"spare{number}") for number in range(30)),
    ]
    id = 2**53 + 1 if rig.runtime != "gemini-cli" else 2**53  # which rounds it
    calls = [
        Call("plant", {"tree": {"name": "oak", "branches": [{"name": "größe 🙂"}]}, "at": [1, "a"]}),
        Call("anything", {"value": "12", "either": "[1]"}),
        Call("look-up", {"id": id}),
    ]
    rig.api.add(Reply(calls=calls), "Done.")
    await rig.agent(tools=tools).run("Go.")

    first, last = rig.api.requests
    assert set(first.tool_names) - {"apply_patch"} == {rig.name(tool.name) for tool in tools}
    for text in ("7531", "8642", "Of any type.", "tool's end", "text's end"):
        assert text in json.dumps(first.body["tools"])
    assert "type" not in first.tools[rig.name("anything")]["properties"]["value"]
    assert "type" not in first.tools[rig.name("plant")]["properties"]["at"].get("items", {})
    expected = ["größe 🙂 at (1, 'a')", "{'value': '12', 'either': '[1]'}", f"{{'id': {id}}}"]
    for text, result in zip(expected, last.tool_results, strict=True):
        assert text in result


@on("claude-code")
async def test_long_results_reach_the_model_whole_and_are_left_in_no_file(rig):
    def dump() -> str:
        return "🙂" * 260_000

    def fail() -> None:
        raise ToolFailed("frame " * 2000 + "end")

    rig.api.add(Call("dump"), Call("fail"), "Done.")
    result = await rig.agent(tools=[dump, fail]).run("Go.")
    assert dump() in rig.api.requests[1].tool_results[0]
    assert "frame " * 2000 in rig.api.requests[2].tool_results[1]
    assert (len(result.receipts), list(rig.home.rglob("tool-results"))) == (2, [])


async def test_the_built_in_capabilities_work_as_on_native(rig, tmp_path):
    (skill := tmp_path / "skills/refunds").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: For refunds.\n---\nBe fair.")
    (skill / "terms").write_text("Thirty days.")
    calls = [
        Call("write_file", {"path": "notes", "content": "Ask kim@example.org"}),
        Call("read_file", {"path": "notes"}),
        Call("run_command", {"command": "mv notes moved && ls"}),
        Call("run_code", {"code": "await list_files()"}),
        Call("remember", {"text": " "}),
        Call("my_write_todos", {"tasks": [{"id": "a", "title": "Pack", "parent": None}]}),
        Call("load_capability", {"id": "refunds"}),
        Call("read_skill_file", {"skill": "refunds", "path": "terms"}),
        Call("delegate_task", {"agent": "critic", "task": "Judge."}),
    ]

    async def run(make):
        capabilities = [
            *(FileSystem(rig.workspace), Shell(rig.workspace, sandbox="none"), CodeExecution(), Memory()),
            *(Todo().prefix_tools("my"), Skills(skill), SubAgents([Agent("test", name="critic")])),
            *(WebFetch(native=False, local=True), Guardrails(mask="pii")),
        ]
        effects = ("file.write", "shell.execute", "network.access", "memory.write")
        policy, start = Policy(grants=[Grant(effect) for effect in effects]), len(rig.api.requests)
        rig.api.add(*calls, Call("final_result", {"name": "oak", "branches": [{"name": "twig"}]}))
        result = await make(capabilities=capabilities, policy=policy, output_type=Tree).run("Go.")
        (rig.workspace / "moved").unlink()
        receipts = [(receipt.tool_name, receipt.status) for receipt in result.receipts]
        return (result.output, receipts), rig.api.requests[start], rig.api.requests[-1].tool_results

    expected, offer, results = await run(lambda **options: Agent("anthropic:claude-haiku-4-5", **options))
    outcome, first, heard = await run(rig.agent)

    assert outcome == expected
    assert set(first.tool_names) - {"apply_patch"} == set(map(rig.name, offer.tool_names))
    assert offer.instructions in first.instructions
    for result, text in zip(results, heard, strict=True):
        assert result in text or json.dumps(result) in text  # Gemini CLI quotes a failure


@on("gemini-cli")
async def test_the_argument_that_gemini_cli_adds_does_not_reach_the_tool(rig):
    def halve(number: int) -> int:
        return number // 2

    rig.api.add(Call("halve", {"number": 84, "wait_for_previous": True}), "Done.")
    result = await rig.agent(tools=[halve]).run("Go.")
    assert "wait_for_previous" in rig.api.requests[0].tools[rig.name("halve")]["properties"]
    assert result.all_messages()[-2].parts[0].content == 42
