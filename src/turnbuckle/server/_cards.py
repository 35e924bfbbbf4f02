"""Builds cards. A card shows an approver everything relevant to one call, and later its outcome."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import Literal, TypeAlias

from msgspec import Struct

from turnbuckle.exceptions import UserError
from turnbuckle.gate._reviews import check_answerer
from turnbuckle.policy import Action, Budget, BudgetCharge, Decision
from turnbuckle.server._callers import Caller
from turnbuckle.server._reader import Reader
from turnbuckle.server._replies import Refused
from turnbuckle.server._service import Service
from turnbuckle.store import Account, ListedCall, RuleStore
from turnbuckle.turn.journal import Answered
from turnbuckle.turn.pending import PendingCall, ToolApproved, ToolDenied, ToolOutcome
from turnbuckle.turn.people import Principal
from turnbuckle.turn.receipt import Receipt

CallStatus: TypeAlias = Literal[
    "waiting",
    "expired",
    "answered",
    "running",
    "passed",
    "failed",
    "denied",
    "in_doubt",
    "asked_again",
    "withdrawn",
]


class BudgetUse(Struct, kw_only=True):
    """One account of a budget, as it stands now. `amount` is what a call would add to it."""

    id: str
    effect: str
    sum: str | None
    per: str
    over: str
    tenant: str
    scope: str
    period: str
    limit: Decimal
    spent: Decimal
    left: Decimal
    amount: Decimal | None = None


class Card(Struct, kw_only=True):
    """A question. `call` has the requester, the rule (`reason`, `reviews`), votes, repeats and labels."""

    session_id: str
    question_id: str
    title: str | None
    agent: str | None
    owner: str | None
    tenant: str | None
    standalone: bool
    call: PendingCall | None
    """None if the stored row is damaged."""
    damage: str | None = None
    status: CallStatus = "waiting"
    """An "answered" call has not been acted on yet. A "withdrawn" one ended unanswered or never ran."""
    budgets: list[BudgetUse] = []
    """The budgets that the call would use. Only staff see them, and only while the call waits."""
    cannot_answer: str | None = None
    """Why this caller's answer would be refused."""
    answered: Answered | None = None
    receipt: Receipt | None = None
    """The receipt of the attempt that the answer led to."""
    next_question_id: str | None = None
    """Set if the call has asked again, as after an edit or a crash."""


class Cards(Struct):
    calls: list[Card]
    more: bool
    cursor: str | None
    total: int


def budget_use(budget: Budget, account: Account, spent: Decimal, amount: Decimal | None = None) -> BudgetUse:
    return BudgetUse(
        id=budget.id,
        effect=budget.effect,
        sum=budget.sum,
        per=budget.per,
        over=budget.over,
        tenant=account.tenant,
        scope=account.scope,
        period=account.period,
        limit=budget.limit,
        spent=spent,
        left=budget.left_after(spent),
        amount=amount,
    )


async def cards_of(service: Service, caller: Caller, rows: Sequence[ListedCall]) -> list[Card]:
    cards = [
        Card(
            session_id=row.session.id,
            question_id=row.question_id,
            title=row.session.title,
            agent=row.session.agent,
            owner=row.session.owner,
            tenant=row.session.tenant,
            standalone=row.session.standalone,
            call=row.call,
            damage=row.damage,
        )
        for row in rows
    ]
    await _advise(service, caller, cards)
    return cards


async def card_of(service: Service, caller: Caller, session_id: str, question_id: str) -> Card:
    reader = await service.read(caller, session_id)
    await service.notice_crash(reader)
    if (call := reader.state.questions.get(question_id)) is None:
        raise Refused(404, "no_call", f"This session has no call {question_id!r}.")
    asker = (call.path and await _delegate_that_asked(service, session_id, question_id)) or reader
    owner = reader.state.owner
    card = Card(
        session_id=session_id,
        question_id=question_id,
        title=reader.title,
        agent=reader.state.agent,
        owner=owner.id if owner else None,
        tenant=reader.state.tenant,
        standalone=reader.standalone,
        call=call,
        answered=reader.answered.get(question_id) or asker.answered.get(question_id),
        receipt=asker.sequels.receipts.get(question_id),
        next_question_id=asker.sequels.next_questions.get(question_id),
    )
    card.status = _status(card, call, asker)
    if card.status == "waiting":
        await _advise(service, caller, [card])
    return card


async def _delegate_that_asked(service: Service, parent_id: str, question_id: str) -> Reader | None:
    for info in await service.store.sessions(parent_id=parent_id):
        reader = await service.readers.read(info.id)
        if question := reader.state.questions.get(question_id):
            return await _delegate_that_asked(service, info.id, question_id) if question.path else reader
    return None


def _status(card: Card, call: PendingCall, asker: Reader) -> CallStatus:
    answer, state = card.answered and card.answered.answer, asker.state.calls.get(call.tool_call_id)
    if card.next_question_id:
        asks_outcome = asker.state.questions[card.next_question_id].kind == "outcome_unknown"
        return "in_doubt" if asks_outcome else "asked_again"
    if isinstance(answer, ToolDenied):
        return "denied"
    if isinstance(answer, ToolOutcome):
        return "failed" if answer.failed else "passed"
    if state and state.phase == "running" and answer:
        return "running"
    if receipt := card.receipt:
        if receipt.in_doubt or receipt.status == "unknown":
            return "in_doubt"
        if receipt.status != "denied":
            return receipt.status
        return "withdrawn" if receipt.cancelled else "expired" if call.expired else "denied"
    if not (state and any(question.id == call.id for question in state.live_questions)):
        return "withdrawn"
    return "expired" if call.expired else "answered" if answer else "waiting"


async def _advise(service: Service, caller: Caller, cards: Sequence[Card]) -> None:
    """Fill in the fields that depend on the caller and the time. All the budgets take one store read."""
    costs: list[tuple[Card, BudgetCharge]] = []
    for card in cards:
        if call := card.call:
            card.status = "expired" if call.expired else "waiting"
            card.cannot_answer = _why_not(caller, card, call)
            costs += ((card, cost) for cost in _costs(service, card, call) if caller.sees != "own")
    if costs and isinstance(service.store, RuleStore):
        totals = await service.store.totals(list({cost.charge.account for _, cost in costs}))
        for card, cost in costs:
            account = cost.charge.account
            card.budgets.append(budget_use(cost.budget, account, totals[account], cost.charge.amount))


def _why_not(caller: Caller, card: Card, call: PendingCall) -> str | None:
    if "approve" not in caller.scopes:
        return f"{caller.name!r} lacks the scope 'approve'."
    owner = Principal(card.owner, tenant=card.tenant) if card.owner else None
    try:
        check_answerer(call, ToolApproved(principal=caller.acting_for(owner)))
    except UserError as error:
        return str(error)
    return None


def _costs(service: Service, card: Card, call: PendingCall) -> Sequence[BudgetCharge]:
    policy = service.policy_of(card.agent, standalone=card.standalone)
    if policy is None or call.kind not in ("approval", "outcome_unknown"):
        return ()
    action = Action(
        tool_name=call.tool_name,
        effects=call.effects,
        targets=call.targets,
        args=call.args,
        principal=call.requester,
        session_ids=(card.session_id,),
    )
    return () if isinstance(costs := policy.charges(action), Decision) else costs
