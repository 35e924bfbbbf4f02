"""The installed hook, on the real Claude Code, Codex and Gemini CLI."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.adapters.hooks import acts, start_cli
from tests.runtimes.clis.rig import PROGRAMS, Rig, eventually, family
from turnbuckle.cli import main
from turnbuckle.testing import Call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(params=list(PROGRAMS))
def cli(request, api, workspace):
    return Rig(request.param, api, Path.home(), workspace)


def install(cli, *options):
    assert main(["hook", "install", cli.runtime, "--wait", "0", *map(str, options)]) == 0


def run(cli, *steps, resume=False):
    """What the model was told of each call."""
    cli.api.add(*steps, "Done.")
    assert start_cli(cli.runtime, cli.api, resume=resume).wait() == 0
    return cli.api.requests[-1].tool_results[-len(steps) :]


def after(action, call):
    return lambda _: (action(), call)[1]


def test_calls_run_are_denied_and_wait_until_the_server_dies(cli, office):
    install(cli, "--server", office.url)
    told = run(
        cli,
        cli.shell("./act granted && ./act granted too"),
        cli.shell("./act forbidden"),
        cli.shell("./act deploy"),
        after(office.answer, cli.shell("./act deploy")),
        cli.shell("./act deploy"),
        after(lambda: office.change(command="./act rehearse"), cli.shell("./act deploy")),
        cli.shell("./act fail"),
        cli.shell("./act fail"),
        cli.write("src/new.py"),
        cli.write("elsewhere.py"),
        after(office.stop, cli.shell("./act granted")),
    )
    assert acts() == ["granted", "granted too", "deploy", "rehearse", "fail", "fail"]
    assert [path.name for path in cli.workspace.rglob("*.py")] == ["new.py"]
    assert "was denied, and did not run" in told[1]
    assert all("waits for a person to approve it" in told[index] for index in (2, 4, 9))
    assert "is not available" in told[10]
    assert office.statuses() == ["passed", "denied", *["passed"] * 5]
    deployed = office.receipts()[2]
    assert (deployed.runtime, deployed.allowed_by) == (cli.runtime, "approval:lead")


def test_a_kill_inside_the_tool_leaves_a_doubt_and_a_missing_program_blocks(cli, office):
    install(cli, "--policy", office.policy_file, "--store", office.store_file)
    cli.api.add(cli.shell("./act crash"))
    process = start_cli(cli.runtime, cli.api)
    eventually(acts, 200)
    for pid in [process.pid, *family(process.pid)]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.wait()

    [told] = run(cli, cli.shell("./act crash"), resume=True)
    assert "to say what became of it" in told
    assert [call["kind"] for call in office.inbox()] == ["outcome_unknown"]

    [settings] = cli.workspace.glob(".*/*.json")
    settings.write_text(settings.read_text().replace(sys.executable, "/gone/python"))
    [told] = run(cli, cli.shell("./act granted"))
    assert "/gone/python" in told
    assert acts() == ["crash"]


@pytest.mark.parametrize("cli", ["codex"], indirect=True)
def test_a_patch_that_did_not_apply_leaves_no_doubt(cli, office):
    def patch(old):
        text = f"*** Begin Patch\n*** Update File: src/a.py\n@@\n-{old}\n+new\n*** End Patch"
        return Call("apply_patch", text, custom=True)

    install(cli, "--server", office.url)
    Path("src/a.py").write_text("old\n")
    run(cli, patch("misremembered"), patch("old"), patch("old"))
    assert Path("src/a.py").read_text() == "new\n"
    assert [(each.status, each.in_doubt) for each in office.receipts()] == [
        ("failed", False),
        ("passed", False),
        ("failed", False),
    ]
