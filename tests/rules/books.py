"""What docs/rules.md says must happen to a payment, worked out with no code of Turnbuckle's."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

SMALL, MEDIUM = 50, 200
NAMED_ORDER = "A-1"
"""The one order that users name in their prompts."""


class Person(NamedTuple):
    id: str
    tenant: str
    roles: tuple[str, ...] = ()


class Limit(NamedTuple):
    most: int
    sums: bool
    per: str
    daily: bool
    over: str


class Terms(NamedTuple):
    small_grant: str | None
    """Small amounts run alone "always", only "before" untrusted text, or never."""
    named_grant: bool
    only_euros: bool
    reviews: bool
    limit: Limit | None
    once: bool
    distrustful: bool
    observing: bool


class Payment(NamedTuple):
    session: str
    by: Person
    order: str
    amount: int
    currency: str


@dataclass
class Question:
    payment: Payment
    warnings: set
    votes: set = field(default_factory=set)


class Books:
    def __init__(self, terms):
        self.terms = terms
        self.day = 0
        self.totals = Counter()
        self.labelled = set()
        self.holders = {}
        self.doubts = defaultdict(set)
        self.grants = []
        """The tenant, session (or None for all), order and day of each "always allow"."""
        self.questions = {}
        self._attempts = itertools.count()

    def verdict(self, payment):
        """For a call that nobody has answered."""
        if self._is_denied(payment):
            return "deny"
        return "allow" if self._is_granted(payment) and not self._warnings(payment) else "ask"

    def ask(self, payment, votes=()):
        self.questions[payment.session] = Question(payment, self._warnings(payment), set(votes))

    def may_answer(self, payment, who, *, denies):
        if who is None:
            return denies or not self.terms.reviews
        return who.tenant == payment.by.tenant and (not self.terms.reviews or self._qualifies(payment, who))

    def approve(self, session, who, *, amount=None, always=None):
        """Take an approval. Gives what happens to the call, which may now have another amount."""
        question = self.questions[session]
        payment, votes = question.payment, question.votes | {who}
        if amount is not None:
            payment, votes = payment._replace(amount=amount), {who}
        elif not self._are_enough(payment, votes):
            question.votes = votes
            return "ask", payment
        if always:
            self.grants.append(
                (payment.by.tenant, session if always == "session" else None, payment.order, self.day)
            )
        del self.questions[session]
        if self._is_denied(payment):
            return "deny", payment
        if not self._warnings(payment) <= question.warnings:
            self.ask(payment)
        elif not self._are_enough(payment, votes):
            self.ask(payment, (each for each in votes if self._qualifies(payment, each)))
        else:
            return "allow", payment
        return "ask", payment

    def ran(self, payment, ending):
        if ending == "declined":
            return
        if self.terms.limit and self._cost(payment) >= 0:
            self.totals[self._account(payment)] += self._cost(payment)
        attempt = next(self._attempts)
        if self.terms.once:
            self.holders[payment.by.tenant, payment.order] = attempt
        if ending == "paid":
            self.doubts[payment.session, payment.order].clear()
        else:
            self.doubts[payment.session, payment.order].add(attempt)

    def _is_denied(self, payment):
        limit = self.terms.limit
        if limit and (self._cost(payment) < 0 or (limit.over == "deny" and self._is_over(payment))):
            return True
        return self.terms.only_euros and payment.currency != "EUR"

    def _is_granted(self, payment):
        terms = self.terms
        wary = terms.distrustful and payment.session in self.labelled
        if 0 <= payment.amount <= SMALL and terms.small_grant in (
            ["always"] if wary else ["always", "before"]
        ):
            return True
        if terms.named_grant and payment.order == NAMED_ORDER:
            return True
        return not (wary or terms.reviews) and any(
            (tenant, order) == (payment.by.tenant, payment.order)
            and session in (None, payment.session)
            and self.day < day + 30
            for tenant, session, order, day in self.grants
        )

    def _warnings(self, payment):
        """All that an approver must have been told for their approval to count."""
        found = set(self.doubts[payment.session, payment.order])
        if (payment.by.tenant, payment.order) in self.holders:
            found.add(self.holders[payment.by.tenant, payment.order])
        return found | {"over"} if self.terms.limit and self._is_over(payment) else found

    def _qualifies(self, payment, who):
        roles = {"lead"} if payment.amount <= MEDIUM else {"lead", "finance"}
        return who.id != payment.by.id and bool(roles & set(who.roles))

    def _are_enough(self, payment, votes):
        needed = 1 if payment.amount <= MEDIUM else 2
        return not self.terms.reviews or sum(self._qualifies(payment, who) for who in votes) >= needed

    def _cost(self, payment):
        return payment.amount if self.terms.limit.sums else 1

    def _is_over(self, payment):
        return self.totals[self._account(payment)] + self._cost(payment) > self.terms.limit.most

    def _account(self, payment):
        limit, tenant = self.terms.limit, payment.by.tenant
        whose = {
            "store": (),
            "tenant": (tenant,),
            "principal": (tenant, payment.by.id),
            "session": (tenant, payment.session),
            "target": (tenant, payment.order),
        }
        return whose[limit.per], self.day if limit.daily else None
