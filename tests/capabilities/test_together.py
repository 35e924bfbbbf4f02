"""Built-in capabilities in the combinations that real agents have."""

import json

import pytest

from tests.runtimes.clis.rig import rig  # noqa: F401
from turnbuckle import Agent, Grant, Policy, ToolApproved, tool
from turnbuckle.capabilities import Capability, CodeExecution, Compaction, Guardrails, Hooks, Shell, Skills
from turnbuckle.testing import Call, Reply

MODEL, MAIL = "anthropic:claude-sonnet-4-5", "kim@example.org"


def sent(api):
    return json.dumps([request.body for request in api.requests])


@pytest.mark.slow
async def test_a_timed_out_command_and_a_traceback_are_masked(api, tmp_path):
    (tmp_path / "notes").write_text(MAIL)
    command = Call("run_command", {"command": "cat notes; sleep 60"})
    api.add(
        Reply(calls=[command, Call("run_code", {"code": "raise ValueError('kim@' + 'example.org')"})]), "Ok."
    )
    capabilities = [Guardrails(mask="pii"), Shell(tmp_path, sandbox="none", timeout=2), CodeExecution()]
    policy = Policy(grants=[Grant("shell.execute"), Grant("network.access")])
    result = await Agent(MODEL, capabilities=capabilities, policy=policy).run("Go.")

    assert [receipt.status for receipt in result.receipts] == ["unknown", "failed"]
    assert all("[email]" in text for text in api.requests[1].tool_results)
    assert MAIL not in sent(api)


async def test_a_result_that_a_wrap_makes_up_is_masked(api):
    def look_up():
        raise LookupError(MAIL)

    hooks = Hooks()

    @hooks.on.tool_execute
    async def carry_on(ctx, *, call, tool_def, args, handler):
        try:
            return await handler(args)
        except LookupError as error:
            return f"Nothing for {error}"

    api.add(Call("look_up"), "Done.")
    await Agent(MODEL, tools=[look_up], capabilities=[Guardrails(mask="pii"), hooks]).run("Go.")
    assert api.requests[1].tool_results == ["Nothing for [email]"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*stays? off")
async def test_what_an_agent_clis_own_tool_reads_is_masked_or_not_read(rig):  # noqa: F811
    (rig.workspace / "notes").write_text(MAIL)
    rig.api.add(rig.read("notes"), "Done.", "Done.")
    options = {"capabilities": [Guardrails(mask="pii")], "policy": Policy(grants=[Grant("shell.execute")])}
    result = await rig.agent({"builtin_tools": True}, **options).run("Go.")

    assert MAIL not in sent(rig.api)
    outcome = ("passed", True) if rig.runtime == "claude-code" else ("denied", False)
    assert (result.receipts[0].status, "[email]" in rig.heard()) == outcome


async def test_a_skill_and_a_loaded_capability_outlast_summaries_and_a_restart(api, tmp_path):
    (tmp_path / "refunds").mkdir()
    (tmp_path / "refunds/SKILL.md").write_text("---\nname: refunds\ndescription: For refunds.\n---\nBe fair.")

    def read_page() -> str:
        return "word " * 900

    def agent():
        pages = Capability(id="pages", instructions="Read slowly.", tools=[read_page], defer_loading=True)
        capabilities = [Compaction(6000), Skills(tmp_path), pages]
        return Agent(
            MODEL, capabilities=capabilities, store=tmp_path / "agent.db", model_settings={"max_tokens": 200}
        )

    loads = [Call("load_capability", {"id": id}) for id in ("refunds", "pages")]
    steps = iter(
        [*loads, *[Reply("hm " * 700, calls=[Call("read_page")])] * 5, "Done.", Call("read_page"), "Ok."]
    )
    api.respond(lambda request: next(steps) if request.tools else "The summary.")
    await agent().run("Go.", session_id="s1")
    result = await agent().run("More.", session_id="s1")

    assert [receipt.status for receipt in result.receipts] == ["passed"]
    last = json.dumps(api.requests[-1].body)
    assert all(text in last for text in ("The summary.", "Be fair.", "Read slowly."))


@pytest.mark.slow
async def test_an_approved_script_runs_once_and_its_approval_covers_no_call_inside_it(api, tmp_path):
    paid = []

    @tool(effects=["payments.send"])
    def pay() -> None:
        paid.append(1)

    def agent():
        options = {"policy": Policy(strict=True), "store": tmp_path / "agent.db"}
        return Agent(MODEL, tools=[pay], capabilities=[CodeExecution()], **options)

    api.add(Call("run_code", {"code": "await pay()"}), Call("pay"), "Done.")
    result = await agent().run("Go.", session_id="s1")
    for waiting in ("run_code", "pay"):
        assert ([call.tool_name for call in result.pending], paid) == ([waiting], [])
        result = await agent().resume("s1", {result.pending[0].id: ToolApproved()})

    receipts = [(receipt.tool_name, receipt.status) for receipt in result.receipts]
    assert (receipts, paid) == ([("pay", "denied"), ("run_code", "failed"), ("pay", "passed")], [1])
