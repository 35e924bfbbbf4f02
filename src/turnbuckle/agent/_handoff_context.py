"""Selects the caller's messages that a handoff's target sees. Tool calls and results always stay paired."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from msgspec.structs import replace

from turnbuckle._record import Editable
from turnbuckle.messages import (
    MessageList,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

ContextPolicy: TypeAlias = Literal["full", "summary", "last_n", "none"]


class HandoffInputData(Editable):
    """The argument of an `input_filter`. The filter returns an edited copy, or just the messages."""

    messages: Sequence[ModelMessage]
    handoff_chain: tuple[str | None, ...]
    """The names of the agents that the task has passed through, ending with the caller's."""

    @property
    def source_agent(self) -> str | None:
        return self.handoff_chain[-1]

    @property
    def handoff_depth(self) -> int:
        return len(self.handoff_chain)


def shared(messages: Sequence[ModelMessage], policy: ContextPolicy, limit: int) -> list[ModelMessage]:
    """Return the messages that `policy` shares with the target. With "none", that is the latest prompt."""
    if policy == "none":
        return _latest_prompt(messages)
    kept = [_portable(message, with_tools=policy != "summary") for message in messages]
    kept = paired(kept)
    if policy == "full" or len(kept) <= limit:
        return kept
    tail = paired(kept[-limit:])
    # Providers refuse a conversation that starts with a response, so start with a prompt.
    return tail if _latest_prompt(tail[:1]) else _latest_prompt(kept[:-limit]) + tail


def paired(messages: Iterable[ModelMessage]) -> list[ModelMessage]:
    """Drop each tool call or result whose partner is not in the adjacent message, and any emptied message."""
    given = MessageList(messages)
    kept: list[ModelMessage] = []
    for index, message in enumerate(given):
        other = index + 1 if isinstance(message, ModelResponse) else index - 1
        beside = given[other].parts if 0 <= other < len(given) and given[other].kind != message.kind else ()
        halves = {None, *map(_call_id, beside)}
        if parts := tuple(part for part in message.parts if _call_id(part) in halves):
            kept.append(message if len(parts) == len(message.parts) else replace(message, parts=parts))
    return kept


def split_prompt(messages: list[ModelMessage]) -> tuple[list[ModelMessage], UserPromptPart | None]:
    """Return the history and its latest prompt. The prompt is removed from the history if it comes last."""
    found = _latest_prompt(messages)
    if not found or not isinstance(prompt := found[0].parts[0], UserPromptPart):
        return messages, None
    return messages[:-1] if messages[-1].parts == (prompt,) else messages, prompt


def _latest_prompt(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    parts = (part for message in reversed(messages) for part in message.parts)
    prompt = next((part for part in parts if type(part) is UserPromptPart), None)
    return [ModelRequest([prompt])] if prompt else []


def _portable(message: ModelMessage, *, with_tools: bool) -> ModelMessage:
    """Return the message without reasoning or provider state, which only the caller's model can use."""
    if isinstance(message, ModelRequest):
        return message
    parts: list[TextPart | ToolCallPart] = []
    for part in message.parts:
        if type(part) is TextPart:
            parts.append(TextPart(part.content))
        elif type(part) is ToolCallPart and with_tools:
            parts.append(ToolCallPart(part.tool_name, part.args, part.tool_call_id))
    return ModelResponse(parts, timestamp=message.timestamp)


def _call_id(part: Any) -> str | None:
    is_half = isinstance(part, ToolCallPart | ToolReturnPart | RetryPromptPart) and part.tool_name
    return part.tool_call_id if is_half else None
