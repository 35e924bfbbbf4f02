"""`Policy`: the rules, and the questions that the gate puts to them. Nothing here reads or writes a store."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from turnbuckle._record import Record
from turnbuckle.exceptions import UserError
from turnbuckle.policy import _check
from turnbuckle.policy._action import Action, Decision, denial_for
from turnbuckle.policy._arguments import Arguments
from turnbuckle.policy._budget import Budget, BudgetCharge, Unchargeable
from turnbuckle.policy._builtin import matrix_for
from turnbuckle.policy._decide import ALWAYS_ASKS, Deliberation
from turnbuckle.policy._deny import Deny
from turnbuckle.policy._grant import Grant
from turnbuckle.policy._matrix import RunnerCapabilityMatrix
from turnbuckle.policy._redact import redact
from turnbuckle.policy._review import Review, choose
from turnbuckle.policy._rule import names_effect
from turnbuckle.policy._shell import is_shell
from turnbuckle.policy._tools import ToolTerms, check_tools_map, look_up
from turnbuckle.turn.people import Reviewers

if TYPE_CHECKING:
    from turnbuckle.policy._sieve import DenialSieve, GrantSieve

KEY_VARIABLE = "TURNBUCKLE_RECEIPT_KEY"

_Identified = TypeVar("_Identified", Grant, Budget)

WRITE = "file.write"
"""The effect of a shell command's redirection."""

_ALWAYS_DISTRUSTED = ("network.*", "mcp.*")
_FEW_RULES = 4
_MAX_INDEXED = 10_000
_EVERY_CALL = Deny("*")
"""What a plain name in `deny` means for an effect that it matches."""
_NO_EFFECTS = Decision("allow", "The tool declares no effects.", "no-effects")
_UNDECLARED = Decision("ask", "The tool declares no effects, and a strict policy asks about such tools.")


class _Rules(Record, frozen=True):
    """All that a policy says about one effect."""

    denials: tuple[Deny, ...]
    grants: tuple[Grant, ...]
    reviews: tuple[Review, ...]
    budgets: tuple[Budget, ...]
    distrusted: bool
    splits_commands: bool
    """Whether the effect is the shell's, and some rule may depend on the parts of a command."""
    grant_sieve: GrantSieve | None
    denial_sieve: DenialSieve | None


@dataclass(frozen=True, init=False)
class Policy:
    """What an agent's tools may do.

    `deny` takes effect names, globs and `Deny` rules, and beats every grant. `strict` asks about tools that
    declare no effects and drops the grants that capabilities bring. Each of `matrices` replaces the matrix of
    the runner with its id. `receipt_key` signs receipts; it defaults to `TURNBUCKLE_RECEIPT_KEY`, which is
    read when the policy is made.

    With `untrusted="ask"`, grants stop covering a session that has read untrusted text. Results from the
    network and from MCP are untrusted, and `distrust` adds effects, such as "file.read" and "shell.*".
    With `mode="observe"` every call runs, and its receipt says what the rules would have done.

    `tools` gives terms to tools that declare none, such as an agent CLI's, by name or glob. An agent's own
    tools keep the terms that they declare.
    """

    grants: tuple[Grant, ...]
    deny: tuple[str | Deny, ...]
    strict: bool
    approval_ttl: float | None
    """How long a request for approval stays valid, in seconds."""
    matrices: tuple[RunnerCapabilityMatrix, ...] = field(hash=False)
    receipt_key: bytes | None = field(repr=False)
    reviews: tuple[Review, ...]
    budgets: tuple[Budget, ...]
    untrusted: Literal["allow", "ask"]
    mode: Literal["enforce", "observe"]
    distrust: tuple[str, ...]
    tools: Mapping[str, ToolTerms] = field(hash=False)

    def __init__(
        self,
        grants: Iterable[Grant] = (),
        deny: Iterable[str | Deny] = (),
        strict: bool = False,
        approval_ttl: float | timedelta | None = None,
        matrices: Iterable[RunnerCapabilityMatrix] = (),
        receipt_key: str | bytes | None = None,
        reviews: Iterable[Review] = (),
        budgets: Iterable[Budget] = (),
        untrusted: Literal["allow", "ask"] = "allow",
        mode: Literal["enforce", "observe"] = "enforce",
        distrust: Iterable[str] = (),
        tools: Mapping[str, ToolTerms] | None = None,
    ) -> None:
        by_runner: dict[str, RunnerCapabilityMatrix] = {}
        for matrix in _check.items("matrices", matrices):
            runner = _check.instance("Each of matrices", matrix, RunnerCapabilityMatrix).runner.id
            if by_runner.setdefault(runner, matrix) != matrix:
                raise UserError(f"Two matrices are for the runner {runner!r}. Keep one.")
        if receipt_key is None:
            receipt_key = os.environ.get(KEY_VARIABLE) or None
        with _check.inside("untrusted"):
            _check.choice("untrusted", untrusted, ("allow", "ask"))
        with _check.inside("mode"):
            _check.choice("mode", mode, ("enforce", "observe"))
        with _check.inside("distrust"):
            distrust = tuple(
                _check.effect("Each of distrust", name) for name in _check.texts("distrust", distrust)
            )
            if distrust and untrusted != "ask":
                raise UserError("distrust changes nothing by itself. Set untrusted to 'ask' as well.")
        with _check.inside("approval_ttl"):
            approval_ttl = None if approval_ttl is None else _seconds(approval_ttl)
        denials = (deny,) if isinstance(deny, str | Deny) else _check.items("deny", deny)
        for index, denial in enumerate(denials):
            if not isinstance(denial, Deny):
                with _check.entry("deny", index):
                    _check.effect("Each of deny", denial, warns_of_dot=True)
        self._index: dict[str, _Rules]
        vars(self).update(
            grants=_distinct("grants", grants, Grant),
            deny=denials,
            strict=_check.instance("strict", strict, bool),
            approval_ttl=approval_ttl,
            matrices=tuple(by_runner.values()),
            receipt_key=_check.receipt_key(receipt_key),
            reviews=tuple(
                _check.instance("Each of reviews", each, Review) for each in _check.items("reviews", reviews)
            ),
            budgets=_distinct("budgets", budgets, Budget),
            untrusted=untrusted,
            mode=mode,
            distrust=distrust,
            tools={} if tools is None else check_tools_map(tools),
            _index={},
        )

    def _rules_for(self, effect: str) -> _Rules:
        """Rules name effects by globs, so an effect's rules are gathered when it is first met."""
        rules = self._index.get(effect)
        if rules is None:
            denials = self._denials_of(effect)
            grants = tuple(grant for grant in self.grants if grant.is_for(effect))
            by_parts = any(grant._scope for grant in grants) or bool(self._denials_of(WRITE))
            distrusted = (*_ALWAYS_DISTRUSTED, *self.distrust)
            rules = _Rules(
                denials,
                grants,
                tuple(review for review in self.reviews if review.is_for(effect)),
                tuple(budget for budget in self.budgets if budget.is_for(effect)),
                any(names_effect(pattern.lower(), effect.lower()) for pattern in distrusted),
                by_parts and is_shell(effect),
                _grant_sieve(grants),
                _denial_sieve(denials),
            )
            if len(self._index) < _MAX_INDEXED:
                self._index[effect] = rules
        return rules

    def _denials_of(self, effect: str) -> tuple[Deny, ...]:
        found = []
        for each in self.deny:
            if isinstance(each, Deny) and each.is_for(effect):
                found.append(each)
            elif isinstance(each, str) and names_effect(each.lower(), effect.lower()):
                found.append(_EVERY_CALL)
        return tuple(found)

    @property
    def uses_store(self) -> bool:
        """Whether the rules keep totals, which need a `RuleStore`."""
        return bool(self.budgets)

    def distrusts(self, effects: Iterable[str]) -> bool:
        """Whether the result of a call with these effects counts as untrusted text."""
        return any(self._rules_for(effect).distrusted for effect in effects)

    def tool(self, name: str) -> ToolTerms | None:
        """The entry of `tools` with this name, else that of the longest glob that matches, else None."""
        return look_up(self.tools, name)

    def matrix(
        self, runner_id: str, declared: RunnerCapabilityMatrix | None = None
    ) -> RunnerCapabilityMatrix:
        """The matrix that governs a runner: this policy's own, else `declared`, else `matrix_for`."""
        for matrix in self.matrices:
            if matrix.runner.id == runner_id:
                return matrix
        return declared or matrix_for(runner_id)

    def decide(
        self, action: Action, matrix: RunnerCapabilityMatrix, spent: Set[str] = frozenset()
    ) -> Decision:
        """Decide each effect; the strictest decides the call. `spent` holds the ids of used-up grants.

        This changes nothing and never raises: an error becomes a denial. Besides its arguments, it reads only
        the clock and, for path targets, symbolic links.
        """
        if not action.effects:
            if action.requires_approval:
                return Decision("ask", ALWAYS_ASKS)
            return _UNDECLARED if self.strict else _NO_EFFECTS
        try:
            return Deliberation(self, action, matrix, spent).decide()
        except Exception as error:
            return denial_for(error)

    def reviews_for(self, action: Action) -> tuple[Reviewers, ...]:
        """Who must approve the call if it asks: what the review of each of its effects demands."""
        if not self.reviews:
            return ()
        arguments = Arguments(action.args, action.prompts, action.effects)
        writes = self._rules_for(WRITE).reviews and _redirections(action)
        effects = (*action.effects, WRITE) if writes else action.effects
        found: list[Reviewers] = []
        for effect in effects:
            reviewers = choose(self._rules_for(effect).reviews, arguments)
            if reviewers is not None and reviewers not in found:
                found.append(reviewers)
        return tuple(found)

    def charges(self, action: Action) -> tuple[BudgetCharge, ...] | Decision:
        """What the call would add to each account, or a denial if that cannot be worked out."""
        if not self.budgets:
            return ()
        arguments, now = Arguments(action.args), action.now or datetime.now(UTC)
        try:
            due: dict[str, list[BudgetCharge]] = {}
            writes = _redirections(action) if self._rules_for(WRITE).budgets else None
            for call in (action, writes) if writes else (action,):
                for effect in call.effects:
                    for budget in self._rules_for(effect).budgets:
                        if budget.id not in due:
                            due[budget.id] = budget._charges(call, arguments, now)
            return tuple(chain.from_iterable(due.values()))
        except Unchargeable as error:
            return Decision("deny", str(error))
        except Exception as error:
            return denial_for(error)

    def check_tools(self, tools: Iterable[tuple[str, tuple[str, ...], Mapping[str, Any]]]) -> None:
        """Raise `UserError` for a rule that cannot work with these tools' names, effects and JSON Schemas."""
        conditional = (*self.grants, *self.deny, *self.reviews)
        rules = [rule for rule in conditional if not isinstance(rule, str) and rule.when]
        if rules or self.budgets:
            from turnbuckle.policy._schemas import check_rules

            check_rules([*rules, *self.budgets], tools)

    def to_dict(self) -> dict[str, Any]:
        """The policy as JSON that `from_dict` reads. The receipt key is left out."""
        matrices = [matrix.to_dict() for matrix in self.matrices]
        for matrix in matrices:
            matrix["runner"]["metadata"] = redact(matrix["runner"]["metadata"])
        optional = {
            "reviews": [review.to_dict() for review in self.reviews],
            "budgets": [budget.to_dict() for budget in self.budgets],
            "untrusted": self.untrusted != "allow" and self.untrusted,
            "mode": self.mode != "enforce" and self.mode,
            "distrust": list(self.distrust),
            "tools": {name: terms.to_dict() for name, terms in self.tools.items()},
        }
        return {
            "grants": [grant.to_dict() for grant in self.grants],
            "deny": [each if isinstance(each, str) else each.to_dict() for each in self.deny],
            "strict": self.strict,
            "approval_ttl": self.approval_ttl,
            "matrices": matrices,
            **{name: value for name, value in optional.items() if value},
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Read what `to_dict` gives. Raises `UserError` for an unknown key or a bad value."""
        if isinstance(data, Mapping) and "receipt_key" in data:
            with _check.inside("receipt_key"):
                raise UserError(f"A spec is no place for the receipt key. Set {KEY_VARIABLE} instead.")
        terms = _check.keys(
            "The policy", data, [key.name for key in fields(cls) if key.name != "receipt_key"]
        )
        if isinstance(terms.get("deny"), str):
            terms["deny"] = [terms["deny"]]
        for name, read in _READERS.items():
            if name in terms:
                terms[name] = _read_each(name, terms[name] if name == "deny" else terms[name] or (), read)
        if isinstance(tools := terms.get("tools"), Mapping):
            terms["tools"] = {name: _read_tool(name, entry) for name, entry in tools.items()}
        return cls(**terms)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file: JSON if its name ends in `.json`, else YAML. Its paths start at its own folder.

        Raises `SpecError`, which names the line of the mistake.
        """
        from turnbuckle.policy._file import read_policy

        return read_policy(cls, path)


def _grant_sieve(grants: tuple[Grant, ...]) -> GrantSieve | None:
    if len(grants) <= _FEW_RULES:
        return None
    from turnbuckle.policy._sieve import GrantSieve

    return GrantSieve(grants)


def _denial_sieve(denials: tuple[Deny, ...]) -> DenialSieve | None:
    if len(denials) <= _FEW_RULES:
        return None
    from turnbuckle.policy._sieve import DenialSieve

    return DenialSieve(denials)


def _redirections(action: Action) -> Action | None:
    """The call as a `file.write` of the files that its commands redirect to, if there are any."""
    if not any(map(is_shell, action.effects)):
        return None
    from turnbuckle.policy._commands import files_written, writing

    files = files_written(action)
    return writing(action, files) if files else None


def _read_tool(name: str, entry: Any) -> ToolTerms:
    with _check.entry("tools", name):
        return ToolTerms.from_dict(entry)


def _read_denial(entry: Any) -> Any:
    return Deny.from_dict(entry) if isinstance(entry, Mapping) else entry


_READERS: dict[str, Callable[[Any], Any]] = {
    "grants": Grant.from_dict,
    "deny": _read_denial,
    "reviews": Review.from_dict,
    "budgets": Budget.from_dict,
    "matrices": RunnerCapabilityMatrix.from_dict,
}


def _read_each(name: str, entries: object, read: Callable[[Any], Any]) -> list[Any]:
    with _check.inside(name):
        listed = _check.items(name, entries)
    rules = []
    for index, entry in enumerate(listed):
        with _check.entry(name, index):
            rules.append(read(entry))
    return rules


def _distinct(name: str, rules: object, kind: type[_Identified]) -> tuple[_Identified, ...]:
    """A store keeps counts and totals by id, so two different rules cannot share one."""
    by_id: dict[str, _Identified] = {}
    for index, rule in enumerate(_check.items(name, rules)):
        if by_id.setdefault(_check.instance(f"Each of {name}", rule, kind).id, rule) != rule:
            with _check.inside(name, index):
                raise UserError(f"Two {name} have the id {rule.id!r}. Drop one, or give it another `id`.")
    return tuple(by_id.values())


def _seconds(ttl: object) -> float:
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise UserError(f"approval_ttl must be a timedelta or seconds, more than zero, not {ttl!r:.80}.")
    return float(seconds)
