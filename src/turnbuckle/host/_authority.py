"""Everything that has a say in a turn's effects. The strictest verdict wins."""

from __future__ import annotations

import dataclasses
from collections.abc import Set
from datetime import UTC, datetime
from typing import Any

from turnbuckle._record import Record
from turnbuckle.policy import Action, Decision, Policy, RunnerCapabilityMatrix

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


class Authority(Record, frozen=True):
    """A turn's own policy under each matrix that binds it, and those of the turn that handed off to it."""

    policy: Policy
    matrices: tuple[RunnerCapabilityMatrix, ...]
    session_ids: tuple[str, ...]
    parent: Authority | None = None

    def decide(self, action: Action, spent: Set[str] = frozenset()) -> Decision:
        try:
            decisions = [self.policy.decide(action, matrix, spent) for matrix in self.matrices]
        except Exception as error:
            return denial(f"The policy failed with {type(error).__name__}, so the call is denied.")
        if self.parent:
            decisions.append(self.parent.decide(action, spent))
        if len(decisions) == 1:
            return decisions[0]
        strictest = max(decisions, key=lambda decision: _STRICTNESS[decision.verdict])
        uses = {use.grant_id: use for decision in decisions for use in decision.spend}
        return Decision(
            verdict=strictest.verdict,
            reason=strictest.reason,
            allowed_by=strictest.allowed_by,
            spend=tuple(uses.values()),
        )

    def to_dict(self) -> dict[str, Any]:
        """The policy as JSON, with these matrices, and without the grants that can no longer apply."""
        now = datetime.now(UTC)
        grants = tuple(
            grant
            for grant in self.policy.grants
            if grant.session_id in (None, *self.session_ids)
            and not (grant.expires_at and grant.expires_at <= now)
        )
        return dataclasses.replace(self.policy, grants=grants, matrices=self.matrices).to_dict()


def denial(reason: str) -> Decision:
    return Decision(verdict="deny", reason=reason, allowed_by=None, spend=())
