"""The events that are streamed while a turn runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias

from turnbuckle._record import Record
from turnbuckle.messages._parts import (
    ModelRequest,
    ModelResponse,
    ModelResponsePart,
    ToolCallPart,
    ToolResultPart,
)


class TextPartDelta(Record, frozen=True, gc=False, tag="text", tag_field="part_delta_kind"):
    content_delta: str


class ThinkingPartDelta(Record, frozen=True, gc=False, tag="thinking", tag_field="part_delta_kind"):
    content_delta: str


class ToolCallPartDelta(Record, frozen=True, gc=False, tag="tool_call", tag_field="part_delta_kind"):
    args_delta: str
    tool_call_id: str | None = None


class Event(Record, frozen=True, tag_field="event_kind"):
    @property
    def event_kind(self) -> str:
        return str(self.__struct_config__.tag)


class PartStartEvent(Event, frozen=True, tag="part_start"):
    """A part of a response begins. A text part already holds its first piece of text."""

    index: int
    part: ModelResponsePart


class PartDeltaEvent(Event, frozen=True, tag="part_delta"):
    index: int
    delta: TextPartDelta | ThinkingPartDelta | ToolCallPartDelta


class PartEndEvent(Event, frozen=True, tag="part_end"):
    index: int
    part: ModelResponsePart


class StreamResetEvent(Event, frozen=True, tag="stream_reset"):
    """The response being streamed has failed and is being retried. Discard the parts received so far."""

    reason: str


class FinalResultEvent(Event, frozen=True, tag="final_result"):
    """The latest response was accepted as the output."""

    tool_name: str | None = None
    tool_call_id: str | None = None


class FunctionToolCallEvent(Event, frozen=True, tag="function_tool_call"):
    part: ToolCallPart

    @property
    def tool_call_id(self) -> str:
        return self.part.tool_call_id


class FunctionToolResultEvent(Event, frozen=True, tag="function_tool_result"):
    part: ToolResultPart

    @property
    def result(self) -> ToolResultPart:
        return self.part

    @property
    def tool_call_id(self) -> str:
        return self.part.tool_call_id


class GateDecisionEvent(Event, frozen=True, tag="gate_decision"):
    """The gate decided on one attempt at a call."""

    tool_name: str
    tool_call_id: str
    verdict: Literal["allow", "ask", "deny"]
    reason: str
    effects: tuple[str, ...] = ()


class ToolsChangedEvent(Event, frozen=True, tag="tools_changed"):
    """The next request offers different tools from the last one, so a provider's prompt cache may miss."""

    added: tuple[str, ...]
    removed: tuple[str, ...]


class QueuedMessageEvent(Event, frozen=True, tag="queued_message"):
    """A queued message has entered the transcript as `message`, or has been dropped with a `refusal`."""

    message_id: str
    message: ModelRequest | None = None
    refusal: str | None = None
    reply: ModelResponse | None = None
    """The agent's reply to the message, if it replied while a call was waiting."""


class TurnMetricsEvent(Event, frozen=True, tag="turn_metrics"):
    """The last event of a turn. It is sent only if `DeliveryChannels.enable_metrics` is set."""

    seconds: float
    requests: int
    tool_calls: int
    input_tokens: int
    output_tokens: int


AgentStreamEvent: TypeAlias = (
    PartStartEvent
    | PartDeltaEvent
    | PartEndEvent
    | StreamResetEvent
    | FinalResultEvent
    | FunctionToolCallEvent
    | FunctionToolResultEvent
    | GateDecisionEvent
    | ToolsChangedEvent
    | QueuedMessageEvent
    | TurnMetricsEvent
)
Emit: TypeAlias = Callable[[AgentStreamEvent], None]
