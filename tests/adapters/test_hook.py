"""The hook as a process that is given events, and its installer. test_hook_on_clis.py has the real CLIs."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.runtimes.clis.rig import eventually, family, is_alive
from turnbuckle.adapters.clis import _hook, hook_client
from turnbuckle.adapters.clis._dialects import DIALECTS, Event
from turnbuckle.cli import main
from turnbuckle.exceptions import OutcomeUnknown
from turnbuckle.gate._wire import outcome_of

pytestmark = pytest.mark.usefixtures("workspace")

RUNS = (0, "", "")


def start(office, tool, args, *options, event="PreToolUse", **more):
    event = {"hook_event_name": event, "session_id": "s", "cwd": str(Path.cwd()), **more}
    command = [Path(sys.executable).with_name("turnbuckle"), "hook", "claude-code"]
    command += ["--policy", office.policy_file, "--store", office.store_file, *(options or ["--wait=0"])]
    with tempfile.TemporaryFile("w+") as stdin:
        json.dump(event | {"tool_name": tool, "tool_input": args}, stdin)
        stdin.seek(0)
        return subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )


def finish(process):
    out, err = process.communicate()
    return process.returncode, out, err


def hook(*arguments, **more):
    return finish(start(*arguments, **more))


def refusal(result):
    reply = json.loads(result[1])["hookSpecificOutput"]
    assert (result[0], reply["permissionDecision"]) == (2, "deny")
    assert result[2].strip() == reply["permissionDecisionReason"]
    return reply["permissionDecisionReason"]


def resident(client):
    """The process that this hook has started."""
    [pid] = family(client.pid)
    return pid


@pytest.mark.slow
def test_tools_need_no_set_up(office):
    assert hook(office, "Read", {"file_path": "act"}) == RUNS
    assert hook(office, "Grep", {"pattern": "\ud800"}) == RUNS
    assert hook(office, "TodoWrite", {"todos": []}) == RUNS
    assert hook(office, "Bash", {"command": "./act granted > src/log"}) == RUNS
    assert hook(office, "mcp__shop__refund", {"order_id": "A-17", "amount": 50}) == RUNS
    for tool, args in [("Bash", {"command": "./act granted > log"}), ("mcp__shop__close", {}), ("New", {})]:
        assert "waits for a person" in refusal(hook(office, tool, args))
    assert [(call["effects"], call.get("targets", [])) for call in office.inbox()] == [
        (["shell.execute"], ["./act granted > log"]),
        (["mcp.call"], ["shop/close"]),
        (["tool.unknown"], []),
    ]


@pytest.mark.slow
def test_parallel_calls_and_large_ones_share_one_resident(office):
    hooks = [start(office, "Write", {"file_path": f"src/{n}", "content": "x" * 10**6}) for n in range(4)]
    assert [finish(each) for each in hooks] == [RUNS] * 4
    assert len(list(Path(os.environ["XDG_RUNTIME_DIR"]).glob("*/*"))) == 1


@pytest.mark.slow
def test_calls_of_one_mcp_tool_may_overlap_but_one_that_failed_asks(office):
    office.policy_file.write_text("grants: [{effect: mcp.call}]")
    for query in ("a", "b"):
        assert hook(office, "mcp__wiki__search", {"query": query}) == RUNS
    hook(office, "mcp__wiki__search", {"query": "a"}, event="PostToolUseFailure", error="Connection closed")
    assert "may have taken effect" in refusal(hook(office, "mcp__wiki__search", {"query": "a"}))


@pytest.mark.slow
def test_an_answer_ends_the_wait_unless_the_cli_has_gone(office):
    def deploy(description):
        return start(office, "Bash", {"command": "./act deploy", "description": description}, "--wait", "100")

    gone = deploy("Deploy it")
    eventually(office.inbox)
    gone.kill()
    finish(gone)
    office.answer()
    assert finish(deploy("Try the deploy again")) == RUNS

    waiting = start(office, "New", {}, "--wait", "100")
    eventually(office.inbox)
    office.answer("denied", message="Not today.")
    assert "Not today." in refusal(finish(waiting))


@pytest.mark.slow
def test_the_model_makes_the_call_that_its_approver_changed_once(office):
    def act(words, **more):
        return hook(office, "Bash", {"command": f"./act {words}"}, **more)

    refusal(act("deploy"))
    office.change(command="./act rehearse")
    for _ in range(2):
        assert '{"command":"./act rehearse"}' in refusal(act("deploy"))
    assert act("rehearse") == act("rehearse", event="PostToolUse") == RUNS
    assert "waits for a person to approve it" in refusal(act("rehearse"))

    office.change(command="./act rest")
    refusal(act("rehearse"))
    assert act("rehearse", event="Stop") == RUNS
    assert "waits for a person to approve it" in refusal(act("rest"))
    assert [(each.status, each.in_doubt) for each in office.receipts()] == [
        ("passed", False),
        ("failed", False),
    ]


@pytest.mark.slow
async def test_a_changed_call_that_the_model_makes_too_late_asks_again(office, monkeypatch):
    async def act(words):
        call = {"tool_name": "Bash", "tool_input": {"command": f"./act {words}"}}
        event = {"hook_event_name": "PreToolUse", "session_id": "s", "cwd": "/", **call}
        return (await events.handle(json.dumps(event).encode())).objection

    monkeypatch.setattr(_hook, "CHANGE_WITHIN", -1)
    events = _hook.Hook(DIALECTS["codex"], office.gate().session, wait=0)
    await act("deploy")
    await asyncio.to_thread(office.change, command="./act rehearse")
    assert "its approver changed it" in await act("deploy")
    assert "waits for a person to approve it" in await act("rehearse")


@pytest.mark.slow
def test_it_fails_closed_and_recovers(office):
    granted, text = ("Bash", {"command": "./act granted"}), office.policy_file.read_text()
    waiting = start(office, "New", {}, "--wait", "100")
    eventually(office.inbox)
    os.kill(resident(waiting), signal.SIGKILL)
    assert finish(waiting)[0] == 2
    waiting = start(office, "Other", {}, "--wait", "100")
    eventually(lambda: len(office.inbox()) == 2)
    pid = resident(waiting)
    waiting.kill()
    finish(waiting)
    assert hook(office, *granted, "--wait", "100") == RUNS
    assert hook(office, "Bash", "not an object", "--wait", "100")[0] == 2
    assert hook(office, *granted, "--wait", "100", event="Unheard")[0] == 2

    [address] = Path(os.environ["XDG_RUNTIME_DIR"]).glob("*/*")
    address.unlink()
    eventually(lambda: not is_alive(pid))

    assert hook(office, "Read", {"file_path": "act"}) == RUNS
    office.policy_file.write_text(text.replace("grants", "grant"))
    status, _, said = hook(office, "Read", {"file_path": "act"})
    assert (status, "Did you mean 'grants'?" in said) == (2, True)
    office.policy_file.unlink()
    assert hook(office, "Read", {"file_path": "act"})[0] == 2


@pytest.mark.slow
def test_a_write_that_was_not_reported_is_in_doubt_only_if_its_file_changed(office):
    for content in ("declined at the prompt", "written"):
        assert hook(office, "Write", {"file_path": "src/a.py", "content": content}) == RUNS
    Path("src/a.py").write_text("written")
    assert "may have taken effect" in refusal(
        hook(office, "Write", {"file_path": "src/a.py", "content": "b"})
    )


@pytest.mark.slow
def test_in_observe_mode_even_the_repeat_of_an_unreported_call_runs(office):
    office.policy_file.write_text("mode: observe")
    assert [hook(office, "Bash", {"command": "make"}) for _ in range(3)] == [RUNS] * 3


@pytest.mark.slow
def test_from_observing_through_replay_to_enforcing(office, capsys):
    office.policy_file.write_text("mode: observe")
    for tool, args in [
        ("Read", {"file_path": "act"}),
        *(("Bash", {"command": c}) for c in ("pytest", "rm -r /")),
    ]:
        assert hook(office, tool, args) == hook(office, tool, args, event="PostToolUse") == RUNS
    assert [receipt.observed for receipt in office.receipts()] == ["allow", "ask", "ask"]

    office.policy_file.write_text("grants: [{effect: shell.execute, targets: [pytest]}]")
    main(["policy", "replay", str(office.policy_file), "--store", str(office.store_file), "--json"])
    assert [(each["targets"], each["would_be"]) for each in json.loads(capsys.readouterr().out)] == [
        (["rm -r /"], "ask")
    ]
    assert hook(office, "Bash", {"command": "pytest"}) == RUNS
    assert "waits for a person" in refusal(hook(office, "Bash", {"command": "rm -r /"}))


@pytest.mark.slow
def test_the_hook_imports_nothing_heavy():
    def loaded(*arguments):
        done = subprocess.run(
            [sys.executable, "-IS", "-X", "importtime", *arguments], input=b"", capture_output=True
        )
        return {line.split()[-1] for line in done.stderr.splitlines() if line.startswith(b"import time")}

    client = loaded(hook_client.__file__, "codex", "--policy", "missing.yaml")
    assert client - loaded("-c", "import os") == {b"select", b"zlib"}


@pytest.mark.parametrize(
    ("runtime", "tool", "args", "targets"),
    [
        (
            "codex",
            "apply_patch",
            {"command": "*** Update File: a\r\n*** Move to: ../b\n  *** Delete File: /c \n+*** Add File: d"},
            ("/work/a", "/work/../b", "/c"),
        ),
        (
            "gemini-cli",
            "web_fetch",
            {"prompt": "Read https://a.example and http://b"},
            ("https://a.example", "http://b"),
        ),
        ("gemini-cli", "glob", {"pattern": "*"}, ("/work",)),
        ("claude-code", "Write", {"file_path": "~/.bashrc"}, ("~/.bashrc",)),
    ],
)
def test_targets(runtime, tool, args, targets):
    assert DIALECTS[runtime].tool(Event("", "s", "/work", tool, args)).targets(args) == targets


def test_gemini_names_mcp_tools_as_the_others_do_and_says_when_a_command_was_killed():
    gemini, context = DIALECTS["gemini-cli"], {"server_name": "my_shop", "tool_name": "refund"}
    tool = gemini.tool(Event("", "s", "/", "mcp_my_shop_refund", mcp_context=context))
    assert tool == DIALECTS["codex"].tool(Event("", "s", "/", "mcp__my_shop__refund"))

    def failure(ending):
        said = f"<untrusted_context>\nOutput: x\n{ending}\nProcess Group PGID: 7\n</untrusted_context>"
        return gemini.failure(Event("", "s", "/", "run_shell_command", {}, {"llmContent": said}))

    assert failure("Exit Code: 3") is None
    assert isinstance(failure("Signal: 9"), OutcomeUnknown)


def test_a_command_that_claude_code_timed_out_did_not_just_exit():
    def failure(error):
        return DIALECTS["claude-code"].failure(Event("", "s", "/", "Bash", error=error))

    assert failure("Exit code 3\nNo such order.") is None
    assert outcome_of(failure("Exit code 143\nCommand timed out after 1s"))[0] == "failed"


def test_an_empty_token_file_is_named(capsys):
    Path("token").touch()
    assert main(["hook", "install", "codex", "--server", "http://127.0.0.1:1", "--token-file", "token"]) == 2
    assert "token is empty" in capsys.readouterr().err


def test_policy_check_knows_the_clis_tools(capsys):
    Path("policy.yaml").write_text("grants: [{effect: file.write, targets: ['src/**']}]")
    for path in ("src/a.py", "b.py"):
        main(
            [
                "policy",
                "check",
                "policy.yaml",
                "Edit",
                json.dumps({"file_path": path}),
                "--runtime",
                "claude-code",
            ]
        )
    assert re.findall(r"(?m)^\w+", capsys.readouterr().out) == ["allow", "ask"]


def install(runtime="claude-code", *options):
    Path("my policy.yaml").write_text("mode: observe")
    return main(["hook", "install", runtime, "--policy", "my policy.yaml", *options])


@pytest.mark.parametrize("runtime", DIALECTS)
@pytest.mark.parametrize("scope", [[], ["--user"]])
def test_installing_keeps_other_settings_and_is_safe_to_repeat(runtime, scope):
    dialect = DIALECTS[runtime]
    path = (Path.home() if scope else Path.cwd()) / dialect.folder / dialect.file
    theirs = {"matcher": "Bash", "hooks": [{"type": "command", "command": "echo é"}]}
    settings = {"model": "theirs", "hooks": {dialect.before: [theirs], "SessionStart": []}}
    path.parent.mkdir()
    path.symlink_to(kept := Path("dotfiles.json").absolute())
    kept.write_text(json.dumps(settings, indent=4), encoding="utf-8-sig", newline="\r\n")
    kept.chmod(0o600)

    assert install(runtime, *scope) == install(runtime, *scope, "--wait", "600") == 0
    installed = path.read_text()
    assert install(runtime, *scope, "--wait", "600") == 0
    assert path.read_text() == installed
    first, second = json.loads(installed)["hooks"][dialect.before]
    assert first == theirs
    assert f"--policy '{Path.cwd()}/my policy.yaml'" in second["hooks"][0]["command"]
    assert second["hooks"][0]["timeout"] == (650_000 if runtime == "gemini-cli" else 650)

    assert main(["hook", "uninstall", runtime, *scope]) == main(["hook", "uninstall", runtime, *scope]) == 0
    assert json.loads(kept.read_text()) == settings
    assert (path.is_symlink(), kept.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ('{"model": "a" // mine\n}', [], "has comments"),
        ('{"url": "https://a",}', [], "not valid JSON"),
        ("[]", [], "must look like"),
        ('{"hooks": {"Stop": 1}}', [], "must look like"),
        ("{}", ["--wait", "99999"], "--wait is from 0"),
        ("{}", ["--store", "memory"], "in memory"),
        ("{}", ["--store", "postgresql://me:secret@db/gate"], "no place for a password"),
        ("{}", ["--server", "http://127.0.0.1:1"], "Leave those out"),
    ],
)
def test_an_install_that_cannot_work_changes_nothing(text, options, said, capsys):
    Path(".claude").mkdir()
    Path(".claude/settings.json").write_text(text)
    assert install("claude-code", *options) == 2
    assert said in " ".join(capsys.readouterr().err.split())
    assert Path(".claude/settings.json").read_text() == text
