"""`when`: tests on a call's arguments.

A test can say more than yes or no, so that each kind of rule can resolve an unclear case in its own safe
direction.
"""

from __future__ import annotations

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from turnbuckle._text import canonical_json
from turnbuckle.exceptions import TurnbuckleWarning, UserError
from turnbuckle.policy import _check
from turnbuckle.policy._arguments import (
    Arguments,
    Value,
    as_number,
    check_number,
    check_path,
    number_to_json,
    show,
    show_argument,
)
from turnbuckle.policy._glob import Glob, has_wildcard
from turnbuckle.policy._spelling import MAX_TARGET, climbs, loosely

if TYPE_CHECKING:
    from turnbuckle.policy._mail import AddressPattern

TESTS = ("min", "max", "in", "not_in", "matches", "not_matches", "from_user")
_MAX_LISTED = 5


class Fit(Enum):
    YES = "yes"
    NO = "no"
    PARTLY = "partly"
    """The test holds for only some items of a list, or only one way that a tool might read the value."""
    UNREADABLE = "unreadable"
    """The value is missing, of another type or not finite."""


YES, NO, PARTLY, UNREADABLE = Fit


class Test(ABC):
    """One test on one value."""

    name: str
    """The test's key in a policy."""
    written: Any
    """The test's operand as normalised JSON."""
    kinds: frozenset[str]
    """The kinds of value that can pass the test, out of "number", "text" and "boolean"."""

    @abstractmethod
    def fit(self, value: Value, arguments: Arguments) -> Fit: ...

    def can_read(self, value: Value, arguments: Arguments) -> bool:
        return self.fit(value, arguments) is not UNREADABLE

    @abstractmethod
    def phrase(self, passed: bool) -> str:
        """What is said of a value that passed or failed, such as "is at most 50"."""


class _Bound(Test):
    """The `min` and `max` tests."""

    kinds = frozenset({"number"})

    def __init__(self, name: str, what: str, operand: object) -> None:
        self.name = name
        self.bound = check_number(what, operand)
        self.written = number_to_json(self.bound)
        self._holds = self.bound.__ge__ if name == "max" else self.bound.__le__
        self._shown = show(self.bound)

    def fit(self, value: Value, arguments: Arguments) -> Fit:
        number = value if type(value) is Decimal and value.is_finite() else as_number(value)
        if number is None:
            return UNREADABLE
        return YES if self._holds(number) else NO

    def phrase(self, passed: bool) -> str:
        bound = self._shown
        if self.name == "max":
            return f"is at most {bound}" if passed else f"is over the {bound} that runs alone"
        return f"is at least {bound}" if passed else f"is under {bound}, the least that runs alone"


class _Membership(Test):
    """The `in` and `not_in` tests."""

    def __init__(self, name: str, what: str, operand: object) -> None:
        self.name = name
        given = (operand,) if isinstance(operand, str | int | float | Decimal) else operand
        members = [self._member(what, member) for member in _check.items(what, given)]
        if not members:
            raise UserError(f"{what} is an empty list. List at least one value, or leave the test out.")
        self._texts = {member for member in members if isinstance(member, str)}
        if patterns := sorted(text for text in self._texts if "*" in text and text != "*"):
            right = "matches" if name == "in" else "not_matches"
            message = f"{what} takes {patterns[0]!r:.80} literally. To test a pattern, use `{right}`."
            warnings.warn(message, TurnbuckleWarning, stacklevel=2)
        self._loose_texts = set(map(loosely, self._texts))
        self._mailboxes = _mailboxes(text for text in self._texts if not has_wildcard(text))
        self._numbers = {member for member in members if isinstance(member, Decimal)}
        self._booleans = {member for member in members if isinstance(member, bool)}
        by_kind = {"text": self._texts, "number": self._numbers, "boolean": self._booleans}
        self.kinds = frozenset(kind for kind, found in by_kind.items() if found)
        numbers = sorted(self._numbers)
        self.written = [*sorted(self._texts), *map(number_to_json, numbers), *sorted(self._booleans)]
        self._members: list[Value] = [*sorted(self._texts), *numbers, *sorted(self._booleans)]

    @staticmethod
    def _member(what: str, member: object) -> str | bool | Decimal:
        member = member.value if isinstance(member, Enum) else member
        if isinstance(member, str | bool):
            return member
        if not isinstance(member, int | float | Decimal):
            raise UserError(f"{what} lists text, numbers, true or false, not {member!r:.80}.")
        number = check_number(f"Each number in {what}", member)
        if isinstance(number_to_json(number), str):
            raise UserError(f"{what} lists {number}, which has too many digits. Use min and max for it.")
        return number

    def fit(self, value: Value, arguments: Arguments) -> Fit:
        if isinstance(value, bool) and self._booleans:
            found = value in self._booleans
        elif isinstance(value, str) and value in self._texts:
            found = True
        elif self._numbers and (number := as_number(value)) is not None:
            found = number in self._numbers
        elif isinstance(value, str) and self._texts and len(value) <= MAX_TARGET:
            readings = map(loosely, (value, *arguments.commands_in(value)))
            if not self._loose_texts.isdisjoint(readings):
                return PARTLY
            if _fit_of_recipients(value, self._mailboxes) is not NO:
                return PARTLY
            found = False
        else:
            return UNREADABLE
        return YES if found == (self.name == "in") else NO

    def phrase(self, passed: bool) -> str:
        listed = ", ".join(map(show, self._members[:_MAX_LISTED]))
        if (more := len(self._members) - _MAX_LISTED) > 0:
            listed += f" and {more} more"
        verb = "is" if passed == (self.name == "in") else "is not"
        return f"{verb} one of {listed}" if len(self._members) > 1 else f"{verb} {listed}"


class _Pattern(Test):
    """The `matches` test."""

    kinds = frozenset({"text"})

    def __init__(self, name: str, what: str, operand: object) -> None:
        self.name = name
        patterns = sorted(set(_check.texts(what, operand)))
        if not patterns:
            raise UserError(f"{what} is an empty list. Give a pattern, or leave the test out.")
        self.written = patterns[0] if len(patterns) == 1 else patterns
        self._patterns = patterns
        self._mailboxes = _mailboxes(patterns)
        self._globs = [Glob(pattern) for pattern in patterns if pattern not in self._mailboxes]
        self._loose_globs = [Glob(loosely(pattern)) for pattern in patterns]

    def can_read(self, value: Value, arguments: Arguments) -> TypeGuard[str]:
        return isinstance(value, str) and len(value) <= MAX_TARGET

    def fit(self, value: Value, arguments: Arguments) -> Fit:
        if not self.can_read(value, arguments):
            return UNREADABLE
        loose, commands = loosely(value), arguments.commands_in(value)
        if any(glob.matches(value) for glob in self._globs):
            return PARTLY if (commands or climbs(loose)) and value not in self._patterns else YES
        if self._mailboxes and (fit := _fit_of_recipients(value, self._mailboxes)) is not NO:
            return fit
        readings = {loose, *map(loosely, commands)}
        return PARTLY if any(glob.matches(each) for glob in self._loose_globs for each in readings) else NO

    def phrase(self, passed: bool) -> str:
        patterns = " or ".join(map(show, self._patterns[:_MAX_LISTED]))
        return f"{'matches' if passed else 'does not match'} {patterns}"


class _NotPattern(_Pattern):
    """The `not_matches` test. A value that is unclear to `matches` is just as unclear here."""

    def fit(self, value: Value, arguments: Arguments) -> Fit:
        fit = super().fit(value, arguments)
        return {YES: NO, NO: YES}.get(fit, fit)

    def phrase(self, passed: bool) -> str:
        return super().phrase(not passed)


def _mailboxes(patterns: Iterable[str]) -> dict[str, AddressPattern]:
    """Those of the patterns that are for mail addresses."""
    if not (patterns := [pattern for pattern in patterns if "@" in pattern]):
        return {}
    from turnbuckle.policy._mail import AddressPattern, is_pattern

    return {pattern: AddressPattern(pattern) for pattern in patterns if is_pattern(pattern)}


def _fit_of_recipients(text: str, mailboxes: Mapping[str, AddressPattern]) -> Fit:
    """Test text as a list of mail recipients, since it may name several or hide one."""
    if not mailboxes or "@" not in loosely(text):
        return NO
    from turnbuckle.policy._mail import addresses

    found, patterns = addresses(text), mailboxes.values()
    if found is None:
        return PARTLY
    if all(any(pattern.admits(address) for pattern in patterns) for address in found):
        return YES
    return PARTLY if any(pattern.may_mean(address) for pattern in patterns for address in found) else NO


class _FromUser(Test):
    """The `from_user` test: the value must appear whole in one of the user's prompts.

    A value is whole if only quotes, brackets and punctuation separate it from white space.
    """

    kinds = frozenset({"text", "number"})
    _BEFORE: ClassVar = r"""(?<!\S)[("'`<\[$€£¥\u201c\u2018]{0,4}"""
    _AFTER: ClassVar = r"""[)"'`>\].,;:!?€\u201d\u2019]{0,4}(?!\S)"""
    _NUMBER: ClassVar = r"(-?(?:0|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,9}|[1-9][0-9]{0,29})(?:\.[0-9]{1,30})?)"

    def __init__(self, name: str, what: str, operand: object) -> None:
        self.name = name
        self.written = _check.instance(what, operand, bool)

    def fit(self, value: Value, arguments: Arguments) -> Fit:
        prompts = arguments.prompts()
        if prompts is None:
            return UNREADABLE
        if isinstance(value, str) and value.strip() and len(value) <= MAX_TARGET:
            whole = self._BEFORE + re.escape(value) + self._AFTER
            found = any(value in prompt and re.search(whole, prompt) for prompt in prompts)
        elif isinstance(value, Decimal) and value.is_finite():
            find_numbers = re.compile(self._BEFORE + self._NUMBER + self._AFTER).findall
            spelled = (number for prompt in prompts for number in find_numbers(prompt))
            found = any(Decimal(number.replace(",", "")) == value for number in spelled)
        else:
            return UNREADABLE
        return YES if found == self.written else NO

    def phrase(self, passed: bool) -> str:
        return f"{'is' if passed == self.written else 'is not'} in the user's own words"


_MAKERS: dict[str, Callable[[str, str, Any], Test]] = dict(
    zip(TESTS, (_Bound, _Bound, _Membership, _Membership, _Pattern, _NotPattern, _FromUser), strict=True)
)


class When(Mapping[str, Mapping[str, Any]]):
    """A rule's validated tests. As a mapping, it holds what was written, normalised."""

    def __init__(self, written: object) -> None:
        if not isinstance(written, Mapping) or not written:
            raise UserError(
                f"`when` maps arguments to tests, as in {{amount: {{max: 50}}}}. It is not {written!r:.80}."
            )
        self.tests: dict[str, list[Test]] = {}
        for path, tests in written.items():
            with _check.inside(path):
                self.tests[check_path("Each key of `when`", path)] = _read_tests(path, tests)
        self.each_test = tuple((path, test) for path, tests in self.tests.items() for test in tests)
        self._key = canonical_json(dict(self))

    def __getitem__(self, path: str) -> Mapping[str, Any]:
        return {test.name: test.written for test in self.tests[path]}

    def __iter__(self) -> Iterator[str]:
        return iter(self.tests)

    def __len__(self) -> int:
        return len(self.tests)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, When) else dict(self) == other

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return When, (dict(self),)

    def holds(self, arguments: Arguments) -> bool:
        """Whether every test clearly holds for every value, as a grant needs."""
        for path, test in self.each_test:
            for value in arguments.at(path):
                if test.fit(value, arguments) is not YES:
                    return False
        return True

    def why_not(self, arguments: Arguments) -> str:
        """The first test that does not hold, in words."""
        for path, tests in self.tests.items():
            for value in arguments.at(path):
                for test in tests:
                    if (fit := test.fit(value, arguments)) is not YES:
                        return f"{show_argument(path, value)} {_finding(test, value, fit)}"
        return ""

    def fit(self, arguments: Arguments, *, empty_list: Fit) -> Fit:
        """Return how well the call fits.

        A single unreadable value decides the result, whatever the other tests say.
        """
        overall = YES
        for path, tests in self.tests.items():
            found: Fit | None = None
            for value in arguments.at(path):
                fit = _fit_of(tests, value, arguments)
                if fit is UNREADABLE:
                    return fit
                found = fit if found is None or found is fit else PARTLY
            found = found or empty_list
            if found is NO or overall is YES:
                overall = found
        return overall

    def why(self, arguments: Arguments) -> str:
        """What made the call fit, wholly or not, in words."""
        clauses = []
        for path, tests in self.tests.items():
            hits: list[str] = []
            for value in arguments.at(path):
                findings = [(test, test.fit(value, arguments)) for test in tests]
                for test, fit in findings:
                    if fit is UNREADABLE:
                        return f"{show_argument(path, value)} {_finding(test, value, fit)}"
                if not hits and all(fit is not NO for _, fit in findings):
                    said = " and ".join(_finding(test, value, fit) for test, fit in findings)
                    hits.append(f"{show_argument(path, value)} {said}")
            clauses += hits
        return ", and ".join(clauses)


def _fit_of(tests: list[Test], value: Value, arguments: Arguments) -> Fit:
    overall = YES
    for test in tests:
        fit = test.fit(value, arguments)
        if fit is UNREADABLE:
            return fit
        if fit is NO or overall is YES:
            overall = fit
    return overall


def _finding(test: Test, value: Value, fit: Fit) -> str:
    if fit is PARTLY:
        return f"can be read in two ways, and in one it {test.phrase(test.name != 'not_in')}"
    if fit is not UNREADABLE:
        return test.phrase(fit is YES)
    if value is None:
        return "is missing"
    if isinstance(value, str) and len(value) > MAX_TARGET:
        return "is too long to test"
    if test.name == "from_user":
        return "cannot be looked for in the user's own words"
    wanted = {"number": "a finite number", "text": "text", "boolean": "true or false"}
    return f"is not {' or '.join(wanted[kind] for kind in sorted(test.kinds))}"


def _read_tests(path: str, written: object) -> list[Test]:
    if not isinstance(written, Mapping) or not written:
        raise UserError(
            f"{path!r} needs tests, such as {{max: 50}} or {{in: [EUR, USD]}}, not {written!r:.80}."
        )
    given = _check.keys(f"The test of {path!r}", written, TESTS)
    tests: dict[str, Any] = {}
    for name in TESTS:
        if name in given:
            with _check.inside(name):
                tests[name] = _MAKERS[name](name, f"`{name}` of {path!r}", given[name])
    if "min" in tests and "max" in tests and tests["min"].bound > tests["max"].bound:
        raise UserError(f"`min` of {path!r} is above its `max`, so no value can pass.")
    return list(tests.values())


def read_when(written: object) -> When | None:
    if written is None or isinstance(written, When):
        return written
    with _check.inside("when"):
        return When(written)
