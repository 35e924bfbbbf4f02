"""The decision: allow a call, ask about it, or deny it. The gate acts on it and counts the uses of grants."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import TYPE_CHECKING

from turnbuckle._effects import name_fault
from turnbuckle.policy._action import Action, Decision
from turnbuckle.policy._arguments import Arguments
from turnbuckle.policy._grant import Grant
from turnbuckle.policy._matrix import RunnerCapabilityMatrix
from turnbuckle.policy._redact import redact_text
from turnbuckle.turn.shared import GrantUse

if TYPE_CHECKING:
    from turnbuckle.policy._policy import Policy

ALWAYS_ASKS = "The tool requires approval for every call."
_MAX_NAMED = 3
"""The most grants that do not fit, or sources of untrusted text, that a reason lists."""


class Deliberation:
    """One call being decided under one policy and one matrix."""

    __slots__ = ("action", "arguments", "charged", "distrustful", "matrix", "policy", "spent")

    def __init__(
        self, policy: Policy, action: Action, matrix: RunnerCapabilityMatrix, spent: Set[str]
    ) -> None:
        self.policy = policy
        self.action = action
        self.matrix = matrix
        self.spent = spent
        self.arguments = Arguments(action.args, action.prompts, action.effects)
        self.distrustful = bool(action.labels) and policy.untrusted == "ask"
        self.charged: set[str] = set()
        """The limited grants that the call already pays for, which cost nothing to use again."""

    def decide(self) -> Decision:
        effects = self.action.effects
        if isinstance(effects, str):  # Its letters would be decided one by one.
            return Decision("deny", f"An action's effects must be a tuple, not the string {effects!r:.80}.")
        if len(effects) == 1:
            decision = self._decide_effect(effects[0])
        else:
            decision = strictest([self._decide_effect(effect) for effect in dict.fromkeys(effects)])
        if self.action.requires_approval and decision.verdict == "allow":
            return Decision("ask", ALWAYS_ASKS, None, decision.spend, decision.grants)
        return decision

    def _decide_effect(self, effect: str) -> Decision:
        if fault := name_fault(effect):  # A tool has been checked already, but an `Action` has not.
            return Decision("deny", fault)
        rules = self.policy._rules_for(effect)
        runner, entry = self.matrix.runner.id, self.matrix.entry(effect)
        for denial in rules.denial_sieve.candidates(self.arguments) if rules.denial_sieve else rules.denials:
            if objection := denial._objection(effect, self.arguments):
                return Decision("deny", objection)
        if entry and entry.support == "unsupported":
            return Decision("deny", f"The {runner} runner does not support {effect}.")
        if entry and not entry.grant_required:
            return Decision("allow", f"{effect} needs no grant on the {runner} runner.", f"matrix:{runner}")

        sieve = rules.grant_sieve
        grant = self._cheapest(
            sieve.candidates(self.action.targets, self.arguments) if sieve else rules.grants
        )
        brought = self.action.brings_grant and not self.policy.strict and not self.distrustful
        if brought and (grant is None or grant.max_uses):
            return Decision("allow", f"The tool's capability brings a grant for {effect}.", "capability")
        if grant:
            return self.allow(effect, grant)
        if rules.splits_commands:
            from turnbuckle.policy._commands import decide_commands

            if decision := decide_commands(self, effect, rules.grants):
                return decision
        return self.fall_back(effect, self._lack(effect, rules.grants))

    def fall_back(self, effect: str, lack: str) -> Decision:
        """Return the matrix's decision on an effect that nothing allows. `lack` says why nothing does."""
        runner, entry = self.matrix.runner.id, self.matrix.entry(effect)
        if entry and entry.support == "prompt-handoff":
            return Decision("ask", f"{lack}, and the {runner} runner hands it back for review.")
        if self.matrix.trust.default_grant_posture == "prompt-for-approval":
            return Decision("ask", f"{lack}, so it needs approval.")
        return Decision("deny", f"{lack}, and the {runner} runner denies what is not granted.")

    def _cheapest(self, grants: Sequence[Grant]) -> Grant | None:
        """Of the grants that fit, one with no limit, else one that is already paid for, else the first."""
        action, found = self.action, None
        for grant in grants:
            if (
                (grant.when is not None and not grant.when.holds(self.arguments))
                or (self.distrustful and not grant.after_untrusted)
                or grant.obstacle(action.targets, action.session_ids, now=action.now)
                or grant.id in self.spent
            ):
                continue
            if grant.max_uses is None:
                return grant
            if found is None or (grant.id in self.charged and found.id not in self.charged):
                found = grant
        return found

    def allow(self, effect: str, grant: Grant) -> Decision:
        spend: tuple[GrantUse, ...] = ()
        if grant.max_uses:
            self.charged.add(grant.id)
            spend = (GrantUse(grant.id, grant.max_uses),)
        return Decision(
            "allow", f"Grant {grant.id} allows {effect}.", f"grant:{grant.id}", spend, (grant.id,)
        )

    def _lack(self, effect: str, grants: tuple[Grant, ...]) -> str:
        """Return a sentence saying that no grant allows the effect, and why the first few do not."""
        lack = f"No grant allows {effect}"
        if self.distrustful:
            labels = list(dict.fromkeys(self.action.labels))
            sources = ", ".join(redact_text(label, limit=100) for label in labels[:_MAX_NAMED])
            more = f" and {len(labels) - _MAX_NAMED} more" if len(labels) > _MAX_NAMED else ""
            lack += f" after the session has read untrusted text from {sources}{more}"
        if obstacles := [obstacle for grant in grants[:_MAX_NAMED] if (obstacle := self._obstacle(grant))]:
            return f"{lack} ({'; '.join(obstacles)})"
        return lack

    def _obstacle(self, grant: Grant) -> str | None:
        action = self.action
        if obstacle := grant.obstacle(action.targets, action.session_ids, now=action.now):
            return f"grant {grant.id} {obstacle}"
        if grant.when is not None and (failed := grant.when.why_not(self.arguments)):
            return f"grant {grant.id}: {failed}"
        return f"grant {grant.id} is used up" if grant.id in self.spent else None


def strictest(decisions: list[Decision]) -> Decision:
    """One decision for a call that needs all of these."""
    for decision in decisions:
        if decision.verdict == "deny":
            return decision
    if questions := [decision.reason for decision in decisions if decision.verdict == "ask"]:
        return Decision("ask", " ".join(dict.fromkeys(questions)))
    return Decision(
        "allow",
        " ".join({decision.reason: None for decision in decisions}),
        ", ".join({decision.allowed_by: None for decision in decisions if decision.allowed_by}),
        tuple({use: None for decision in decisions for use in decision.spend}),
        tuple({grant: None for decision in decisions for grant in decision.grants}),
    )
