"""Measures a value from a script before it is serialised.

In the sandbox, `['a' * 10**6] * 3000` is one string and 3,000 references to it. JSON cannot share, so
here it would take 3 GB. Each object is measured once, and counted as often as it occurs.
"""

from __future__ import annotations

from itertools import chain
from typing import Any

import pydantic_monty as monty

from turnbuckle._text import to_json

# About what Python needs for an object and a reference to it, beyond its content.
_SCALAR, _CONTAINER = 32, 64
_PIECE = 2**16


def expanded_size(value: Any) -> int:
    """Estimate the bytes in a copy of `value` that shares no objects. Raises what `to_json` would."""
    known: dict[int, tuple[int, Any]] = {}  # It keeps each object alive, so that no id is reused.

    def measure(item: Any) -> int:
        if item is None or type(item) is float or (type(item) is int and item.bit_length() < 64):
            return _SCALAR
        if id(item) in known:
            return known[id(item)][0]
        if isinstance(item, str):  # An escape can take six bytes, so a long text is encoded in pieces.
            size = _SCALAR + sum(len(to_json(item[at : at + _PIECE])) for at in range(0, len(item), _PIECE))
        elif isinstance(item, dict):
            size = _CONTAINER + sum(map(measure, chain(item, item.values())))
        elif isinstance(item, list | tuple | set | frozenset):
            size = _CONTAINER + sum(map(measure, item))
        elif isinstance(item, monty.MontyClassProxy):
            size = len(item.name) + measure(item.attributes)
        else:
            size = _SCALAR + len(to_json(item))
        known[id(item)] = size, item
        return size

    return measure(value)
