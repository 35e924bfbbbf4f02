"""A project folder in which to install the hook, and the pinned CLIs as a person would run them there."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.adapters.office import TOKENS
from tests.runtimes.clis.rig import BIN, MODELS, PROGRAMS

_ACT = """#!/bin/sh
echo "$*" >> acts.txt
[ "$1" != fail ] || exit 3
[ "$1" != crash ] || sleep 100
"""
_QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_MAX_RETRIES": "0",
    "GEMINI_CLI_TRUST_WORKSPACE": "true",
    "GEMINI_CLI_NO_RELAUNCH": "true",
}
_GEMINI = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False, "maxAttempts": 1},
}
_CODEX = """
model_provider = "scripted"
check_for_update_on_startup = false
sandbox_mode = "danger-full-access"
analytics.enabled = false
features = {{plugins = false, apps = false}}
projects."{workspace}".trust_level = "trusted"
[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"""


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The current folder. `./act WORDS` adds a line to acts.txt."""
    home, workspace = tmp_path / "home", tmp_path / "workspace"
    for folder in (home, workspace / "src"):
        folder.mkdir(parents=True)
    (workspace / "acts.txt").touch()
    (workspace / "act").write_text(_ACT)
    (workspace / "act").chmod(0o755)
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TURNBUCKLE_TOKEN", TOKENS["dev"].secret)
    with tempfile.TemporaryDirectory() as pipes:  # a resident process leaves when its pipe is gone
        monkeypatch.setenv("XDG_RUNTIME_DIR", pipes)
        yield workspace


def acts():
    return Path("acts.txt").read_text().splitlines()


def start_cli(runtime, api, *, resume=False, model=None):
    """The CLI with its own prompts off, so that only the hook can stop a call."""
    if not shutil.which(program := BIN / PROGRAMS[runtime]):
        pytest.skip(f"{program.name} is not installed. Run scripts/setup/agent-clis.")
    for file, text in {
        ".codex/config.toml": _CODEX.format(workspace=Path.cwd(), url=api.url),
        ".gemini/settings.json": json.dumps(_GEMINI),
    }.items():
        (Path.home() / file).parent.mkdir(exist_ok=True)
        (Path.home() / file).write_text(text)
    arguments = {
        "claude-code": ["--allowedTools", "Bash,Write", *["--continue"] * resume, "-p"],
        "codex": [
            "exec",
            *["resume", "--last"] * resume,
            "--skip-git-repo-check",
            "--dangerously-bypass-hook-trust",
        ],
        "gemini-cli": ["--yolo", *["--resume", "latest"] * resume, "-p"],
    }[runtime]
    return subprocess.Popen(
        [program, *arguments, "Go on.", "--model", model or MODELS[runtime]],
        env=os.environ | _QUIET,
        stdin=subprocess.DEVNULL,
    )
