"""A transcript as text. Each entry is one line of JSON, so no text can pose as another speaker."""

from __future__ import annotations

from typing import Any

from turnbuckle._text import to_json
from turnbuckle.messages import (
    MessageList,
    ModelMessage,
    RetryPromptPart,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

# JSON allows these raw, but they start a new line on a screen or steer a terminal.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def json_line(value: Any) -> str:
    return to_json(value).decode().translate(_ESCAPES)


def entries_of(messages: MessageList) -> list[dict[str, Any]]:
    return [entry for entries in messages.derive(_entries) for entry in entries]


def quoted_prompt(messages: MessageList) -> str:
    """A transcript as one prompt."""
    *earlier, last = entries_of(messages)
    is_prompt = last["role"] == "user"
    if is_prompt and not earlier:
        return str(last["text"])
    lines = "\n".join(map(json_line, earlier if is_prompt else [*earlier, last]))
    then = (
        f"The user now says:\n{last['text']}"
        if is_prompt
        else "Carry on from there. Do not repeat a call that has run."
    )
    return f"This is the conversation so far, as one JSON object a line:\n{lines}\n\n{then}"


def _entries(message: ModelMessage) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for part in message.parts:
        match part:
            case SystemPromptPart():
                entries.append({"role": "system", "text": part.content})
            case UserPromptPart():
                entries.append({"role": "user", "text": part.text})
            case TextPart():
                entries.append({"role": "assistant", "text": part.content})
            case ToolCallPart():
                entries.append({"role": "assistant", "calls": part.tool_name, "with": part.args_as_dict()})
            case RetryPromptPart(tool_name=None):
                entries.append({"role": "user", "text": part.model_response_str()})
            case ToolReturnPart() | RetryPromptPart():
                entries.append({"role": "tool", "name": part.tool_name, "result": part.model_response_str()})
    return entries
