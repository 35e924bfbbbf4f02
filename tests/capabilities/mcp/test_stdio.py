import asyncio
import json
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.capabilities.workspace.driving import Lifeline, calling, drive, names, python_process, results, use
from turnbuckle import Agent
from turnbuckle.agent import load_agent
from turnbuckle.capabilities import MCP, CodeExecution, PrefixTools
from turnbuckle.exceptions import MCPConnectionError, TurnbuckleWarning, UserError
from turnbuckle.messages import BinaryContent
from turnbuckle.policy import Grant, Policy

pytestmark = pytest.mark.slow

LOOKUP = ("lookup", {})


def several(folder, **entries):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
    return MCP(config=folder / "mcp.json")


def test_a_call_passes_the_gate_under_the_grant_that_is_brought(plain):
    seen = []
    run = drive(plain(), ("lookup", {"n": "x"}), LOOKUP, seen=seen)
    (receipt,) = run.receipts
    assert (results(run)[0].part_kind, results(run)[1].content) == ("retry-prompt", "plain ran lookup")
    assert (receipt.effects, receipt.targets, receipt.allowed_by) == (
        ("mcp.call",),
        ("plain/lookup",),
        "capability",
    )
    assert (seen[0].instructions, plain.log) == ("Look before you leap.", ["start", "lookup"])


def test_a_policy_can_take_that_grant_away(plain):
    assert drive(plain(), LOOKUP, policy=Policy(strict=True)).status == "suspended"
    assert results(drive(plain(), LOOKUP, policy=Policy(deny=["mcp.call"])))[0].outcome == "denied"
    assert "lookup" not in plain.log


def test_hints_tighten_and_never_loosen(plain):
    assert drive(plain(), ("wipe", {})).status == "suspended"
    assert drive(plain(), ("die", {}), policy=Policy(strict=True)).status == "suspended"
    granted = Policy(grants=[Grant("mcp.call", targets=["plain/wipe"])])
    assert drive(plain(), ("wipe", {}), policy=granted).status == "completed"


def test_a_server_that_dies_in_a_call_leaves_it_unknown_and_gets_no_repeat(plain):
    run = drive(plain(), ("die", {}), LOOKUP, ("die", {}))
    died, after = results(run)
    assert [receipt.status for receipt in run.receipts] == ["unknown", "passed"]
    assert died.outcome == "interrupted"
    assert re.search(r"(?s)'plain'.*exit code 7.*The disk is on fire", died.content)
    assert after.content == "plain ran lookup"
    assert "may already have taken effect" in run.pending[0].reason
    assert plain.log == ["start", "die", "start", "lookup"]


def test_a_call_that_is_never_answered_times_out(plain):
    run = drive(plain(timeout=0.5), ("hang", {}), LOOKUP)
    assert [receipt.status for receipt in run.receipts] == ["unknown", "passed"]


def test_a_server_that_cannot_start_is_named_with_its_reason_and_no_secret():
    script = 'echo "Rejected $ACCESS and sk-ant-api03-$(printf %040d 0)" >&2; exit 3'
    with pytest.raises(MCPConnectionError) as raised:
        drive(MCP(command="sh", args=["-c", script], env={"ACCESS": "open sesame"}, id="billing"))
    assert re.search(r"(?s)'billing'.*exit code 3.*Rejected", str(raised.value))
    assert not re.search("sesame|0000", str(raised.value))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"command": "no-such-program"}, "No such file or directory: 'no-such-program'"),
        ({"command": "sh", "cwd": "/no/such/folder"}, "/no/such/folder"),
        ({"command": "sleep", "args": ["300"], "startup_timeout": 0.3}, "no answer within 0.3 s"),
        ({"command": "sh", "args": ["-c", "head -c 70000000 /dev/zero; cat"]}, "more than 64 MB"),
    ],
)
def test_other_failures_to_start(options, said):
    with pytest.raises(MCPConnectionError, match=said):
        drive(MCP(**options))


def test_a_server_gets_only_the_variables_that_it_is_given(plain, monkeypatch):
    monkeypatch.setenv("DEPLOY_PASSWORD", "inherited")
    with plain(env={"PASSED": "${DEPLOY_PASSWORD}"}) as mcp:
        assert use(mcp, "setting", name="DEPLOY_PASSWORD").content == "unset"
        assert use(mcp, "setting", name="PASSED").content == "inherited"


def test_names_are_stable_legal_and_unique(plain, tmp_path):
    long, seen = "x" * 70, []
    entries = {
        "east": plain.entry("a.b", "a_b", long + "1", long + "2", "side_lookup", NAME="east"),
        "east_side": plain.entry(NAME="east_side"),
        "2 west/é": plain.entry(NAME="west"),
    }
    with several(tmp_path, **entries) as mcp:
        drive(mcp, seen=seen)
        tools = {(t.metadata["mcp_server"], t.metadata["mcp_tool"]): t.name for t in seen[0].function_tools}
        assert len(set(tools.values())) == 3 * 7 + 5
        assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII) for name in tools.values())
        assert (tools["east", "a_b"], tools["east_side", "lookup"]) == ("east_a_b", "east_side_lookup")
        for name in ("lookup", "a.b", long + "2", "side_lookup"):
            assert use(mcp, tools["east", name]).content == f"east ran {name}"

        policy = Policy(strict=True, grants=[Grant("mcp.call", targets=["east/*"])])
        run = drive(mcp, ("east_lookup", {}), (tools["2 west/é", "lookup"], {}), policy=policy)
        assert (len(results(run)), run.pending[0].targets) == (1, ("2 west%2Fé/lookup",))
    drive(several(tmp_path, east=plain.entry(long + "2", "a.b")), seen=seen)
    assert names(seen[-1])[-2:] == [tools["east", long + "2"], tools["east", "a.b"]]


def test_a_clash_between_capabilities_has_ways_out(plain):
    with pytest.raises(UserError, match="from east and west"):
        drive([plain(id="east"), plain(id="west")])
    three = [
        plain(id="east", tool_prefix=True, env={"NAME": "east"}),
        plain(id="west", tool_prefix="w", env={"NAME": "west"}),
        PrefixTools(plain(id="north", env={"NAME": "north"}), prefix="n"),
    ]
    run = drive(three, ("east_lookup", {}), ("w_lookup", {}), ("n_lookup", {}))
    assert [result.content.split()[0] for result in results(run)] == ["east", "west", "north"]
    assert [receipt.targets for receipt in run.receipts] == [
        ("east/lookup",),
        ("west/lookup",),
        ("north/lookup",),
    ]


def test_filters(plain):
    seen = []
    mcp = plain(allowed_tools=["lookup", "wipe", "grwo"], blocked_tools=["wipe"], include_instructions=False)
    with pytest.warns(TurnbuckleWarning, match="Did you mean 'grow'"):
        drive(mcp, ("wipe", {}), seen=seen)
    assert (names(seen[0]), seen[0].instructions, plain.log) == (["lookup"], None, ["start"])


def test_a_servers_instructions_are_told_of_each_prefix(plain):
    seen = []
    drive(plain(tool_prefix="inner").prefix_tools("outer"), seen=seen)
    assert "outer_inner_lookup" in names(seen[0])
    assert seen[0].instructions.splitlines() == [
        "Look before you leap.",
        "(Put `inner_` before the name of each of those tools.)",
        "(Put `outer_` before the name of each of those tools.)",
    ]


def test_one_bad_schema_costs_one_tool(plain):
    with pytest.warns(TurnbuckleWarning, match="'bad' of 'plain' is left out"):
        assert use(plain(env={"BAD_SCHEMA": "1"}), "lookup").outcome == "success"


def test_a_changed_list_is_offered_from_the_next_step(plain):
    seen = []
    run = drive(plain(), LOOKUP, ("grow", {}), ("grown", {}), seen=seen)
    assert results(run)[2].content == "plain ran grown"
    assert seen[0].model_request_parameters is seen[1].model_request_parameters
    assert names(seen[2]) == [*names(seen[0]), "grown"]


def test_results(plain):
    def text(value):
        return {"type": "text", "text": value}

    def reply(*content, **more):
        return use(mcp, "reply", result={"content": content, **more})

    with plain(max_output=100) as mcp:
        assert reply(text("a"), text("b")).content == "a\nb"
        assert reply(text('{"b": 2, "a": 1}'), structuredContent={"a": 1, "b": 2}).content == {"a": 1, "b": 2}
        assert reply(text("x"), text("y"), structuredContent={"result": ["x", "y"]}).content == ["x", "y"]
        assert reply(text("Rounded."), structuredContent={"a": 1}).content == [{"a": 1}, "Rounded."]
        assert len(reply(text("x" * 2_000_000)).content) < 150
        assert len(reply(structuredContent={"a": list(range(9999))}).content) < 150

        mixed = reply(
            {"type": "image", "data": "aGk=", "mimeType": "image/png"},
            {"type": "audio", "data": "aGk=", "mimeType": "audio/wav"},
            {"type": "resource", "resource": {"uri": "demo://a", "text": "inside"}},
            {"type": "resource_link", "uri": "demo://b", "name": "B"},
        )
        assert list(mixed.files) == [BinaryContent(b"hi", "image/png")]
        assert mixed.content == "[2 bytes of audio/wav are left out.]\ninside\n[A link to B: demo://b]"

        failed = reply(text("No such order."), isError=True)
        assert (failed.outcome, failed.content) == ("failed", "No such order.")
        assert use(mcp, "reply", error={"code": -32602, "message": "Bad id"}).outcome == "failed"
        assert use(mcp, "reply", result={"content": 5}).outcome == "interrupted"


def test_a_server_lasts_for_a_turn_or_for_as_long_as_it_is_held(plain):
    mcp = plain()
    drive(mcp), drive(mcp)
    assert plain.log == ["start"] * 2
    with mcp, ThreadPoolExecutor(8) as threads:  # each thread's turn runs on a loop of its own
        assert {result.outcome for result in threads.map(lambda _: use(mcp, "lookup"), range(24))} == {
            "success"
        }
        assert asyncio.run(Agent(calling(LOOKUP), capabilities=[mcp]).run("Go.")).output == "Done."
    assert plain.log.count("start") == 3


async def test_overlapping_turns_share_a_server_and_outlast_each_other(plain):
    mcp, waiting, go_on = plain(), asyncio.Event(), asyncio.Event()

    async def pause() -> None:
        waiting.set()
        await go_on.wait()

    slow = asyncio.create_task(
        Agent(calling(("pause", {}), LOOKUP), tools=[pause], capabilities=[mcp]).run("Go.")
    )
    await waiting.wait()
    await asyncio.gather(*(Agent(calling(LOOKUP), capabilities=[mcp]).run("Go.") for _ in range(5)))
    go_on.set()
    assert results(await slow)[1].outcome == "success"
    assert plain.log == ["start", *["lookup"] * 6]


async def test_servers_close_in_any_order_and_from_any_task(plain, tmp_path):
    lines = [Lifeline(tmp_path / name) for name in "xy"]
    first, second = [await plain(env={"LIFELINE": line.path}).__aenter__() for line in lines]
    await first.__aexit__()
    lines[0].wait_for_end()
    assert results(await Agent(calling(LOOKUP), capabilities=[second]).run("Go."))[0].outcome == "success"
    await asyncio.create_task(second.__aexit__())
    lines[1].wait_for_end()


def wrapped(plain, line, script):
    entry = plain.entry(LIFELINE=str(line.path), STUBBORN="1")
    server = shlex.join([entry["command"], *entry["args"]])
    return {"command": "sh", "args": ["-c", script.format(server)], "env": entry["env"]}


@pytest.mark.parametrize(("script", "times"), [("{}; true", 5), ("exec {}", 1)])
def test_no_process_survives_a_close(plain, tmp_path, script, times):
    line = Lifeline(tmp_path / "line")
    mcp = MCP(**wrapped(plain, line, script))
    for _ in range(times):
        assert use(mcp, "lookup").outcome == "success"
    line.wait_for_end()


def test_no_process_survives_a_kill_of_the_agent(plain, tmp_path):
    line = Lifeline(tmp_path / "line")
    source = (
        "import json, sys; from tests.capabilities.workspace.driving import use;"
        "from turnbuckle.capabilities import MCP; use(MCP(**json.loads(sys.argv[1])), 'hang')"
    )
    with python_process(source, json.dumps(wrapped(plain, line, "{}; true"))):
        assert line.read() == b"up"
    line.wait_for_end()


async def test_cancelling_while_it_starts_ends_the_server(tmp_path):
    line = Lifeline(tmp_path / "line")
    mcp = MCP(command="sh", args=["-c", "exec 3>line; echo up >&3; exec sleep 300"], cwd=tmp_path)
    turn = asyncio.create_task(Agent("test", capabilities=[mcp]).run("Go."))
    await asyncio.to_thread(line.read)
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn
    assert line.read(patience=0) == b""


def test_a_deferred_server_starts_only_when_it_is_loaded(plain, tmp_path):
    entry = {**plain.entry(), "id": "plain", "description": "Looks up.", "defer_loading": True}
    (tmp_path / "agent.json").write_text(json.dumps({"model": "test", "capabilities": [{"MCP": entry}]}))
    agent = load_agent(tmp_path / "agent.json")
    agent.model = calling()
    agent.run_sync("Go.")
    assert plain.log == []
    agent.model = calling(("load_capability", {"id": "plain"}), LOOKUP)
    loaded, looked_up = results(agent.run_sync("Go."))
    assert (loaded.content.endswith("Look before you leap."), looked_up.content) == (True, "plain ran lookup")
    assert plain.log == ["start", "lookup"]


def test_code_can_call_a_server(plain):
    run = drive([plain(), CodeExecution()], ("run_code", {"code": "await lookup(n=1)"}))
    assert results(run)[0].content == "plain ran lookup"


def test_the_sdk_loads_only_when_a_server_is_needed():
    source = (
        "import sys; from turnbuckle import Agent; from turnbuckle.capabilities import MCP, CodeExecution;"
        "Agent('test', capabilities=[MCP(command='x'), CodeExecution()]);"
        "print({'mcp', 'pydantic', 'pydantic_monty'} & set(sys.modules))"
    )
    with python_process(source) as process:
        assert process.stdout.read() == "set()\n"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ImportError, match=r"turnbuckle\[mcp\]"):
        MCP(command="x")
