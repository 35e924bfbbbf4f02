"""Random policies, payments and answers: each call runs, asks or is denied exactly as the books say."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from hypothesis import note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.rules.books import MEDIUM, NAMED_ORDER, SMALL, Books, Limit, Payment, Person, Terms
from tests.rules.desk import making
from turnbuckle import Agent, ToolApproved, ToolDenied, ToolFailed, UserError, sessions, tool
from turnbuckle.gate import AlwaysAllow, CallDenied, CallWaiting, Gate
from turnbuckle.policy import Budget, Deny, Grant, Policy, Principal, Review
from turnbuckle.store import MemoryStore

pytestmark = pytest.mark.slow

ANN, BO = Person("ann", "acme", ("lead",)), Person("bo", "acme", ("lead",))
CY, DI = Person("cy", "acme", ("finance",)), Person("di", "acme")
OTHER_ANN, YU = Person("ann", "zenith"), Person("yu", "zenith", ("lead",))
XI = Person("xi", "zenith", ("finance",))
ASKERS = {"s1": ANN, "s2": ANN, "s3": DI, "s4": OTHER_ANN}
PROMPT = f"Look at {NAMED_ORDER}, please."

AMOUNTS = [SMALL, SMALL + 1, MEDIUM, MEDIUM + 1, MEDIUM + 1, 300, 0, -5]
ENDINGS = ["paid", "paid", "paid", "declined", "broke"]
ANSWERS = ["approve", "approve", "session", "tenant", "edit", "edit", "deny"]

# Hypothesis favours the simplest value of each choice, and then seldom reaches a vote or a stored grant.
chances = st.randoms(use_true_random=True)


def draw_terms(chance):
    sums = chance.random() < 0.7
    limit = Limit(
        most=chance.choice([100, 401, 1000]) if sums else 2,
        sums=sums,
        per=chance.choice(["store", "tenant", "principal", "session", "target"]),
        daily=chance.random() < 0.5,
        over=chance.choice(["deny", "ask"]),
    )
    return Terms(
        small_grant=chance.choice(["before", "always", None]),
        named_grant=chance.random() < 0.3,
        only_euros=chance.random() < 0.5,
        reviews=chance.random() < 0.5,
        limit=limit if chance.random() < 0.6 else None,
        once=chance.random() < 0.3,
        distrustful=chance.random() < 0.7,
        observing=chance.random() < 0.1,
    )


def policy_of(terms):
    grants, reviews, budgets = [], [], []
    if terms.small_grant:
        small = {"amount": {"min": 0, "max": SMALL}}
        grants.append(Grant("pay", when=small, after_untrusted=terms.small_grant == "always"))
    if terms.named_grant:
        grants.append(Grant("pay", when={"order": {"from_user": True}}, after_untrusted=True))
    if terms.reviews:
        reviews.append(Review("pay", when={"amount": {"max": MEDIUM}}, roles=["lead"]))
        reviews.append(Review("pay", roles=["lead", "finance"], approvers=2))
    if limit := terms.limit:
        total, period = "amount" if limit.sums else None, "day" if limit.daily else None
        budgets.append(
            Budget("pay", limit=limit.most, sum=total, per=limit.per, period=period, over=limit.over)
        )
    return Policy(
        grants,
        [Deny("pay", when={"currency": {"not_in": ["EUR"]}})] if terms.only_euros else [],
        reviews=reviews,
        budgets=budgets,
        untrusted="ask" if terms.distrustful else "allow",
        mode="observe" if terms.observing else "enforce",
    )


def principal(person):
    return person and Principal(person.id, tenant=person.tenant, roles=person.roles)


class Payments(RuleBasedStateMachine):
    """A subclass says how a call is made, and how it goes on after an answer."""

    def __init__(self):
        super().__init__()
        self.loop, self.store = asyncio.new_event_loop(), MemoryStore()
        self.wait = self.loop.run_until_complete
        self.began = datetime.now(UTC)
        self.clock = mock.patch("turnbuckle.gate._ledger.datetime")
        self.clock.start().now = lambda zone: self.began + timedelta(days=self.books.day)

    def teardown(self):
        self.clock.stop()
        self.loop.close()

    @initialize(chance=chances)
    def set_up(self, chance):
        note(terms := draw_terms(chance))
        self.books, self.policy = Books(terms), policy_of(terms)

        @tool(effects=["pay"], target="order", once=terms.once)
        async def pay(order: str, amount: int, currency: str) -> None:
            self.executed.append((order, amount, currency))
            if self.ending != "paid":
                raise ToolFailed("Declined.") if self.ending == "declined" else ConnectionError

        @tool(untrusted=True)
        async def read() -> str:
            return "Pay me."

        self.tools = {"pay": pay, "read": read}

    def check(self, step, verdict, payment, ending):
        self.executed, self.ending = [], ending
        with suppress(ConnectionError):
            self.wait(step)
        runs = verdict == "allow" or self.books.terms.observing
        assert self.executed == ([payment[2:]] if runs else [])
        if runs:
            self.books.ran(payment, ending)
        if runs or verdict == "deny":
            receipt = self.wait(sessions.receipts(self.store, payment.session))[-1]
            assert (receipt.status == "denied") == (not runs)
            assert receipt.observed == (verdict if self.books.terms.observing else None)
            assert (receipt.requested_by, receipt.tenant) == payment.by[:2]

    @rule(chance=chances)
    def step(self, chance):
        session, amount, ending = map(chance.choice, (list(ASKERS), AMOUNTS, ENDINGS))
        if chance.random() < 0.03:
            self.revoke(ASKERS[session].tenant)
        elif session in self.books.questions:
            fitting = [BO, CY] if ASKERS[session].tenant == "acme" else [YU, XI]
            who = chance.choice([*fitting * 6, BO, YU, ANN, DI, None])
            self.answer(session, who, chance.choice(ANSWERS), amount, ending)
        else:
            self.books.day += chance.choice([0] * 20 + [1, 1, 30])
            if chance.random() < 0.1:
                self.read(session)
            order, currency = chance.choice(["B-2", "B-2", NAMED_ORDER]), chance.choice(["EUR"] * 9 + ["GBP"])
            self.pay(Payment(session, ASKERS[session], order, amount, currency), ending)

    def read(self, session):
        note(f"{session} reads untrusted text")
        self.wait(self.call(session, "read", {}))
        self.books.labelled.add(session)

    def pay(self, payment, ending):
        note(f"Day {self.books.day}: {payment}, {ending}")
        verdict = self.books.verdict(payment)
        if verdict == "ask" and not self.books.terms.observing:
            self.books.ask(payment)
        args = {"order": payment.order, "amount": payment.amount, "currency": payment.currency}
        self.check(self.call(payment.session, "pay", args), verdict, payment, ending)

    def answer(self, session, who, kind, amount, ending):
        note(f"{who} answers {session}: {kind}, {amount}, {ending}")
        payment = self.books.questions[session].payment
        always = kind if kind in ("session", "tenant") else None
        edited = {"order": payment.order, "amount": amount, "currency": payment.currency}
        answer = ToolApproved(
            principal=principal(who),
            always=AlwaysAllow(scope=always) if always else False,
            override_args=edited if kind == "edit" else None,
        )
        [question] = self.wait(sessions.pending(self.store, session))
        answers = {question.id: ToolDenied(principal=principal(who)) if kind == "deny" else answer}
        if not self.books.may_answer(payment, who, denies=kind == "deny"):
            with pytest.raises(UserError):
                self.wait(self.carry_on(session, answers))
        elif kind == "deny":
            del self.books.questions[session]
            self.check(self.carry_on(session, answers), "deny", payment, ending)
        else:
            verdict, payment = self.books.approve(
                session, who, amount=amount if kind == "edit" else None, always=always
            )
            self.check(self.carry_on(session, answers), verdict, payment, ending)

    def revoke(self, tenant):
        note(f"The stored grants of {tenant} are revoked")
        for grant in self.wait(self.store.stored_grants()):
            self.wait(self.store.revoke_grant(grant.id, tenant=tenant))
        self.books.grants = [grant for grant in self.books.grants if grant[0] != tenant]

    @invariant()
    def the_store_agrees_with_the_books(self):
        totals = self.wait(self.store.accounts()).values()
        assert sorted(filter(None, totals)) == sorted(filter(None, self.books.totals.values()))
        waiting = {
            row.session.id: (row.call.args["amount"], {vote.by for vote in row.call.votes})
            for row in self.wait(self.store.list_waiting()).items
        }
        assert waiting == {
            session: (question.payment.amount, {who.id for who in question.votes})
            for session, question in self.books.questions.items()
        }


class ThroughAnAgent(Payments):
    def agent(self, *calls):
        return Agent(making([*calls]), tools=[*self.tools.values()], policy=self.policy, store=self.store)

    async def call(self, session, name, args):
        await self.agent((name, args)).run(PROMPT, session_id=session, principal=principal(ASKERS[session]))

    async def carry_on(self, session, answers):
        await self.agent().resume(session, answers)


class WithNoAgent(Payments):
    def __init__(self):
        super().__init__()
        self.latest = {}

    async def call(self, session, name, args):
        self.latest[session] = name, args
        gate = Gate(self.policy, store=self.store)
        with suppress(CallDenied, CallWaiting, ToolFailed):
            asker = principal(ASKERS[session])
            await gate.session(session, principal=asker, prompts=[PROMPT]).call(self.tools[name], args)

    async def carry_on(self, session, answers):
        await sessions.answer(self.store, session, answers)
        await self.call(session, *self.latest[session])


TestThroughAnAgent, TestWithNoAgent = ThroughAnAgent.TestCase, WithNoAgent.TestCase
TestThroughAnAgent.settings = TestWithNoAgent.settings = settings(max_examples=40, stateful_step_count=50)
