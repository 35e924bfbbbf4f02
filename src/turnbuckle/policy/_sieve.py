"""Narrows a long list of rules to those that may fit a call, by one cheap term of each.

A rule that is kept is still judged in full. Dropping a grant wrongly could only make a call ask, but dropping
a denial would let it run. So denials are dropped only for a call whose values are all plainly readable.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from turnbuckle.policy._arguments import Arguments, as_number
from turnbuckle.policy._deny import Deny
from turnbuckle.policy._grant import Grant
from turnbuckle.policy._mail import AddressPattern, addresses, is_pattern
from turnbuckle.policy._spelling import loosely
from turnbuckle.policy._targets import CommandScope, TextScope

_ENDLESS = Decimal("Infinity")


class GrantSieve:
    """An index of grants that quickly drops those that cannot fit a call."""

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
                self._ranges[path].append((index, *_range(tests)))
                return
        self._unsorted.append(index)

    def candidates(self, targets: Sequence[str], arguments: Arguments) -> list[Grant]:
        """Return the grants that may fit, in their order in the policy."""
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


class DenialSieve:
    """An index of denials, by a range of numbers or by a piece of text that a matching value must contain."""

    def __init__(self, denials: Sequence[Deny]) -> None:
        self._denials = denials
        self._unsorted: list[int] = []
        self._pieces: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self._ranges: dict[str, list[tuple[int, Decimal, Decimal]]] = defaultdict(list)
        for index, denial in enumerate(denials):
            self._add(index, denial)
        # Tests of one class that take the same kinds of value agree on which values they cannot read.
        every = (each for denial in denials if denial.when for each in denial.when.each_test)
        self._probes = list({(path, type(test), test.kinds): (path, test) for path, test in every}.values())

    def _add(self, index: int, denial: Deny) -> None:
        for path, tests in (denial.when or {}).items():
            patterns = tests.get("matches", ())
            patterns = [patterns] if isinstance(patterns, str) else patterns
            if "min" in tests or "max" in tests:
                self._ranges[path].append((index, *_range(tests)))
            elif _are_texts(tests.get("in", ())):
                pieces = (*map(loosely, tests["in"]), *_domains(tests["in"]))
                self._pieces[path] += {(index, piece) for piece in pieces}
            elif _are_texts(patterns):
                pieces = (*map(_longest_literal, (*patterns, *map(loosely, patterns))), *_domains(patterns))
                self._pieces[path] += {(index, piece) for piece in pieces}
            else:
                continue
            return
        self._unsorted.append(index)

    def candidates(self, arguments: Arguments) -> Sequence[Deny]:
        """Return the denials that may fit, in their order in the policy."""
        for path, test in self._probes:
            if not all(test.can_read(value, arguments) for value in arguments.at(path)):
                return self._denials
        kept = self._unsorted.copy()
        for path, ranges in self._ranges.items():
            for number in map(as_number, arguments.at(path)):
                kept += [index for index, low, high in ranges if number is None or low <= number <= high]
        for path, pieces in self._pieces.items():
            for spellings in map(_spellings, map(str, arguments.at(path))):
                kept += [index for index, piece in pieces if spellings is None or piece in spellings]
        return [self._denials[index] for index in sorted(set(kept))]


def _are_texts(members: Sequence[object]) -> bool:
    return bool(members) and all(isinstance(member, str) for member in members)


def _spellings(text: str) -> str | None:
    """The text in each form that a test compares, or None if it may hide any mail address."""
    loose = loosely(text)
    found = addresses(text) if "@" in loose else []
    return None if found is None else " ".join([text, loose, *(address.domain for address in found)])


def _domains(patterns: Sequence[str]) -> list[str]:
    return [_longest_literal(AddressPattern(each).domain) for each in patterns if is_pattern(each)]


def _longest_literal(pattern: str) -> str:
    """Text that is part of everything that the glob matches."""
    return max(re.split(r"[*?]", pattern.partition("[")[0]), key=len)


def _range(tests: Mapping[str, Any]) -> tuple[Decimal, Decimal]:
    return Decimal(str(tests.get("min", -_ENDLESS))), Decimal(str(tests.get("max", _ENDLESS)))
