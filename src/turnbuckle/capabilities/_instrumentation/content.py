"""Messages in the JSON form that the GenAI semantic conventions give them, redacted and bounded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from turnbuckle._text import to_json
from turnbuckle.messages import (
    BinaryContent,
    FilePart,
    Media,
    ModelMessage,
    ModelResponse,
    NativeToolCallPart,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    UserPromptPart,
)
from turnbuckle.policy import redact, redact_text

MAX_TEXT = 8000
MAX_MESSAGES = 50


def as_json(value: Any) -> str:
    return to_json(value).decode()


def value_text(value: Any) -> str:
    return redact_text(value, limit=MAX_TEXT) if isinstance(value, str) else as_json(redact(value))


def text_part(text: str, kind: str = "text") -> dict[str, Any]:
    return {"type": kind, "content": redact_text(text, limit=MAX_TEXT)}


def input_messages(messages: Sequence[ModelMessage]) -> str:
    """Return the latest `MAX_MESSAGES` messages as JSON."""
    return as_json([entry for message in messages[-MAX_MESSAGES:] for entry in _entries(message)])


def output_messages(response: ModelResponse) -> str:
    return as_json([entry | {"finish_reason": finish_reason(response)} for entry in _entries(response)])


def answer(output: Any) -> str:
    parts = [{"type": "text", "content": value_text(output)}]
    return as_json([{"role": "assistant", "parts": parts, "finish_reason": "stop"}])


def finish_reason(response: ModelResponse) -> str:
    return response.finish_reason or ("tool_call" if response.tool_calls else "stop")


def _entries(message: ModelMessage) -> Iterator[dict[str, Any]]:
    if isinstance(message, ModelResponse):
        yield {"role": "assistant", "parts": [_part(part) for part in message.parts]}
        return
    for part in message.parts:
        if isinstance(part, UserPromptPart):
            yield {"role": "user", "parts": [_part(item) for item in part.items]}
        elif isinstance(part, SystemPromptPart) or part.tool_name is None:
            role = "system" if isinstance(part, SystemPromptPart) else "user"
            yield {"role": role, "parts": [text_part(part.content)]}
        else:
            yield {"role": "tool", "parts": [_part(part)]}


def _part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return text_part(part)
    if isinstance(part, TextPart | ThinkingPart):
        return text_part(part.content, "text" if isinstance(part, TextPart) else "reasoning")
    if isinstance(part, FilePart):
        return _part(part.content)
    if isinstance(part, Media):  # leave out the bytes, and the URL, which may be signed
        media_type = part.media_type if isinstance(part, BinaryContent) else part.guess_media_type()
        return {"type": "attachment", "mime_type": media_type}
    if isinstance(part, ToolCallPart | NativeToolCallPart):
        arguments = redact(part.args_as_dict())
        return {"type": "tool_call", "id": part.tool_call_id, "name": part.tool_name, "arguments": arguments}
    return {"type": "tool_call_response", "id": part.tool_call_id, "response": value_text(part.content)}
