"""The installed hook, on the real Claude Code, Codex and Gemini CLI."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from tests.adapters import upstream
from tests.adapters.hooks import acts, start_cli
from tests.runtimes.clis.rig import PROGRAMS, Rig, eventually, family
from turnbuckle.cli import main
from turnbuckle.testing import Call, Reply

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(params=list(PROGRAMS))
def cli(request, api, workspace):
    return Rig(request.param, api, Path.home(), workspace)


def install(cli, *options, wait=0):
    assert main(["hook", "install", cli.runtime, *map(str, [*options, "--wait", wait])]) == 0


def run(cli, *steps, resume=False):
    """What the model was told of each call."""
    cli.api.add(*steps, "Done.")
    assert start_cli(cli.runtime, cli.api, resume=resume).wait() == 0
    return cli.api.requests[-1].tool_results[-len(steps) :]


def after(action, call):
    return lambda _: (action(), call)[1]


def test_calls_run_are_denied_and_wait_until_the_server_dies(cli, office, monkeypatch):
    # A greeting from the user's shell comes before the hook's output, which the CLI then cannot parse.
    (cli.home / ".bashrc").write_text("echo Welcome\n")
    monkeypatch.setenv("BASH_ENV", str(cli.home / ".bashrc"))
    install(cli, "--server", office.url)
    told = run(
        cli,
        cli.shell("./act granted && ./act granted too"),
        cli.shell("./act forbidden"),
        cli.shell("./act deploy"),
        after(office.answer, cli.shell("./act deploy")),
        cli.shell("./act deploy"),
        after(lambda: office.change(command="./act rehearse"), cli.shell("./act deploy")),
        cli.shell("./act rehearse"),
        cli.shell("./act fail"),
        cli.shell("./act fail"),
        cli.write("src/new.py"),
        cli.write("elsewhere.py"),
        after(office.stop, cli.shell("./act granted")),
    )
    assert acts() == ["granted", "granted too", "deploy", "rehearse", "fail", "fail"]
    assert [path.name for path in cli.workspace.rglob("*.py")] == ["new.py"]
    assert "was denied, and did not run" in told[1]
    assert all("waits for a person to approve it" in told[index] for index in (2, 4, 10))
    assert "its approver changed it" in told[5]
    assert "is not available" in told[11]
    assert office.statuses() == ["passed", "denied", *["passed"] * 5]
    deployed = office.receipts()[2]
    assert (deployed.runtime, deployed.allowed_by) == (cli.runtime, "approval:lead")


def test_a_kill_inside_the_tool_leaves_a_doubt_and_a_missing_or_broken_program_blocks(cli, office):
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

    def replace_python(script):
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)

    [settings], python = cli.workspace.glob(".*/*.json"), cli.home / "python"
    settings.write_text(settings.read_text().replace(sys.executable, str(python)))
    granted = cli.shell("./act granted")
    steps = [granted, after(lambda: replace_python("exit 1"), granted)]
    if cli.runtime == "claude-code":  # the other two have no setting for a hook whose shell dies
        steps.append(after(lambda: replace_python("kill -9 $PPID"), granted))
    missing, silent, *_ = run(cli, *steps)
    assert str(python) in missing
    assert "Turnbuckle blocked this call" in silent
    assert acts() == ["crash"]


def add_shop(cli):
    """Give the CLI the MCP server `my-shop`, and return the function that makes a call of its tools."""
    server = {"command": sys.executable, "args": ["-P", upstream.__file__]}
    if cli.runtime == "codex":
        settings = server | {"default_tools_approval_mode": "approve", "required": True}
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        Path(".codex/config.toml").write_text("\n".join(["[mcp_servers.my-shop]", *lines]))
        return partial(Call, namespace="mcp__my_shop")
    if cli.runtime == "gemini-cli":
        path, prefix = Path(".gemini/settings.json"), "mcp_my-shop_"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"mcpServers": {"my-shop": server}}))
    else:
        path, prefix = cli.home / ".claude/settings.json", "mcp__my-shop__"
        path.parent.mkdir()
        allowed = {"enableAllProjectMcpServers": True, "permissions": {"allow": ["mcp__my-shop"]}}
        path.write_text(json.dumps(allowed))
        Path(".mcp.json").write_text(json.dumps({"mcpServers": {"my-shop": server}}))
    return lambda name, args: Call(prefix + name, args)


def test_an_mcp_call_runs_when_it_is_approved_during_the_wait(cli, office):
    install(cli, "--server", office.url, wait=100)
    call = add_shop(cli)

    def answer_both():
        for kind in ("approved", "denied"):
            eventually(office.inbox, 200)
            yield office.answer(kind)

    with ThreadPoolExecutor() as threads:
        answering = threads.submit(list, answer_both())
        refunds = [call("refund", {"order_id": "A-17", "amount": amount}) for amount in (50, 700)]
        told = run(cli, *refunds, call("test_simple_text", {}))
    mapped, unmapped = answering.result()
    assert (mapped["effects"], unmapped["effects"]) == (["payments.refund"], ["mcp.call"])
    assert unmapped["targets"] == [f"{'my_shop' if cli.runtime == 'codex' else 'my-shop'}/test_simple_text"]
    assert "was denied" in told[2]
    assert acts() == ["A-17 50", "A-17 700"]
    assert office.statuses() == ["passed", "passed", "denied"]


def test_a_subagent_starts_unasked_and_its_calls_meet_the_gate(cli, office):
    task = {"description": "Help", "prompt": "Help out.", "run_in_background": False}
    start = {
        "claude-code": Call("Agent", task | {"subagent_type": "general-purpose"}),
        "codex": Call("spawn_agent", {"message": "Help out."}, namespace="multi_agent_v1"),
        "gemini-cli": Call("invoke_agent", {"agent_name": "generalist", "prompt": "Help out."}),
    }[cli.runtime]

    def model(request):
        results, is_parent = request.tool_results, any("Go on." in text for text in request.user_texts)
        if not results:
            return start if is_parent else cli.shell("./act forbidden")
        if (cli.runtime, is_parent, len(results)) == ("codex", True, 1):
            child = {"targets": [json.loads(results[0])["agent_id"]], "timeout_ms": 200_000}
            return Call("wait_agent", child, namespace="multi_agent_v1")
        if (cli.runtime, is_parent) == ("gemini-cli", False):
            return Call("complete_task", {"result": {"response": "Done."}})
        return "Done."

    install(cli, "--server", office.url)
    cli.api.add(*[model] * 10)
    assert start_cli(cli.runtime, cli.api).wait() == 0
    assert (acts(), office.inbox(), office.statuses().count("denied")) == ([], [], 1)


@pytest.mark.parametrize("cli", ["codex"], indirect=True)
def test_a_model_that_calls_tools_from_scripts_is_gated_and_its_bookkeeping_does_not_ask(cli, office):
    def call_every_tool(request):
        groups = [group for item in request.body["input"] for group in item.get("tools", ())]
        calls = [
            Call(tool["name"], {"timeout_ms": "invalid, so that no tool waits"}, namespace=group["name"])
            for group in groups
            for tool in group["tools"]
            if tool["type"] == "function"
        ]
        assert len(calls) > 5
        return Reply(calls=calls)

    scripts = [
        'await tools.exec_command({cmd: "./act granted"})',
        'await tools.exec_command({cmd: "./act forbidden"})',
        "await Promise.allSettled(ALL_TOOLS.filter(t => t.name.includes('__')).map(t => tools[t.name]({})))",
    ]
    install(cli, "--server", office.url)
    cli.api.add(call_every_tool, *(Call("exec", script, custom=True) for script in scripts), "Done.")
    assert start_cli(cli.runtime, cli.api, model="gpt-6.3-astra").wait() == 0
    assert [call["tool_name"] for call in office.inbox()] == []
    assert acts() == ["granted"]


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
