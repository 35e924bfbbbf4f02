"""Calling users' functions, which may be sync or async and may or may not want the `RunContext`."""

from __future__ import annotations

from collections.abc import Callable
from inspect import isawaitable
from typing import Any

from turnbuckle._callables import signature_of
from turnbuckle.exceptions import UserError


async def value_of(source: Any, *args: Any) -> Any:
    """`source` itself, or what it gives if it is a function."""
    value = source(*args) if callable(source) else source
    return await value if isawaitable(value) else value


def given_context(function: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """`function` as one of `(ctx, *names)`, whether or not it takes `ctx`. It is inspected only here."""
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
        return function
    if plain:
        return lambda _ctx, *args: function(*args)
    raise UserError(
        f"{getattr(function, '__name__', function)!r} takes ({', '.join(found.parameters)}), "
        f"but must take ({', '.join(names)}) or ({', '.join(('ctx', *names))})."
    )
