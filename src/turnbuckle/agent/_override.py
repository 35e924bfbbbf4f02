"""Implements `Agent.override`. The agent never changes: each turn in the block runs on an edited copy."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypedDict

from msgspec.structs import replace

from turnbuckle.capabilities.abstract import Instructions, as_toolsets
from turnbuckle.capabilities.combined import AgentCapability, as_capability
from turnbuckle.models import Model
from turnbuckle.runtime._builder import Snapshot
from turnbuckle.runtime._options import Retries, check_options
from turnbuckle.settings import ModelSettings
from turnbuckle.toolsets import AgentToolset

if TYPE_CHECKING:
    from turnbuckle.agent._agent import Agent


class Overrides(TypedDict, total=False):
    name: str | None
    deps: Any
    model: Model | str
    instructions: Instructions
    tools: Sequence[Callable[..., Any]]
    toolsets: Sequence[AgentToolset[Any]]
    capabilities: Sequence[AgentCapability]
    model_settings: ModelSettings
    retries: Retries


_in_force: ContextVar[tuple[tuple[object, Overrides], ...]] = ContextVar("overrides", default=())
"""Each agent with its overrides, outermost first."""


@contextmanager
def overriding(agent: Agent[Any, Any], parts: Overrides) -> Iterator[None]:
    check_options(parts, Overrides)
    token = _in_force.set((*_in_force.get(), (agent, parts)))
    try:
        overridden(agent)  # A mistake is reported here, and not at the first turn.
        yield
    finally:
        _in_force.reset(token)


def overridden(agent: Agent[Any, Any]) -> Snapshot | None:
    parts: dict[str, Any] = {}
    for owner, overrides in _in_force.get():
        if owner is agent:
            parts |= overrides
    if not parts:
        return None
    # These overrides also take precedence over the arguments of `run`.
    forced: dict[str, Any] = {key: parts[key] for key in ("deps", "model") if key in parts}
    forced |= {key: None for key in ("toolsets", "model_settings", "retries") if key in parts}
    parts.pop("deps", None)
    if "capabilities" in parts:
        parts["capabilities"] = list(map(as_capability, parts["capabilities"]))
    if "toolsets" in parts:
        parts["toolsets"] = as_toolsets(parts["toolsets"])
    stand_in = copy.copy(agent)
    stand_in.store = agent.store
    for name, value in parts.items():
        setattr(stand_in, name, value)
    return replace(stand_in._own_snapshot(), forced=forced)
