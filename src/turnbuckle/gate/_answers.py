"""Matching answers to the questions that a session asked. The first answer to a question stands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from turnbuckle._text import did_you_mean, new_id, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.gate._ledger import Ledger, now
from turnbuckle.gate._reviews import check_answerer, check_tenant, satisfied, standing
from turnbuckle.gate._state import LedgerState
from turnbuckle.turn.journal import Answered, Voted
from turnbuckle.turn.pending import (
    AlwaysAllow,
    Answer,
    Answers,
    DeferredToolResults,
    PendingCall,
    ToolApproved,
    ToolDenied,
    ToolOutcome,
)
from turnbuckle.turn.shared import RuleStore, StoredGrant

STORED_GRANT_LIFETIME = timedelta(days=30)

AnswerEntry: TypeAlias = Answered | Voted


def match_answers(
    state: LedgerState, answers: Answers | None, among: Sequence[PendingCall] | None = None
) -> list[AnswerEntry]:
    """Return the entries that record `answers`. If any answer is invalid, raise `UserError` and record none.

    An approval is recorded as a vote until the question's reviews have all the approvers that they need.
    """
    if not (pairs := list(answer_pairs(answers))):
        return []
    questions = _Questions(state.questions.values() if among is None else among)
    waiting = {question.id for question in state.pending}
    entries: list[AnswerEntry] = []
    taken: dict[str, Answer] = {}
    for key, answer in pairs:
        check_tenant(state, answer.principal)
        question = questions.find(key)
        if question is None:
            raise UserError(f"Nothing in this session waits on {key!r}. {did_you_mean(key, waiting)}")
        if earlier := taken.get(question.id) or state.answers.get(question.id):
            if contradicts(earlier, answer):
                raise UserError(f"{key!r} already has its answer, {type(earlier).__name__}, which stands.")
            continue
        if question.id not in waiting:
            raise UserError(f"{key!r} no longer waits: it expired, or its turn ended.")
        if isinstance(answer, ToolApproved) and question.kind in ("external", "handoff"):
            raise UserError(f"{key!r} waits for a result, not an approval. Answer with ToolOutcome(value).")
        check_answerer(question, answer)
        if isinstance(answer, ToolApproved) and not _is_final(question, answer):
            if all(vote.by != answer.by for vote in standing(question.votes, now())):
                entries.append(Voted(question.id, answer, now()))
                questions.by_id[question.id] = replace(question, votes=(*question.votes, answer))
        else:
            taken[question.id] = answer
            entries.append(Answered(question.id, answer, now()))
    return entries


def _is_final(question: PendingCall, approval: ToolApproved) -> bool:
    """Whether this approval ends the question.

    One with new arguments does, since the gate decides on them anew.
    """
    if approval.override_args is not None:
        return True
    return satisfied(question.reviews, [*standing(question.votes, now()), approval], question.requester)


class _Questions:
    """Finds a question by its own id or its call's.

    A `tool_call_id` names the first question about that call, never a later one: otherwise an
    approval that was sent twice would also say yes to repeating a call of unknown outcome.
    """

    def __init__(self, questions: Iterable[PendingCall]) -> None:
        self.by_id = {question.id: question for question in questions}
        self._by_call: dict[str, list[PendingCall]] = {}
        for question in self.by_id.values():
            self._by_call.setdefault(question.tool_call_id, []).append(question)

    def find(self, key: str) -> PendingCall | None:
        if key in self.by_id or key not in self._by_call:
            return self.by_id.get(key)
        about = self._by_call[key]
        callers = {(each.path, each.tool_name, each.digest) if each.path else () for each in about}
        if len(callers) > 1:
            raise UserError(f"Several agents made a call {key!r}. Answer by the pending call's id.")
        return self.by_id[about[0].id]


def find_question(state: LedgerState, key: str) -> PendingCall | None:
    """The question that an answer with this key is for."""
    return state.questions.get(key) or _Questions(state.questions.values()).find(key)


async def record_answers(ledger: Ledger, entries: Sequence[AnswerEntry]) -> None:
    """Commit the entries from `match_answers`, and store a grant for each "always allow" among them."""
    grants = [
        _stored_grant(ledger, ledger.state.questions[entry.question_id], entry.answer)
        for entry in entries
        if isinstance(entry, Answered) and isinstance(entry.answer, ToolApproved) and entry.answer.always
    ]
    if grants and not isinstance(ledger.store, RuleStore):
        raise UserError("This store keeps no grants, as it is not a RuleStore. Approve without always=.")
    if entries:
        await ledger.commit(*entries, spend=grants)


def _stored_grant(ledger: Ledger, question: PendingCall, approval: ToolApproved) -> StoredGrant:
    terms = approval.always if isinstance(approval.always, AlwaysAllow) else AlwaysAllow()
    return StoredGrant(
        id=new_id("always"),
        tool_name=question.tool_name,
        effects=question.effects,
        created_at=now(),
        expires_at=terms.expires_at or now() + STORED_GRANT_LIFETIME,
        by=approval.by,
        tenant=ledger.state.tenant,
        session_id=(ledger.turn.caller or ledger.id) if terms.scope == "session" else None,
        targets=question.targets,
        digest=None if question.targets else question.digest,
    )


async def copy_answers(ledger: Ledger, sources: Iterable[LedgerState]) -> None:
    """Copy in the votes and answers that this session's questions received in related sessions.

    A delegate's question can be answered in its own session or its caller's. If they disagree, a denial wins.
    """
    state, sources = ledger.state, list(sources)
    entries: list[AnswerEntry] = []
    for question in (question for call in state.calls.values() for question in call.live_questions):
        votes, answer = list(question.votes), state.answers.get(question.id)
        for source in (source for source in sources if question.id in source.questions):
            new = [vote for vote in source.questions[question.id].votes if vote not in votes]
            entries += (Voted(question.id, vote, now()) for vote in new)
            votes += new
            theirs = source.answers.get(question.id)
            if theirs and theirs != answer and (answer is None or isinstance(theirs, ToolDenied)):
                answer = theirs
                entries.append(Answered(question.id, theirs, now()))
    if entries:
        await ledger.commit(*entries)


def contradicts(first: Answer, second: Answer) -> bool:
    return _substance(first) != _substance(second)


def _substance(answer: Answer) -> object:
    """Return the part of an answer that is compared to tell a resent answer from a different one."""
    if isinstance(answer, ToolOutcome):
        return ToolOutcome, answer.value, answer.failed
    return type(answer), getattr(answer, "override_args", None)


def answer_pairs(answers: Answers | None) -> Iterator[tuple[str, Answer]]:
    if isinstance(answers, DeferredToolResults):
        results = {key: _as_answer(value) for key, value in answers.calls.items()}
        answers = {**answers.approvals, **results}
    if not isinstance(answers, Mapping | None):
        raise UserError("Answers are a mapping from a pending call's id, such as {call.id: ToolApproved()}.")
    for key, answer in (answers or {}).items():
        yield key, _checked(key, answer)


def _as_answer(result: object) -> Answer:
    if isinstance(result, Exception):
        return ToolOutcome(str(result), failed=True)
    return result if isinstance(result, Answer) else ToolOutcome(result)


def _checked(key: str, answer: object) -> Answer:
    """Validate an answer, and return a copy of it as a store would give it back."""
    if isinstance(answer, bool):
        return ToolApproved() if answer else ToolDenied()
    if not isinstance(answer, Answer):
        raise UserError(
            f"The answer to {key!r} is {answer!r:.80}, not ToolApproved, ToolDenied or ToolOutcome."
        )
    try:
        copy: Answer = msgspec.convert(to_plain(answer), type(answer))
    except msgspec.ValidationError as error:
        raise UserError(f"The {type(answer).__name__} for {key!r} is malformed: {error}.") from None
    if isinstance(copy, ToolApproved):
        _check_approval(copy)
    return copy


def _check_approval(approval: ToolApproved) -> None:
    for terms in (approval, approval.always):
        if not isinstance(terms, bool) and terms.expires_at and terms.expires_at.tzinfo is None:
            name = type(terms).__name__
            raise UserError(f"{name}(expires_at=) needs a time zone, such as datetime.now(UTC).")
    if approval.always and approval.override_args is not None:
        raise UserError("always= allows the call as it was asked, so it cannot go with override_args=.")
