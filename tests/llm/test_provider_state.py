"""What each provider needs back as it gave it: signed reasoning, its own tools' blocks, cache markers."""

import json
from dataclasses import replace

import pytest

from tests.llm.judges import judge
from tests.llm.support import (
    ANTHROPIC,
    GEMINI,
    RESPONSES,
    STOCK,
    ask,
    calls,
    completion,
    results,
    said,
    shown,
    sse,
    stream,
    whole,
)
from turnbuckle import native_tools as native
from turnbuckle.exceptions import ModelHTTPError, TurnbuckleWarning, UnsupportedSettingWarning, UserError
from turnbuckle.llm import LLM
from turnbuckle.messages import ModelMessagesTypeAdapter, TextPart, ThinkingPart, ToolCallPart
from turnbuckle.testing import Call, Error, Reply


def blocks(*entries, stop="end_turn"):
    events = [{"type": "message_start", "message": {"content": []}}]
    for index, (block, *deltas) in enumerate(entries):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events += [{"type": "ping"}, {"type": "content_block_stop", "index": index}]
    return sse(*events, {"type": "message_delta", "delta": {"stop_reason": stop}}, {"type": "message_stop"})


def candidate(*parts, **fields):
    return {"candidates": [{"content": {"parts": parts}, **fields}]}


def native_parts(response):
    return [(p.part_kind, p.tool_name) for p in response.parts if p.part_kind.startswith("native")]


def use_of(*names):
    return [(kind, name) for name in names for kind in ("native-tool-call", "native-tool-return")]


async def test_thinking_blocks_go_back_unchanged_and_in_order(api):
    empty, redacted = {"type": "thinking", "thinking": ""}, {"type": "redacted_thinking", "data": "R1"}
    call = {"type": "tool_use", "id": "a", "name": "stock", "input": {}}
    first = [empty, {"thinking": "a"}, {"thinking": "b"}, {"signature": "S1"}]
    api.add(
        blocks(first, [empty, {"signature": "S2"}], [redacted], [empty, {"thinking": "unsigned"}], [call]),
        "ok",
    )
    saved = ModelMessagesTypeAdapter.dump_json([await stream(ANTHROPIC)])
    response = ModelMessagesTypeAdapter.validate_json(saved)[0]
    await ask(ANTHROPIC, "Hi", response, results(response))
    assert api.requests[1].body["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "ab", "signature": "S1"},
        {"type": "thinking", "thinking": "", "signature": "S2"},
        redacted,
        call,
    ]


@pytest.mark.parametrize(
    ("model", "complaint"),
    [(ANTHROPIC, "Invalid `signature` in `thinking` block"), (RESPONSES, "invalid_encrypted_content")],
)
async def test_reasoning_that_no_longer_verifies_is_dropped_once(api, model, complaint):
    api.add(Reply("One", reasoning="hm", signature="c3RhbGU="), *[Error(400, complaint)] * 2)
    history = ["Hi", await ask(model), "More"]
    with pytest.warns(TurnbuckleWarning, match="earlier reasoning"), pytest.raises(ModelHTTPError):
        await ask(model, *history)
    assert ["c3RhbGU=" in json.dumps(request.body) for request in api.requests[1:]] == [True, False]


async def test_a_paused_turn_goes_back_as_it_is(api):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    api.add(blocks([search, {"partial_json": '{"query":'}, {"partial_json": '"K1"}'}], stop="pause_turn"))
    api.add(blocks([{"type": "web_search_tool_result", "tool_use_id": "s1", "content": {"error_code": "x"}}]))
    paused = await stream(ANTHROPIC)
    resumed = await stream(ANTHROPIC, "Hi", paused)
    assert paused.finish_reason == "paused"
    assert api.requests[1].body["messages"][1:] == [
        {"role": "assistant", "content": [{**search, "input": {"query": "K1"}}]}
    ]
    assert native_parts(paused) + native_parts(resumed) == use_of("web_search")
    assert resumed.parts[0].outcome == "failed"


async def test_a_call_that_the_limit_cut_does_not_look_whole(api):
    call = {"type": "tool_use", "id": "a", "name": "scrap", "input": {"bins": ["A1"]}}
    api.add(whole({"content": [call], "stop_reason": "max_tokens"}))
    assert calls(await ask(ANTHROPIC)) == [("scrap", '{"bins":["A1"]')]


@pytest.mark.parametrize(
    ("settings", "count"), [({}, 4), ({"cache": False}, 0), ({"extra_body": {"cache_control": {}}}, 1)]
)
async def test_at_most_four_cache_breakpoints(api, settings, count):
    history = [*["Hi", said(TextPart("Yes"))] * 5, "Last"]
    tools = [STOCK, replace(STOCK, name="price")]
    await ask(ANTHROPIC, *history, settings=settings, instructions="Be brief.", function_tools=tools)
    body = api.requests[0].body
    assert json.dumps(body).count("cache_control") == count
    assert ("cache_control" in body["messages"][-1]["content"][-1]) == (count == 4)


async def test_a_thinking_budget_fits_the_limit_and_does_not_force_a_tool(api):
    settings = {"thinking": "high", "max_tokens": 4000, "temperature": 0}
    with pytest.warns(UnsupportedSettingWarning, match="temperature"):
        await ask(ANTHROPIC, settings=settings, output_tools=[STOCK], allow_text_output=False)
    body = api.requests[0].body
    assert (body["thinking"]["budget_tokens"], body["max_tokens"], "tool_choice" in body) == (
        2000,
        4000,
        False,
    )


def kinds(request):
    return [item.get("type") for item in request.body["input"][1:]]


async def test_encrypted_reasoning_is_asked_for_and_kept_with_its_follower(api):
    api.strict = False  # calls go back with no results
    api.add(Reply(reasoning="hm", calls=[Call("stock"), Call("stock")]))
    api.respond(lambda request: "ok")
    response = await stream(RESPONSES)
    thought, first, second = response.parts
    assert (api.requests[0].body["store"], api.requests[0].body["include"]) == (
        False,
        ["reasoning.encrypted_content"],
    )
    await ask(RESPONSES, "Hi", response)
    assert kinds(api.requests[-1]) == ["reasoning", "function_call", "function_call"]
    assert [item.get("id") for item in api.requests[-1].body["input"][1:]] == [thought.id, first.id, None]
    for model, parts in [
        (RESPONSES, [thought]),
        (RESPONSES, [thought, second]),
        (RESPONSES, [first]),
        (RESPONSES, [replace(thought, signature=None), first]),
        ("openai-responses:gpt-4o", [thought, first]),
    ]:
        await ask(model, "Hi", said(*parts))
        assert "reasoning" not in kinds(api.requests[-1])
        assert not any("id" in item for item in api.requests[-1].body["input"])
    assert api.requests[-1].body["include"] == []


CALL = {"type": "function_call", "call_id": "fc_1", "name": "stock", "arguments": ""}
ITEMS = [{"type": "message", "id": "m1", "content": [{"text": "Four"}]}, {**CALL, "arguments": "{}"}]
DELTAS = [
    {"type": "response.output_text.delta", "item_id": "m1", "delta": "Fo"},
    {"type": "response.output_item.added", "item": CALL},
    {"type": "response.function_call_arguments.delta", "item_id": "fc_1", "delta": "{"},
]
DONE = [{"type": "response.output_item.done", "item": item} for item in ITEMS]


@pytest.mark.parametrize(
    ("events", "output"),
    [(DELTAS + DONE, ITEMS), (DELTAS + DONE, []), (DELTAS, ITEMS), (DONE, ITEMS), ([], ITEMS)],
)
async def test_responses_streams_with_events_missing(api, events, output):
    api.add(sse(*events, {"type": "response.completed", "response": {"output": output}}))
    heard = []
    response = await ask(RESPONSES, emit=heard.append)
    assert (response.text, shown(heard), calls(response)) == ("Four", "Four", [("stock", "{}")])


async def test_thought_signatures_stay_on_their_parts(api):
    a, b = ({"functionCall": {"id": id, "name": "stock", "args": {}}} for id in "ab")
    text = [candidate({"text": "Let "}), candidate({"text": "me"}, {"text": "", "thoughtSignature": "G0"})]
    api.add(
        sse(*text, candidate({**a, "thoughtSignature": "G1"}), candidate(b, finishReason="STOP")), "ok", "ok"
    )
    response = await stream(GEMINI)
    await ask(GEMINI, "Hi", response, results(response))
    assert api.requests[1].body["contents"][1] == {
        "role": "model",
        "parts": [{"text": "Let me", "thoughtSignature": "G0"}, {**a, "thoughtSignature": "G1"}, b],
    }
    foreign = said(
        ThinkingPart("hm", "S1"), ToolCallPart("stock", None, "a"), ToolCallPart("stock", None, "b")
    )
    await ask(GEMINI, "Hi", foreign, results(foreign))
    placeholder = {"thoughtSignature": "skip_thought_signature_validator"}
    assert api.requests[2].body["contents"][1]["parts"] == [a | placeholder, b]


async def test_gemini_blocks_a_prompt_or_botches_a_call(api):
    api.add(whole(candidate(finishReason="MALFORMED_FUNCTION_CALL")))
    api.add(whole({"promptFeedback": {"blockReason": "SAFETY"}}))
    assert (await ask(GEMINI)).finish_reason == "content_filter"


SEARCH = native.WebSearchTool(allowed_domains=["docs.invalid"], user_location={"city": "Oslo"})
SERVER = native.MCPServerTool(
    id="erp", url="https://erp.invalid", authorization_token="t", allowed_tools=["a"]
)
CODE = native.CodeExecutionTool()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "tools"),
    [
        (RESPONSES, [SEARCH, CODE, SERVER, native.ImageGenerationTool(quality="low")]),
        (ANTHROPIC, [SEARCH, CODE, SERVER, native.WebFetchTool(max_uses=1, enable_citations=True)]),
        (GEMINI, [native.WebSearchTool(), CODE, native.WebFetchTool()]),
    ],
)
async def test_native_tools_are_sent_as_the_sdk_spells_them(api, model, tools):
    await ask(model, native_tools=tools, function_tools=[STOCK])
    judge(api.requests[0])
    assert len(api.requests[0].body["tools"]) == len(tools) + 1


async def test_xai_searches_x(api):
    use = {"type": "custom_tool_call", "id": "x1", "name": "x_keyword_search", "input": '{"query":"a"}'}
    api.add(whole({"output": [use]}))
    tools = [
        native.XSearchTool(allowed_x_handles=["shop"]),
        native.WebSearchTool(blocked_domains=["a.invalid"]),
    ]
    assert native_parts(await ask("xai:grok-4.3", native_tools=tools)) == use_of("x_search")
    assert api.requests[0].body["tools"] == [
        {"type": "x_search", "allowed_x_handles": ["shop"]},
        {"type": "web_search", "filters": {"excluded_domains": ["a.invalid"]}},
    ]


async def test_a_native_call_with_odd_arguments_can_be_stored(api):
    api.add(whole({"output": [{"type": "web_search_call", "action": ["K1"]}]}))
    saved = ModelMessagesTypeAdapter.dump_json([await ask(RESPONSES)])
    assert ModelMessagesTypeAdapter.validate_json(saved)[0].parts[0].args == '["K1"]'


async def test_a_restriction_that_cannot_be_kept_refuses_the_tool(api):
    assert not LLM(GEMINI).supports_native_tool(SEARCH)
    assert not LLM("vllm:a").supports_native_tool(CODE)
    with pytest.raises(UserError, match="WebSearchTool with .*allowed_domains"):
        await ask(GEMINI, native_tools=[SEARCH])
    with pytest.raises(UserError, match="cannot mix"):
        await ask("gemini-2.5-pro", native_tools=[CODE], function_tools=[STOCK])
    assert api.requests == []
    with pytest.warns(UnsupportedSettingWarning, match="WebSearchTool.max_uses"):
        await ask(RESPONSES, native_tools=[native.WebSearchTool(max_uses=1)])


async def test_responses_reports_its_own_tools_and_another_provider_hears_what_acted(api):
    output = [
        {"type": "web_search_call", "id": "w", "action": {"query": "K1"}},
        {"type": "code_interpreter_call", "id": "c", "code": "1/0", "status": "failed"},
        {"type": "mcp_call", "id": "m", "server_label": "erp", "name": "ship", "output": "shipped 7"},
        {"type": "image_generation_call", "id": "i", "result": "ZGF0YQ==", "output_format": "webp"},
    ]
    api.add(whole({"output": output}), "ok")
    response = await ask(RESPONSES)
    assert native_parts(response) == use_of(
        "web_search", "code_execution", "mcp_server:erp", "image_generation"
    )
    assert response.parts[3].outcome == "failed"
    assert (response.parts[-1].content.data, response.parts[-1].content.media_type) == (b"data", "image/webp")
    await ask(ANTHROPIC, "Hi", response, "More")
    assert "shipped 7" in "".join(api.requests[1].assistant_texts)


async def test_gemini_reports_its_own_tools_and_takes_them_back(api):
    parts = [
        {"executableCode": {"language": "PYTHON", "code": "print(4)"}, "thoughtSignature": "G1"},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "4"}},
        {"inlineData": {"mimeType": "image/png", "data": "ZGF0YQ=="}},
    ]
    api.add(
        whole(candidate(*parts, finishReason="STOP", groundingMetadata={"webSearchQueries": ["K1"]})), "ok"
    )
    response = await ask(GEMINI)
    assert native_parts(response) == use_of("code_execution", "web_search")
    await ask(GEMINI, "Hi", response, "More")
    assert api.requests[1].body["contents"][1]["parts"] == parts


async def test_openrouter_searches_and_cites(api):
    api.add(completion(content="Four", annotations=[{"url_citation": {"url": "https://docs.invalid"}}]))
    response = await ask("openrouter:a/b", native_tools=[native.WebSearchTool()])
    assert api.requests[0].body["plugins"] == [{"id": "web"}]
    assert native_parts(response) == use_of("web_search")
