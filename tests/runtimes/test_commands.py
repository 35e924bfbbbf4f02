"""`turnbuckle runtimes` and `doctor`, and a prompt handoff from the command line."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtimes.clis.rig import BIN
from turnbuckle.cli import main
from turnbuckle.cli._runtimes import rows
from turnbuckle.policy import Action, Grant, Policy, RunnerCapabilityMatrix
from turnbuckle.runtime import _registry, register_runtime

PAGE = Path(__file__).parents[2] / "docs" / "runtimes.md"


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """The only folder on the PATH, so that no CLI of this machine's is ever found."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(_registry, "_registered", {})
    monkeypatch.setattr(_registry, "_made", {})
    return folder


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        assert main(words) == status
        said = capsys.readouterr()
        return said.out if status != 2 else said.err

    return run


def test_features_and_effects_stand_side_by_side(command):
    lines = [line.split() for line in command("runtimes", "praisonai", "gemini").splitlines()]
    assert lines[0] == ["native", "gemini"]
    for row in (["native_hooks", "yes", "-"], ["file.read", "free", "free"], ["file.write", "ask", "-"]):
        assert row in lines
    assert "Did you mean 'codex'" in command("runtimes", "codx", status=2)


def test_each_cell_says_what_the_gate_does(command):
    words = {
        ("allow", "allow"): "free",
        ("ask", "allow"): "ask",
        ("deny", "allow"): "grant",
        ("deny", "deny"): "-",
    }
    for runtime in json.loads(command("runtimes", "--json")):
        matrix = RunnerCapabilityMatrix.from_dict(runtime["matrix"])
        for effect, cell in {**runtime["effects"], "payments.pay": runtime["other_effects"]}.items():
            action = Action(tool_name="t", effects=(effect,))
            verdicts = (policy.decide(action, matrix).verdict for policy in (Policy(), Policy([Grant("*")])))
            assert words[tuple(verdicts)] == cell


def test_the_table_in_the_docs_is_current(command):
    declared = json.loads(command("runtimes", "--json"))
    cells = [["", *(f"`{each['id']}`" for each in declared)], ["---"] * (len(declared) + 1), *rows(declared)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in cells)
    page = PAGE.read_text()
    current, found = re.subn(r"(?<=<!-- generated -->\n)(\|.*\n)*", table, page)
    if os.environ.get("TURNBUCKLE_TEST_REWRITE"):
        PAGE.write_text(page := current)
    assert (found, page) == (1, current), "Run this test with TURNBUCKLE_TEST_REWRITE=1."


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_doctor_names_what_is_set_and_never_shows_a_key(command, monkeypatch, form):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "hush1")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://me:hush2@gateway.test:8443/hush3?key=hush4")
    monkeypatch.setenv("XAI_BASE_URL", "hush5")
    monkeypatch.setenv("VLLM_BASE_URL", "http://hush6/x@gateway.test")
    monkeypatch.setenv("TURNBUCKLE_STORE", "postgresql://me:hush7@db.test/agents")
    said = command("doctor", *form)
    assert "hush" not in said
    for fact in (
        "ANTHROPIC_API_KEY",
        "gateway.test:8443",
        "anthropic:claude",
        "npm install -g @openai/codex",
    ):
        assert fact in said


def test_doctor_names_the_command_for_a_missing_extra(command, monkeypatch):
    requirements = ["msgspec", "msgspec>=0.1; extra == 'here'", "absent-package[x]; extra == 'gone'"]
    monkeypatch.setattr("turnbuckle.cli._doctor.requires", lambda name: requirements)
    assert re.search(
        r"here +installed\n +gone +missing: pip install '/path/to/turnbuckle\[gone]'", command("doctor")
    )


@pytest.mark.slow
def test_doctor_tells_an_untested_version_from_a_broken_program(command, programs, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "9")
    for name, script in {"codex": 'echo "codex-cli 0.1.${OPENAI_API_KEY:-0}"', "gemini": "exit 1"}.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    said = command("doctor")
    assert re.search(r"codex +0\.1\.0 at .*tested on", said)
    assert re.search(r"gemini-cli .*does not answer --version", said)


@pytest.mark.slow
def test_doctor_probes_the_installed_cli(command, programs):
    assert json.loads(command("doctor", "--probe", "--json"))["probes"] == []
    if not (BIN / "claude").exists():
        pytest.skip("claude is not installed. Run scripts/setup/agent-clis.")
    for name in ("claude", "node"):
        (programs / name).symlink_to((BIN / name).resolve())
    (report,) = json.loads(command("doctor", "--probe", "--json"))["probes"]
    assert (report["runtime"], report["ok"]) == ("claude-code", True), report


@pytest.mark.slow
def test_a_failed_probe_fails_the_command(command):
    class Deaf:
        async def run_turn(self, context):
            return "Whatever."

    register_runtime("deaf", Deaf)
    assert re.search(r"basic_chat +failed", command("doctor", "deaf", "--probe", status=1))


@pytest.mark.slow
def test_a_reply_comes_back_by_file_or_standard_input(tmp_path):
    def turnbuckle(*words, reply=b""):
        words = [sys.executable, "-m", "turnbuckle", *words, "--store", "a.db"]
        done = subprocess.run(words, input=reply, capture_output=True, cwd=tmp_path, check=False)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    (tmp_path / "tools.py").write_text("def clock() -> str:\n    return 'high noon'\n")
    (tmp_path / "agent.yaml").write_text("tools: [tools.py:clock]\n")
    (tmp_path / "reply.txt").write_text("OK:\r\n{“actions”: [{“tool”: “clock”}]}\r\n", encoding="utf-8-sig")

    status, prompt, _ = turnbuckle("run", "agent.yaml", "Time?", "--runtime", "claude", "--session", "s")
    assert (status, prompt.startswith("## Task")) == (3, True)
    status, _, error = turnbuckle("resume", "s", "--reply", "-", reply=prompt.encode())
    assert (status, "the prompt itself" in error) == (2, True)
    status, prompt, _ = turnbuckle("resume", "s", "--reply", "reply.txt")
    assert (status, "high noon" in prompt) == (3, True)
    assert turnbuckle("resume", "s", "--reply", "-", reply=b'{"answer": "Noon."}')[:2] == (0, "Noon.\n")
