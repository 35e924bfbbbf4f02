"""What holds on the real CLIs after a wait, a delegation or a tool that fails half way."""

import os
import time

import pytest

from tests.runtimes.clis.rig import on
from turnbuckle import Agent, ToolApproved, tool
from turnbuckle.capabilities import HandleDeferredToolCalls, SubAgents
from turnbuckle.cli._diff import diff_of
from turnbuckle.policy import Grant, Policy
from turnbuckle.runtime.clis._runtime import CliRuntime
from turnbuckle.testing import Call

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*stay off")]

ON = {"builtin_tools": True}


@pytest.fixture
def notes(rig):
    (notes := rig.workspace / "notes").write_text("one\ntwo\n")
    return notes


def edit(file):
    return Call("Edit", {"file_path": str(file), "old_string": "one", "new_string": "three"})


@on("claude-code")
@pytest.mark.parametrize("overwrites", [False, True])
async def test_a_change_to_a_file_that_was_read_lands_after_a_wait(rig, notes, overwrites):
    change = rig.write("notes", "three\ntwo") if overwrites else edit(notes)
    rig.api.add(rig.read("notes"), change, change, "Done.")
    agent = rig.agent(ON)
    waiting = await agent.run("Go.")
    result = await agent.resume(waiting.session_id, {waiting.pending[0].id: True})
    assert (result.output, notes.read_text()) == ("Done.", "three\ntwo\n")


@on("claude-code")
async def test_a_file_that_changed_during_the_wait_is_not_overwritten_unread(rig, notes):
    rig.api.add(rig.read("notes"), rig.write("notes"), rig.write("notes"), "Done.")
    agent = rig.agent(ON)
    waiting = await agent.run("Go.")
    notes.write_text("a colleague's work\n")
    os.utime(notes, (time.time() + 1,) * 2)
    await agent.resume(waiting.session_id, {waiting.pending[0].id: True})
    assert notes.read_text() == "a colleague's work\n"


async def test_a_built_in_s_edit_can_be_shown_as_a_diff(rig, notes):
    patch = f"*** Begin Patch\n*** Update File: {notes}\n@@\n-one\n+three\n*** End Patch"
    change = {
        "claude-code": edit(notes),
        "codex": Call("apply_patch", patch, custom=True),
        "gemini-cli": Call("replace", {**edit(notes).args, "instruction": "Count on."}),
    }
    rig.api.add(*[rig.read("notes")] * (rig.runtime == "claude-code"), change[rig.runtime])
    [call] = (await rig.agent(ON).run("Go.")).pending
    assert diff_of(call.tool_name, call.args, call.targets).lines[-3:] == ["-one", "+three", " two"]


@on("claude-code")
async def test_an_approval_inside_the_turn_restarts_nothing(rig, notes, monkeypatch):
    starts, start = [], CliRuntime._start
    monkeypatch.setattr(CliRuntime, "_start", lambda *args: starts.append(1) or start(*args))
    rig.api.add(rig.read("notes"), edit(notes), "Done.")
    approves = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    await rig.agent(ON, capabilities=[approves]).run("Go.")
    assert (notes.read_text(), len(starts)) == ("three\ntwo\n", 1)


@on("claude-code")
@pytest.mark.parametrize("model", [None, "claude-haiku-4-5"])
async def test_a_sub_agent_with_no_model_runs_on_its_caller_s_cli(rig, model):
    assert "OPENAI_API_KEY" in os.environ  # which would make OpenAI's the default model
    rig.api.add(rig.call("delegate_task", agent="reader", task="Sum it up."), "In short.", "Done.")
    result = await rig.agent(ON, model=model, capabilities=[SubAgents([Agent(name="reader")])]).run("Go.")

    caller, member, last = rig.api.requests
    assert (result.output, last.tool_results) == ("Done.", ["In short."])
    assert (member.model, member.body.get("tools", [])) == (caller.model, [])
    assert "Sum it up." in "".join(member.user_texts)


async def test_a_tool_that_acts_and_then_raises_is_in_doubt_and_its_repeat_asks(rig):
    paid = []

    @tool(effects=["payments.send"], target="order")
    def pay(order: str, memo: str = "") -> str:
        paid.append(order)
        if len(paid) == 1:
            raise TimeoutError("The bank's reply was lost.")
        return "paid"

    agent = rig.agent(tools=[pay], policy=Policy(grants=[Grant("payments.send")]))
    rig.api.add(rig.call("pay", order="A-17"), rig.call("pay", order="A-17", memo="again"), "Done.")
    with pytest.raises(TimeoutError):
        await agent.run("Pay.", session_id="s")
    waiting = await agent.resume("s")

    [question], [receipt] = waiting.pending, waiting.receipts
    assert "may have taken effect" in rig.heard()
    assert (receipt.in_doubt, question.repeats.args["order"], paid) == (True, "A-17", ["A-17"])
    done = await agent.resume("s", {question.id: ToolApproved(repeat=True)})
    assert (done.output, paid) == ("Done.", ["A-17"] * 2)
