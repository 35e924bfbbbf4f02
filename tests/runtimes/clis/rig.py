"""A real agent CLI from `.tools`, pointed at a scripted API, with a throw-away home and workspace."""

import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from turnbuckle import Agent
from turnbuckle.config import RuntimeConfig
from turnbuckle.testing import Call, ScriptedAPI

BIN = Path(__file__).parents[3] / ".tools" / "bin"
PROGRAMS = {"claude-code": "claude", "codex": "codex", "gemini-cli": "gemini"}
MODELS = {"claude-code": "claude-sonnet-4-5", "codex": "gpt-5.5", "gemini-cli": "gemini-2.5-pro"}
PREFIXES = {"claude-code": "mcp__host__", "codex": "", "gemini-cli": "mcp_host_"}


def agent_on(runtime, workspace, metadata=None, **options):
    """An agent on the pinned copy of a CLI, and never on one that happens to be on the PATH."""
    program = BIN / PROGRAMS[runtime]
    if not shutil.which(program):
        pytest.skip(f"{program.name} is not installed. Run scripts/setup/agent-clis.")
    metadata = {"command": program, "cwd": workspace, **(metadata or {})}
    config = RuntimeConfig(preferred_runtime=runtime, fallback_allowed=False, metadata=metadata)
    return Agent(options.pop("model", MODELS[runtime]), runtime=config, **options)


@dataclass
class Rig:
    runtime: str
    api: ScriptedAPI
    home: Path
    workspace: Path

    def agent(self, metadata=None, **options):
        return agent_on(self.runtime, self.workspace, metadata, **options)

    def name(self, tool):
        """What the model calls one of the host's tools."""
        return PREFIXES[self.runtime] + tool

    def call(self, tool, **args):
        return Call(self.name(tool), args)

    def write(self, name, text="written"):
        """A call of the CLI's own tool that makes this file in the workspace."""
        path = self.workspace / name
        if self.runtime == "codex":
            return Call(
                "apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch", custom=True
            )
        tool = "Write" if self.runtime == "claude-code" else "write_file"
        return Call(tool, {"file_path": str(path), "content": f"{text}\n"})

    def read(self, name):
        if self.runtime == "codex":
            return self.shell(f"cat {name}")
        tool = "Read" if self.runtime == "claude-code" else "read_file"
        return Call(tool, {"file_path": str(self.workspace / name)})

    def shell(self, command):
        if self.runtime == "codex":
            return Call("exec_command", {"cmd": command})
        return Call("Bash" if self.runtime == "claude-code" else "run_shell_command", {"command": command})

    def heard(self, index=-1):
        """Everything in one request to the model, whether the CLI sent it as messages or as a quotation."""
        request = self.api.requests[index]
        return "\n".join(
            [request.instructions, *request.user_texts, *request.assistant_texts, *request.tool_results]
        )


@pytest.fixture(params=list(PROGRAMS))
def rig(request, tmp_path, monkeypatch):
    """Runs the test on each CLI, or on those that `on` names."""
    home, workspace, scratch = folders = [tmp_path / name for name in ("home", "workspace", "tmp")]
    for folder in folders:
        folder.mkdir()
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "CLAUDE_", "OPENAI_", "CODEX_", "GEMINI_", "GOOGLE_")):
            monkeypatch.delenv(name)
    with ScriptedAPI([]) as api:
        for name, value in {**api.env, "HOME": str(home), "TMPDIR": str(scratch)}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("tempfile.tempdir", str(scratch))
        yield Rig(request.param, api, home, workspace)


def on(*runtimes):
    return pytest.mark.parametrize("rig", runtimes, indirect=True)


def family(pid):
    """The ids of a process's living descendants."""
    if not Path("/proc/thread-self/children").exists():
        pytest.skip("This system does not list a process's children in /proc.")
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        try:
            children = [int(child) for child in listing.read_text().split()]
        except OSError:
            continue
        for child in children:
            found += [child, *family(child)]
    return [each for each in found if is_alive(each)]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def eventually(condition, seconds=60):
    """For what another process does, which has no event to wait on."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
