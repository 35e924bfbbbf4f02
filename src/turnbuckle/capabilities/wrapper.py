"""A capability that changes one thing about another."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any

from msgspec.structs import replace

from turnbuckle.capabilities.abstract import (
    AbstractCapability,
    Contribution,
    Description,
    Instructions,
    ModelSource,
    NativeToolSource,
    SettingsSource,
)
from turnbuckle.capabilities.combined import as_capability, inside
from turnbuckle.hooks._compiler import combine
from turnbuckle.hooks._hook import Hook
from turnbuckle.hooks._methods import HookMethods
from turnbuckle.hooks._table import POINTS, Point
from turnbuckle.toolsets import AgentToolset
from turnbuckle.turn.run_context import AgentDepsT, RunContext

__all__ = ["WrapperCapability"]


@dataclass(eq=False)
class WrapperCapability(AbstractCapability[AgentDepsT]):
    """Behaves as `wrapped` does. Override a method to change one thing; `super()` reaches the original."""

    wrapped: AbstractCapability[AgentDepsT]

    # The wrapped capability's parts from the last compile, cached so that `super()` calls need not flatten it
    # again.
    _compiled = None

    def __post_init__(self) -> None:
        self.wrapped = as_capability(self.wrapped)

    @classmethod
    def get_serialization_name(cls) -> str | None:
        return None if cls is WrapperCapability else cls.__name__

    async def for_run(self, ctx: RunContext[AgentDepsT]) -> AbstractCapability[AgentDepsT]:
        wrapped = await self.wrapped.for_run(ctx)
        if wrapped is self.wrapped:
            return self
        fresh = copy.copy(self)
        fresh.wrapped = wrapped
        return fresh

    def get_description(self) -> Description:
        return self.description or self.wrapped.get_description()

    def get_instructions(self) -> Instructions:
        return self.wrapped.get_instructions()

    def get_model(self) -> ModelSource | None:
        return self.wrapped.get_model()

    def get_model_settings(self) -> SettingsSource | None:
        return self.wrapped.get_model_settings()

    def get_toolset(self) -> AgentToolset[AgentDepsT] | None:
        return self.wrapped.get_toolset()

    def get_native_tools(self) -> Sequence[NativeToolSource]:
        return self.wrapped.get_native_tools()

    def _varies_by_run(self) -> bool:
        return type(self).for_run is not WrapperCapability.for_run or self.wrapped._varies_by_run()

    def _hooks(self, base: type = HookMethods) -> list[Hook]:
        return super()._hooks(WrapperCapability)

    def _wrapped_parts(self) -> list[Contribution]:
        return self.wrapped._contributions()

    def _contributions(self) -> list[Contribution]:
        self._compiled = self._wrapped_parts()
        (own,), (first, *members) = super()._contributions(), self._compiled
        overridden = {hook.point.name for hook in own.hooks}

        def kept(part: Contribution) -> tuple[Hook, ...]:
            return tuple(hook for hook in part.hooks if hook.point.name not in overridden)

        merged = replace(
            own,
            name=own.id or first.name,
            id=own.id or first.id,
            deferred=own.deferred or first.deferred,
            toolsets=own.toolsets + first.toolsets[self.wrapped.get_toolset() is not None :],
            prefix=first.prefix,
            search=first.search,
            hooks=own.hooks + kept(first),
            features=own.features + first.features,
            growing=first.growing,
        )
        outermost = len(first.waits_for)
        members = [replace(part, within=part.within[outermost:], hooks=kept(part)) for part in members]
        return [replace(merged, sources=own.sources + first.sources), *inside(merged, members)]


def _delegate(point: Point) -> Callable[..., Any]:
    """Build the wrapper's method for `point`, which runs the wrapped capability's hooks there."""
    default = getattr(HookMethods, point.method)

    async def method(self: WrapperCapability[Any], ctx: RunContext[Any], *given: Any, **values: Any) -> Any:
        values.update(zip(point.keywords, given, strict=False))
        parts = self._compiled or self._wrapped_parts()
        outermost = len(parts[0].waits_for)
        active = (part for part in parts if ctx.loaded_capability_ids.issuperset(part.waits_for[outermost:]))
        if fire := combine(point, (hook for part in active for hook in part.hooks)):
            return await fire(ctx, values)
        result = default(self, ctx, **values)
        return await result if isawaitable(result) else result

    async def stream(self: WrapperCapability[Any], ctx: RunContext[Any], **values: Any) -> AsyncIterator[Any]:
        async for event in await method(self, ctx, **values):
            yield event

    return stream if point.phase == "stream" else method


for _point in POINTS.values():
    setattr(WrapperCapability, _point.method, _delegate(_point))
