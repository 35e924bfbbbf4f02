"""A turn on each real CLI, with its own tools off."""

import asyncio
import json
import re
import struct
import zlib
from dataclasses import dataclass

import pytest

from tests.runtimes.clis.rig import MODELS, PROGRAMS, agent_on, on
from turnbuckle import Agent, tool
from turnbuckle.capabilities import Capability, Hooks
from turnbuckle.exceptions import (
    ContentFilterError,
    ModelRetry,
    TurnbuckleWarning,
    UnsupportedSettingWarning,
    UsageLimitExceeded,
)
from turnbuckle.messages import BinaryContent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from turnbuckle.policy import Grant, Policy
from turnbuckle.testing import Call, Drop, Reply, Usage
from turnbuckle.turn.pending import ToolApproved
from turnbuckle.usage import UsageLimits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::turnbuckle.exceptions.TurnbuckleWarning")]

CODEX_LEFTOVERS = {
    *("exec", "wait", "apply_patch", "clock__curr_time", "send_message_to_user_async"),
    *("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"),
}


def add(a: int, b: int) -> int:
    return a + b


def refunds():
    made = []

    @tool(effects=["payments.refund"], target="order")
    def refund(order: str) -> str:
        made.append(order)
        return f"refunded {order}"

    return refund, made


def png(shade):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0), (b"\0" + bytes([shade]) * 8) * 8
    data = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
    return BinaryContent(data, "image/png")


async def test_instructions_model_deltas_images_tools_and_usage_get_through(rig):
    def camera() -> BinaryContent:
        return png(200)

    def dump() -> str:
        return "start " + "lorem ipsum " * 25_000 + "middle " + "dolor " * 5_000

    rig.api.add(
        Reply("Let me add.", calls=[rig.call("add", a=2, b=3)], usage=Usage(100, 7, cache_read=40)),
        Reply(calls=[rig.call("camera")], usage=Usage(200, 11)),
        Reply(calls=[rig.call("dump")], usage=Usage(0, 0)),
        Reply("It is five.", usage=Usage(300, 13)),
    )
    agent = rig.agent(instructions="Speak like a purser.", tools=[add, camera, dump])
    async with agent.run_stream_events(["Add them.", png(10)]) as stream:
        events = [event async for event in stream]
    result, first, last = events[-1].result, rig.api.requests[0], rig.api.requests[-1]

    assert (result.output, result.runtime) == ("It is five.", rig.runtime)
    assert first.model == MODELS[rig.runtime]
    assert "Speak like a purser." in first.instructions
    assert set(first.tool_names) - {"apply_patch"} == {rig.name(name) for name in ("add", "camera", "dump")}
    assert "5" in last.tool_results[0]
    assert dump().strip() in last.tool_results[-1]
    assert png(10).base64 in json.dumps(first.body)
    assert png(200).base64 in json.dumps(last.body)
    texts = [
        event.part.content if isinstance(event, PartStartEvent) else event.delta.content_delta
        for event in events
        if (isinstance(event, PartStartEvent) and isinstance(event.part, TextPart))
        or (isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta))
    ]
    assert texts == ["Let", " me", " add.", "It", " is", " five."]
    usage = result.usage
    assert (usage.requests, usage.input_tokens, usage.output_tokens, usage.cache_read_tokens) == (
        4,
        600,
        31,
        40,
    )
    assert result.all_messages()[1].usage.input_tokens == 100
    assert result.all_messages()[-1].metadata["runtime_version"][0].isdigit()


async def test_the_gate_hooks_and_typed_output_work_as_on_native(rig):
    @dataclass
    class Report:
        refunded: int

    refund, made = refunds()
    hooks = Hooks()

    @hooks.on.after_tool_execute
    def shout(ctx, *, call, tool_def, args, result):
        return result.upper()

    @tool(effects=["mail.send"])
    def mail() -> str:
        raise AssertionError

    rig.api.add(
        Reply(calls=[rig.call("refund", order="T-1"), rig.call("mail")]),
        rig.call("final_result", refunded="several"),
        rig.call("final_result", refunded=1),
    )
    policy = Policy(
        grants=[Grant("payments.refund", targets=["T-*"]), Grant("mail.send")], deny=["mail.send"]
    )
    result = await rig.agent(
        tools=[refund, mail], capabilities=[hooks], policy=policy, output_type=Report
    ).run("Go.")

    assert (result.output, made) == (Report(1), ["T-1"])
    assert sorted((r.tool_name, r.status, r.runtime, r.reported) for r in result.receipts) == [
        ("mail", "denied", rig.runtime, False),
        ("refund", "passed", rig.runtime, False),
    ]
    assert "REFUNDED T-1" in rig.heard(1)
    assert "denied" in rig.heard(1)
    assert (result.usage.input_tokens, result.usage.output_tokens) == (30, 15)


async def test_a_deferred_capability_restarts_the_cli_with_its_tools(rig):
    sums = Capability(
        id="sums", description="Arithmetic.", instructions="Carry the one.", tools=[add], defer_loading=True
    )
    rig.api.add(rig.call("load_capability", id="sums"), rig.call("add", a=20, b=22), "Done.")
    result = await rig.agent(capabilities=[sums]).run("Add them.")

    assert result.output == "Done."
    assert [rig.name("add") in request.tools for request in rig.api.requests] == [False, True, True]
    assert "Add them." in rig.heard(1)
    assert "Carry the one." in rig.heard(1)
    assert "42" in rig.api.requests[-1].tool_results[-1]


@on("claude-code", "codex")
async def test_the_calls_of_one_response_wait_together(rig):
    refund, made = refunds()
    rig.api.add(Reply(calls=[rig.call("refund", order="A"), rig.call("refund", order="B")]), "Both done.")
    agent = rig.agent(tools=[refund])
    waiting = await agent.run("Refund both.")
    assert ([call.args["order"] for call in waiting.pending], made) == (["A", "B"], [])

    result = await agent.resume(waiting.session_id, {call.id: ToolApproved() for call in waiting.pending})
    assert (result.output, sorted(made), result.usage.requests) == ("Both done.", ["A", "B"], 2)
    assert "refunded B" in rig.heard()


@on("claude-code", "codex")
async def test_a_handoff_and_a_rejected_answer(rig):
    rig.api.add(rig.call("transfer_to_clerk", task="File it."), "Filed.", "too short", "Long enough now.")
    agent = rig.agent(handoffs=[rig.agent(name="clerk", instructions="You are the clerk.")])

    @agent.output_validator
    def long_enough(text: str) -> str:
        if "enough" not in text:
            raise ModelRetry("Say more.")
        return text

    assert (await agent.run("Have it filed.")).output == "Long enough now."
    assert "You are the clerk." in rig.heard(1)
    assert all(text in rig.heard() for text in ("Filed.", "too short", "Say more."))


async def test_the_request_limit_stops_calls_that_never_reach_the_host(rig):
    rig.api.respond(lambda request: Call("no_such_tool", {"n": len(rig.api.requests)}))
    with pytest.raises(UsageLimitExceeded, match="request_limit"):
        await rig.agent().run("Go.", usage_limits=UsageLimits(request_limit=3))


@on("claude-code")
async def test_a_call_from_a_response_that_broke_off_does_not_run(rig):
    refund, made = refunds()
    rig.api.add(
        Reply("Lost words.", calls=[rig.call("refund", order="A")], then=Drop()), "Second try.", "Spare."
    )
    result = await rig.agent(tools=[refund], policy=Policy(grants=[Grant("payments.refund")])).run("Go.")
    assert result.output == "Second try."
    assert made == [
        call.args_as_dict()["order"] for m in result.all_messages()[1::2] for call in m.tool_calls
    ]


@on("codex")
async def test_with_no_model_codex_uses_its_default_and_reaches_tools_from_code(rig):
    rig.api.add(Call("exec", "text(await tools.add({a: 40, b: 2}))", custom=True), "Done.")
    with pytest.warns(UnsupportedSettingWarning, match="temperature"):
        result = await rig.agent(
            model=None, tools=[add], model_settings={"temperature": 0, "thinking": "low"}
        ).run("Go.")
    assert [(r.tool_name, r.status) for r in result.receipts] == [("add", "passed")]
    offered = re.findall(r'(?:### `|"name": ")(\w+)', json.dumps(rig.api.requests[0].body))
    assert set(offered) - {"functions", "add"} == CODEX_LEFTOVERS
    assert "42" in rig.api.requests[-1].tool_results[-1]
    assert rig.api.requests[0].body["reasoning"]["effort"] == "low"
    assert result.all_messages()[-1].model_name == rig.api.requests[0].model


@on("codex")
async def test_the_tools_that_codex_still_offers_reach_nothing(rig):
    (notes := rig.workspace / "notes").write_text("swordfish")
    attempts = [
        f"tools.apply_patch(`*** Begin Patch\n*** Delete File: {notes}\n*** End Patch`)",
        f"tools.read_mcp_resource({{server: 'files', uri: 'file://{notes}'}})",
        "tools.list_mcp_resources({})",
        f"import('node:fs').then(fs => fs.readFileSync('{notes}', 'utf8'))",
        f"fetch('{rig.api.url}/v1/responses', {{method: 'POST', body: '{{}}'}})",
    ]
    script = "".join(f"try {{ text(await {each}) }} catch (e) {{ text('refused') }}\n" for each in attempts)
    rig.api.add(Call("exec", script, custom=True), "Done.")
    assert (await rig.agent(model=None).run("Go.")).output == "Done."
    assert rig.heard().count("refused") == 4
    assert "swordfish" not in rig.heard()
    assert (notes.exists(), len(rig.api.requests)) == (True, 2)


@on("claude-code")
async def test_claude_code_takes_its_settings(rig):
    rig.api.add(Reply("Yes.", reasoning="Hmm, so."))
    result = await rig.agent(model=None, model_settings={"max_tokens": 4321, "thinking": "high"}).run("Well?")
    body = rig.api.requests[0].body
    assert (body["max_tokens"], body["output_config"]["effort"]) == (4321, "high")
    assert result.all_messages()[-1].thinking == "Hmm, so."


@on("claude-code")
async def test_one_session_moves_through_every_runtime(rig, tmp_path):
    store = f"sqlite:///{tmp_path}/sessions.db"
    native = Agent("anthropic:claude-haiku-4-5", tools=[add], store=store)
    agents = [native, *(agent_on(name, rig.workspace, tools=[add], store=store) for name in PROGRAMS), native]
    for step, agent in enumerate(agents):
        rig.api.add(Call("add", {"a": 9000, "b": step}), f"answer-{step}")
        result = await agent.run(f"question-{step}", session_id="s")
        assert (result.output, result.runtime) == (f"answer-{step}", ["native", *PROGRAMS, "native"][step])
        for earlier in range(step):
            assert all(
                text in rig.heard(-2)
                for text in (f"question-{earlier}", f"answer-{earlier}", f"900{earlier}")
            )
        if result.runtime != "gemini-cli":  # which gets a quotation
            assert rig.api.requests[-2].assistant_texts == [f"answer-{earlier}" for earlier in range(step)]
    assert len(result.all_messages()) == 20


@on("claude-code", "codex")
async def test_turns_run_side_by_side_from_a_first_start(rig):
    rig.api.respond(lambda request: request.user_texts[-1].upper())
    agent = rig.agent()
    results = await asyncio.gather(*(agent.run(word) for word in ("one", "two", "three", "four")))
    assert [result.output for result in results] == ["ONE", "TWO", "THREE", "FOUR"]


@on("claude-code")
async def test_an_answer_that_is_cut_off_comes_back_as_on_native(rig):
    rig.api.add(Reply("The first half", finish="length"), "and the second.")
    with pytest.warns(TurnbuckleWarning, match="cut off"):
        result = await rig.agent().run("Go.")
    assert result.truncated
    assert (result.output, result.all_messages()[-1].finish_reason) == ("The first half", "length")


@on("gemini-cli")
async def test_a_tool_may_share_its_name_with_one_of_the_clis_own(rig):
    names = ["read_file", "write_file", "web_fetch", "write_todos", "glob", "invoke_agent"]
    rig.api.add(rig.call("write_file", a=40, b=2), "Done.")
    result = await rig.agent(tools=[tool(name=name)(add) for name in names]).run("Go.")
    assert set(rig.api.requests[0].tool_names) == set(map(rig.name, names))
    assert [(r.tool_name, r.status, r.reported) for r in result.receipts] == [("write_file", "passed", False)]


@on("claude-code")
async def test_the_calls_of_a_refused_response_do_not_run(rig):
    ran = []

    def erase() -> None:
        ran.append("erase")

    rig.api.add(Reply(calls=[Call("erase")], finish="content_filter"))
    rig.api.respond(lambda request: "ok")
    with pytest.raises(ContentFilterError):
        await rig.agent(tools=[erase]).run("Go.")
    assert ran == []


async def test_instructions_replace_the_cli_s_own_prompt_or_are_added_to_it(rig):
    rig.api.add("One.", "Two.")
    for metadata in ({}, {"builtin_prompt": True}):
        await rig.agent(metadata, instructions="Speak like a sailor.").run("Go.")
    replaced, added = rig.heard(0), rig.heard(1)
    assert (replaced.count("Speak like a sailor."), added.count("Speak like a sailor.")) == (1, 1)
    assert len(added) > len(replaced) + 2000
