"""Random policies, payments and answers: each call runs, asks or is denied exactly as the books say."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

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
ASKERS = {"s1": ANN, "s2": ANN, "s3": DI, "s4": OTHER_ANN}
PROMPT = f"Look at {NAMED_ORDER}, please."

pers = st.sampled_from(["store", "tenant", "principal", "session", "target"])
overs = st.sampled_from(["deny", "ask"])
terms = st.builds(
    Terms,
    small_grant=st.sampled_from(["before", "always", None]),
    named_grant=st.booleans(),
    only_euros=st.booleans(),
    reviews=st.booleans(),
    limit=st.one_of(
        st.builds(Limit, st.sampled_from([100, 401]), st.just(True), pers, st.booleans(), overs),
        st.builds(Limit, st.just(2), st.just(False), pers, st.booleans(), overs),
        st.none(),
    ),
    once=st.booleans(),
    distrustful=st.booleans(),
    observing=st.sampled_from([False] * 5 + [True]),
)
amounts = st.sampled_from([SMALL, SMALL + 1, MEDIUM, MEDIUM + 1, 0, -5])
endings = st.sampled_from(["paid", "paid", "paid", "declined", "broke"])
people = st.sampled_from([BO, CY, YU, ANN, DI, None])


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

    @initialize(terms=terms)
    def set_up(self, terms):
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

    def free_session(self, data):
        return data.draw(st.sampled_from([each for each in ASKERS if each not in self.books.questions]))

    @precondition(lambda self: len(self.books.questions) < len(ASKERS))
    @rule(
        data=st.data(),
        order=st.sampled_from(["B-2", NAMED_ORDER]),
        amount=amounts,
        currency=st.sampled_from(["EUR"] * 5 + ["GBP"]),
        ending=endings,
        reads_first=st.sampled_from([False] * 5 + [True]),
        days_later=st.sampled_from([0] * 10 + [1, 1, 30]),
    )
    def pay(self, data, order, amount, currency, ending, reads_first, days_later):
        session = self.free_session(data)
        self.books.day += days_later
        if reads_first:
            self.wait(self.call(session, "read", {}))
            self.books.labelled.add(session)
        payment = Payment(session, ASKERS[session], order, amount, currency)
        verdict = self.books.verdict(payment)
        if verdict == "ask" and not self.books.terms.observing:
            self.books.ask(payment)
        args = {"order": order, "amount": amount, "currency": currency}
        self.check(self.call(session, "pay", args), verdict, payment, ending)

    @precondition(lambda self: self.books.questions)
    @rule(
        data=st.data(),
        who=people,
        kind=st.sampled_from(["approve", "approve", "session", "tenant", "edit", "deny"]),
        amount=amounts,
        ending=endings,
    )
    def answer(self, data, who, kind, amount, ending):
        session = data.draw(st.sampled_from(sorted(self.books.questions)))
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

    @precondition(lambda self: len(self.books.grants) > 1)
    @rule(tenant=st.sampled_from(["acme", "zenith"]))
    def revoke(self, tenant):
        for grant in self.wait(self.store.stored_grants()):
            self.wait(self.store.revoke_grant(grant.id, tenant=tenant))
        self.books.grants = [grant for grant in self.books.grants if grant[0] != tenant]

    @invariant()
    def the_store_agrees_with_the_books(self):
        totals = self.wait(self.store.accounts()).values()
        assert sorted(filter(None, totals)) == sorted(filter(None, self.books.totals.values()))
        waiting = {
            session.id: (question.args["amount"], {vote.by for vote in question.votes})
            for session in self.wait(self.store.sessions())
            for question in self.wait(sessions.pending(self.store, session.id))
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
TestThroughAnAgent.settings = TestWithNoAgent.settings = settings(max_examples=60, stateful_step_count=30)
