"""Estimates how many tokens a message takes, and shortens messages."""

from __future__ import annotations

from typing import Any, TypeGuard

from msgspec.structs import replace

from turnbuckle._text import to_json
from turnbuckle.capabilities._deferred import LOADER
from turnbuckle.llm._encoding import readable
from turnbuckle.messages import (
    FilePart,
    ModelMessage,
    RetryPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from turnbuckle.models import ModelRequestParameters

BYTES_PER_TOKEN = 4
_FILE_TOKENS = 1500
_PART_TOKENS = 8
_CLEARED = "[The result was cleared to save room.]"


def fixed_tokens(parameters: ModelRequestParameters) -> int:
    tools = [(tool.name, tool.description, tool.parameters_json_schema) for tool in parameters.tools]
    return _json_tokens([parameters.instructions, tools])


def tokens(message: ModelMessage) -> int:
    return sum(_PART_TOKENS + _part_tokens(part) for part in message.parts)


def _part_tokens(part: Any) -> int:
    if type(part) is UserPromptPart:
        return _content_tokens(*part.items)
    if type(part) is FilePart:
        return _PART_TOKENS  # only a mention of the file is sent back to the model
    said = part.args if hasattr(part, "args") else part.content
    return _json_tokens(said) + _content_tokens(*getattr(part, "files", ()))


def _content_tokens(*items: UserContent) -> int:
    return sum(_json_tokens(item) if isinstance(item, str) else _FILE_TOKENS for item in readable(items))


def _json_tokens(value: Any) -> int:
    return len(to_json(value)) // BYTES_PER_TOKEN


def is_load(part: object) -> TypeGuard[ToolReturnPart]:
    """Whether this result holds a capability's instructions, which are never shortened."""
    return type(part) is ToolReturnPart and part.tool_name == LOADER and part.outcome == "success"


def cleared(message: ModelMessage) -> ModelMessage:
    """The message without the bodies of its tool results. Short ones, such as "denied", stay."""

    def clear(part: Any) -> Any:
        spared = type(part) is not ToolReturnPart or is_load(part) or _part_tokens(part) < 50
        return part if spared else replace(part, content=_CLEARED, files=())

    return _with_parts(message, [clear(part) for part in message.parts])


def clipped(message: ModelMessage, limit: int) -> ModelMessage:
    """The message with each result, argument and answer cut to `limit` characters. Prompts stay whole."""

    def clip_part(part: Any) -> Any:
        if _part_tokens(part) * BYTES_PER_TOKEN <= limit or is_load(part):
            return part
        if type(part) is ToolReturnPart:
            items = readable(part.files)
            texts = [part.model_response_str(), *(item for item in items if isinstance(item, str))]
            files = [item for item in items if not isinstance(item, str)]
            fitting = files[: limit // BYTES_PER_TOKEN // _FILE_TOKENS]
            note = f"\n[Files left out to save room: {n}]" if (n := len(files) - len(fitting)) else ""
            return replace(part, content=clip("\n".join(texts), limit) + note, files=tuple(fitting))
        if type(part) is ToolCallPart:
            return replace(part, args={k: _clip_value(v, limit) for k, v in part.args_as_dict().items()})
        if type(part) in (TextPart, RetryPromptPart):
            return replace(part, content=clip(part.content, limit))
        return part

    return _with_parts(message, [clip_part(part) for part in message.parts])


def _clip_value(value: Any, limit: int) -> Any:
    text = value if isinstance(value, str) else to_json(value).decode()
    return value if len(text) <= limit else clip(text, limit)


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out to save room]\n{text[-half:]}"


def _with_parts(message: ModelMessage, parts: list[Any]) -> ModelMessage:
    """Replace a message's parts. An unchanged message is returned itself, to keep its cached encoding."""
    same = all(new is old for new, old in zip(parts, message.parts, strict=True))
    return message if same else replace(message, parts=tuple(parts))
