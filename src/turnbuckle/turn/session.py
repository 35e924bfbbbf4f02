"""A session's state: its journal, folded one entry at a time. Nothing else is needed to resume."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from turnbuckle.messages import MessageList, ModelRequest, ToolResultPart
from turnbuckle.turn import journal
from turnbuckle.turn.pending import Answer, DeferredToolRequests, PendingCall
from turnbuckle.turn.receipt import Receipt

REPLY = ""
"""Where `calls` keeps the question of a prompt handoff. No tool call has this id."""


class CallState(msgspec.Struct):
    """One call that has begun and whose result is not yet in a message."""

    intents: list[journal.Intent] = []
    outcomes: dict[int, str] = {}
    questions: tuple[PendingCall, ...] = ()
    """The latest ones, answered or not."""
    asked: list[PendingCall] = []
    """All of them, oldest first."""
    asked_after: int = 0
    """How many attempts came before `questions`."""
    result: ToolResultPart | None = None
    inner: list[CallState] = []
    """The calls that its tool made. The id of each is this one's, a slash and a name."""

    @property
    def inner_calls(self) -> list[CallState]:
        """At any depth."""
        return [call for each in self.inner for call in (each, *each.inner_calls)]

    @property
    def unfinished(self) -> list[journal.Intent]:
        return [intent for intent in self.intents if intent.attempt not in self.outcomes]

    @property
    def ran(self) -> list[journal.Intent]:
        """The attempts that have ended and may have had an effect."""
        return [i for i in self.intents if self.outcomes.get(i.attempt, "deferred") != "deferred"]

    @property
    def sent_out(self) -> journal.Intent | None:
        """The attempt that ran and then left its result to come from outside."""
        external = any(q.kind == "external" and not q.path for q in self.live_questions)
        return self.intents[-1] if external and self.outcomes.get(len(self.intents)) == "deferred" else None

    @property
    def latest_args(self) -> dict[str, Any] | None:
        """What it was last asked about or attempted with."""
        if (questions := self.live_questions) and not questions[0].path:
            return questions[0].args
        return self.intents[-1].args if self.intents else None

    def was_unknown(self, intent: journal.Intent) -> bool:
        return self.outcomes.get(intent.attempt) == "unknown"

    @property
    def live_questions(self) -> tuple[PendingCall, ...]:
        """The questions that no attempt or result has followed yet."""
        return self.questions if self.result is None and len(self.intents) == self.asked_after else ()


class SessionState:
    __slots__ = (
        "answers",
        "attempted",
        "calls",
        "ended",
        "in_doubt",
        "last_receipt",
        "messages",
        "questions",
        "receipts",
        "runtime",
        "turn",
        "turn_start",
        "values",
    )

    def __init__(self, entries: Iterable[journal.Entry] = ()) -> None:
        self.messages = MessageList()
        self.turn: journal.TurnStarted | None = None
        self.runtime = ""
        """The one that ran the latest turn most recently."""
        self.turn_start = 0
        """The index of the latest turn's first message."""
        self.ended: journal.TurnEnded | None = None
        self.calls: dict[str, CallState] = {}
        self.questions: dict[str, PendingCall] = {}
        """Every question that the session has asked, by id."""
        self.answers: dict[str, Answer] = {}
        self.in_doubt: set[str] = set()
        """Digests of calls that may already have had their effect. An identical call asks."""
        self.attempted: list[str] = []
        """Digests of the latest turn's calls with effects."""
        self.receipts: list[Receipt] = []
        """The latest turn's."""
        self.last_receipt: Receipt | None = None
        self.values: dict[str, Any] = {}
        for entry in entries:
            self.apply(entry)

    @property
    def pending(self) -> DeferredToolRequests:
        if not self.calls:
            return DeferredToolRequests()
        last = self.messages[-1].parts if self.messages else ()
        order = {getattr(part, "tool_call_id", None): index for index, part in enumerate(last)}
        return DeferredToolRequests(
            question
            for call_id in sorted(self.calls, key=lambda call_id: order.get(call_id, 0))
            for question in self.calls[call_id].live_questions
            if question.id not in self.answers
        )

    @property
    def status(self) -> Literal["empty", "open", "suspended", "completed", "failed", "cancelled"]:
        if self.turn is None:
            return "empty"
        if self.ended is not None:
            return self.ended.status
        return "suspended" if any(call.questions for call in self.calls.values()) and self.pending else "open"

    def apply(self, entry: journal.Entry) -> None:
        match entry:
            case journal.MessageAdded():
                self.messages = self.messages.appended(entry.message)
                if type(entry.message) is ModelRequest:
                    self.calls.clear()
                elif self.calls:
                    self.calls.pop(REPLY, None)
            case journal.Intent():
                self._call(entry.tool_call_id).intents.append(entry)
                if entry.effects:
                    self.attempted.append(entry.digest)
            case journal.Outcome():
                call = self._call(entry.tool_call_id)
                call.outcomes[entry.attempt] = entry.status
                if entry.status == "unknown" or self.in_doubt:
                    self._weigh(call, entry)
            case journal.Receipted():
                self.receipts.append(entry.receipt)
                self.last_receipt = entry.receipt
            case journal.CallFinished():
                self._call(entry.result.tool_call_id).result = entry.result
                self.in_doubt.update(entry.in_doubt)
            case journal.TurnStarted():
                self.turn, self.ended, self.turn_start = entry, None, len(self.messages)
                self.receipts, self.attempted, self.runtime = [], [], entry.runtime
            case journal.TurnEnded():
                self.ended = entry
                self.in_doubt.update(entry.in_doubt)
                self.calls.clear()
            case journal.TurnResumed():
                self.ended, self.runtime = None, entry.runtime
            case journal.Asked():
                call = self._call(entry.tool_call_id)
                call.questions, call.asked_after = entry.questions, len(call.intents)
                call.asked += entry.questions
                self.questions.update((question.id, question) for question in entry.questions)
            case journal.Answered():
                self.answers[entry.question_id] = entry.answer
            case journal.ValueSet():
                self.values[entry.key] = entry.value

    def _weigh(self, call: CallState, outcome: journal.Outcome) -> None:
        digests = {intent.digest for intent in call.intents if intent.attempt == outcome.attempt}
        if outcome.status == "unknown":  # and nobody has heard what the calls inside it did
            inner = (intent for each in call.inner_calls for intent in each.intents)
            self.in_doubt.update(digests, (intent.digest for intent in inner if intent.effects))
        elif outcome.status == "passed":  # run again under the same key, and now known
            self.in_doubt -= digests & {
                i.digest for i in call.intents if i.idempotent and call.was_unknown(i)
            }

    def _call(self, tool_call_id: str) -> CallState:
        if (call := self.calls.get(tool_call_id)) is None:
            call = self.calls[tool_call_id] = CallState()
            if "/" in tool_call_id and (outer := self.calls.get(tool_call_id.rpartition("/")[0])):
                outer.inner.append(call)
        return call
