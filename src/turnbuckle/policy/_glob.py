"""Globs that match in one pass over the text.

The text comes from a model, so backtracking is not an option. The pattern becomes a row of states, and
one integer holds, a bit each, all the states that the text so far could be in.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from turnbuckle.exceptions import UserError

_TOKEN = r"(?s)\*+|\[!?+.[^\]]*\]|."


def has_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def escape(literal: str) -> str:
    return re.sub(r"[*?\[]", r"[\g<0>]", literal)


class Glob:
    """`*` is any run of characters, `?` is one, and `[a-c]` or `[!a-c]` is one of a set.

    No wildcard matches a character in `stops`. With `deep`, `**` does, and `/**/` also matches `/`.
    """

    def __init__(self, pattern: str, *, stops: str = "", deep: bool = False) -> None:
        tokens: list[str] = re.findall(_TOKEN, re.sub(r"(/\*\*)+(?=/)", "/**", pattern) if deep else pattern)
        self._stops = stops
        self._end = 1 << len(tokens)
        self._literals: dict[str, int] = {}
        self._sets: list[tuple[int, Callable[[str], bool]]] = []
        self._ones = self._stars = self._deep = self._optional = 0
        for index, token in enumerate(tokens):
            state = 1 << index
            if token[0] == "*":
                self._stars |= state
                if deep and len(token) > 1:
                    self._deep |= state
                    if tokens[index - 1 : index + 2] == ["/", "**", "/"]:
                        self._optional |= state
            elif token == "?":
                self._ones |= state
            elif len(token) > 1:
                self._sets.append((state, _member_test(token)))
            else:
                self._literals[token] = self._literals.get(token, 0) | state

    def matches(self, text: str) -> bool:
        states = 1 | (1 & self._stars) << 1
        for char in text:
            advancing = self._literals.get(char, 0)
            if char in self._stops:
                staying = self._deep
            else:
                staying = self._stars
                advancing |= self._ones
                for state, is_member in self._sets:
                    if states & state and is_member(char):
                        advancing |= state
            entered = (states & advancing) << 1
            states = entered | (entered & self._optional) << 2 | states & staying
            states |= (states & self._stars) << 1
            if not states:
                return False
        return bool(states & self._end)


def _member_test(token: str) -> Callable[[str], bool]:
    if token[1] == "^":
        raise UserError(f"In a pattern, write '[!...]' for 'none of these', not {token!r}.")
    negated = token[1] == "!"
    ranges = [(low, high or low) for low, high in re.findall(r"(?s)(.)(?:-(.))?", token[1 + negated : -1])]
    return lambda char: any(low <= char <= high for low, high in ranges) != negated
