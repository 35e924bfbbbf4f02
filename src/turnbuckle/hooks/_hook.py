"""A registered hook. It is checked at registration, so that firing it is only a function call."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any

from turnbuckle._callables import signature_of
from turnbuckle._record import Record
from turnbuckle._threads import in_thread
from turnbuckle.exceptions import HookTimeoutError, ModelRetry, UserError
from turnbuckle.hooks._table import Point
from turnbuckle.turn.run_context import RunContext

Values = dict[str, Any]
Fire = Callable[[RunContext[Any], Values], Awaitable[Any]]


class Hook(Record, frozen=True):
    point: Point
    name: str
    call: Callable[[RunContext[Any], Values], Any]
    """The user's function, taking its arguments as a dict. It may return an awaitable."""
    tools: frozenset[str] | None = None
    observes_only: bool = False
    waits_for: tuple[str, ...] = ()
    """The capabilities that must be loaded before the hook fires, if that can only be checked at run time."""
    prompt_only: bool = False
    """True for a node hook that acts only on the prompt, a step that the host takes on every runtime."""

    @property
    def checks_response(self) -> bool:
        """Whether the hook could change or reject a response.

        If so, the response must not be streamed early.
        """
        point = self.point
        sees = point.name in ("after_model_request", "model_request") or "output_context" in point.keywords
        return sees and not self.observes_only


def register(
    point: Point,
    function: Callable[..., Any],
    *,
    tools: Iterable[str] | None = None,
    timeout: float | None = None,
    events: tuple[type, ...] = (),
    observes_only: bool = False,
) -> Hook:
    name = getattr(function, "__qualname__", repr(function)).rpartition("<locals>.")[2]
    call = _caller(point, function, name)
    if timeout is not None:
        if point.phase == "stream" or not (isinstance(timeout, int | float) and timeout > 0):
            raise UserError(f"The {point.name} hook {name!r} cannot have timeout={timeout!r}.")
        call = _timed(call, point, name, timeout, blocks=not inspect.iscoroutinefunction(function))
    if "output_context" in point.keywords:
        call = _retrying_if_invalid(call)
    if events:
        call = _only_for(events, call)
    names = None if tools is None else frozenset([tools] if isinstance(tools, str) else tools)
    if names is not None and "call" not in point.keywords:
        raise UserError(f"tools= narrows tool hooks only, and {point.name} is not one.")
    if names is not None and not names:
        raise UserError(f"The {point.name} hook {name!r} has an empty tools=, so it would never fire.")
    return Hook(point, name, call, names, observes_only)


def _caller(point: Point, function: Callable[..., Any], name: str) -> Callable[..., Any]:
    try:
        signature = signature_of(function)
    except (TypeError, ValueError):
        raise UserError(f"The {point.name} hook must be a function, not {function!r}.") from None
    if _accepts(signature, 1, point.keywords):
        return lambda ctx, values: function(ctx, **values)
    if point.positional and _accepts(signature, 2, ()):
        return lambda ctx, values: function(ctx, *values.values())
    raise UserError(
        f"The {point.name} hook {name!r} takes ({', '.join(signature.parameters)}), "
        f"but must take {point.signature}."
    )


def _accepts(signature: inspect.Signature, positional: int, keywords: Collection[str]) -> bool:
    try:
        signature.bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _only_for(events: tuple[type, ...], call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda ctx, values: call(ctx, values) if isinstance(values["event"], events) else None


def _retrying_if_invalid(call: Callable[..., Any]) -> Fire:
    """Turn a pydantic validation error in an output hook into a retry, since the mistake is the model's."""
    from pydantic_core import ValidationError

    async def retrying(ctx: RunContext[Any], values: Values) -> Any:
        try:
            result = call(ctx, values)
            while inspect.isawaitable(result):
                result = await result
        except ValidationError as invalid:
            problems = (
                f"{'.'.join(map(str, problem['loc'])) or 'The answer'}: {problem['msg']}"
                for problem in invalid.errors()
            )
            raise ModelRetry("\n".join(problems)) from invalid
        return result

    return retrying


def _timed(call: Callable[..., Any], point: Point, name: str, seconds: float, *, blocks: bool) -> Fire:
    async def timed(ctx: RunContext[Any], values: Values) -> Any:
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                # Run a blocking hook in a thread, because code that blocks the event loop cannot be timed
                # out.
                result = await in_thread(call, ctx, values) if blocks else call(ctx, values)
                return await result if inspect.isawaitable(result) else result
        except TimeoutError:
            if deadline.expired():
                raise HookTimeoutError(point.name, name.rpartition(".")[2], seconds) from None
            raise

    return timed
