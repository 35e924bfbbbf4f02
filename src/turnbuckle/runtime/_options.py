"""What a caller may set for one turn, and how that changes the agent's configuration."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from msgspec.structs import replace

from turnbuckle._ported import RUN_KEYWORDS, advice_on
from turnbuckle.capabilities._capability import Capability
from turnbuckle.capabilities.abstract import Instructions, as_instructions
from turnbuckle.capabilities.combined import AgentCapability, as_capability
from turnbuckle.exceptions import UserError
from turnbuckle.host._compiled import AgentConfig
from turnbuckle.settings import ModelSettings, merge_settings
from turnbuckle.turn.context import DeliveryChannels
from turnbuckle.turn.people import Principal
from turnbuckle.usage import RunUsage, UsageLimits

if TYPE_CHECKING:
    from turnbuckle.capabilities._process_event_stream import EventStreamHandler
    from turnbuckle.messages import ModelMessage
    from turnbuckle.models import Model
    from turnbuckle.runtime._selection import RuntimeParam
    from turnbuckle.toolsets import AgentToolset
    from turnbuckle.turn.context import RuntimeMode, SessionCorrelation

Retries = int | Mapping[str, int]


class TurnKeywords(TypedDict, total=False):
    """Keywords for any call that runs a turn, apart from `deps`. None is the same as leaving one out."""

    principal: Principal | None
    """Who is asking. The first turn's principal owns the session, and is the default for later turns."""
    model: Model | str | None
    runtime: RuntimeParam
    instructions: Instructions
    """Instructions to add to the agent's own."""
    tools: Sequence[Callable[..., Any]] | None
    """Tools to use instead of the agent's own.

    An empty list turns off every tool, including capabilities' tools.
    """
    toolsets: Sequence[AgentToolset[Any]] | None
    capabilities: Sequence[AgentCapability] | None
    spec: Any
    """An `AgentSpec` or a mapping, whose parts are added to the agent's. Other keywords win over it."""
    output_type: Any
    model_settings: ModelSettings | None
    retries: Retries | None
    usage_limits: UsageLimits | None
    usage: RunUsage | None
    """A running total to add this turn's usage to."""
    delivery: DeliveryChannels | None
    event_stream_handler: EventStreamHandler | None
    """A function `handler(ctx, events)`, as in `ProcessEventStream`. You need not pass it again to resume."""
    turn_metadata: Mapping[str, Any] | None
    trace_metadata: Mapping[str, Any] | None


class RunKeywords(TurnKeywords, total=False):
    message_history: Sequence[ModelMessage] | None
    session_id: str | None
    if_busy: Literal["raise", "queue"] | None
    """What to do if a turn is running in the session.

    With "queue", that turn reads the prompt at its next step.
    """
    if_waiting: Literal["raise", "reply"] | None
    """What to do if the session's turn is waiting.

    With "reply", the agent answers in text and the turn keeps waiting.
    """
    _admit: Callable[[], Awaitable[str]] | None
    """For the server. It is called once the session is held, and may refuse the turn or give it its id."""


class TurnOptions(TurnKeywords, total=False):
    deps: Any


class RunOptions(RunKeywords, TurnOptions, total=False):
    pass


class BuildOptions(RunOptions, total=False):
    runtime_mode: RuntimeMode | None
    correlation: SessionCorrelation | None
    turn_id: str | None
    agent_id: str | None
    run_id: str | None
    parent_id: str | None
    temperature: float | None
    max_tokens: int | None
    stream: bool
    async_execution: bool
    enable_metrics: bool
    callbacks: Sequence[Callable[..., Any]] | None
    async_callbacks: Sequence[Callable[..., Any]] | None


_LIST = (Iterable, "a list")
_KINDS: dict[str, tuple[type, str]] = {
    **dict.fromkeys(("tools", "toolsets", "capabilities", "handoffs", "message_history"), _LIST),
    "usage_limits": (UsageLimits, "UsageLimits(...)"),
    "principal": (Principal, "a Principal, such as Principal('ann', tenant='acme')"),
    "usage": (RunUsage, "a RunUsage"),
    "delivery": (DeliveryChannels, "DeliveryChannels(...)"),
}


def check_options(options: Mapping[str, Any], kind: Any) -> None:
    for name, value in options.items():
        if name not in kind.__optional_keys__:
            raise UserError(
                f"Unknown keyword {name!r}. {advice_on(name, RUN_KEYWORDS, kind.__optional_keys__)}"
            )
        if name in _KINDS:
            check_kind(name, value)


def check_kind(name: str, value: object) -> None:
    kind, wanted = _KINDS[name]
    if value is not None and not isinstance(value, kind):
        raise UserError(f"{name}= takes {wanted}, not {value!r:.80}.")


def retry_limits(retries: Retries) -> dict[str, int]:
    """`retries=`, a number or {"tools": n, "output": n}, as fields of an `AgentConfig`."""
    given = retries if isinstance(retries, Mapping) else {"tools": retries, "output": retries}
    if not (given.keys() <= {"tools", "output"} and all(type(n) is int and n >= 0 for n in given.values())):
        raise UserError(f"retries is a whole number, or {{'tools': n, 'output': n}}, not {retries!r}.")
    return {f"{key.rstrip('s')}_retries": count for key, count in given.items()}


_EDITS = frozenset(
    ("instructions", "tools", "toolsets", "capabilities", "output_type", "model_settings", "retries")
) | {"temperature", "max_tokens", "event_stream_handler"}


def edited(config: AgentConfig, options: BuildOptions) -> AgentConfig:
    """The configuration with this turn's options applied, or the same object if none applies."""
    given: dict[str, Any] = {
        key: value for key in _EDITS.intersection(options) if (value := options.get(key)) is not None
    }
    if not given:
        return config
    added = [as_capability(capability) for capability in given.get("capabilities", ())]
    if given.get("toolsets"):
        added.append(Capability(toolsets=given["toolsets"]))
    shorthand: dict[str, Any] = {key: given[key] for key in ("temperature", "max_tokens") if key in given}
    return replace(
        config,
        instructions=config.instructions + as_instructions(given.get("instructions")),
        tools=tuple(given.get("tools", config.tools)),
        tools_off="tools" in given and not given["tools"],
        capabilities=(*config.capabilities, *added),
        output_type=given.get("output_type", config.output_type),
        run_settings=merge_settings(given.get("model_settings"), shorthand),
        event_stream_handler=given.get("event_stream_handler"),
        **retry_limits(given.get("retries", {})),
    )
