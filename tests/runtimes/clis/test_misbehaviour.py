"""CLIs that break their protocol or their promises, and options that cannot work."""

import json
import sys
from pathlib import Path

import pytest

from tests.runtimes.clis.rig import BIN, eventually, is_alive, on
from turnbuckle import Agent, tool
from turnbuckle.capabilities import Capability, PrepareTools
from turnbuckle.config import RuntimeConfig
from turnbuckle.exceptions import (
    RuntimeFailedError,
    RuntimeUnavailableError,
    TurnbuckleWarning,
    UsageLimitExceeded,
    UserError,
)
from turnbuckle.messages import ImageUrl
from turnbuckle.policy import Grant, Policy
from turnbuckle.store import open_store
from turnbuckle.tools import Tool
from turnbuckle.turn.pending import ToolApproved

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*stay off")]

ON = {"builtin_tools": True}


def config(runtime, **metadata):
    return RuntimeConfig(preferred_runtime=runtime, fallback_allowed=False, metadata=metadata)


@pytest.fixture
def fake(tmp_path):
    def agent(runtime, steps, metadata=None, **options):
        command = [sys.executable, "-S", Path(__file__).with_name("fake.py"), runtime, *steps.split()]
        return Agent(runtime=config(runtime, command=command, cwd=tmp_path, **metadata or {}), **options)

    return agent


@pytest.fixture
def scrap():
    @tool(requires_approval=True)
    def scrap() -> str:
        scrap.runs += 1
        return "scrapped"

    scrap.runs = 0
    return scrap


async def test_a_bridged_call_waits_for_approval_like_any_other(fake, scrap):
    agent = fake("acp", "scrap", tools=[scrap])
    waiting = await agent.run("Go.")
    assert ([call.tool_name for call in waiting.pending], scrap.runs) == (["scrap"], 0)

    again = await agent.resume(waiting.session_id, {waiting.pending[0].id: ToolApproved(by="ops")})
    assert [(r.status, r.allowed_by, r.runtime) for r in again.receipts] == [
        ("passed", "approval:ops", "acp")
    ]
    assert (again.status, scrap.runs) == ("suspended", 1)  # this CLI repeats itself, and that asks again


async def test_the_bridge_serves_only_a_client_with_the_secret(fake, scrap):
    free = scrap.replace(requires_approval=False)
    with pytest.raises(RuntimeFailedError, match="without the agent's tools: scrap"):
        await fake("acp", "scrap stranger", tools=[free]).run("Go.")
    assert scrap.runs == 0
    assert "scrapped" in (await fake("acp", "scrap", tools=[free]).run("Go.")).output


@pytest.mark.parametrize(
    ("runtime", "steps", "complaint"),
    [
        ("claude-code", "tool:mcp__host__scrap tool:Write", "did not allow and cannot gate: Write"),
        ("claude-code", "", "without the agent's tools: scrap"),
        ("claude-code", "tool:mcp__host__scrap malformed", "its protocol does not allow"),
        ("codex", "unasked", "cannot gate: imageView"),
        ("codex", "overruled", "would not send its approvals to the host"),
        ("acp", "", "without the agent's tools: scrap"),
    ],
)
async def test_a_cli_with_other_tools_than_agreed_is_refused_by_name(fake, scrap, runtime, steps, complaint):
    with pytest.raises(RuntimeFailedError, match=complaint):
        await fake(runtime, steps, tools=[scrap]).run("Go.")


async def test_an_acp_agent_that_acts_without_asking_fails_the_turn(fake):
    with pytest.raises(RuntimeFailedError, match="'Edit notes', which ran without leave"):
        await fake("acp", "unasked").run("Go.")


@pytest.mark.parametrize("runtime", ["claude-code", "codex", "acp"])
async def test_unknown_requests_and_tools_that_are_off_are_denied_with_a_warning(fake, runtime, tmp_path):
    policy = Policy(grants=[Grant("file.write"), Grant("shell.execute")])
    with pytest.warns(TurnbuckleWarning, match="It was denied") as caught:
        result = await fake(runtime, "unknown write", policy=policy).run("Go.")
    assert len(caught) == 2
    assert "The host does not allow this." in result.output
    assert any(word in result.output for word in ('"deny"', '"decline"', '"reject_once"'))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("runtime", ["claude-code", "acp"])
async def test_a_policy_that_raises_denies(fake, runtime, tmp_path, monkeypatch):
    agent = fake(runtime, "write", ON, policy=Policy(grants=[Grant("file.write"), Grant("shell.execute")]))
    with monkeypatch.context() as patch:
        patch.setattr(Grant, "obstacle", lambda *args, **kwargs: 1 / 0)
        assert [receipt.status for receipt in (await agent.run("Go.")).receipts] == ["denied"]
    assert not (tmp_path / "made").exists()
    assert [receipt.status for receipt in (await agent.run("Go.")).receipts] == ["passed"]
    assert (tmp_path / "made").exists()


async def test_a_command_cannot_pass_for_a_bridged_tool(fake, scrap, tmp_path):
    with pytest.warns(TurnbuckleWarning, match="a tool that is off"):
        await fake("acp", "scrap write", tools=[scrap.replace(requires_approval=False)]).run("Go.")
    assert not (tmp_path / "made").exists()


async def test_a_long_line_is_read_and_one_past_the_limit_leaves_the_session_usable(fake, tmp_path):
    store = f"sqlite:///{tmp_path}/sessions.db"
    limited = fake("claude-code", "huge linger", {"max_line_bytes": 1_000_000}, store=store)
    with pytest.raises(RuntimeFailedError, match="max_line_bytes"):
        await limited.run("Go.", session_id="s")
    assert not is_alive((tmp_path / "pids").read_text().split()[0])
    result = await fake("claude-code", "huge", store=store).run("Again.", session_id="s")
    assert result.output == "x" * 3_000_000 + "?"


async def test_nothing_survives_that_ignores_signals_behind_a_wrapper(tmp_path):
    script = f'"{sys.executable}" -S "{Path(__file__).with_name("fake.py")}" acp linger; sleep 600'
    agent = Agent(runtime=config("acp", command=["sh", "-c", script], cwd=tmp_path))
    for _ in range(5):
        await agent.run("Go.")
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 10
    eventually(lambda: not any(map(is_alive, pids)), 5)


async def test_a_crash_is_explained_without_the_key_and_a_running_built_in_is_in_doubt(fake):
    metadata = {**ON, "env": {"ANTHROPIC_API_KEY": "sk-dummy-1234"}}
    agent = fake("claude-code", "write crash", metadata, policy=Policy(grants=[Grant("file.write")]))
    with pytest.raises(RuntimeFailedError, match=r"status 1 .*doctor.*panic: bad key \[redacted\]"):
        await agent.run("Go.", session_id="s")
    [question] = (await agent.run("Again.", session_id="s")).pending
    assert "may already have taken effect" in question.reason


async def test_an_untested_version_warns_and_is_recorded(fake):
    with pytest.warns(TurnbuckleWarning, match=r"version 9\.9\.9.*tested on 2\.1\.358"):
        result = await fake("claude-code", "newer").run("Go.")
    assert result.all_messages()[-1].metadata == {"runtime_version": "9.9.9"}


async def test_a_cli_gets_only_the_environment_that_it_needs(fake, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "DATABASE_URL", "NODE_OPTIONS"):
        monkeypatch.setenv(name, "dummy")
    seen = json.loads((await fake("claude-code", "env", {"env": {"EXTRA": "dummy"}}).run("Go.")).output)
    assert {name for name, value in seen.items() if value == "dummy"} == {"ANTHROPIC_API_KEY", "EXTRA"}


async def test_an_acp_agent_is_told_the_model_and_the_instructions(fake):
    agent = fake("acp", "model echo", model="any/model", instructions="Be brief.")
    choice, prompt = json.loads((await agent.run("/help")).output)
    assert choice["modelId"] == "any/model"
    assert prompt == "Follow these instructions:\nBe brief.\n\n/help"


@on("gemini-cli")
async def test_a_real_acp_agent_runs_by_its_command(rig, scrap):
    rig.agent()  # skips if it is not installed
    (rig.home / ".gemini").mkdir()
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
    }
    (rig.home / ".gemini" / "settings.json").write_text(json.dumps(settings))
    env = {**rig.api.env, "GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"}
    runtime = config("acp", command=[BIN / "gemini", "--acp"], cwd=rig.workspace, env=env, **ON)
    policy = Policy(grants=[Grant("file.write", targets=[f"{rig.workspace}/made"])])
    rig.api.add(rig.call("scrap"), rig.write("made"), rig.write("other"))
    agent = Agent(
        "gemini-2.5-pro", runtime=runtime, tools=[scrap.replace(requires_approval=False)], policy=policy
    )
    result = await agent.run("Go.")

    assert [(r.tool_name, r.status) for r in result.receipts] == [("scrap", "passed"), ("edit", "passed")]
    assert (result.status, [path.name for path in rig.workspace.iterdir()]) == ("suspended", ["made"])
    assert rig.api.requests[0].model == "gemini-2.5-pro"


@pytest.mark.parametrize(
    ("runtime", "metadata", "error", "advice"),
    [
        ("codex", {"command": "/nowhere/codex"}, RuntimeUnavailableError, "npm install -g @openai/codex@"),
        ("acp", {}, RuntimeUnavailableError, "runtime.metadata.command"),
        ("acp", {"builtin_tool": True}, UserError, "Did you mean 'builtin_tools'"),
        ("acp", {"builtin_tools": "false"}, UserError, "must be true or false"),
        ("acp", {"env": {"PORT": 80}}, UserError, "'PORT'"),
        ("acp", {"cwd": "/nowhere"}, UserError, "not a folder"),
        ("acp", {"command": "agent 'unclosed"}, UserError, "closing quotation"),
    ],
)
async def test_options_that_cannot_work_name_the_fix(runtime, metadata, error, advice):
    with pytest.raises(error, match=advice):
        await Agent(runtime=config(runtime, **metadata)).run("Go.")


async def test_a_model_or_a_file_that_the_cli_cannot_take_is_refused(fake):
    with pytest.raises(UserError, match="serves anthropic models, not 'gpt-5.5'"):
        await fake("claude-code", "", model="gpt-5.5").run("Go.")
    with pytest.raises(UserError, match="takes images as BinaryContent"):
        await fake("claude-code", "").run(["Look.", ImageUrl("https://example.com/a.png")])


@pytest.mark.filterwarnings("ignore:.*It was denied")
async def test_the_request_limit_stops_an_agent_that_keeps_asking(fake):
    with pytest.raises(UsageLimitExceeded):
        await fake("acp", "nag").run("Go.")


@pytest.mark.parametrize(
    ("runtime", "name"),
    [
        *(("codex", name) for name in ("wait", "shell_command", "apply-patch", "mcp", "mcp__files__read")),
        *(("gemini-cli", name) for name in ("long" * 14, "ask_user")),
    ],
)
async def test_a_tool_whose_name_the_cli_would_lose_is_refused(fake, scrap, runtime, name):
    with pytest.raises(UserError, match=f"{name}.*Rename|Rename.*{name}"):
        await fake(runtime, "", tools=[scrap.replace(name=name)]).run("Go.")


@pytest.mark.parametrize(
    ("runtime", "name", "parameter"),
    [("claude-code", "measure", "größe"), ("codex", "wait", "size"), ("gemini-cli", "ask_user", "size")],
)
async def test_a_deferred_tool_that_the_cli_would_lose_is_refused_before_the_turn(runtime, name, parameter):
    lost = Tool.from_schema(dict, name, "Measure.", {"properties": {parameter: {"type": "string"}}})
    later = Capability(id="later", description="For later.", tools=[lost], defer_loading=True)
    with pytest.raises(UserError, match=name):
        Agent(runtime=runtime, capabilities=[later])

    store = open_store("memory")
    with pytest.raises(UserError, match=name):
        await Agent(capabilities=[later], store=store).run("Go.", runtime=config(runtime), session_id="s")
    assert await store.entries("s") == []


@pytest.mark.parametrize("own_function", [True, False])
async def test_a_tool_that_may_be_dropped_is_refused_only_when_offered(fake, scrap, own_function):
    lost = scrap.replace(name="wait")
    if own_function:
        parts = {"tools": [lost.replace(prepare=lambda ctx, tool: tool if ctx.deps else None)]}
    else:
        parts = {
            "tools": [lost],
            "capabilities": [PrepareTools(lambda ctx, tools: tools if ctx.deps else [])],
        }
    agent = fake("codex", "", **parts)
    assert (await agent.run("Go.", deps=False)).status == "completed"
    with pytest.raises(UserError, match="Codex keeps the name 'wait'"):
        await agent.run("Go.", deps=True)


async def test_two_tools_that_codex_would_take_for_one_are_refused(fake, scrap):
    tools = [scrap.replace(name=name) for name in ("get-sum", "get_sum")]
    with pytest.raises(UserError, match="'get-sum' and 'get_sum'"):
        await fake("codex", "", tools=tools).run("Go.")


@pytest.mark.parametrize(
    ("runtime", "parameter"), [("claude-code", "größe"), ("gemini-cli", "wait_for_previous")]
)
async def test_a_parameter_that_the_cli_cannot_offer_is_refused(fake, runtime, parameter):
    measure = Tool.from_schema(dict, "measure", "Measure.", {"properties": {parameter: {"type": "string"}}})
    with pytest.raises(UserError, match=f"'{parameter}'.*'measure'"):
        await fake(runtime, "", tools=[measure]).run("Go.")
