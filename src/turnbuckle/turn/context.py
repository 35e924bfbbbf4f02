"""The prepared turn: the one frozen plan that every runtime executes."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.structs import force_setattr

from turnbuckle._record import Record
from turnbuckle._text import to_json, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.messages import AgentStreamEvent, MessageList
from turnbuckle.turn.frozen import EMPTY, freeze

if TYPE_CHECKING:
    from turnbuckle.turn.protocols import Host


class RuntimeMode(StrEnum):
    """How the caller waits for the turn."""

    SYNC = "sync"
    ASYNC = "async"
    STREAM = "stream"
    ASYNC_STREAM = "async_stream"

    @property
    def streams(self) -> bool:
        return self.endswith("stream")


class ModelReference(Record, frozen=True):
    model_id: str | None
    """The model's name as the agent gives it. None lets a runtime use its own default."""
    provider: str = "unknown"
    supports_streaming: bool = True
    supports_tools: bool = True
    supports_system_prompts: bool = True
    model_config: Mapping[str, Any] = EMPTY
    """The model settings."""

    @property
    def max_tokens(self) -> int | None:
        return self.model_config.get("max_tokens")

    @property
    def temperature(self) -> float | None:
        return self.model_config.get("temperature")

    def __repr__(self) -> str:  # the settings may hold headers
        return f"ModelReference(model_id={self.model_id!r}, provider={self.provider!r})"


class ToolSchema(Record, frozen=True):
    """A tool that the model is offered. It holds no function, because only the host may run a tool."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    source_type: str = "function"
    """Either "function", for the agent's own, or "capability"."""
    metadata: Mapping[str, Any] = EMPTY
    effects: tuple[str, ...] = ()
    requires_approval: bool = False
    brings_grant: bool = False
    """True if adding the tool's capability to the agent granted the tool's effects."""


class TranscriptWindow(Record, frozen=True):
    messages: MessageList
    """The history, then the new prompt."""
    system_prompt: str | None = None
    context_metadata: Mapping[str, Any] = EMPTY

    @property
    def total_tokens(self) -> int:
        """An estimate, at four bytes a token."""
        return (len(self.system_prompt or "") + len(to_json([m.parts for m in self.messages]))) // 4


class DeliveryChannels(Record, frozen=True):
    """Where a turn's events go. Each channel is called with every event, in order."""

    stream_emitter: Callable[[AgentStreamEvent], object] | None = None
    output_formatter: Callable[[Any], Any] | None = None
    """Applied to the output that the caller gets. The transcript keeps the original."""
    callbacks: Sequence[Callable[[AgentStreamEvent], object]] = ()
    async_callbacks: Sequence[Callable[[AgentStreamEvent], Awaitable[object]]] = ()
    enable_streaming: bool = False
    """Ask the model for deltas. Without it, each part of a response arrives whole."""
    enable_metrics: bool = False
    delegate_callback: Callable[[tuple[str, ...], AgentStreamEvent], object] | None = None
    """Called with each delegate's events and the names of the agents that led to it.

    The events have passed that delegate's hooks and guardrails, not this turn's.
    """

    def __post_init__(self) -> None:
        for name in ("callbacks", "async_callbacks"):
            given = getattr(self, name)
            if type(given) is not tuple:
                force_setattr(self, name, tuple(given.values() if isinstance(given, Mapping) else given))

    def has_streaming(self) -> bool:
        return self.enable_streaming


class SessionCorrelation(Record, frozen=True):
    session_id: str | None = None
    turn_id: str | None = None
    """Stays the same when a turn is resumed."""
    agent_id: str | None = None
    run_id: str | None = None
    parent_id: str | None = None
    trace_metadata: Mapping[str, Any] = EMPTY


@dataclass(frozen=True, eq=False)
class PreparedTurnContext:
    """Everything that a runtime needs for one turn. It is all frozen data, except for `host`."""

    model_ref: ModelReference
    agent_runtime: str
    """The id of the runtime that was selected."""
    tools: tuple[ToolSchema, ...]
    transcript: TranscriptWindow
    delivery: DeliveryChannels
    correlation: SessionCorrelation
    host: Host = field(repr=False)
    runtime_mode: RuntimeMode = RuntimeMode.SYNC
    turn_metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    runtime_metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """`RuntimeConfig.metadata`, which may hold secrets."""
    required_features: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Each feature that the turn needs, with the parts of the agent that need it."""
    created_at: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        fields = self.__dict__
        fields["tools"] = tuple(self.tools)
        for name in ("turn_metadata", "runtime_metadata", "required_features"):
            fields[name] = freeze(fields[name])
        if self.runtime_mode.streams and not self.delivery.has_streaming():
            raise UserError(
                f"RuntimeMode.{self.runtime_mode.name} needs streaming delivery. "
                "Pass delivery=DeliveryChannels(enable_streaming=True, ...)."
            )

    @cached_property
    def permissions(self) -> Mapping[str, Any]:
        """The policy as frozen JSON, with the `grants` now in force and the `matrices` that bind this turn.

        Use it to tell a model what is allowed. The gate does not read it.
        """
        frozen: Mapping[str, Any] = freeze(self.host.permissions())
        return frozen

    def has_tools(self) -> bool:
        return bool(self.tools)

    def has_system_prompt(self) -> bool:
        return bool(self.transcript.system_prompt)

    def get_message_count(self) -> int:
        return len(self.transcript.messages)

    def get_tool_by_name(self, name: str) -> ToolSchema | None:
        return next((tool for tool in self.tools if tool.name == name), None)

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON. Settings and metadata are left out, since they may hold secrets."""
        return {
            "model_id": self.model_ref.model_id,
            "provider": self.model_ref.provider,
            "runtime": self.agent_runtime,
            "runtime_mode": self.runtime_mode.value,
            "required_features": to_plain(self.required_features),
            "streaming_enabled": self.delivery.has_streaming(),
            "has_system_prompt": self.has_system_prompt(),
            "system_prompt": self.transcript.system_prompt,
            "message_count": self.get_message_count(),
            "tools_count": len(self.tools),
            "tools": [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": to_plain(tool.parameters),
                    "effects": list(tool.effects),
                    "requires_approval": tool.requires_approval,
                    "brings_grant": tool.brings_grant,
                }
                for tool in self.tools
            ],
            "session_id": self.correlation.session_id,
            "turn_id": self.correlation.turn_id,
            "agent_id": self.correlation.agent_id,
            "run_id": self.correlation.run_id,
            "created_at": self.created_at,
        }
