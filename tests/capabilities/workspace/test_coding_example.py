import importlib
import shutil
import subprocess
import sys

import pytest

from tests.capabilities.workspace.driving import REPOSITORY
from tests.runtimes.clis.rig import MODELS, on, rig
from turnbuckle.llm.llm import LLM
from turnbuckle.testing import ScriptedAPI

__all__ = ["rig"]

pytestmark = pytest.mark.slow

EXAMPLE = REPOSITORY / "examples/coding"


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    yield importlib.import_module("demo")
    del sys.modules["demo"], sys.modules["agent"]


@pytest.fixture
def repository(tmp_path):
    return shutil.copytree(EXAMPLE / "project", tmp_path / "project")


def passes(repository):
    command = [sys.executable, "-B", "-m", "unittest"]
    return subprocess.run(command, cwd=repository, capture_output=True).returncode == 0


def check_fix(demo, agent, repository, runtime):
    asked = []

    def allows(call):
        asked.append((call.tool_name, passes(repository)))
        return True

    result = demo.fix(agent, allows)
    assert asked == [("run_command", False), ("edit_file", False), ("run_command", True)]
    assert (result.output.startswith("Fixed"), result.runtime) == (True, runtime)
    assert [(r.tool_name, r.status, r.allowed_by) for r in result.receipts] == [
        ("run_command", "passed", "approval:you"),
        ("search_files", "passed", f"matrix:{runtime}"),
        ("read_file", "passed", f"matrix:{runtime}"),
        ("edit_file", "passed", "approval:you"),
        ("run_command", "passed", "approval:you"),
    ]


def test_on_the_native_loop(demo, repository):
    with ScriptedAPI(demo.script()) as api:
        model = LLM("anthropic:claude-sonnet-4-5", api_base=api.url, api_key="dummy")
        check_fix(demo, demo.coding_agent(repository, model), repository, "native")
    assert "FAIL: test_even_count" in api.requests[1].tool_results[-1]


@on("claude-code")
def test_on_an_agent_cli(demo, repository, rig):
    rig.api.add(*demo.script(rig.name("")))
    agent = demo.coding_agent(repository, MODELS[rig.runtime], runtime=rig.agent().runtime)
    check_fix(demo, agent, repository, rig.runtime)
    assert "FAIL: test_even_count" in rig.heard(1)


@pytest.mark.parametrize(("answers", "said"), [("y\ny\ny\n", "Fixed"), ("y\nn\ny\n", "It still fails.")])
def test_the_demo_asks_at_the_terminal(answers, said):
    ran = subprocess.run([sys.executable, EXAMPLE / "demo.py"], input=answers, capture_output=True, text=True)
    assert said in ran.stdout, ran.stderr
