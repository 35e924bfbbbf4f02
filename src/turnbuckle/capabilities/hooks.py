"""Defines `Hooks`, a capability whose hooks are registered with decorators."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from turnbuckle._ported import CAPABILITY_METHODS
from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._ordering import CapabilityOrdering
from turnbuckle.capabilities.abstract import AbstractCapability, Contribution
from turnbuckle.exceptions import HookTimeoutError, UserError
from turnbuckle.hooks._hook import Hook, register
from turnbuckle.hooks._table import POINTS, Point
from turnbuckle.turn.run_context import AgentDepsT

if TYPE_CHECKING:
    from turnbuckle.hooks._signatures import On

__all__ = ["HookTimeoutError", "Hooks"]


class Hooks(AbstractCapability[AgentDepsT]):
    """Register functions with `@hooks.on.<point>`, or pass them as keywords of the same names.

    With `observes_only=True` you promise that no hook changes or rejects a response, so streaming does not
    wait for them.
    """

    def __init__(
        self,
        *,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
        ordering: CapabilityOrdering | None = None,
        observes_only: bool = False,
        **hooks: Callable[..., Any] | None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        self._ordering = ordering
        self._registered: list[Hook] = []
        self.on = cast("On", _On(self._registered, observes_only))
        for name, function in hooks.items():
            if name not in POINTS:
                raise UserError(_no_such_point(name))
            if function is not None:
                getattr(self.on, name)(function)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering | None:
        return self._ordering

    def _contributions(self) -> list[Contribution]:
        (own,) = super()._contributions()
        return [replace(own, hooks=(*own.hooks, *self._registered), growing=(self._registered,))]


class _On:
    def __init__(self, registered: list[Hook], observes_only: bool) -> None:
        self._registered = registered
        self._observes_only = observes_only

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in POINTS:
            raise AttributeError(_no_such_point(name))
        return partial(self._add, POINTS[name])

    def __dir__(self) -> list[str]:
        return list(POINTS)

    def _add(self, point: Point, function: Any = None, /, *more: Any, **options: Any) -> Any:
        if function is None:
            return partial(self._add, point, **options)
        if point.name == "event" and isinstance(function, type):
            return partial(self._add, point, events=(function, *more), **options)
        if more:
            raise UserError(f"on.{point.name} takes one function. Name tools with tools=[...].")
        self._registered.append(register(point, function, observes_only=self._observes_only, **options))
        return function


def _no_such_point(name: str) -> str:
    advice = CAPABILITY_METHODS.get(name, "").replace("Override", "Use") or did_you_mean(name, POINTS)
    return f"There is no hook point {name!r}. {advice}"
