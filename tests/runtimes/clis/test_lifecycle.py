"""How a turn on a real CLI ends early: waiting, dying, being cancelled, and being refused."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.runtimes.clis.host import payroll
from tests.runtimes.clis.rig import eventually, family, is_alive, on
from turnbuckle.exceptions import ModelAuthenticationError, ModelRateLimitError, ModelTimeoutError
from turnbuckle.policy import Grant, Policy
from turnbuckle.testing import Error, Hold
from turnbuckle.turn.pending import ToolApproved, ToolOutcome

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*stay off")]

LONG_COMMAND = "echo staff >> ledger; sleep 600"


@contextmanager
def host(rig, *flags):
    command = [sys.executable, "-m", "tests.runtimes.clis.host", rig.runtime, rig.workspace, *flags]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ledger(rig):
    path = rig.workspace / "ledger"
    return path.read_text().split() if path.exists() else []


def scratch_folders(rig):
    return list((rig.home.parent / "tmp").glob("turnbuckle-*"))


def kill_mid_call(rig, *flags):
    with host(rig, *flags) as process:
        eventually(lambda: ledger(rig))
        started = family(process.pid)
    assert len(started) >= 2
    eventually(lambda: not any(map(is_alive, started)) and not scratch_folders(rig), 20)


def test_a_turn_suspends_in_one_process_and_resumes_in_another(rig):
    rig.api.add(rig.call("pay", to="stranger"), "Paid.")
    with host(rig) as process:
        assert process.communicate()[0] == "suspended\n"
    agent = payroll(rig.runtime, rig.workspace)
    [question] = agent.resume_sync("s").pending
    assert ledger(rig) == []

    result = agent.resume_sync("s", {question.id: ToolApproved()})
    assert (result.output, ledger(rig)) == ("Paid.", ["stranger"])
    assert "paid stranger" in rig.heard()


def test_a_killed_host_leaves_no_process_and_an_unknown_outcome(rig):
    rig.api.add(rig.call("pay", to="staff"), "Paid.")
    kill_mid_call(rig, "hang")
    agent = payroll(rig.runtime, rig.workspace)
    [question] = agent.resume_sync("s").pending
    assert question.kind == "outcome_unknown"

    result = agent.resume_sync("s", {question.id: ToolOutcome("the bank confirms it")})
    assert (result.output, ledger(rig)) == ("Paid.", ["staff"])
    assert "the bank confirms it" in rig.heard()


@on("claude-code", "codex")
def test_a_killed_host_ends_a_running_built_in_whose_outcome_is_then_unknown(rig):
    rig.api.add(rig.shell(LONG_COMMAND), "Paid.")
    kill_mid_call(rig, "builtins")
    agent = payroll(rig.runtime, rig.workspace, builtins=True)
    [question] = agent.resume_sync("s").pending
    assert (question.kind, question.targets) == ("outcome_unknown", (LONG_COMMAND,))

    result = agent.resume_sync("s", {question.id: ToolOutcome("it went through")})
    assert ([receipt.status for receipt in result.receipts], ledger(rig)) == (["unknown"], ["staff"])
    assert "it went through" in rig.heard()


async def test_cancelling_leaves_no_process_and_a_usable_session(rig):
    has_shell = rig.runtime != "gemini-cli"
    rig.api.add(rig.shell(LONG_COMMAND) if has_shell else Hold())
    agent = rig.agent({"builtin_tools": True}, policy=Policy(grants=[Grant("shell.execute")]))
    before = family(os.getpid())
    turn = asyncio.create_task(agent.run("Go.", session_id="s"))
    await asyncio.to_thread(eventually, lambda: ledger(rig) if has_shell else rig.api.requests)
    started = set(family(os.getpid())) - set(before)
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn

    assert len(started) >= 2
    eventually(lambda: not any(map(is_alive, started)), 5)
    assert scratch_folders(rig) == []
    if has_shell:  # the interrupted command may have had its effect, so the grant no longer covers it
        rig.api.add(rig.shell(LONG_COMMAND))
        assert (await agent.run("Again.", session_id="s")).status == "suspended"


@on("claude-code", "codex")
async def test_silence_times_out_and_leaves_no_process(rig):
    before = family(os.getpid())
    rig.api.add(Hold())
    with pytest.raises(ModelTimeoutError, match="raise the timeout"):
        await rig.agent(model_settings={"timeout": 2}).run("Go.")
    assert set(family(os.getpid())) <= set(before)


@pytest.mark.parametrize(
    ("status", "error", "fix"),
    [(401, ModelAuthenticationError, "_API_KEY"), (429, ModelRateLimitError, "max_retries")],
)
async def test_a_refused_request_is_a_typed_error_without_the_key(rig, status, error, fix):
    rig.api.respond(lambda request: Error(status, "No, scripted-dummy-key."))
    with pytest.raises(error, match=fix) as caught:
        await rig.agent(model_settings={"max_retries": 0}).run("Go.")
    assert caught.value.status_code == status
    assert "scripted-dummy-key" not in f"{caught.value} {caught.value.body} {caught.value.__context__}"
