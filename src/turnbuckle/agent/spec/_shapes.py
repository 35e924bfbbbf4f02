"""The keys of a spec and their types. Validation and the JSON Schema are both derived from these."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Required, TypedDict

from turnbuckle.agent._agent import Agent
from turnbuckle.agent._handoff import Handoff
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.config import RuntimeCapability
from turnbuckle.models import Model
from turnbuckle.policy._shapes import PolicyEntry
from turnbuckle.settings import ModelSettings
from turnbuckle.turn.journal import Store


class ToolEntry(TypedDict, total=False):
    function: Required[Callable[..., Any]]
    name: str
    description: str
    effects: Sequence[str]
    target: str
    requires_approval: bool
    once: bool
    untrusted: bool
    idempotent: bool
    timeout: float
    max_retries: int
    sequential: bool
    strict: bool
    defer_loading: bool
    metadata: dict[str, Any]


class RuntimeEntry(TypedDict, total=False):
    preferred_runtime: str | None
    required_capabilities: Sequence[RuntimeCapability] | None
    fallback_allowed: bool
    validate_on_creation: bool
    metadata: dict[str, Any] | None
    models: Mapping[str, str]
    providers: Mapping[str, str]


class ModelRule(TypedDict):
    runtime: str


class ProviderRule(TypedDict):
    runtime_default: str


class RetriesEntry(TypedDict, total=False):
    tools: int
    output: int


class UsageLimitsEntry(TypedDict, total=False):
    request_limit: int | None
    tool_calls_limit: int | None
    input_tokens_limit: int | None
    output_tokens_limit: int | None
    total_tokens_limit: int | None


class SpecEntry(TypedDict, total=False):
    model: str | Model
    llm: str | Model
    name: str
    description: str
    instructions: str | Sequence[str]
    tools: Sequence[Callable[..., Any] | ToolEntry]
    capabilities: Sequence[AbstractCapability[Any]]
    handoffs: Sequence[Agent[Any, Any] | Handoff]
    runtime: str | bool | RuntimeEntry | Sequence[RuntimeCapability]
    models: Mapping[str, ModelRule]
    providers: Mapping[str, ProviderRule]
    model_settings: ModelSettings
    retries: int | RetriesEntry
    usage_limits: UsageLimitsEntry
    deps_schema: dict[str, Any]
    output_schema: dict[str, Any]
    policy: PolicyEntry
    store: str | Store
