"""Keeps generated defaults, such as an id or the time, the same when a call is validated again."""

from __future__ import annotations

from typing import Any


def pinned(given: Any, earlier: Any, one: Any, other: Any) -> Any:
    """Return `given`, with each generated default taken from `earlier`.

    `one` and `other` are two validations of `given`. A default is generated if they disagree on it.
    """
    forms = (given, earlier, one, other)
    if one == other:
        return given
    if all(isinstance(form, list) and len(form) == len(given) for form in forms):
        return [pinned(*items) for items in zip(*forms, strict=True)]
    if not all(isinstance(form, dict) for form in forms):
        return given
    return given | {
        key: pinned(given[key], earlier[key], one[key], other[key]) if key in given else earlier[key]
        for key in one.keys() & other.keys() & earlier.keys()
        if one[key] != other[key]
    }
