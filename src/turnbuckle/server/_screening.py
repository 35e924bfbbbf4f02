"""Decides what an end user is not shown of their own session.

The journal holds the model's text as it was before any hook masked or blocked it. Live events and a turn's
output have passed the hooks, so an end user gets the model's text from those.
"""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from turnbuckle.agent import Agent
from turnbuckle.messages import (
    AgentStreamEvent,
    ModelMessage,
    ModelResponse,
    QueuedMessageEvent,
    RetryPromptPart,
    SystemPromptPart,
    ToolReturnPart,
)
from turnbuckle.turn.envelope import envelope_of, is_from_user
from turnbuckle.turn.journal import CallFinished, Entry, MessageAdded, TurnEnded


def screens_output(agent: Agent[Any, Any]) -> bool:
    """Whether a hook or a validator may keep some of the model's words from the agent's caller."""
    compiled = agent._snapshot().compiled
    hooks = (hook for part in compiled.parts for hook in part.hooks)
    return bool(compiled.varies_by_run or compiled.config.validators) or any(
        hook.checks_response or hook.point.name in ("event", "run_event_stream") for hook in hooks
    )


def is_note_for_model(event: AgentStreamEvent) -> bool:
    """Whether the event carries a message that a tool or a hook wrote for the model."""
    return type(event) is QueuedMessageEvent and bool(event.message and not is_from_user(event.message))


def entry_for_end_user(entry: Entry, *, is_screened: bool, is_delegation: bool) -> Entry | None:
    """Return an entry as an end user may see it, or None to hide it.

    A delegate's text is hidden, since it has not passed the hooks of the agent that called it.
    """
    match entry:
        case MessageAdded() | CallFinished() if is_delegation:
            return None
        case TurnEnded():
            return replace(entry, reason="", output=None if is_delegation else entry.output)
        case MessageAdded():
            return MessageAdded(message_for_end_user(entry.message, is_screened=is_screened))
        case CallFinished(result=RetryPromptPart()) if is_screened:
            return None
    return entry


def message_for_end_user(message: ModelMessage, *, is_screened: bool) -> ModelMessage:
    if isinstance(message, ModelResponse):
        # A reply that was given while a call waited is stored as the hooks left it.
        is_raw = is_screened and not envelope_of(message)
        return replace(message, parts=(), provider_details=None) if is_raw else message
    # A request to try again may quote the response that was refused.
    hidden = (SystemPromptPart, RetryPromptPart) if is_screened else SystemPromptPart
    parts = [part for part in message.parts if not isinstance(part, hidden)]
    if not is_from_user(message):  # A tool or a hook wrote it for the model.
        parts = [part for part in parts if isinstance(part, ToolReturnPart)]
    return replace(message, parts=parts)
