"""Shorthand for requests and for replies that are written out by hand."""

import json

from turnbuckle.llm import LLM
from turnbuckle.messages import MessageList, ModelRequest, ModelResponse, ToolReturnPart, UserPromptPart
from turnbuckle.models import ModelRequestParameters
from turnbuckle.testing import Raw
from turnbuckle.turn.definitions import ToolDefinition

CHAT = "openai-chat:gpt-5.4"
RESPONSES = "openai-responses:gpt-5.4"
ANTHROPIC = "anthropic:claude-sonnet-4-5"
GEMINI = "google:gemini-3-flash-preview"
FORMATS = [CHAT, RESPONSES, ANTHROPIC, GEMINI]
VLLM = "vllm:qwen3"

STOCK = ToolDefinition(
    "stock", {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}, "Count."
)


async def ask(model, *history, settings=None, emit=None, **parameters):
    model = LLM(model) if isinstance(model, str) else model
    messages = MessageList([user(item) if isinstance(item, str) else item for item in history or ["Hi"]])
    return await model.request(messages, settings or {}, ModelRequestParameters(**parameters), emit)


async def stream(model, *history, **options):
    return await ask(model, *history, emit=lambda event: None, **options)


def user(*content):
    return ModelRequest([UserPromptPart(content)])


def said(*parts):
    return ModelResponse(parts)


def results(response, content="7"):
    return ModelRequest([ToolReturnPart(c.tool_name, content, c.tool_call_id) for c in response.tool_calls])


def calls(response):
    return [(call.tool_name, call.args) for call in response.tool_calls]


def frames(*events):
    return [f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events]


def sse(*events, **options):
    return Raw(frames(*events), **options)


def whole(body, **options):
    return Raw(json.dumps(body), content_type="application/json", **options)


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def completion(finish="stop", usage=None, **message):
    return whole({"choices": [{"message": message, "finish_reason": finish}], "usage": usage})


def shown(events):
    """The text that a listener is left with."""
    text = ""
    for event in events:
        if event.event_kind == "stream_reset":
            text = ""
        elif event.event_kind == "part_start" and event.part.part_kind == "text":
            text += event.part.content
        elif event.event_kind == "part_delta" and type(event.delta).__name__ == "TextPartDelta":
            text += event.delta.content_delta
    return text
