"""The result of a turn."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Generic, Literal

import msgspec
from msgspec.structs import replace
from typing_extensions import TypeVar

from turnbuckle._record import Editable, Record
from turnbuckle._text import to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.messages import (
    MessageList,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ToolReturnPart,
)
from turnbuckle.turn.pending import DeferredToolRequests
from turnbuckle.turn.receipt import Receipt
from turnbuckle.usage import RunUsage

OutputT = TypeVar("OutputT", default=str)

ACCEPTED = "The answer was accepted."
"""The result of the output tool's call that ends a turn."""


class AgentRunResult(Editable, Generic[OutputT]):
    """The result of a turn. A run hook may change `output`; the host fills in the rest."""

    output: OutputT
    """The agent's output, or None while the turn is suspended."""
    status: Literal["completed", "suspended"] = "completed"
    pending: DeferredToolRequests = DeferredToolRequests()
    receipts: Sequence[Receipt] = ()
    """The receipts of the whole turn, including those from before it was resumed."""
    usage: RunUsage = msgspec.field(default_factory=RunUsage)
    runtime: str = "native"
    """The id of the runtime that really ran the turn."""
    session_id: str | None = None
    """The session's id, or None if the session was not stored."""
    run_id: str | None = None
    messages: MessageList = MessageList()
    turn_start: int = 0
    reply: str | None = None
    """With `if_waiting="reply"`: what the agent said to a message that came while its turn waits."""

    def all_messages(self, *, output_tool_return_content: str | None = None) -> MessageList:
        """Return the whole history.

        `output_tool_return_content` replaces the result of the final output call.
        """
        if output_tool_return_content is None:
            return self.messages
        last = self.messages[-1] if self.messages and self.status == "completed" else None
        parts = last.parts if isinstance(last, ModelRequest) else ()
        answer = next(
            (part for part in parts if type(part) is ToolReturnPart and part.content == ACCEPTED), None
        )
        if last is None or answer is None:
            raise UserError("This turn did not end with an output tool, so pass a new prompt instead.")
        told = replace(answer, content=output_tool_return_content)
        return self.messages[:-1].appended(
            replace(last, parts=tuple(told if p is answer else p for p in parts))
        )

    def new_messages(self, *, output_tool_return_content: str | None = None) -> MessageList:
        """This turn's messages, from its prompt on."""
        return self.all_messages(output_tool_return_content=output_tool_return_content)[self.turn_start :]

    def all_messages_json(self, *, output_tool_return_content: str | None = None) -> bytes:
        messages = self.all_messages(output_tool_return_content=output_tool_return_content)
        return ModelMessagesTypeAdapter.dump_json(messages)

    def new_messages_json(self, *, output_tool_return_content: str | None = None) -> bytes:
        messages = self.new_messages(output_tool_return_content=output_tool_return_content)
        return ModelMessagesTypeAdapter.dump_json(messages)

    @property
    def timestamp(self) -> datetime:
        """When the model's latest response came."""
        return response.timestamp if (response := self.response) else datetime.now(UTC)

    @property
    def response(self) -> ModelResponse | None:
        """The model's latest response."""
        return next((m for m in reversed(self.messages) if isinstance(m, ModelResponse)), None)

    @property
    def truncated(self) -> bool:
        """Whether the answer was cut off at the model's output limit."""
        return ends_cut_off(self.messages)

    def __repr__(self) -> str:
        if self.status == "suspended":
            return f"AgentRunResult(status='suspended', pending={list(self.pending)!r})"
        return f"AgentRunResult(output={self.output!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        """Lets pydantic, and so FastAPI, encode a result. A result cannot be decoded from JSON."""
        from pydantic_core import core_schema as schemas

        dump = schemas.plain_serializer_function_ser_schema(to_plain, return_schema=schemas.dict_schema())
        return schemas.is_instance_schema(cls, serialization=dump)


class AgentRunResultEvent(Record, Generic[OutputT], frozen=True):
    """The last event of `run_stream_events`."""

    result: AgentRunResult[OutputT]
    event_kind: Literal["agent_run_result"] = "agent_run_result"


def ends_cut_off(messages: MessageList) -> bool:
    """Whether the latest response is text that stopped at the model's output limit."""
    response = next((each for each in reversed(messages) if isinstance(each, ModelResponse)), None)
    return response is not None and response.finish_reason == "length" and not response.tool_calls
