"""What lists show of a session, worked out from its entries before they are committed.

A `SessionState` shows only what is committed, and cannot be taken back. An outline keeps the little
that decides a session's status, so each entry costs the same however many calls wait.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from turnbuckle.messages import ModelRequest
from turnbuckle.turn import journal
from turnbuckle.turn.journal import Entry
from turnbuckle.turn.pending import PendingCall

V = TypeVar("V")

_REPLY = ""
"""The call id under which a prompt handoff asks."""


class Summary(msgspec.Struct):
    """The fields of `SessionInfo` that come from the entries."""

    status: Literal["empty", "open", "suspended", "completed", "failed", "cancelled"] = "empty"
    agent: str | None = None
    message_count: int = 0
    owner: str | None = None
    tenant: str | None = None
    standalone: bool = False


class _Call(NamedTuple):
    questions: tuple[str, ...] = ()
    has_result: bool = False


class _Waiting(NamedTuple):
    question: PendingCall
    askers: int
    """A call may ask the same question as a call inside it."""


class Outline:
    def __init__(self) -> None:
        self.summary = Summary()
        self._turn: journal.TurnStarted | None = None
        self._ended: journal.TurnEnded | None = None
        self._calls: dict[str, _Call] = {}
        self._waiting: dict[str, _Waiting] = {}
        self._answered: dict[str, bool] = {}
        self._before: tuple[Summary, journal.TurnStarted | None, journal.TurnEnded | None]
        self._overwritten: list[tuple[dict[str, Any], str, Any]] = []

    def advance(self, entries: Sequence[Entry]) -> None:
        self._before, self._overwritten = (self.summary, self._turn, self._ended), []
        self.summary = copy(self.summary)
        for entry in entries:
            self._apply(entry)
        if self._turn is not None:
            running: Literal["open", "suspended"] = "suspended" if self._waiting else "open"
            self.summary.status = self._ended.status if self._ended else running

    def undo(self) -> None:
        """Take back the latest `advance`, whose entries were not committed."""
        self.summary, self._turn, self._ended = self._before
        while self._overwritten:
            _put(*self._overwritten.pop())

    def _set(self, table: dict[str, V], key: str, value: V | None) -> None:
        self._overwritten.append((table, key, table.get(key)))
        _put(table, key, value)

    def _apply(self, entry: Entry) -> None:
        match entry:
            case journal.MessageAdded():
                self.summary.message_count += 1
                self._close(list(self._calls) if type(entry.message) is ModelRequest else [_REPLY])
            case journal.Intent():
                self._ask(entry.tool_call_id, ())
            case journal.CallFinished():
                self._ask(entry.result.tool_call_id, ())
                self._set(self._calls, entry.result.tool_call_id, _Call(has_result=True))
            case journal.TurnStarted():
                self._start(entry)
            case journal.TurnEnded():
                self._ended = entry
                self._close(list(self._calls))
            case journal.TurnResumed():
                self._ended = None
                if entry.agent is not None:
                    self.summary.agent = entry.agent or None
            case journal.Asked():
                self._ask(entry.tool_call_id, entry.questions)
            case journal.Answered():
                self._set(self._answered, entry.question_id, True)
                self._set(self._waiting, entry.question_id, None)
            case journal.Voted() if waiting := self._waiting.get(entry.question_id):
                question = replace(waiting.question, votes=(*waiting.question.votes, entry.approval))
                self._set(self._waiting, question.id, waiting._replace(question=question))
            case journal.CallClosed():
                self._close([entry.tool_call_id])

    def _start(self, turn: journal.TurnStarted) -> None:
        summary = self.summary
        if self._turn is None:
            summary.standalone = turn.standalone
            if turn.principal:
                summary.owner, summary.tenant = turn.principal.id, turn.principal.tenant
        self._turn, self._ended, summary.agent = turn, None, turn.agent

    def _ask(self, call_id: str, questions: Sequence[PendingCall]) -> None:
        """Make these the call's open questions, in place of those that it had."""
        call = self._calls.get(call_id, _Call())
        if call.has_result or not (questions or call.questions):
            return
        for question in questions:
            if question.id not in self._answered:
                waiting = self._waiting.get(question.id)
                self._set(
                    self._waiting, question.id, _Waiting(question, waiting.askers + 1 if waiting else 1)
                )
        for question_id in call.questions:
            if waiting := self._waiting.get(question_id):
                askers = waiting.askers - 1
                self._set(self._waiting, question_id, waiting._replace(askers=askers) if askers else None)
        self._set(self._calls, call_id, call._replace(questions=tuple(question.id for question in questions)))

    def _close(self, call_ids: list[str]) -> None:
        for call_id in call_ids:
            if call_id in self._calls:
                self._ask(call_id, ())
                self._set(self._calls, call_id, None)


def _put(table: dict[str, V], key: str, value: V | None) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
