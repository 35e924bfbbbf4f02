"""What a turn comes to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, Literal

import msgspec
from typing_extensions import TypeVar

from turnbuckle._record import Editable, Record
from turnbuckle._text import to_plain
from turnbuckle.messages import MessageList, ModelMessagesTypeAdapter, ModelResponse
from turnbuckle.turn.pending import DeferredToolRequests
from turnbuckle.turn.receipt import Receipt
from turnbuckle.usage import RunUsage

OutputT = TypeVar("OutputT", default=str)


class AgentRunResult(Editable, Generic[OutputT]):
    """The result of a turn. A run hook may change `output`; the host fills in the rest."""

    output: OutputT
    """None while the turn is suspended."""
    status: Literal["completed", "suspended"] = "completed"
    pending: DeferredToolRequests = DeferredToolRequests()
    receipts: Sequence[Receipt] = ()
    """Of the whole turn, also from before it was resumed."""
    usage: RunUsage = msgspec.field(default_factory=RunUsage)
    runtime: str = "native"
    """The id of the runtime that really ran the turn."""
    session_id: str | None = None
    """None if nothing was kept."""
    run_id: str | None = None
    messages: MessageList = MessageList()
    turn_start: int = 0
    reply: str | None = None
    """With `if_waiting="reply"`: what the agent said to a message that came while its turn waits."""

    def all_messages(self) -> MessageList:
        return self.messages

    def new_messages(self) -> MessageList:
        """This turn's messages, from its prompt on."""
        return self.messages[self.turn_start :]

    def all_messages_json(self) -> bytes:
        return ModelMessagesTypeAdapter.dump_json(self.messages)

    def new_messages_json(self) -> bytes:
        return ModelMessagesTypeAdapter.dump_json(self.new_messages())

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
        """Lets pydantic, and so FastAPI, encode a result. None is ever read back from JSON."""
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
