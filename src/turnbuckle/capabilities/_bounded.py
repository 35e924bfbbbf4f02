"""Limits the size of tool results, and validates the limits that users set."""

from __future__ import annotations

import math
from collections.abc import Iterable

from turnbuckle.exceptions import UserError

MAX_OUTPUT = 50_000
"""The default limit for one result, in characters."""


class Excerpt:
    """The start and the end of a text that arrives in pieces. The middle is counted and dropped."""

    def __init__(self, limit: int) -> None:
        self._head_size = limit // 2
        self._tail_size = limit - self._head_size
        self._head = self._tail = ""
        self._seen = 0

    def add(self, text: str) -> None:
        self._seen += len(text)
        room = self._head_size - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-self._tail_size :]

    def __str__(self) -> str:
        dropped = self._seen - len(self._head) - len(self._tail)
        gap = f"\n[{dropped:,} characters left out]\n" if dropped else ""
        return f"{self._head}{gap}{self._tail}"


def clip(text: str, limit: int) -> str:
    excerpt = Excerpt(limit)
    excerpt.add(text)
    return str(excerpt)


def check_limits(owner: str, **limits: object) -> None:
    """Check that each limit is above zero, and is a whole number unless it is a timeout."""
    for name, value in limits.items():
        kinds, noun = ((int, float), "number of seconds") if "timeout" in name else ((int,), "whole number")
        if not (isinstance(value, int | float) and type(value) in kinds and 0 < value < math.inf):
            raise UserError(f"{owner}({name}=) takes a {noun} above zero, not {value!r:.80}.")


def check_lists(owner: str, **lists: Iterable[object] | None) -> None:
    """Refuse a string where a list is expected, since it would be read letter by letter."""
    for name, value in lists.items():
        if isinstance(value, str):
            raise UserError(f"{owner}({name}=) takes a list, not one string. Write {name}=[...].")
