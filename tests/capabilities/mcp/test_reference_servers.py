"""Against the MCP project's own servers and conformance suite, which scripts/setup/mcp installs."""

import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.capabilities.mcp.conformance import playing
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


def run_kit(folder, *arguments):
    """The kit's report, and what was wrong for our agent at the end of each scenario."""
    if any(name not in ("lo", *DOWN_BY_DEFAULT) for _, name in socket.if_nameindex()):
        pytest.skip("The suite's servers listen on every interface. Run this under scripts/isolated.")
    with playing() as (port, endings):
        relay = [sys.executable, "-I", "-S", str(Path(__file__).with_name("conformance_relay.py")), str(port)]
        command = [NODE, program("conformance"), "client", "--command", shlex.join(relay), *arguments]
        ran = subprocess.run([*command, "--timeout", "100000"], cwd=folder, capture_output=True, text=True)
    return ran, endings


@pytest.mark.parametrize(
    "scenario", ["initialize", "tools_call", "elicitation-sep1034-client-defaults", "sse-retry"]
)
def test_conformance(scenario, tmp_path):
    ran, _ = run_kit(tmp_path, "--scenario", scenario)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed", ran.stdout + ran.stderr)


NOT_SUPPORTED = {"auth/dpop", "auth/dpop-nonce"}
REFUSED = {
    "auth/scope-retry-limit": "more scopes",
    "auth/resource-mismatch": "different resource",
    "auth/metadata-issuer-mismatch": "different issuer",
    **dict.fromkeys(
        ["auth/iss-supported-missing", "auth/iss-wrong-issuer", "auth/iss-unexpected", "auth/iss-normalized"],
        "Cannot log in",
    ),
}
"""The scenarios whose server misbehaves, with what the user is told."""


@pytest.mark.parametrize(
    ("suite", "count"), [("auth", 14), ("backcompat", 2), ("draft", 11), ("extensions", 4)]
)
def test_oauth_conformance(suite, count, tmp_path):
    ran, endings = run_kit(tmp_path, "--suite", suite)
    summary = re.findall(r"(?m)^\S+ (auth/\S+): (.*)$", ran.stdout)
    reports = {scenario: report for scenario, report in summary if scenario not in NOT_SUPPORTED}
    assert len(reports) == count, ran.stdout + ran.stderr
    for scenario, report in reports.items():
        assert re.fullmatch(r"[1-9]\d* passed, 0 failed", report), (scenario, report, endings[scenario])
        assert re.search(REFUSED.get(scenario, "^$"), endings[scenario]), (scenario, endings[scenario])
