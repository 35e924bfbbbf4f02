"""Matching answers to the questions that a session asked. The first answer to a question stands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import msgspec

from turnbuckle._text import did_you_mean, to_plain
from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.host._kit import Kit
from turnbuckle.host._replies import check_reply
from turnbuckle.host._session import now
from turnbuckle.turn.journal import Answered
from turnbuckle.turn.pending import (
    Answer,
    Answers,
    DeferredToolResults,
    PendingCall,
    ToolApproved,
    ToolDenied,
    ToolOutcome,
)
from turnbuckle.turn.session import SessionState


def match_answers(
    state: SessionState, answers: Answers | None, among: Sequence[PendingCall] | None = None
) -> list[Answered]:
    """The entries that record `answers`. If any is wrong, raises `UserError` and none is taken.

    A `tool_call_id` names the first question about that call, never a later one: otherwise an
    approval that was sent twice would also say yes to repeating a call of unknown outcome.
    """
    questions = {question.id: question for question in (state.questions.values() if among is None else among)}
    waiting = {question.id for question in state.pending}
    taken: dict[str, Answer] = {}
    for key, answer in answer_pairs(answers):
        question = questions.get(key) or _first_about(key, list(questions.values()))
        if question is None:
            raise UserError(f"Nothing in this session waits on {key!r}. {did_you_mean(key, waiting)}")
        if earlier := taken.get(question.id) or state.answers.get(question.id):
            if _substance(earlier) != _substance(answer):
                raise UserError(f"{key!r} already has its answer, {type(earlier).__name__}, which stands.")
        elif question.id not in waiting:
            raise UserError(f"{key!r} no longer waits: it expired, or its turn ended.")
        elif isinstance(answer, ToolApproved) and question.kind in ("external", "handoff"):
            raise UserError(f"{key!r} waits for a result, not an approval. Answer with ToolOutcome(value).")
        else:
            if question.kind == "handoff" and isinstance(answer, ToolOutcome):
                check_reply(state, question, answer)
            taken[question.id] = answer
    return [Answered(id, answer, now()) for id, answer in taken.items()]


def check_overrides(state: SessionState, answered: Sequence[Answered], kit: Kit) -> None:
    """Refuse an approver's arguments that are known to be invalid, or the model would be blamed for them."""
    if kit.view(()).chains.tool_validate:  # a hook may yet put them right
        return
    for entry in answered:
        question, args = state.questions[entry.question_id], getattr(entry.answer, "override_args", None)
        if args is not None and not question.path and (slot := kit.slots.get(question.tool_name)):
            try:
                slot.tool.validate(args)
            except ModelRetry as invalid:
                raise UserError(
                    f"The override_args for {question.tool_name} replace all its arguments, "
                    f"and are not valid. {invalid.message}"
                ) from None


def _substance(answer: Answer) -> object:
    """What two answers must share for the second to be a repeat of the first."""
    if isinstance(answer, ToolOutcome):
        return ToolOutcome, answer.value, answer.failed
    return type(answer), getattr(answer, "override_args", None)


def _first_about(tool_call_id: str, questions: Sequence[PendingCall]) -> PendingCall | None:
    about = [question for question in questions if question.tool_call_id == tool_call_id]
    if len(
        {(question.path, question.tool_name, question.digest) for question in about if question.path}
    ) > 1 or (len({question.path for question in about}) > 1):
        raise UserError(f"Several agents made a call {tool_call_id!r}. Answer by the pending call's id.")
    return about[0] if about else None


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
    """A private copy, as a store would give it back."""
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
    if isinstance(copy, ToolApproved) and copy.expires_at and copy.expires_at.tzinfo is None:
        raise UserError("ToolApproved(expires_at=) needs a time zone, such as datetime.now(UTC).")
    return copy
