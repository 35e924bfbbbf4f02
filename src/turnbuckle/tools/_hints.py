"""Resolves type hints that are written as strings."""

from __future__ import annotations

import inspect
import sys
from types import SimpleNamespace
from typing import Any, get_type_hints


def local_names(owner: Any) -> dict[str, Any]:
    """Return the local variables of the still-running scopes that define `owner`."""
    qualname = getattr(owner, "__qualname__", "")
    names: dict[str, Any] = {}
    frame = inspect.currentframe() if "." in qualname else None
    while frame:
        same_module = frame.f_globals.get("__name__") == owner.__module__
        if same_module and qualname.startswith(f"{frame.f_code.co_qualname}."):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names


def resolve(hint: Any, function: Any) -> Any:
    """Evaluate one hint of `function`. Hints are evaluated separately, so that an unused one cannot fail."""
    if isinstance(hint, type):
        return hint
    module = sys.modules.get(getattr(function, "__module__", ""))
    scope = getattr(function, "__globals__", vars(module) if module else {})
    holder = SimpleNamespace(__annotations__={"hint": hint})
    return get_type_hints(holder, scope, _nearby_names(function), include_extras=True)["hint"]


def _nearby_names(function: Any) -> dict[str, Any]:
    """The types that `function` can see besides its module's: in its class, closure and enclosing calls."""
    names: dict[str, Any] = {}
    scope: Any = sys.modules.get(getattr(function, "__module__", ""))
    for step in getattr(function, "__qualname__", "").split(".")[:-1]:
        scope = getattr(scope, step, None)
    if isinstance(scope, type):
        names |= vars(scope)
    names |= local_names(function)
    if inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                names[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
    names |= {each.__name__: each for each in getattr(function, "__type_params__", ())}
    # Drop functions and properties, so that a method named `list` does not shadow that type in a hint.
    return {
        name: value
        for name, value in names.items()
        if not (inspect.isroutine(value) or isinstance(value, property))
    }
