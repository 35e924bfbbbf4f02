"""Who may answer a question, and when enough people have approved it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime

from turnbuckle.exceptions import UserError
from turnbuckle.gate._state import LedgerState
from turnbuckle.policy._review import describe
from turnbuckle.turn.pending import Answer, PendingCall, ToolApproved, ToolDenied
from turnbuckle.turn.people import Principal, Reviewers


def check_tenant(state: LedgerState, principal: Principal | None) -> None:
    """Refuse a principal of another tenant. With no principal, the caller acts as the store's operator."""
    if principal is not None and state.turn is not None and principal.tenant != state.tenant:
        raise UserError(
            f"This session belongs to another tenant than that of {principal.id!r}. "
            "Use a session that was started by a principal of the same tenant."
        )


def check_answerer(question: PendingCall, answer: Answer) -> None:
    """Raise `UserError` unless the question's reviews let this person give this answer."""
    who = answer.principal
    if not question.reviews or (who is None and isinstance(answer, ToolDenied)):
        return
    if who is None:
        problem = "The answer names no principal. Give it one, as in ToolApproved(principal=Principal(...))."
    elif who.is_same_person(question.requester):
        problem = f"{who.id!r} asked for this call, and so may not answer it."
    elif not any(_has_role(who, review) for review in question.reviews):
        problem = f"{who.id!r} has no such role."
    else:
        return
    raise UserError(f"{question.tool_name} is under review. {describe_all(question.reviews)} {problem}")


def describe_all(reviews: Iterable[Reviewers]) -> str:
    return " ".join(map(describe, reviews))


def standing(approvals: Iterable[ToolApproved], now: datetime) -> list[ToolApproved]:
    """The approvals that have not expired."""
    return [each for each in approvals if each.expires_at is None or each.expires_at > now]


def qualifies(who: Principal | None, review: Reviewers, requester: Principal | None) -> bool:
    return who is not None and not who.is_same_person(requester) and _has_role(who, review)


def satisfied(
    reviews: Iterable[Reviewers], approvals: Sequence[ToolApproved], requester: Principal | None
) -> bool:
    """Whether each review has its number of different people among these approvals."""
    return all(
        len({each.by for each in approvals if qualifies(each.principal, review, requester)})
        >= review.approvers
        for review in reviews
    )


def _has_role(who: Principal, review: Reviewers) -> bool:
    return not review.roles or any(role in review.roles for role in who.roles)
