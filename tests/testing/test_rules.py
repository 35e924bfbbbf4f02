"""`strict=True`: each rule refuses a request that breaks it, and passes one without the fault."""

import json
from base64 import b64encode
from http.client import HTTPConnection

import pytest

from turnbuckle.testing import ScriptedAPI

PNG = b64encode(b"\x89PNG\r\n\x1a\n" + bytes(8)).decode()
OBJECT = {"type": "object", "properties": {"sku": {"type": "string"}}}
UNION = {"type": "object", "oneOf": [OBJECT]}
HI = {"role": "user", "content": "Hi"}


def post(api, path, body):
    connection = HTTPConnection(api.url.removeprefix("http://"))
    try:
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def claude(*messages, model="claude-haiku-4-5", schema=OBJECT, name="stock", **fields):
    tools = [{"name": name, "input_schema": schema}]
    return "/v1/messages", {
        "model": model,
        "max_tokens": 2000,
        "messages": [HI, *messages],
        "tools": tools,
        **fields,
    }


def chat(*messages, model="gpt-5.2", schema=OBJECT, name="stock", strict=False, **fields):
    tools = [{"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}]
    return "/v1/chat/completions", {"model": model, "messages": [HI, *messages], "tools": tools, **fields}


def responses(*items, model="gpt-5.5", **fields):
    return "/v1/responses", {"model": model, "store": False, "input": [HI, *items], **fields}


def gemini(*contents, model="gemini-3.7-flash", name="stock", **config):
    return f"/v1beta/models/{model}:generateContent", {
        "contents": [parts("user", {"text": "Hi"}), *contents],
        "tools": [{"functionDeclarations": [{"name": name}]}],
        "generationConfig": config,
    }


def says(role, *content):
    return {"role": role, "content": content}


def parts(role, *content):
    return {"role": role, "parts": content}


def image(media_type, data=PNG):
    return says(
        "user", {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
    )


def image_url(media_type, role="user"):
    return says(role, {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{PNG}"}})


def chat_call(id):
    call = {"id": id, "type": "function", "function": {"name": "stock", "arguments": "{}"}}
    return {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": id, "content": "7"}


def with_property(name, schema):
    return {"type": "object", "properties": {name: schema}}


TEXT = {"type": "text", "text": "Well"}
USE = says("assistant", {"type": "tool_use", "id": "a", "name": "stock", "input": {}})
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "7"}
SEARCH = says("assistant", {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}})
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "S"}
BUDGET = {"type": "enabled", "budget_tokens": 1024}
CACHED = {**TEXT, "cache_control": {"type": "ephemeral"}}
CLOSED = {**OBJECT, "additionalProperties": False, "required": ["sku"]}
ITEM = {"type": "function_call", "call_id": "a", "name": "stock", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "7"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "S"}
CALL = {"functionCall": {"name": "stock", "args": {}}}
SIGNED = parts("model", {**CALL, "thoughtSignature": "S"})
ANSWER = {"functionResponse": {"name": "stock", "response": {"output": "7"}}}

# What the refusal says, the request that earns it, and its nearest neighbour that is accepted.
CASES = [
    ("oneOf at the top level", claude(schema=UNION), claude(schema=with_property("a", UNION))),
    (
        "page[cursor]",
        claude(schema=with_property("page[cursor]", {})),
        claude(schema=with_property("p.c", {})),
    ),
    ("tools.0.name", claude(name="shop.stock"), claude(name="shop-stock")),
    ("no result", claude(USE, HI), claude(USE, says("user", RESULT))),
    ("no result", claude(USE, says("user", TEXT, RESULT)), claude(USE, says("user", RESULT, TEXT))),
    ("no tool_use", claude(says("user", RESULT)), claude(USE, says("user", RESULT), HI)),
    ("must be unique", claude(*[USE, says("user", RESULT)] * 2), claude()),
    ("the call s has no result", claude(SEARCH, HI), claude(SEARCH)),
    ("non-whitespace", claude(says("user", {**TEXT, "text": " "})), claude(says("user", TEXT))),
    ("non-empty", claude(says("assistant"), HI), claude(says("assistant"))),
    ("at most 4", claude(says("user", *[CACHED] * 5)), claude(says("user", *[CACHED] * 4))),
    ("appears to be image/png", claude(image("image/jpeg")), claude(image("image/png"))),
    ("must be one of", claude(image("image/bmp", "Qk0=")), claude()),
    ("exceeds", claude(image("image/gif", "A" * (10 * 2**20 + 4))), claude()),
    ("final block", claude(says("assistant", THOUGHT), HI), claude(says("assistant", THOUGHT, TEXT), HI)),
    ("budget_tokens", claude(thinking=BUDGET, max_tokens=1024), claude(thinking=BUDGET)),
    (
        "forces tool use",
        claude(thinking=BUDGET, tool_choice={"type": "any"}),
        claude(tool_choice={"type": "any"}),
    ),
    ("while thinking", claude(thinking=BUDGET, temperature=0), claude(temperature=0)),
    (
        "enabled is not",
        claude(model="claude-opus-4-7", thinking=BUDGET),
        claude(model="claude-opus-4-6", thinking=BUDGET),
    ),
    (
        "adaptive is not",
        claude(thinking={"type": "adaptive"}),
        claude(model="claude-opus-5", thinking={"type": "adaptive"}),
    ),
    (
        "disabled is not",
        claude(model="claude-opus-6", thinking={"type": "disabled"}),
        claude(model="claude-opus-6"),
    ),
    (
        "tool and any",
        claude(model="claude-sonnet-5-6", tool_choice={"type": "any"}),
        claude(model="claude-sonnet-5-6"),
    ),
    ("cannot both", claude(temperature=0, top_p=0.5), claude(top_p=0.5)),
    ("> 64000", claude(max_tokens=64_001), claude(max_tokens=64_000)),
    (
        "missing items",
        chat(schema=with_property("to", {"type": "array"})),
        chat(model="qwen3", schema=with_property("to", {"type": "array"})),
    ),
    ("top level", chat(schema=UNION), chat()),
    ("require every property", chat(strict=True), chat(schema=CLOSED, strict=True)),
    ("additionalProperties", chat(schema={**CLOSED, "additionalProperties": True}, strict=True), chat()),
    ("tools[0].name", chat(name="a" * 65), chat(name="a" * 64)),
    ("no result", chat(chat_call("a")[0], HI), chat(*chat_call("a"), HI)),
    ("must answer a call", chat(chat_call("a")[1]), chat()),
    ("tool_calls.id", chat(*chat_call("a" * 41)), chat(*chat_call("a" * 40))),
    (
        "{9}",
        chat(*chat_call("call_1"), model="mistral-large"),
        chat(*chat_call("a" * 9), model="mistral-large"),
    ),
    ("must be one of", chat(image_url("image/bmp")), chat(image_url("image/png"))),
    *[
        (
            "a pattern cannot",
            chat(schema=with_property("a", {"type": "string", "pattern": refused})),
            chat(schema=with_property("pattern", {"type": "string", "pattern": taken})),
        )
        for refused, taken in [("^(?!a)", r"^\(?!"), (r"^\p{L}+$", r"^\\p{2}$")]
    ],
    (
        "a forced tool",
        chat(model="anthropic/claude-opus-5.5", tool_choice="required"),
        chat(model="anthropic/claude-opus-4.8", tool_choice="required"),
    ),
    (
        "in thinking mode",
        chat(model="deepseek-v4-pro", tool_choice="required"),
        chat(model="deepseek-v4-pro", tool_choice="required", reasoning_effort="none"),
    ),
    ("role user", chat(image_url("image/png", "assistant")), chat()),
    ("max_completion_tokens", chat(max_tokens=9), chat(model="gpt-4.1", max_tokens=9)),
    ("only allowed when tools", chat(tools=None, tool_choice="auto"), chat(tool_choice="auto")),
    ("/v1/responses", chat(model="gpt-6-sol"), chat(model="gpt-6-sol", reasoning_effort="none")),
    ("temperature", responses(temperature=0), responses(temperature=0, reasoning={"effort": "none"})),
    (
        "'none'",
        responses(model="o3", reasoning={"effort": "none"}),
        responses(model="o3", reasoning={"effort": "low"}),
    ),
    (
        "encrypted",
        responses(model="gpt-4.1", include=["reasoning.encrypted_content"]),
        responses(model="gpt-4.1"),
    ),
    ("no result", responses(ITEM), responses(ITEM, OUTPUT)),
    ("no call was found", responses(OUTPUT), responses(OUTPUT, previous_response_id="resp_1")),
    ("required following item", responses(REASONING, HI), responses(REASONING, ITEM, OUTPUT)),
    ("was not stored", responses({**REASONING, "encrypted_content": None}, ITEM, OUTPUT), responses()),
    ("function's name", gemini(name="1st"), gemini(name="shop.stock")),
    (
        "follows 1 function calls",
        gemini(SIGNED, parts("user", {"text": "Hi"})),
        gemini(SIGNED, parts("user", ANSWER)),
    ),
    (
        "thought_signature",
        gemini(parts("model", CALL), parts("user", ANSWER)),
        gemini(parts("model", CALL), parts("user", ANSWER), model="gemini-2.5-pro"),
    ),
    (
        "nothing else can follow",
        gemini(SIGNED, parts("user", ANSWER, {"text": "Hi"})),
        gemini(SIGNED, parts("user", ANSWER), parts("user", {"text": "Hi"})),
    ),
    (
        "end with a model turn",
        gemini(parts("model", {"text": "So"})),
        gemini(parts("model", {"text": "So"}), model="gemini-3.5-flash"),
    ),
    ("must not be empty", gemini(parts("user")), gemini()),
    (
        "MIME type",
        gemini(parts("user", {"inlineData": {"mimeType": "application/zip", "data": PNG}})),
        gemini(),
    ),
    (
        "MINIMAL",
        gemini(thinkingConfig={"thinkingLevel": "MINIMAL"}),
        gemini(thinkingConfig={"thinkingLevel": "LOW"}),
    ),
    (
        "budget of 0",
        gemini(model="gemini-2.5-pro", thinkingConfig={"thinkingBudget": 0}),
        gemini(model="gemini-2.5-flash", thinkingConfig={"thinkingBudget": 0}),
    ),
    (
        "cannot combine",
        gemini(model="gemini-2.5-pro", responseMimeType="application/json"),
        gemini(responseMimeType="application/json"),
    ),
    ("wrong type", claude({"role": "user"}), claude()),
]


@pytest.mark.parametrize(("reason", "bad", "good"), CASES, ids=[case[0] for case in CASES])
def test_a_rule(reason, bad, good):
    with ScriptedAPI(["the only step"], strict=True) as api:
        status, refusal = post(api, *bad)
        assert status == 400
        assert reason in refusal["error"]["message"]
        assert reason in api.violations.pop()
        assert "the only step" in json.dumps(post(api, *good))
    assert len(api.requests) == 2


def test_claude_on_vertex_is_judged_by_the_model_in_its_path():
    _, body = claude(thinking=BUDGET)
    del body["model"]
    with ScriptedAPI(strict=True) as api:
        for model, status in [("claude-haiku-4-5@20251001", 200), ("claude-opus-5", 400)]:
            assert post(api, f"/v1/publishers/anthropic/models/{model}:rawPredict", body)[0] == status
        assert "enabled is not supported" in api.violations.pop()


def test_a_violation_fails_the_block_even_if_the_client_went_on():
    with pytest.raises(AssertionError, match="Request 1, to gpt-5.2: tools"), ScriptedAPI(strict=True) as api:
        post(api, *chat(name="shop.stock"))


def test_rules_are_off_unless_they_are_asked_for(monkeypatch):
    with ScriptedAPI() as api:
        assert post(api, *chat(name="shop.stock"))[0] == 200
    monkeypatch.setattr(ScriptedAPI, "strict", True)
    assert (ScriptedAPI().strict, ScriptedAPI(strict=False).strict) == (True, False)
