"""`run`, `chat` and `plan` in a pipe."""

import base64
import json
from pathlib import Path

import pytest

from turnbuckle.cli import _COMMANDS
from turnbuckle.testing import Call, Drop, Error, Reply

RUN = ("run", "agent.yaml")


def test_stdout_holds_the_answer_alone(cli, api):
    api.add(Reply("Let me look.", calls=[Call("look_up", {"order_id": "A-17"})]), "It has shipped.")
    ran = cli(*RUN, "Where is A-17?")
    assert (ran.status, ran.out, ran.err) == (0, "It has shipped.\n", "noise on import\nnoise from a tool\n")


def test_live_streams_once_and_shows_tools(cli, api):
    api.add(Reply("Let me look.", calls=[Call("look_up", {"order_id": "A-17"})]), "It has shipped.")
    ran = cli(*RUN, "Where is A-17?", "--live")
    assert ran.out == "Let me look.\nIt has shipped.\n"
    assert '> look_up(order_id="A-17")\n' in ran.err
    assert "< look_up: A-17 has shipped\n" in ran.err
    assert api.requests[0].stream


def test_two_responses_with_no_call_between_them_are_shown_apart_and_once(cli, api):
    Path("noting.py").write_text(
        "from turnbuckle import Agent, RunContext\n"
        "def note(ctx: RunContext) -> None:\n"
        "    ctx.enqueue('And B-2?', priority='when_idle')\n"
        "agent = Agent('claude-haiku-4-5', tools=[note])\n"
    )
    api.add(Call("note"), "A-17 has shipped.", "So has B-2.")
    assert cli("run", "noting.py", "A-17?", "--live").out == "A-17 has shipped.\nSo has B-2.\n"


@pytest.mark.parametrize("rule", ["block_input", "block_output"])
def test_what_a_guardrail_blocked_is_not_said_to_be_resumable(cli, api, add_to_spec, rule):
    add_to_spec(f"capabilities: [Guardrails: {{{rule}: secret}}]")
    api.add("The secret is 4.")
    ran = cli(*RUN, "What is the secret?")
    assert (ran.status, "was blocked" in ran.err, "resume" in ran.err) == (1, True, False)


def test_a_stream_that_starts_again_says_so(cli, api):
    api.add(Reply("Half an", then=Drop()), "A whole answer.")
    ran = cli(*RUN, "hi", "--live")
    assert ran.out.endswith("\nA whole answer.\n")
    assert "Starting the answer again" in ran.err


@pytest.mark.parametrize("dash", [[], ["-"]])
def test_the_prompt_may_come_on_stdin_as_a_shell_saves_it(cli, api, dash):
    api.add("ok")
    assert cli(*RUN, *dash, stdin="Grüß\r\ndich\r\n".encode("utf-16")).status == 0
    assert api.requests[0].user_texts == ["Grüß\ndich"]


@pytest.mark.parametrize("prompt", ["--debug", "--help", "[1, 2]", "@file", "None", "a=b"])
def test_a_prompt_is_only_text(cli, api, prompt):
    api.add("ok")
    assert cli(*RUN, "--", prompt).out == "ok\n"
    assert api.requests[0].user_texts == [prompt]


def test_json(cli, api):
    api.add(Call("look_up", {"order_id": "A-17"}), "Grüß\x1b[2J")
    ran = cli(*RUN, "hi", "--json", "--session", "s1")
    assert ran.out.isascii()
    assert ran.json.items() >= {"status": "completed", "output": "Grüß\x1b[2J", "session_id": "s1"}.items()
    assert [receipt["status"] for receipt in ran.json["receipts"]] == ["passed"]
    assert ran.json["usage"]["requests"] == 2


@pytest.mark.filterwarnings("ignore:.*cut off")
def test_json_says_whether_the_answer_was_cut_off(cli, api):
    api.add(Reply("The first ha", finish="length"), "All of it.")
    assert [cli(*RUN, "hi", "--json").json["truncated"] for _ in range(2)] == [True, False]


def test_a_typed_output_is_printed_as_json(cli):
    Path("typed.yaml").write_text("output_schema: {type: object, required: [n], properties: {n: {const: 3}}}")
    assert cli("run", "typed.yaml", "hi", "--model", "test", "--live").json == {"n": 3}


def test_an_agent_in_python_with_another_model_and_runtime(cli):
    Path("shop.py").write_text("from turnbuckle import Agent\nagent = Agent('gpt-4o')")
    ran = cli("run", "shop.py:agent", "hi", "--model", "test", "--runtime", "reduced", "--json")
    assert (ran.json["runtime"], ran.json["output"]) == ("plugin-harness", "success (no tool calls)")


def test_a_session_remembers_and_keeps_its_attachments(cli, api):
    Path("a photo, large.png").write_bytes(b"\x89PNG-data")
    api.add("A cat.", "Grey.")
    attach = ("--attach", "a photo, large.png", "--attach", "https://example.com/b.jpg?size=2")
    assert cli(*RUN, *attach, "What is it?", "--session", "s1").status == 0
    assert cli(*RUN, "Its colour?", "--session", "s1").out == "Grey.\n"
    sent = json.dumps(api.requests[1].body)
    assert "data:image/png;base64," + base64.b64encode(b"\x89PNG-data").decode() in sent
    assert "https://example.com/b.jpg?size=2" in sent
    assert "[a photo, large.png: 9 bytes of image/png]" in cli("sessions", "show", "s1").out


def test_chat_takes_a_turn_for_each_line(cli, api):
    api.add("One.", "Two.")
    ran = cli("chat", "agent.yaml", stdin=b"first\n\nsecond\n/exit\nthird\n")
    assert (ran.status, ran.out) == (0, "One.\nTwo.\n")
    assert api.requests[1].user_texts == ["first", "second"]


def test_chat_stops_at_a_turn_that_waits(cli, api):
    api.add(Call("refund", {"order_id": "A-17"}))
    assert cli("chat", "agent.yaml", stdin=b"refund it\nthanks\n").status == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["rnu"], "Did you mean 'run'?"),
        (["agent.yaml", "hi"], "turnbuckle run agent.yaml"),
        (["run"], "AGENT"),
        ([*RUN], "There is no prompt"),
        ([*RUN, "two", "words"], "Put quotes around"),
        ([*RUN, "hi", "--modle", "x"], "--model"),
        (["run", "agnet.yaml", "hi"], "Did you mean 'agent.yaml'?"),
        ([*RUN, "hi", "--model", "anthropic:claude-x"], "ANTHROPIC_API_KEY"),
        ([*RUN, "hi", "--runtime", "nativ"], "Did you mean 'native'?"),
        ([*RUN, "hi", "--store", "mysql://u:hunter2@db/x"], "does not name a store"),
        ([*RUN, "hi", "--session", ""], "session"),
        ([*RUN, "hi", "--attach", "missing.png"], "Cannot read missing.png"),
        ([*RUN, "hi", "--attach", "https://example.com/x"], "file type"),
        ([*RUN, "hi", "--attach", "tools.py", "--runtime", "reduced"], "multi_modal"),
        (["sessions", "--store", "typo.db"], "There is no store at"),
        (["resume", "nothing"], "There is no session 'nothing'"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_status_2(cli, arguments, words):
    ran = cli(*arguments)
    assert (ran.status, ran.out) == (2, "")
    assert words in ran.err
    assert len(ran.err.splitlines()) <= 4
    assert "hunter2" not in ran.err


def test_a_failed_turn_gets_status_1_and_can_be_resumed(cli, api):
    api.add(Call("look_up", {"order_id": "A-17"}), Error(401, "Bad key\x1b[2J"), "It has shipped.")
    ran = cli(*RUN, "hi", "--session", "s1")
    assert ran.status == 1
    assert "Bad key" in ran.err
    assert "\x1b" not in ran.err
    assert ran.err.endswith("turnbuckle resume s1\n")
    assert cli("resume", "s1").out == "It has shipped.\n"


@pytest.mark.parametrize("debug", [[], ["--debug"]])
def test_a_fault_in_a_tool_shows_a_traceback_only_when_asked(cli, api, shop, debug):
    api.add(Call("look_up", {"order_id": "broken"}))
    ran = cli(*debug, *RUN, "hi")
    assert ran.status == 1
    assert f"error: KeyError: 'no such shelf'\nRaised in look_up, at {shop}/tools.py:" in ran.err
    assert ("Traceback" in ran.err) == bool(debug)


def test_a_warning_is_one_line(cli):
    Path("odd.yaml").write_text("model: test\nruntime: elsewhere")
    ran = cli("run", "odd.yaml", "hi")
    (line,) = ran.err.splitlines()
    assert ran.status == 0
    assert line.startswith("warning: The runtime 'elsewhere' is unavailable")


def test_plan_needs_no_key_and_says_what_each_tool_may_do(cli, add_to_spec, shop):
    add_to_spec(
        "runtime: [streaming_deltas]\npolicy: {grants: [{effect: payments.*, targets: [T-*], id: g}]}"
    )
    lines = [line.strip() for line in cli("plan", "agent.yaml").out.splitlines()]
    assert set(lines) >= {
        "Model    openai-chat:small",
        "Runtime  native",
        "streaming_deltas: runtime.required_capabilities",
        "look_up (no effects): runs",
        "refund (payments.refund): runs where a grant covers it, else asks",
        'grant g: payments.*, targets ["T-*"]',
        "Be brief.",
    }
    assert not (shop / "data").exists()


@pytest.mark.parametrize(
    ("policy", "fetch", "refund"),
    [
        ("{}", (True, "runs"), "asks"),
        ("{strict: true, grants: [{effect: payments.refund}]}", (False, "asks"), "runs"),
        ("{deny: ['*'], grants: [{effect: payments.refund}]}", (True, "is denied"), "is denied"),
    ],
)
def test_plan_shows_the_grants_that_capabilities_bring(cli, add_to_spec, policy, fetch, refund):
    add_to_spec(f"capabilities: [WebFetch: {{native: no, local: yes}}]\npolicy: {policy}")
    tools = {tool["name"]: tool for tool in cli("plan", "agent.yaml", "--json").json["tools"]}
    assert (tools["web_fetch"]["brings_grant"], tools["web_fetch"]["a_call"]) == fetch
    assert tools["refund"]["a_call"] == refund


@pytest.mark.parametrize("strict", [False, True])
def test_plan_shows_a_server_s_grant_without_starting_it(cli, add_to_spec, strict):
    add_to_spec(f"capabilities: [MCP: {{command: no-such-program}}]\npolicy: {{strict: {strict}}}")
    shown = cli("plan", "agent.yaml").out
    assert "MCP: lists its tools when a turn starts" in shown
    assert ("brings a grant for mcp.call" in shown) != strict


@pytest.mark.parametrize("on", [True, False])
def test_plan_shows_what_an_agent_cli_s_own_tools_may_do(cli, add_to_spec, on):
    metadata = f"{{command: /bin/sh, builtin_tools: {on}}}"
    add_to_spec(f"runtime: {{preferred_runtime: codex, metadata: {metadata}}}\npolicy: {{deny: shell.*}}")
    lines = [line.strip() for line in cli("plan", "agent.yaml").out.splitlines() if "runtime's own" in line]
    fates = ["(file.read): runs", "(file.write): asks", "(shell.execute): is denied"]
    assert lines == [f"the runtime's own {fate}" for fate in fates if on]


def test_schema(cli):
    assert "capabilities" in cli("schema").json["properties"]


@pytest.mark.parametrize("name", _COMMANDS)
def test_every_command_is_listed_and_has_help(cli, name):
    assert f"\n  {name} " in cli("--help").out
    ran = cli("help", name)
    assert ran.status == 0
    assert f"turnbuckle {name}" in ran.out


def test_version(cli):
    assert cli("--version").out.startswith("turnbuckle 0.")
