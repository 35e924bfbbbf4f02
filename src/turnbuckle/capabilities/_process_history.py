"""Capabilities that edit the history sent with a request. The stored transcript does not change."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from turnbuckle.capabilities._calling import given_context
from turnbuckle.capabilities._ordering import CapabilityOrdering
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.exceptions import UserError
from turnbuckle.messages import MessageList, ModelMessage, ModelRequest, SystemPromptPart
from turnbuckle.messages._pairing import check_pairing
from turnbuckle.models import ModelRequestContext
from turnbuckle.turn.run_context import AgentDepsT, RunContext


@dataclass(eq=False)
class ProcessHistory(AbstractCapability[AgentDepsT]):
    """Calls `processor([ctx,] messages)` with a copy of the history, and sends what it returns.

    A sync processor runs in a thread. Raises `UserError` if it separates a tool call from its result.
    """

    processor: Callable[..., Sequence[ModelMessage] | Awaitable[Sequence[ModelMessage]]]

    def __post_init__(self) -> None:
        self._process = given_context(self.processor, "messages")

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def before_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        edited = await self._process(ctx, list(request_context.messages))
        who = f"The history processor {getattr(self.processor, '__name__', self.processor)!r}"
        if not isinstance(edited, list | tuple | MessageList):
            raise UserError(f"{who} returned {type(edited).__name__}, not a list of messages.")
        request_context.messages = edited
        check_pairing(request_context.messages, who)
        return request_context


@dataclass(eq=False)
class ReinjectSystemPrompt(AbstractCapability[AgentDepsT]):
    """Restores the transcript's opening system prompt if a history processor cut it from a request.

    The agent's instructions go with every request anyway. With `replace_existing=True` they are the only
    system prompt: those in the history, which a client may have written, are left out.
    """

    replace_existing: bool = False

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering("innermost")

    async def before_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        messages = MessageList(request_context.messages)
        present = [part for parts in messages.derive(_system_parts) for part in parts]
        if self.replace_existing:
            if present:
                request_context.messages = [m for m in map(_without_system_parts, messages) if m.parts]
        elif missing := [part for part in _system_parts(ctx.messages[0]) if part not in present]:
            request_context.messages = [ModelRequest(missing), *messages]
        return request_context


def _system_parts(message: ModelMessage) -> list[SystemPromptPart]:
    return [part for part in message.parts if type(part) is SystemPromptPart]


def _without_system_parts(message: ModelMessage) -> ModelMessage:
    kept = tuple(part for part in message.parts if type(part) is not SystemPromptPart)
    return message if len(kept) == len(message.parts) else replace(message, parts=kept)
