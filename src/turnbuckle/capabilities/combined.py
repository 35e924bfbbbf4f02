"""Capabilities that are made of other capabilities."""

from __future__ import annotations

import copy
import operator
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from msgspec.structs import replace

from turnbuckle.capabilities._calling import value_of
from turnbuckle.capabilities.abstract import (
    AbstractCapability,
    Contribution,
)
from turnbuckle.exceptions import UserError
from turnbuckle.turn.run_context import AgentDepsT, RunContext

__all__ = ["CombinedCapability", "DynamicCapability"]

CapabilityFunc: TypeAlias = Callable[
    [RunContext[Any]], AbstractCapability[Any] | Awaitable[AbstractCapability[Any] | None] | None
]
AgentCapability: TypeAlias = AbstractCapability[Any] | CapabilityFunc


def as_capability(value: AgentCapability) -> AbstractCapability[Any]:
    if isinstance(value, AbstractCapability):
        return value
    if isinstance(value, type):
        raise UserError(f"capabilities= takes instances. Write {value.__name__}(), not {value.__name__}.")
    if not callable(value):
        raise UserError(f"{value!r} is not a capability, nor a function that makes one.")
    return DynamicCapability(value)


def inside(outer: Contribution, inner: Iterable[Contribution]) -> list[Contribution]:
    return [
        replace(part, within=outer.waits_for + part.within, sources=part.sources + outer.sources)
        for part in inner
    ]


@dataclass(eq=False)
class CombinedCapability(AbstractCapability[AgentDepsT]):
    """Several capabilities as one. Deferring it defers them all."""

    capabilities: Sequence[AgentCapability]

    @classmethod
    def get_serialization_name(cls) -> str | None:
        return None

    async def for_run(self, ctx: RunContext[AgentDepsT]) -> AbstractCapability[AgentDepsT]:
        members = [await as_capability(member).for_run(ctx) for member in self.capabilities]
        if all(map(operator.is_, members, self.capabilities)):
            return self
        fresh = copy.copy(self)
        fresh.capabilities = members
        return fresh

    def _varies_by_run(self) -> bool:
        overridden = type(self).for_run is not CombinedCapability.for_run
        return overridden or any(as_capability(member)._varies_by_run() for member in self.capabilities)

    def _contributions(self) -> list[Contribution]:
        (own,) = super()._contributions()
        members = [part for member in self.capabilities for part in as_capability(member)._contributions()]
        return [own, *inside(own, members)]


@dataclass(eq=False)
class DynamicCapability(AbstractCapability[AgentDepsT]):
    """Asks `capability_func(ctx)` for a capability, or None, at the start of each run."""

    capability_func: CapabilityFunc

    @classmethod
    def get_serialization_name(cls) -> str | None:
        return None

    async def for_run(self, ctx: RunContext[AgentDepsT]) -> AbstractCapability[AgentDepsT]:
        made = await value_of(self.capability_func, ctx)
        members = [] if made is None else [await as_capability(made).for_run(ctx)]
        return CombinedCapability(
            members, id=self.id, description=self.description, defer_loading=self.defer_loading
        )
