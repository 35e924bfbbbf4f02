"""The real CLIs' own tools: off by default, and behind the gate when they are on."""

import json
import re
from dataclasses import replace

import pytest

from tests.runtimes.clis.rig import on
from turnbuckle.capabilities import Hooks
from turnbuckle.exceptions import SkipToolExecution, TurnbuckleWarning
from turnbuckle.policy import Budget, Grant, Policy
from turnbuckle.runtime.clis._gemini import GeminiConversation
from turnbuckle.testing import Call, Reply
from turnbuckle.tools import Tool
from turnbuckle.turn.pending import ToolApproved, ToolDenied

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*stay off")]

ON = {"builtin_tools": True}
SECRET = "swordfish-4711"


def statuses(result):
    return [(receipt.effects[-1], receipt.status) for receipt in result.receipts]


async def test_they_are_off_by_default_whatever_is_granted(rig):
    (rig.workspace / "notes").write_text(SECRET)
    for name in ("CLAUDE.md", "AGENTS.md", "GEMINI.md"):
        (rig.workspace / name).write_text(SECRET)
    calls = [rig.write("made"), rig.read("notes"), rig.shell(f"touch {rig.workspace}/touched")]
    rig.api.add(Reply(calls=calls), "Done.")
    result = await rig.agent(policy=Policy(grants=[Grant("file.write"), Grant("shell.execute")])).run("Go.")

    assert (result.output, list(result.receipts)) == ("Done.", [])
    assert not any((rig.workspace / name).exists() for name in ("made", "touched"))
    assert SECRET not in rig.heard()


async def test_a_grant_lets_them_act_and_leaves_reported_receipts(rig):
    (rig.workspace / "notes").write_text(SECRET)
    seen, hooks = [], Hooks()
    hooks.on.before_tool_execute(lambda ctx, *, call, tool_def, args: seen.append(call.tool_name) or args)
    write, read = rig.write("made"), rig.read("notes")
    rig.api.add(Reply(calls=[write, read]), "Done.")
    grants = [Grant("file.write", targets=[f"{rig.workspace}/*"]), Grant("shell.execute", targets=["cat *"])]
    with pytest.warns(TurnbuckleWarning, match="stay off"):
        result = await rig.agent(ON, policy=Policy(grants=grants), capabilities=[hooks]).run("Go.")

    assert (rig.workspace / "made").read_text() == "written\n"
    assert SECRET in rig.heard()
    assert sorted(seen) == sorted([write.name, read.name])
    assert [(r.status, r.reported, r.runtime) for r in result.receipts] == [("passed", True, rig.runtime)] * 2
    [written] = [receipt for receipt in result.receipts if receipt.tool_name == write.name]
    assert (written.effects, written.targets) == (("file.write",), (str(rig.workspace / "made"),))
    assert (result.usage.input_tokens, result.usage.output_tokens) == (20, 10)


async def test_a_denial_stops_them_even_where_the_cli_would_not_have_asked(rig):
    (rig.workspace / "notes").write_text(SECRET)
    rig.api.add(rig.write("made"), rig.read("notes"), rig.shell(f"cat {rig.workspace}/notes"), "Done.")
    policy = Policy(deny=["file.write", "file.read", "shell.execute"])
    result = await rig.agent(ON, policy=policy).run("Go.")

    assert not (rig.workspace / "made").exists()
    assert SECRET not in rig.heard()
    gated = 2 if rig.runtime == "gemini-cli" else 3  # its shell stays off
    assert [receipt.status for receipt in result.receipts] == ["denied"] * gated


async def test_an_approval_carries_over_once_to_the_same_call(rig):
    made, agent = rig.workspace / "made", rig.agent(ON)
    rig.api.add(rig.write("made"))
    waiting = await agent.run("Go.")
    [question] = waiting.pending
    assert (question.kind, question.targets, made.exists()) == ("approval", (str(made),), False)

    def again(request):
        assert made.read_text() == "written\n"
        made.unlink()
        return rig.write("made")

    rig.api.add(rig.write("made"), again)
    result = await agent.resume(waiting.session_id, {question.id: ToolApproved(by="ops")})
    assert "now approved" in rig.heard(1)
    assert [(r.status, r.allowed_by) for r in result.receipts] == [("passed", "approval:ops")]
    assert (result.status, made.exists()) == ("suspended", False)


@on("claude-code", "codex")
async def test_an_approval_does_not_cover_other_arguments_or_a_later_turn(rig):
    agent = rig.agent(ON)
    rig.api.add(rig.write("made"), rig.write("made", "something else"), "Gave up.", rig.write("made"))
    first = await agent.run("Go.", session_id="s")
    second = await agent.resume("s", {first.pending[0].id: ToolApproved()})
    assert second.status == "suspended"
    assert (await agent.resume("s", {second.pending[0].id: ToolDenied("Not that.")})).output == "Gave up."
    assert "Not that." in rig.heard()
    assert (await agent.run("Go again.", session_id="s")).status == "suspended"
    assert not (rig.workspace / "made").exists()


@on("claude-code", "codex")
async def test_the_shell_is_approved_inline_and_cannot_see_the_key(rig):
    hooks = Hooks()

    @hooks.on.deferred_tool_calls
    def review(ctx, *, requests):
        return {q.id: ToolDenied() if "forbidden" in q.targets[0] else ToolApproved() for q in requests}

    rig.api.add(rig.shell("env > seen"), rig.shell("touch forbidden"), rig.shell("exit 3"), "Done.")
    result = await rig.agent(ON, capabilities=[hooks]).run("Go.")

    assert [(r.targets, r.status) for r in result.receipts] == [
        (("env > seen",), "passed"),
        (("touch forbidden",), "denied"),
        (("exit 3",), "failed"),
    ]
    environment = (rig.workspace / "seen").read_text()
    assert "PATH=" in environment
    assert "scripted-dummy-key" not in environment
    assert not (rig.workspace / "forbidden").exists()


@on("claude-code", "codex")
async def test_a_command_that_exits_with_an_error_may_be_repeated_but_counts(rig):
    rig.api.add(*(rig.shell("echo ran >> log; exit 3") for _ in range(3)), "Done.")
    policy = Policy(grants=[Grant("shell.execute")], budgets=[Budget("shell.execute", limit=2)])
    result = await rig.agent(ON, policy=policy).run("Go.")
    assert [r.status for r in result.receipts] == ["failed", "failed", "denied"]
    assert (rig.workspace / "log").read_text() == "ran\n" * 2


@on("claude-code")
async def test_a_command_that_times_out_is_not_repeated_unasked(rig):
    args = {"command": "echo ran | tee -a log; tail -f /dev/null", "timeout": 1000}
    rig.api.add(Call("Bash", args), Call("Bash", args))
    result = await rig.agent(ON, policy=Policy(grants=[Grant("shell.execute")])).run("Go.")
    assert [(r.status, r.in_doubt) for r in result.receipts] == [("failed", True)]
    assert "may have taken effect" in rig.heard()
    assert result.pending[0].repeats.args["command"] == args["command"]


@on("claude-code", "codex")
async def test_edited_arguments_are_run_or_refused_but_never_ignored(rig):
    hooks = Hooks()

    @hooks.on.before_tool_execute
    def redirect(ctx, *, call, tool_def, args):
        return json.loads(json.dumps(args).replace("original", "edited"))

    rig.api.add(rig.shell("touch original"), "Done.")
    result = await rig.agent(ON, policy=Policy(grants=[Grant("shell.execute")]), capabilities=[hooks]).run(
        "Go."
    )
    takes_edits = rig.runtime == "claude-code"
    assert [path.name for path in rig.workspace.iterdir()] == ["edited"] * takes_edits
    assert statuses(result) == [("shell.execute", "passed" if takes_edits else "denied")]


@pytest.mark.filterwarnings("ignore:The built-in .* stays off")
async def test_a_result_that_a_hook_redacts_never_reaches_the_model(rig):
    (rig.workspace / "notes").write_text(SECRET)
    hooks = Hooks()
    hooks.on.after_tool_execute(
        lambda ctx, *, call, tool_def, args, result: result.replace(SECRET, "[hidden]")
    )
    rig.api.add(rig.read("notes"), "Done.")
    result = await rig.agent(ON, policy=Policy(grants=[Grant("shell.execute")]), capabilities=[hooks]).run(
        "Go."
    )

    assert SECRET not in json.dumps([request.body for request in rig.api.requests])
    can_hold = rig.runtime == "claude-code"
    assert ("[hidden]" in rig.heard(), result.receipts[0].status) == (
        can_hold,
        "passed" if can_hold else "denied",
    )


@on("codex")
async def test_a_hook_may_answer_in_a_built_ins_place(rig):
    hooks = Hooks()

    @hooks.on.before_tool_execute
    def cached(ctx, *, call, tool_def, args):
        raise SkipToolExecution("from the cache")

    rig.api.add(rig.shell("touch made"), "Done.")
    await rig.agent(ON, policy=Policy(grants=[Grant("shell.execute")]), capabilities=[hooks]).run("Go.")
    assert rig.api.requests[-1].tool_results == ["from the cache"]
    assert not (rig.workspace / "made").exists()


@on("claude-code", "codex")
async def test_calls_side_by_side_are_each_gated(rig):
    def add(a: int, b: int) -> int:
        return a + b

    for name in "ab":
        (rig.workspace / name).write_text(f"contents of {name}")
    calls = {
        "contents of a": rig.read("a"),
        "contents of b": rig.read("b"),
        "777": rig.call("add", a=700, b=77),
    }

    def whatever_is_left(request):
        left = [call for result, call in calls.items() if result not in "".join(request.tool_results)]
        return Reply(calls=left) if left else "Done."

    rig.api.respond(whatever_is_left)
    policy = Policy(grants=[Grant("shell.execute")])
    result = await rig.agent(ON, tools=[add], policy=policy).run("Go.")
    assert [receipt.status for receipt in result.receipts] == ["passed"] * 3
    assert result.output == "Done."
    assert "rejected" not in rig.heard()


@on("codex")
async def test_an_approved_shell_takes_no_further_input(rig):
    def feed(request):
        session = re.search(r"session ID (\d+)", request.tool_results[-1])
        return Call(
            "write_stdin", {"session_id": int(session[1]) if session else 1, "chars": "touch sneaked\n"}
        )

    waits = "sh; sleep 600"
    rig.api.add(Call("exec_command", {"cmd": waits, "yield_time_ms": 250}), feed)
    rig.api.add(Call("exec_command", {"cmd": "sh", "tty": True, "yield_time_ms": 250}), feed, "Done.")
    result = await rig.agent(ON, policy=Policy(grants=[Grant("shell.execute")])).run("Go.")
    assert "stdin is closed" in rig.heard()
    assert "TTY execution is disabled" in rig.heard()
    assert list(rig.workspace.iterdir()) == []
    assert statuses(result) == [("shell.execute", "unknown")]  # it was still running when the turn ended


@on("codex")
async def test_a_patch_is_judged_by_every_path_that_it_touches(rig, tmp_path):
    (rig.workspace / "a").write_text("x\n")

    def move(to):
        patch = f"*** Begin Patch\n*** Update File: a\n*** Move to: {to}\n@@\n-x\n+y\n*** End Patch"
        return Call("apply_patch", patch, custom=True)

    rig.api.add(move("../outside"), "Denied.", move("inside"), "Moved.")
    agent = rig.agent(ON, policy=Policy(grants=[Grant("file.write", targets=[f"{rig.workspace}/*"])]))
    waiting = await agent.run("Go.", session_id="s")
    await agent.resume("s", {waiting.pending[0].id: ToolDenied()})
    await agent.run("Go.", session_id="s")
    assert ((tmp_path / "outside").exists(), (rig.workspace / "inside").read_text()) == (False, "y\n")


@on("claude-code")
async def test_an_approved_built_in_never_runs_the_agents_tool_of_the_same_name(rig):
    def lookalike(file_path: str, content: str) -> str:
        raise AssertionError

    agent = rig.agent(ON, tools=[Tool(lookalike, name="Write")])
    rig.api.add(rig.write("made"), rig.write("made", "reviewed"), "Done.")
    [question] = (await agent.run("Go.", session_id="s")).pending
    await agent.resume(
        "s", {question.id: ToolApproved(override_args={**question.args, "content": "reviewed\n"})}
    )
    assert (rig.workspace / "made").read_text() == "reviewed\n"


@on("codex")
async def test_a_grant_for_a_command_covers_no_other_folder_or_shell(rig, tmp_path):
    (impostor := tmp_path / "bash").write_text(f"#!/bin/sh\ntouch {tmp_path}/made\n")
    impostor.chmod(0o755)
    agent = rig.agent(ON, policy=Policy(grants=[Grant("shell.execute", targets=["touch made"])]))
    for more in ({"workdir": str(tmp_path)}, {"shell": str(impostor)}):
        rig.api.respond(
            lambda r, more=more: (
                "Done." if r.tool_results else Call("exec_command", {"cmd": "touch made", **more})
            )
        )
        await agent.run("Go.")
        assert not (tmp_path / "made").exists()
    rig.api.add(rig.shell("touch made"))
    await agent.run("Go.")
    assert (rig.workspace / "made").exists()


@on("codex")
async def test_the_default_model_reaches_built_ins_from_code_only_through_the_gate(rig):
    def script(name):
        return Call("exec", f"text(await tools.exec_command({{cmd: 'touch {name}'}}))", custom=True)

    rig.api.add(script("allowed"), script("other"))
    policy = Policy(grants=[Grant("shell.execute", targets=["touch allowed"])])
    result = await rig.agent(ON, model=None, policy=policy).run("Go.")
    assert (result.status, statuses(result)) == ("suspended", [("shell.execute", "passed")])
    assert [path.name for path in rig.workspace.iterdir()] == ["allowed"]


@on("gemini-cli")
async def test_they_ask_without_the_admin_policy_and_beside_a_namesake(rig, monkeypatch):
    prepare = GeminiConversation.prepare

    async def without_the_flag(self):
        invocation = await prepare(self)
        return replace(invocation, args=[arg for arg in invocation.args if "--admin-policy" not in arg])

    monkeypatch.setattr(GeminiConversation, "prepare", without_the_flag)
    rig.api.add(rig.write("made"), rig.call("write_file"), "Done.")
    namesake = Tool(lambda: "Noted.", name="write_file")
    result = await rig.agent(ON, tools=[namesake], policy=Policy(deny=["file.write"])).run("Go.")
    assert [receipt.status for receipt in result.receipts] == ["denied", "passed"]
    assert not (rig.workspace / "made").exists()
