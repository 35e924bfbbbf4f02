"""Calls users' functions, which may be sync or async and may or may not take the `RunContext`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from turnbuckle._callables import signature_of
from turnbuckle._threads import call_off_loop
from turnbuckle.exceptions import UserError


async def value_of(source: Any, *args: Any) -> Any:
    """Return `source`, or its result if it is a function."""
    return await call_off_loop(source, *args) if callable(source) else source


def given_context(function: Callable[..., Any], *names: str) -> Callable[..., Awaitable[Any]]:
    """Wrap `function` as an async function of `(ctx, *names)`, whether or not it takes `ctx`."""
    try:
        found = signature_of(function)
    except (TypeError, ValueError):
        raise UserError(f"{function!r} is not a function of ({', '.join(('[ctx]', *names))}).") from None

    def takes(count: int) -> bool:
        try:
            found.bind(*range(count))
        except TypeError:
            return False
        return True

    plain, with_context = takes(len(names)), takes(len(names) + 1)
    if with_context and (not plain or next(iter(found.parameters)) == "ctx"):
        return partial(call_off_loop, function)
    if plain:
        return partial(_without_context, function)
    raise UserError(
        f"{getattr(function, '__name__', function)!r} takes ({', '.join(found.parameters)}), "
        f"but must take ({', '.join(names)}) or ({', '.join(('ctx', *names))})."
    )


async def _without_context(function: Callable[..., Any], _ctx: object, *args: Any) -> Any:
    return await call_off_loop(function, *args)
