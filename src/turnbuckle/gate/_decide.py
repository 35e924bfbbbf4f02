"""The decision: whether an attempt runs, asks or is denied, and why.

`decide` is a pure function. The rules apply in this order:

1. A denial, or an effect that the runner does not support, denies the call.
2. A budget that the call would pass denies it, or makes it ask.
3. An approval of exactly this attempt lets it run, if its question warned of all that now applies.
4. An idempotent call that was cut short goes on, under the same key.
5. A call that would repeat an earlier attempt asks, whatever is granted.
6. The matrix, the policy's grants and stored grants let it run.
7. Anything else asks, under the reviews that fit it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle.gate import _doubt as doubt
from turnbuckle.gate._authority import Authority
from turnbuckle.gate._request import CallRequest
from turnbuckle.gate._reviews import describe_all, qualifies, satisfied, standing
from turnbuckle.gate._state import CallState
from turnbuckle.policy import Action, BudgetCharge, Decision
from turnbuckle.turn.journal import Intent
from turnbuckle.turn.pending import Answer, EarlierAttempt, PendingCall, ToolApproved
from turnbuckle.turn.people import Principal, Reviewers
from turnbuckle.turn.shared import Account, Charge, GrantUse, StoredGrant

NO_HISTORY = CallState()
_HOST_TOOL = Decision("allow", "It is one of the host's own tools.", "host")


class Circumstances(Record, frozen=True, kw_only=True):
    """Everything that affects a decision, besides the request and the rules.

    The defaults describe a new session.
    """

    now: datetime
    principal: Principal | None = None
    labels: tuple[str, ...] = ()
    prompts: Callable[[], Iterable[str]] | None = None
    doubts: Iterable[EarlierAttempt] = ()

    turn_id: str = ""
    history: CallState = field(default_factory=lambda: NO_HISTORY)
    attempts_before: int = 0
    """How many of the call's attempts were made before it last waited or crashed."""
    answers: Mapping[str, Answer] = {}
    override: tuple[str, str] | None = None
    """A question's id, and the digest of the arguments that its approver substituted."""

    spent: Set[str] = frozenset()
    """The ids of grants that have no use left."""
    totals: Mapping[Account, Decimal] = {}
    holders: Mapping[str, EarlierAttempt] = {}
    """For a `once` tool, the attempts that have acted on the call's targets."""
    stored_grants: Sequence[StoredGrant] = ()


class Ruling(Record, frozen=True):
    """A verdict, with what the gate must record when it acts on it."""

    verdict: Literal["allow", "ask", "deny"]
    reason: str
    allowed_by: str = ""
    grants: tuple[str, ...] = ()
    spend: tuple[GrantUse, ...] = ()
    charges: tuple[Charge, ...] = ()
    approval: str | None = None
    """The id of the question whose approval the attempt uses up."""
    repeated: tuple[EarlierAttempt, ...] = ()
    """The earlier attempts that this attempt repeats, with the closest match last."""
    continues: Intent | None = None
    """The interrupted attempt of an idempotent call that this attempt retries."""
    reviews: tuple[Reviewers, ...] = ()
    votes: tuple[ToolApproved, ...] = ()
    over_budget: tuple[str, ...] = ()
    grantable: bool = False
    """Whether the call asks only because it has no grant, so that a stored grant could let it run."""
    observed: Ruling | None = None
    """Under `mode="observe"`, the ruling that the rules would have enforced."""


def decide(request: CallRequest, authority: Authority, given: Circumstances) -> Ruling:
    """Rule on one attempt. This reads no store and no clock, and changes nothing."""
    ruling = _Deliberation(request, authority, given).rule()
    if not authority.observes:
        return ruling
    if enforced := authority.enforced():
        binding = _Deliberation(request, enforced, given).rule()
    elif ruling.verdict == "allow":
        binding = replace(ruling, charges=())
    else:
        binding = Ruling("allow", "The policy only observes.", "observe", repeated=ruling.repeated)
    # The call still runs, so it counts against the observed budgets too, but without their limits.
    counted = {charge.account: replace(charge, limit=None) for charge in ruling.charges}
    counted |= {charge.account: charge for charge in binding.charges}
    return replace(binding, charges=tuple(counted.values()), observed=ruling, grantable=ruling.grantable)


def action_for(request: CallRequest, authority: Authority, given: Circumstances) -> Action:
    return Action(
        tool_name=request.tool_name,
        effects=request.effects,
        targets=request.targets,
        requires_approval=request.requires_approval,
        brings_grant=request.brings_grant,
        session_ids=authority.session_ids,
        args=request.args if request.values is None else request.values,
        principal=given.principal,
        labels=given.labels,
        prompts=given.prompts,
        now=given.now,
        folder=request.folder,
    )


def repeated_attempts(request: CallRequest, given: Circumstances) -> tuple[EarlierAttempt, ...]:
    """Return the attempts that the request would repeat: `once` holders, its own, and those in doubt."""
    if not (given.doubts or given.holders or given.attempts_before):
        return ()
    history = given.history
    own = [
        doubt.earlier_attempt(given.turn_id, intent, doubt.ALREADY_RAN)
        for intent in history.intents[: given.attempts_before]
        if history.status_of(intent) == "passed"
    ]
    found = [*given.holders.values(), *doubt.repeated_by(request, [*own, *given.doubts])]
    return tuple({attempt.id: attempt for attempt in found}.values())


class _Deliberation:
    """Holds the inputs of one decision while its ruling is worked out. It changes none of them."""

    __slots__ = ("action", "authority", "given", "history", "request")

    def __init__(self, request: CallRequest, authority: Authority, given: Circumstances) -> None:
        self.request = request
        self.authority = authority
        self.given = given
        self.history = given.history
        self.action = action_for(request, authority, given)

    def rule(self) -> Ruling:
        request, given = self.request, self.given
        if request.brings_grant and not request.effects and not request.requires_approval:
            by_policy = _HOST_TOOL
        else:
            by_policy = self.authority.decide(self.action, given.spent)

        cut_short = self._cut_short_attempt() if request.idempotent else None
        already_charged = cut_short is not None and self.history.may_have_acted(cut_short)
        costs = () if already_charged else self.authority.charges(self.action)
        if isinstance(costs, Decision):
            return Ruling("deny", (by_policy if by_policy.verdict == "deny" else costs).reason)
        over = [cost for cost in costs if not cost.fits(self._total(cost))] if costs else []
        charges = _merged(costs, over) if costs else ()
        if by_policy.verdict == "deny":
            return Ruling("deny", by_policy.reason, charges=charges)
        if over and (refusals := [cost for cost in over if cost.budget.over == "deny"]):
            return Ruling("deny", self._explain(refusals), charges=charges)

        repeated = repeated_attempts(request, given)
        reviews = self.authority.reviews_for(self.action)
        allowed = Ruling(
            "allow",
            by_policy.reason,
            by_policy.allowed_by or "",
            by_policy.grants,
            by_policy.spend,
            charges,
            repeated=repeated,
            reviews=reviews,
        )
        if by_policy.verdict == "allow" and self.history is NO_HISTORY and not (repeated or over):
            return allowed

        over_budget = tuple(cost.budget.id for cost in over)
        votes: tuple[ToolApproved, ...] = ()
        for question, approvals in self._approvals():
            if not self._warned_of(question, repeated, over_budget):
                continue
            if satisfied(reviews, approvals, given.principal):
                by = ", ".join(f"approval:{each.by or 'unnamed'}" for each in approvals)
                return replace(allowed, reason="It was approved.", allowed_by=by, approval=question.id)
            votes = self._still_counting(approvals, reviews)
        if cut_short and not over:
            reason = "It was allowed before it was cut short, and is idempotent."
            by, grants = cut_short.allowed_by, cut_short.grants
            return Ruling("allow", reason, by, grants, (), charges, continues=cut_short, reviews=reviews)

        obstacle = self._reason_to_ask_again(repeated)
        if obstacle is None and not over:
            if by_policy.verdict == "allow":
                return allowed
            if not reviews and (grant := self._stored_grant()):
                reason = f"{grant.by or 'An approver'} chose to always allow it."
                return replace(allowed, reason=reason, allowed_by=f"grant:{grant.id}")
        reasons = [obstacle or (by_policy.reason if by_policy.verdict == "ask" else ""), self._explain(costs)]
        return Ruling(
            "ask",
            " ".join(filter(None, [*reasons, describe_all(reviews)])),
            charges=charges,
            repeated=repeated,
            reviews=reviews,
            votes=votes,
            over_budget=over_budget,
            grantable=not (obstacle or over or reviews),
        )

    def _total(self, cost: BudgetCharge) -> Decimal:
        return self.given.totals.get(cost.charge.account, Decimal(0))

    def _explain(self, costs: Iterable[BudgetCharge]) -> str:
        return " ".join(dict.fromkeys(cost.explain(self._total(cost)) for cost in costs))

    def _approvals(self) -> Iterable[tuple[PendingCall, list[ToolApproved]]]:
        """Yield each unused, unexpired approved question about exactly this attempt, with its approvals."""
        request, given = self.request, self.given
        used = {intent.approval for intent in self.history.intents}
        for question in self.history.own_questions:
            answer = given.answers.get(question.id)
            if not isinstance(answer, ToolApproved) or question.id in used:
                continue
            expired = question.expires_at is not None and question.expires_at <= given.now
            if expired or not standing([answer], given.now):
                continue
            if answer.override_args is None:
                if request.is_same_as(question):
                    yield question, standing([*question.votes, answer], given.now)
            elif given.override == (question.id, request.digest) and question.effects == request.effects:
                yield question, [answer]  # the earlier votes were for other arguments

    def _warned_of(
        self, question: PendingCall, repeated: Sequence[EarlierAttempt], over_budget: Sequence[str]
    ) -> bool:
        """Whether the approver was told of each attempt that this repeats and each budget it exceeds."""
        told = {*question.also_repeats, *([question.repeats.id] if question.repeats else [])}
        if question.kind == "outcome_unknown":
            told.update(doubt.attempt_id(self.given.turn_id, intent) for intent in self.history.intents)
        return all(each.id in told for each in repeated) and set(over_budget) <= set(question.over_budget)

    def _still_counting(
        self, approvals: Sequence[ToolApproved], reviews: Sequence[Reviewers]
    ) -> tuple[ToolApproved, ...]:
        """Return the approvals that did not satisfy the reviews, to carry over to a new question."""
        return tuple(
            replace(each, override_args=None)
            for each in approvals
            if any(qualifies(each.principal, review, self.given.principal) for review in reviews)
        )

    def _cut_short_attempt(self) -> Intent | None:
        """Return this call's last identical attempt, if an error, crash or waiting delegate cut it short."""
        history = self.history
        intent = next((each for each in reversed(history.intents) if self.request.is_same_as(each)), None)
        if intent is None or not intent.idempotent:
            return None
        if history.status_of(intent) == "deferred":
            return intent if any(question.path for question in history.questions) else None
        return (
            intent if history.left_in_doubt(intent) or intent.attempt <= self.given.attempts_before else None
        )

    def _reason_to_ask_again(self, repeated: Sequence[EarlierAttempt]) -> str | None:
        """Why what has already happened makes the call ask, whatever the policy says."""
        request, history, attempts_before = self.request, self.history, self.given.attempts_before
        earlier = {doubt.attempt_id(self.given.turn_id, each) for each in history.intents[:attempts_before]}
        if repeated and repeated[-1].id not in earlier:
            return doubt.repeat_warning(request, repeated[-1])
        before = [intent.digest for intent in history.ran if intent.attempt <= attempts_before]
        if request.digest in before:
            return "This call already ran with these arguments before the turn had to wait."
        if repeated or (before and request.effects and len(history.intents) == attempts_before):
            return "This call already ran with other arguments, and may have taken effect."
        asked = history.own_questions
        if any(map(request.is_same_as, asked)):
            if any(self._approvals()):
                return "It was approved, but a review or a budget now needs more than that approval."
            return "An approval is good for one attempt, and this one is used or has expired."
        return (
            "The arguments have changed since they were approved, or what they act on has." if asked else None
        )

    def _stored_grant(self) -> StoredGrant | None:
        request, given = self.request, self.given
        if given.labels and self.authority.heeds_labels:
            return None
        for grant in given.stored_grants:
            if grant.effects != request.effects or grant.expires_at <= given.now:
                continue
            if (
                set(request.targets) <= set(grant.targets)
                if request.targets
                else grant.digest == request.digest
            ):
                return grant
        return None


def _merged(costs: Sequence[BudgetCharge], over: Sequence[BudgetCharge]) -> tuple[Charge, ...]:
    """Return one charge for each account, with the lowest limit that the call stays within.

    Budgets can share an account, as when one asks above 1,000 and another denies above 5,000.
    """
    by_account = {cost.charge.account: replace(cost.charge, limit=None) for cost in costs}
    kept = (cost for cost in costs if cost not in over)
    for cost in sorted(kept, key=lambda cost: cost.budget.limit, reverse=True):
        by_account[cost.charge.account] = cost.charge
    return tuple(by_account.values())
