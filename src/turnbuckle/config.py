"""Runtime features, and how an agent says which runtime and features it wants."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from turnbuckle._record import Record
from turnbuckle._text import did_you_mean
from turnbuckle.exceptions import CapabilityValidationError, UserError

__all__ = ["RuntimeCapability", "RuntimeCapabilityMatrix", "RuntimeConfig", "validate_capabilities"]


class RuntimeCapability(StrEnum):
    """A feature: something that a runtime can do."""

    NATIVE_HOOKS = "native_hooks"
    TOOL_LOOP = "tool_loop"
    STREAMING_DELTAS = "streaming_deltas"
    CONTEXT_COMPACTION = "context_compaction"
    MCP_TOOLS = "mcp_tools"
    CODE_EXECUTION = "code_execution"
    MULTI_MODAL = "multi_modal"
    ASYNC_EXECUTION = "async_execution"
    SESSION_PERSISTENCE = "session_persistence"
    MEMORY_MANAGEMENT = "memory_management"
    BASIC_CHAT = "basic_chat"
    SIMPLE_TOOLS = "simple_tools"

    @classmethod
    def _missing_(cls, value: object) -> RuntimeCapability:
        name = str(value).strip().replace("-", "_").replace(" ", "_").upper()
        if name in cls.__members__:
            return cls[name]
        raise UserError(f"Unknown runtime feature {value!r}. {did_you_mean(value, map(str, cls))}")


class RuntimeCapabilityMatrix(Record, frozen=True, kw_only=True):
    """The features that a runtime has."""

    native_hooks: bool = False
    tool_loop: bool = False
    streaming_deltas: bool = False
    context_compaction: bool = False
    mcp_tools: bool = False
    code_execution: bool = False
    multi_modal: bool = False
    async_execution: bool = False
    session_persistence: bool = False
    memory_management: bool = False
    basic_chat: bool = False
    simple_tools: bool = False

    def supports(self, feature: RuntimeCapability | str) -> bool:
        return bool(getattr(self, RuntimeCapability(feature)))

    def to_capability_set(self) -> set[RuntimeCapability]:
        return {feature for feature in RuntimeCapability if getattr(self, feature)}


NATIVE_FEATURES = RuntimeCapabilityMatrix(**{feature.value: True for feature in RuntimeCapability})
REDUCED_FEATURES = RuntimeCapabilityMatrix(tool_loop=True, basic_chat=True, simple_tools=True)


def validate_capabilities(
    matrix: RuntimeCapabilityMatrix,
    required: Iterable[RuntimeCapability | str],
    runtime_name: str = "unknown",
) -> bool:
    """Return True, or raise `CapabilityValidationError` if `matrix` lacks a required feature."""
    available = matrix.to_capability_set()
    names = [required] if isinstance(required, str) else required
    if missing := {RuntimeCapability(name) for name in names} - available:
        raise CapabilityValidationError(runtime_name, missing, available)
    return True


@dataclass
class RuntimeConfig:
    """Which runtime an agent prefers, and which features it must have."""

    required_capabilities: Collection[RuntimeCapability | str] | None = None
    """The features to require, in addition to those inferred from the agent's parts. Normalised to a list."""
    preferred_runtime: str | None = None
    fallback_allowed: bool = True
    """Use `native`, with a warning, when the preferred runtime is unknown or not installed."""
    validate_on_creation: bool = True
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    """Passed to the runtime. It may hold secrets, so it is never shown or stored."""
    models: Mapping[str, str] = field(default_factory=dict)
    """Maps a model name or glob to a runtime. It is used when there is no preferred runtime."""
    providers: Mapping[str, str] = field(default_factory=dict)
    """Maps a provider to a runtime.

    It is used when there is no preferred runtime and `models` has no match.
    """

    def __post_init__(self) -> None:
        required = self.required_capabilities
        if required is not None:
            if isinstance(required, set | frozenset):
                required = sorted(required)
            names = [required] if isinstance(required, str) else required
            self.required_capabilities = [RuntimeCapability(name).value for name in names]
        if self.metadata is None:
            self.metadata = {}
        for name, kind, wanted in _FIELD_TYPES:
            if not isinstance(value := getattr(self, name), kind):
                raise UserError(f"runtime.{name} must be {wanted}, not {type(value).__name__}.")
        for key, runtime in (*self.models.items(), *self.providers.items()):
            if not (isinstance(key, str) and isinstance(runtime, str) and runtime):
                raise UserError(f"The rule for {key!r:.80} must give a runtime's name, not {runtime!r:.80}.")


_FIELD_TYPES: tuple[tuple[str, Any, str], ...] = (
    ("preferred_runtime", str | None, "a runtime's name"),
    ("fallback_allowed", bool, "true or false"),
    ("validate_on_creation", bool, "true or false"),
    ("metadata", Mapping, "a mapping"),
    ("models", Mapping, "a mapping from model to runtime"),
    ("providers", Mapping, "a mapping from provider to runtime"),
)
