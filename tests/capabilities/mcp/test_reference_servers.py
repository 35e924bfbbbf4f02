"""Against the MCP project's own servers and conformance suite, which scripts/setup/mcp installs."""

import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.capabilities.workspace.driving import REPOSITORY, calling, drive, results, use
from turnbuckle import Agent, ToolApproved
from turnbuckle.capabilities import MCP
from turnbuckle.llm.llm import LLM
from turnbuckle.testing import Call, ScriptedAPI

TOOLS = REPOSITORY / ".tools/mcp"
NODE = str(TOOLS / "node/bin/node")
DOWN_BY_DEFAULT = ("sit0", "tunl0", "ip6tnl0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6gre0")
"""Tunnels that some kernels put in every network namespace."""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (TOOLS / "installed").exists(), reason="Run scripts/setup/mcp."),
]


def program(name):
    return str(TOOLS / "node_modules/.bin" / name)


@pytest.fixture(scope="module")
def everything():
    blocked = ["get-env", "gzip-file-as-resource"]
    with MCP(command=NODE, args=[program("mcp-server-everything"), "stdio"], blocked_tools=blocked) as mcp:
        yield mcp


def test_everything(everything):
    assert use(everything, "echo", message="héllo\nworld").content == "Echo: héllo\nworld"
    assert "is 5" in use(everything, "get-sum", a=2, b=3).content
    weather = use(everything, "get-structured-content", location="Chicago").content
    assert weather.keys() == {"temperature", "conditions", "humidity"}
    assert use(everything, "get-tiny-image").files[0].data.startswith(b"\x89PNG")
    assert use(everything, "get-resource-links", count=2).content.count("[A link to") == 2
    assert use(everything, "trigger-long-running-operation", duration=0.1, steps=2).outcome == "success"


@pytest.mark.parametrize("model", ["openai-chat:a", "openai-responses:a", "anthropic:a", "google:a"])
def test_its_tools_and_image_cross_every_wire_format(everything, model):
    with ScriptedAPI([Call("get-tiny-image", {}), "Done."]) as api:
        llm = LLM(model, api_base=api.url + "/v1" * model.startswith("openai"), api_key="dummy")
        Agent(llm, capabilities=[everything]).run_sync("Go.")
    assert "get-sum" in api.requests[0].tool_names
    assert "Everything" in api.requests[0].instructions
    assert "iVBOR" in str(api.requests[1].body)


def test_filesystem(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "private.txt").write_text("hidden")
    note = str(tmp_path / "shared/note.txt")
    with MCP(command=NODE, args=[program("mcp-server-filesystem"), tmp_path / "shared"], id="fs") as mcp:
        model = calling(("write_file", {"path": note, "content": "hi"}), ("read_text_file", {"path": note}))
        agent = Agent(model, capabilities=[mcp])
        waiting = agent.run_sync("Go.")
        (asked,) = waiting.pending
        assert (asked.targets, Path(note).exists()) == (("fs/write_file",), False)
        assert results(agent.resume_sync(waiting.session_id, {asked.id: ToolApproved()}))[1].content == {
            "content": "hi"
        }
        outside = drive(mcp, ("read_text_file", {"path": str(tmp_path / "private.txt")}))
    assert (outside.receipts[0].status, "Access denied" in results(outside)[0].content) == ("failed", True)


@pytest.mark.parametrize(
    "scenario", ["initialize", "tools_call", "elicitation-sep1034-client-defaults", "sse-retry"]
)
def test_conformance(scenario, tmp_path):
    if any(name not in ("lo", *DOWN_BY_DEFAULT) for _, name in socket.if_nameindex()):
        pytest.skip("The suite's servers listen on every interface. Run this under scripts/isolated.")
    client = shlex.join([sys.executable, str(Path(__file__).with_name("conformance_client.py"))])
    command = [NODE, program("conformance"), "client", "--command", client, "--scenario", scenario]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed", ran.stdout + ran.stderr)
