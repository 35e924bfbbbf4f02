"""Any reply ends in a typed error, or in a response that can be stored and sent back."""

import json
import random

import pytest

from tests.llm.support import ANTHROPIC, GEMINI, RESPONSES, VLLM, ask, frames
from turnbuckle.exceptions import ModelAPIError
from turnbuckle.messages import ModelMessagesTypeAdapter
from turnbuckle.testing import Raw

pytestmark = pytest.mark.slow

ROUNDS = 400
CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": '{"a":'}, "extra_content": {"a": 1}}
MESSAGE = {
    "content": "<think>a</think>b",
    "reasoning_details": [{"type": "t", "text": "a"}],
    "tool_calls": [CALL],
    "annotations": [{"url_citation": {"url": "u"}}],
    "images": [{"image_url": {"url": "data:image/png;base64,ZGF0YQ=="}}],
}
ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [{"text": "a"}], "encrypted_content": "e"},
    {"type": "message", "id": "m", "content": [{"text": "a", "annotations": [1]}]},
    {"type": "function_call", "id": "f", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "web_search_call", "id": "w", "action": {"query": "a"}},
    {"type": "image_generation_call", "result": "ZGF0YQ=="},
]
BLOCKS = [
    {"type": "thinking", "thinking": "a", "signature": "s"},
    {"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}},
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"url": "u"}]},
]
PARTS = [
    {"text": "a", "thought": True, "thoughtSignature": "s"},
    {"functionCall": {"name": "f", "args": {"a": 1}}},
    {"toolCall": {"toolType": "URL_CONTEXT", "args": {}}},
    {"codeExecutionResult": {"outcome": "OUTCOME_OK"}},
    {"inlineData": {"mimeType": "image/png", "data": "ZGF0YQ=="}},
]
ERROR = {"error": {"code": 500, "message": "a", "metadata": {"raw": "b"}}}
EVENTS = {
    VLLM: [
        {"choices": [{"delta": MESSAGE}]},
        {"choices": [{"delta": {"tool_calls": [CALL, CALL], "reasoning": "a"}}]},
        {"choices": [{"message": MESSAGE, "finish_reason": "length"}], "usage": {"prompt_tokens": 1}},
    ],
    RESPONSES: [
        {"type": "response.output_item.added", "output_index": 0, "item": ITEMS[2]},
        {"type": "response.output_text.delta", "output_index": 0, "delta": "a"},
        {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": "{"},
        *[{"type": "response.output_item.done", "output_index": 0, "item": item} for item in ITEMS],
        {"type": "response.completed", "output": ITEMS, "response": {"output": ITEMS, "usage": {}}},
    ],
    ANTHROPIC: [
        *[{"type": "content_block_start", "index": 0, "content_block": block} for block in BLOCKS],
        *[{"type": "content_block_delta", "delta": {key: "a"}} for key in ("text", "signature", "citation")],
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 1}},
        {"content": BLOCKS, "stop_reason": "max_tokens"},
    ],
    GEMINI: [
        *[{"candidates": [{"content": {"parts": [part]}}]} for part in PARTS],
        {"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"promptTokenCount": 1}},
    ],
}
ODD = [None, "", "\ud83d", "é", 0, -1, 10**30, 1.5, float("nan"), True, [], {}, [None], [[]], {"a": None}]


def bent(value, rng):
    if rng.random() < 0.03:
        return rng.choice(ODD)
    if isinstance(value, dict):
        return {key: bent(item, rng) for key, item in value.items() if rng.random() > 0.04}
    return [bent(item, rng) for item in value] if isinstance(value, list) else value


def body(model, rng):
    events = [bent(rng.choice(EVENTS[model]), rng) for _ in range(rng.randint(1, 6))]
    if rng.random() < 0.1:
        events.append(bent(ERROR, rng))
    events = [json.dumps(event) for event in events]
    data = (events[-1] if rng.random() < 0.2 else "".join(frames(*events, "[DONE]"))).encode()
    if rng.random() < 0.2:
        cut = rng.randrange(len(data))
        data = (
            data[:cut] + rng.choice([rng.randbytes(9), b"[" * 5000, b"\r"]) + data[cut + rng.randrange(99) :]
        )
    return data


@pytest.mark.parametrize("model", EVENTS)
async def test_any_reply_gives_a_response_or_a_typed_error(api, model):
    api.strict = False  # calls go back with no results
    rng, answered = random.Random(model), 0
    api.respond(lambda request: "ok")
    for _ in range(ROUNDS):
        api.add(Raw(body(model, rng), status=rng.choice([200] * 9 + [400, 500])))
        try:
            response = await ask(model, settings={"max_retries": 0}, emit=[].append)
        except ModelAPIError:
            continue
        answered += 1
        (loaded,) = ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json([response]))
        await ask(model, "Hi", loaded, "More")
    assert ROUNDS / 10 < answered < ROUNDS
