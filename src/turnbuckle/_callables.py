"""Sees through the partials, methods and decorators around a user's function."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from inspect import Parameter
from typing import Any


def layers(function: Any) -> Iterator[Any]:
    """Yield `function`, then whatever it wraps, down to the function that was written with `def`."""
    for _ in range(100):  # `__wrapped__` can form a cycle
        yield function
        if isinstance(function, partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif not isinstance(function, type) and inspect.isfunction(type(function).__call__):
            function = type(function).__call__
        else:
            return


def signature_of(function: Any) -> inspect.Signature:
    """Like `inspect.signature`, but this keeps a partial's bound arguments after `update_wrapper`."""
    outer = inspect.unwrap(
        function, stop=lambda each: _binds(each) or inspect.ismethod(each) or hasattr(each, "__signature__")
    )
    if not _binds(outer):
        return inspect.signature(function)

    def stand_in() -> None: ...

    vars(stand_in)["__signature__"] = signature_of(outer.func)
    return inspect.signature(partial(stand_in, *outer.args, **outer.keywords))


def _binds(function: Any) -> bool:
    """Whether this is a partial of the function that it stands for, and not of a helper that calls it."""
    if not isinstance(function, partial):
        return False
    wrapped = getattr(function, "__wrapped__", function.func)
    if getattr(function, "__signature__", None) not in (None, getattr(wrapped, "__signature__", None)):
        return False  # Its author has stated its signature.
    return list(layers(wrapped))[-1] is list(layers(function))[-1]


def bound_by_position(chain: list[Any]) -> set[str]:
    """The names that a partial has filled, which `**kwargs` must not take from the model a second time."""
    names: set[str] = set()
    for layer in chain:
        if _binds(layer) and layer.args:
            leading = list(signature_of(layer.func).parameters.values())[: len(layer.args)]
            names |= {each.name for each in leading if each.kind is Parameter.POSITIONAL_OR_KEYWORD}
    return names
