"""What tools, hooks and instructions are told about the turn that they run in."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, Protocol

import msgspec
from typing_extensions import TypeVar

from turnbuckle._ported import CONTEXT_ATTRIBUTES, explain_attributes
from turnbuckle._record import Record
from turnbuckle.messages import MessageList, ModelResponse, ToolResultPart, UserContent
from turnbuckle.turn.people import Principal
from turnbuckle.usage import RunUsage

if TYPE_CHECKING:
    from turnbuckle.messages import GateDecisionEvent
    from turnbuckle.models import ModelRequestContext
    from turnbuckle.turn.definitions import ModelRequestParameters, ToolDefinition
    from turnbuckle.turn.envelope import Priority
    from turnbuckle.turn.journal import Store

AgentDepsT = TypeVar("AgentDepsT", default=Any)
DepsT = TypeVar("DepsT", default=Any, contravariant=True)
"""Contravariant, so that an agent whose deps are a base class may be given a subclass."""
_HeldT = TypeVar("_HeldT", default=Any, covariant=True)


class Observer(Protocol):
    """Watches a turn on any runtime. Unlike a hook, an observer changes nothing, not even streaming."""

    async def requesting(
        self, request: ModelRequestContext, send: Callable[[], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        """Called around a model request, after the hooks have edited it. Return `await send()`."""

    def recorded(self, ctx: RunContext[Any], response: ModelResponse) -> None:
        """Called when a runtime records a response that it obtained itself."""

    def decided(self, event: GateDecisionEvent) -> None: ...


class TurnServices(Protocol):
    """What the host does for a capability."""

    @property
    def store(self) -> Store: ...

    @property
    def tools(self) -> Sequence[ToolDefinition]:
        """The function tools on offer at this step."""

    @property
    def capabilities(self) -> Mapping[str, Any]: ...

    @property
    def labels(self) -> tuple[str, ...]:
        """The sources of untrusted text that the session has read."""

    @property
    def after_untrusted(self) -> bool:
        """Whether the session has read untrusted text and the policy has `untrusted="ask"`."""

    async def label(self, source: str) -> None:
        """Record that the session has been given untrusted text, as by instructions that quote a ticket."""

    def get_value(self, key: str, default: Any = None, *, builtin: bool = False) -> Any:
        """A copy of the JSON that was kept with the session under `key`.

        Turnbuckle's own capabilities pass `builtin`, which keeps their keys apart from yours.
        """

    async def set_value(self, key: str, value: Any, *, builtin: bool = False) -> None: ...

    def enqueue(self, content: Sequence[UserContent], priority: Priority) -> None:
        """See `RunContext.enqueue`."""

    def observe(self, observer: Observer) -> None:
        """Tell `observer` about the rest of this run."""

    async def ask_model(
        self, model: Any, messages: MessageList, parameters: ModelRequestParameters
    ) -> ModelResponse:
        """Send one request to a `Model`, outside the transcript and the hooks.

        The policy and limits still apply.
        """

    async def enter(self, toolset: AbstractAsyncContextManager[Any]) -> None:
        """Enter a toolset now, instead of at the next step, and keep it for the run.

        It is entered only once.
        """

    async def call_tool(self, ctx: RunContext[Any], name: str, args: Mapping[str, Any]) -> ToolResultPart:
        """From inside a tool, call another through the hooks and the gate.

        The outer tool cannot be suspended half way, so a call that would have to wait is denied.
        """


class RunContext(Record, Generic[_HeldT], frozen=True, kw_only=True):
    """A snapshot of the turn at one step or call. Only `usage` is live, and keeps counting."""

    deps: _HeldT
    usage: RunUsage = msgspec.field(default_factory=RunUsage)
    messages: MessageList = MessageList()
    prompt: str | Sequence[UserContent] | None = None
    model: Any = None
    """The `Model` that answers, or None on a runtime that talks to its model itself."""
    agent_name: str | None = None
    runtime: str = "native"
    session_id: str | None = None
    run_id: str | None = None
    """The turn's id, which stays the same across resumes."""
    run_step: int = 0
    principal: Principal | None = None
    """Who asked for the turn. This stays the same when someone else resumes it."""

    tool_name: str | None = None
    tool_call_id: str | None = None
    tool_call_approved: bool = False
    idempotency_key: str | None = None
    """In a tool, a key shared by every attempt at this call, and by a later call that repeats it."""
    retry: int = 0
    max_retries: int = 0

    loaded_capability_ids: frozenset[str] = frozenset()
    available_capability_ids: frozenset[str] = frozenset()
    capability_loaded: bool | None = None
    """True in a hook or tool that belongs to a capability."""

    turn: TurnServices = None  # type: ignore[assignment]  # None only in a context that a test builds

    def enqueue(self, *content: UserContent, priority: Priority = "asap") -> None:
        """Give the model a message at its next step, or with "when_idle" once it would otherwise end.

        The message goes through the input guardrails. A message from a tool is stored before the tool's
        result.
        """
        self.turn.enqueue(content, priority)

    @property
    def tools(self) -> dict[str, ToolDefinition]:
        """The function tools on offer, by name.

        While a step is being prepared, these are the previous step's.
        """
        return {tool.name: tool for tool in self.turn.tools} if self.turn else {}

    @property
    def available_tool_names(self) -> set[str]:
        return set(self.tools)

    def is_tool_available(self, tool: str | ToolDefinition) -> bool:
        return (tool if isinstance(tool, str) else tool.name) in self.tools

    @property
    def capabilities(self) -> Mapping[str, Any]:
        """This run's capabilities, loaded or not, by their id or else their class's name."""
        return self.turn.capabilities if self.turn else {}

    @property
    def last_attempt(self) -> bool:
        return self.retry >= self.max_retries

    @property
    def partial_output(self) -> bool:
        """Always False, since an output validator is given only whole outputs, even in a streamed turn."""
        return False

    @property
    def active_capability_ids(self) -> frozenset[str]:
        return self.available_capability_ids

    @property
    def capability_active(self) -> bool | None:
        return self.capability_loaded

    def __repr__(self) -> str:
        return f"RunContext(run_id={self.run_id!r}, run_step={self.run_step}, tool_name={self.tool_name!r})"


explain_attributes(RunContext, CONTEXT_ATTRIBUTES)
