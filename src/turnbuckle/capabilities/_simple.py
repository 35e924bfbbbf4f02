"""Capabilities that contribute one thing each."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from turnbuckle.capabilities.abstract import AbstractCapability, ModelSource
from turnbuckle.exceptions import UserError
from turnbuckle.settings import ModelSettings
from turnbuckle.toolsets import AgentToolset
from turnbuckle.turn.run_context import AgentDepsT


@dataclass(eq=False)
class Toolset(AbstractCapability[AgentDepsT]):
    """A toolset as a capability, so that it can be deferred or combined with others."""

    toolset: AgentToolset[AgentDepsT]

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_toolset(self) -> AgentToolset[AgentDepsT]:
        return self.toolset


@dataclass(eq=False)
class SelectModel(AbstractCapability[AgentDepsT]):
    """Calls `selector(ctx)` at each step for a model or its name. `ctx.model` is the one it replaces."""

    selector: ModelSource

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_model(self) -> ModelSource:
        return self.selector


@dataclass(eq=False)
class Caching(AbstractCapability[Any]):
    """Sets `cache` on each request. Caching is on by default, and `Caching(False)` turns it off."""

    retention: bool | str = True
    _: KW_ONLY
    messages: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.retention, bool) and self.messages):
            raise UserError(
                "Caching takes True or False, and covers the whole prompt for the provider's usual time. "
                "For another time, put the provider's own field in model_settings={'extra_body': ...}."
            )

    def get_model_settings(self) -> ModelSettings:
        return {"cache": bool(self.retention)}
