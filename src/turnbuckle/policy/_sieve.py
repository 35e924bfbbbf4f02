"""Narrows a long list of grants to those that may fit a call, by one cheap term of each.

A grant that is kept is still judged in full, so a fault here could only make a call ask.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from turnbuckle.policy._arguments import Arguments
from turnbuckle.policy._grant import Grant
from turnbuckle.policy._targets import CommandScope, TextScope

_ENDLESS = Decimal("Infinity")


class Sieve:
    def __init__(self, grants: Sequence[Grant]) -> None:
        self._grants = grants
        self._unsorted: list[int] = []
        self._starts: list[tuple[int, tuple[str, ...]]] = []
        self._texts: dict[str, list[tuple[int, set[str]]]] = defaultdict(list)
        self._ranges: dict[str, list[tuple[int, Decimal, Decimal]]] = defaultdict(list)
        for index, grant in enumerate(grants):
            self._add(index, grant)

    def _add(self, index: int, grant: Grant) -> None:
        if grant.targets and type(grant._scope) in (TextScope, CommandScope):
            self._starts.append((index, tuple(re.split(r"[*?\[]", each)[0] for each in grant.targets)))
            return
        when = dict(grant.when or {})
        for path, tests in when.items():
            if "in" in tests and all(isinstance(member, str) for member in tests["in"]):
                self._texts[path].append((index, set(tests["in"])))
                return
        for path, tests in when.items():
            if "min" in tests or "max" in tests:
                low, high = (
                    Decimal(str(tests.get("min", -_ENDLESS))),
                    Decimal(str(tests.get("max", _ENDLESS))),
                )
                self._ranges[path].append((index, low, high))
                return
        self._unsorted.append(index)

    def candidates(self, targets: Sequence[str], arguments: Arguments) -> list[Grant]:
        """In their order in the policy."""
        kept = self._unsorted.copy()
        if targets:
            kept += [index for index, starts in self._starts if targets[0].startswith(starts)]
        for path, choices in self._texts.items():
            match arguments.at(path):
                case [str(text)]:
                    kept += [index for index, texts in choices if text in texts]
                case _:
                    kept += [index for index, _ in choices]
        for path, ranges in self._ranges.items():
            match arguments.at(path):
                case [Decimal() as number] if number.is_finite():
                    kept += [index for index, low, high in ranges if low <= number <= high]
                case _:
                    kept += [index for index, _, _ in ranges]
        return [self._grants[index] for index in sorted(kept)]
