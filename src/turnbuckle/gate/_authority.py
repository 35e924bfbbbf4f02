"""Combines every policy and matrix that applies to a call. The strictest verdict wins."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Set
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle.policy import Action, BudgetCharge, Decision, Policy, RunnerCapabilityMatrix
from turnbuckle.turn.people import Reviewers

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


class Authority(Record, frozen=True):
    """A session's own policy and matrices, together with those of the turn that delegated to it."""

    policy: Policy
    matrices: tuple[RunnerCapabilityMatrix, ...]
    session_ids: tuple[str, ...]
    """The session's id, then those of its ancestors, nearest first."""
    parent: Authority | None = None

    @property
    def policies(self) -> tuple[Policy, ...]:
        return (self.policy, *self.parent.policies) if self.parent else (self.policy,)

    def decide(self, action: Action, spent: Set[str] = frozenset()) -> Decision:
        try:
            decisions = [self.policy.decide(action, matrix, spent) for matrix in self.matrices]
        except Exception as error:
            return Decision("deny", f"The policy failed with {type(error).__name__}, so the call is denied.")
        if self.parent:
            decisions.append(self.parent.decide(action, spent))
        if len(decisions) == 1:
            return decisions[0]
        strictest = max(decisions, key=lambda decision: _STRICTNESS[decision.verdict])
        uses = {use.grant_id: use for decision in decisions for use in decision.spend}
        grants = dict.fromkeys(grant for decision in decisions for grant in decision.grants)
        return replace(strictest, spend=tuple(uses.values()), grants=tuple(grants))

    def charges(self, action: Action) -> tuple[BudgetCharge, ...] | Decision:
        """What the call would add to each budget, or a denial if that cannot be worked out."""
        own = self.policy.charges(action)
        if self.parent is None or isinstance(own, Decision):
            return own
        inherited = self.parent.charges(action)
        if isinstance(inherited, Decision):
            return inherited
        return (*own, *(charge for charge in inherited if charge not in own))

    def reviews_for(self, action: Action) -> tuple[Reviewers, ...]:
        own = self.policy.reviews_for(action)
        return tuple(dict.fromkeys((*own, *self.parent.reviews_for(action)))) if self.parent else own

    def distrusts(self, effects: Iterable[str]) -> bool:
        """Whether the result of a call with these effects is untrusted text."""
        return self.policy.distrusts(effects) or bool(self.parent and self.parent.distrusts(effects))

    @property
    def heeds_labels(self) -> bool:
        return self.policy.untrusted == "ask" or bool(self.parent and self.parent.heeds_labels)

    @property
    def observes(self) -> bool:
        """Whether any of the policies has `mode="observe"`."""
        return self.policy.mode == "observe" or bool(self.parent and self.parent.observes)

    def enforced(self) -> Authority | None:
        """Return the part of this authority that is enforced.

        A caller's policy still binds a delegate that only observes.
        """
        parent = self.parent and self.parent.enforced()
        return parent if self.policy.mode == "observe" else replace(self, parent=parent)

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
