"""Reviews: who may approve a call that asks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnbuckle.exceptions import UserError
from turnbuckle.policy import _check
from turnbuckle.policy._arguments import Arguments
from turnbuckle.policy._rule import Rule
from turnbuckle.policy._when import NO, PARTLY, UNREADABLE, YES, When, read_when
from turnbuckle.turn.people import Principal, Reviewers

MAX_APPROVERS = 100
_COUNTS = ("One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")


@dataclass(frozen=True, init=False)
class Review(Rule):
    """Says who may approve a call with `effect` that needs approval.

    The first review whose `when` fits applies.

    The call needs `approvers` different people of the session's tenant, each with one of `roles` if any are
    given. The requester never counts. A review does not itself require approval: a call that a grant covers
    still runs.
    """

    when: When | None
    roles: tuple[str, ...]
    approvers: int

    _noun = "A review"

    def __init__(
        self,
        effect: str,
        *,
        when: Mapping[str, Mapping[str, Any]] | None = None,
        roles: Iterable[str] = (),
        approvers: int = 1,
    ) -> None:
        with _check.inside("roles"):
            roles = tuple(dict.fromkeys(_check.texts("a review's roles", roles)))
            Principal("anyone", roles=roles)  # refuses a role that nobody could hold
            if joined := [role for role in roles if "," in role]:
                raise UserError(f"{joined[0]!r:.80} is one role with a comma in it. Write [{joined[0]:.80}].")
            if padded := [role for role in roles if role != role.strip()]:
                raise UserError(f"The role {padded[0]!r:.80} starts or ends with a space. Remove it.")
        if type(approvers) is not int or not 0 < approvers <= MAX_APPROVERS:
            with _check.inside("approvers"):
                raise UserError(
                    f"approvers is how many people must approve, from 1 to {MAX_APPROVERS}, "
                    f"not {approvers!r:.80}."
                )
        vars(self).update(
            effect=_check.effect("A review's effect", effect),
            when=read_when(when),
            roles=roles,
            approvers=approvers,
        )


def choose(reviews: Sequence[Review], arguments: Arguments) -> Reviewers | None:
    """Return who must approve, given one effect's reviews.

    If it is unclear which review fits, use the strictest.
    """
    candidates: list[Review] = []
    for review in reviews:
        fit = YES if review.when is None else review.when.fit(arguments, empty_list=PARTLY)
        if fit is UNREADABLE:
            candidates = list(reviews)
        elif fit is not NO:
            candidates.append(review)
        if fit in (YES, UNREADABLE):
            break
    if not candidates:
        return None
    # Among equally strict reviews the last applies, since tiers are listed in rising order.
    chosen = candidates[0] if len(candidates) == 1 else max(reversed(candidates), key=_strictness)
    return Reviewers(chosen.roles, chosen.approvers)


def _strictness(review: Review) -> tuple[int, float]:
    return review.approvers, -len(review.roles) if review.roles else -math.inf


def describe(reviewers: Reviewers) -> str:
    """Describe a review, as in "Two people with the role lead or finance must approve"."""
    count, roles = reviewers.approvers, reviewers.roles
    number = _COUNTS[count - 1] if count <= len(_COUNTS) else str(count)
    people = f"{number} {'person' if count == 1 else 'people'}"
    if not roles:
        return f"{people} other than the requester must approve."
    listed = " or ".join(filter(None, [", ".join(roles[:-1]), roles[-1]]))
    return f"{people} with the role {listed} must approve."
