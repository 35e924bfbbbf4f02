"""The decision: allow a call, ask about it, or deny it. The host acts on it and counts the uses of grants."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

from turnbuckle._record import Record
from turnbuckle.exceptions import UserError
from turnbuckle.policy import _check
from turnbuckle.policy._builtin import matrix_for
from turnbuckle.policy._grant import Grant
from turnbuckle.policy._matrix import RunnerCapabilityMatrix
from turnbuckle.policy._redact import redact
from turnbuckle.turn.shared import GrantUse

KEY_VARIABLE = "TURNBUCKLE_RECEIPT_KEY"


class Action(Record, frozen=True, kw_only=True):
    """A call, with its final arguments, as the policy sees it."""

    tool_name: str
    effects: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    requires_approval: bool = False
    brings_grant: bool = False
    """The capability that owns the tool grants its effects, unless the policy is strict."""
    session_ids: tuple[str, ...] = ()
    """The session and its ancestors."""


class Decision(Record, frozen=True):
    verdict: Literal["allow", "ask", "deny"]
    reason: str
    """For the person who is asked, or the model that is denied. It never quotes the call's arguments."""
    allowed_by: str | None = None
    """Set when the verdict is "allow". Several authorities are joined by ", "."""
    spend: tuple[GrantUse, ...] = ()
    """The uses to charge if the call runs."""


_NO_EFFECTS = Decision("allow", "The tool declares no effects.", "no-effects")
_UNDECLARED = Decision("ask", "The tool declares no effects, and a strict policy asks about such tools.")
_ALWAYS_ASKS = "The tool requires approval for every call."


@dataclass(frozen=True, init=False)
class Policy:
    """What an agent's tools may do.

    `deny` takes effect names or globs, and beats every grant. `strict` asks about tools that declare no
    effects and drops the grants that capabilities bring. Each of `matrices` replaces the matrix of the
    runner with its id. `receipt_key` signs receipts; it defaults to `TURNBUCKLE_RECEIPT_KEY` as it is now.
    """

    grants: tuple[Grant, ...]
    deny: tuple[str, ...]
    strict: bool
    approval_ttl: float | None
    """In seconds."""
    matrices: tuple[RunnerCapabilityMatrix, ...] = field(hash=False)
    receipt_key: bytes | None = field(repr=False)

    def __init__(
        self,
        grants: Iterable[Grant] = (),
        deny: Iterable[str] = (),
        strict: bool = False,
        approval_ttl: float | timedelta | None = None,
        matrices: Iterable[RunnerCapabilityMatrix] = (),
        receipt_key: str | bytes | None = None,
    ) -> None:
        by_id: dict[str, Grant] = {}
        for grant in _check.items("grants", grants):
            if by_id.setdefault(_check.instance("Each of grants", grant, Grant).id, grant) != grant:
                raise UserError(f"Two grants have the id {grant.id!r}. Drop one, or give it another `id`.")
        by_runner: dict[str, RunnerCapabilityMatrix] = {}
        for matrix in _check.items("matrices", matrices):
            runner = _check.instance("Each of matrices", matrix, RunnerCapabilityMatrix).runner.id
            if by_runner.setdefault(runner, matrix) != matrix:
                raise UserError(f"Two matrices are for the runner {runner!r}. Keep one.")
        if receipt_key is None:
            receipt_key = os.environ.get(KEY_VARIABLE) or None
        vars(self).update(
            grants=tuple(by_id.values()),
            deny=tuple(_check.effect("Each of deny", name) for name in _check.texts("deny", deny)),
            strict=_check.instance("strict", strict, bool),
            approval_ttl=None if approval_ttl is None else _seconds(approval_ttl),
            matrices=tuple(by_runner.values()),
            receipt_key=_check.receipt_key(receipt_key),
        )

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

        This changes nothing and never raises: a fault is a denial. Beyond its arguments it reads the
        clock and, for path targets, links.
        """
        if not action.effects:
            if action.requires_approval:
                return Decision("ask", _ALWAYS_ASKS)
            return _UNDECLARED if self.strict else _NO_EFFECTS
        try:
            return self._decide_effects(action, matrix, spent)
        except Exception as error:
            return Decision("deny", f"The policy could not be applied ({type(error).__name__}).")

    def _decide_effects(self, action: Action, matrix: RunnerCapabilityMatrix, spent: Set[str]) -> Decision:
        decisions: list[Decision] = []
        for effect in dict.fromkeys(action.effects):
            charged = {use.grant_id for decision in decisions for use in decision.spend}
            decision = self._decide_effect(effect, action, matrix, spent, charged)
            if decision.verdict == "deny":
                return decision
            decisions.append(decision)
        if questions := [decision.reason for decision in decisions if decision.verdict == "ask"]:
            return Decision("ask", " ".join(questions))
        spend = tuple({use: None for decision in decisions for use in decision.spend})
        if action.requires_approval:
            return Decision("ask", _ALWAYS_ASKS, None, spend)
        allowed_by = ", ".join({decision.allowed_by: None for decision in decisions if decision.allowed_by})
        return Decision("allow", " ".join(decision.reason for decision in decisions), allowed_by, spend)

    def _decide_effect(
        self, effect: str, action: Action, matrix: RunnerCapabilityMatrix, spent: Set[str], charged: Set[str]
    ) -> Decision:
        runner, entry = matrix.runner.id, matrix.entry(effect)
        if any(fnmatchcase(effect.lower(), pattern.lower()) for pattern in self.deny):
            return Decision("deny", f"The policy denies {effect}.")
        if entry and entry.support == "unsupported":
            return Decision("deny", f"The {runner} runner does not support {effect}.")
        if entry and not entry.grant_required:
            return Decision("allow", f"{effect} needs no grant on the {runner} runner.", f"matrix:{runner}")

        grant, obstacles = self._find_grant(effect, action, spent, charged)
        if action.brings_grant and not self.strict and (grant is None or grant.max_uses):
            return Decision("allow", f"The tool's capability brings a grant for {effect}.", "capability")
        if grant:
            spend = (GrantUse(grant.id, grant.max_uses),) if grant.max_uses else ()
            return Decision("allow", f"Grant {grant.id} allows {effect}.", f"grant:{grant.id}", spend)

        lack = f"No grant allows {effect}" + (f" ({'; '.join(obstacles[:3])})" if obstacles else "")
        if entry and entry.support == "prompt-handoff":
            return Decision("ask", f"{lack}, and the {runner} runner hands it back for review.")
        if matrix.trust.default_grant_posture == "prompt-for-approval":
            return Decision("ask", f"{lack}, so it needs approval.")
        return Decision("deny", f"{lack}, and the {runner} runner denies what is not granted.")

    def _find_grant(
        self, effect: str, action: Action, spent: Set[str], charged: Set[str]
    ) -> tuple[Grant | None, list[str]]:
        """The cheapest grant that fits, and what is wrong with those that do not."""
        fitting, obstacles = [], []
        for grant in self.grants:
            if not fnmatchcase(effect, grant.effect):
                continue
            obstacle = grant.obstacle(action.targets, action.session_ids)
            if obstacle or grant.id in spent:
                obstacles.append(f"grant {grant.id} {obstacle or 'is used up'}")
            elif grant.max_uses is None:
                return grant, obstacles
            else:
                fitting.append(grant)
        return min(fitting, key=lambda grant: grant.id not in charged, default=None), obstacles

    def to_dict(self) -> dict[str, Any]:
        """The policy as JSON that `from_dict` reads. The receipt key is left out."""
        matrices = [matrix.to_dict() for matrix in self.matrices]
        for matrix in matrices:
            matrix["runner"]["metadata"] = redact(matrix["runner"]["metadata"])
        return {
            "grants": [grant.to_dict() for grant in self.grants],
            "deny": list(self.deny),
            "strict": self.strict,
            "approval_ttl": self.approval_ttl,
            "matrices": matrices,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Read the `policy:` of a spec. Raises `UserError` for an unknown key or a bad value."""
        if isinstance(data, Mapping) and "receipt_key" in data:
            raise UserError(f"A spec is no place for the receipt key. Set {KEY_VARIABLE} instead.")
        terms = _check.keys("The policy", data, ("grants", "deny", "strict", "approval_ttl", "matrices"))
        for name, read in (("grants", Grant.from_dict), ("matrices", RunnerCapabilityMatrix.from_dict)):
            entries, terms[name] = _check.items(name, terms.get(name) or ()), []
            for index, entry in enumerate(entries):
                try:
                    terms[name].append(read(entry))
                except UserError as error:
                    raise UserError(f"{name}[{index}]: {error}") from None
        return cls(**terms)


def _seconds(ttl: object) -> float:
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise UserError(f"approval_ttl must be a timedelta or seconds, more than zero, not {ttl!r:.80}.")
    return float(seconds)
