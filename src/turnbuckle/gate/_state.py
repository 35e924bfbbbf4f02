"""A session's calls, questions and doubts, built by applying its journal entries in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from turnbuckle.gate import _doubt as doubt
from turnbuckle.turn import journal
from turnbuckle.turn.journal import Intent
from turnbuckle.turn.pending import Answer, DeferredToolRequests, EarlierAttempt, PendingCall, ToolOutcome
from turnbuckle.turn.people import Principal
from turnbuckle.turn.receipt import Receipt

Phase: TypeAlias = Literal["new", "waiting", "answered", "running", "ran", "finished"]
Event: TypeAlias = Literal["ask", "answer", "withdraw", "admit", "report", "finish"]

TRANSITIONS: dict[tuple[Phase, Event], Phase] = {
    ("new", "admit"): "running",  # The rules allow it, and its intent is committed.
    ("new", "ask"): "waiting",
    ("new", "finish"): "finished",  # The rules deny it.
    ("waiting", "answer"): "answered",
    ("waiting", "finish"): "finished",  # Its question expired, or its turn was cancelled.
    ("waiting", "admit"): "running",  # A delegation goes on, because a question of its delegate expired.
    ("waiting", "withdraw"): "ran",  # The tool that made this call is gone, so nobody wants the answer.
    ("answered", "admit"): "running",  # The approval is for exactly this attempt, which uses it up.
    ("answered", "ask"): "waiting",  # The arguments changed, or there is something new to warn of.
    ("answered", "finish"): "finished",  # It was denied, or someone reported its result.
    ("answered", "withdraw"): "ran",
    ("running", "report"): "ran",  # Its outcome and its receipt are committed.
    ("running", "ask"): "waiting",  # Its process ended, so a person is asked what became of it.
    ("running", "finish"): "finished",  # Its caller did not wait, so its outcome is unknown.
    ("ran", "finish"): "finished",
    ("ran", "admit"): "running",  # A hook tries again, or an idempotent call goes on after a crash.
    ("ran", "ask"): "waiting",  # The tool asked to wait, or another attempt needs approval.
}
"""Every way that a call's phase changes. An event with no row leaves the phase as it is."""


class CallState(msgspec.Struct):
    """One call that has begun, and that its caller has not finished with.

    Attempts are numbered from 1, in the order of `intents`. Each gets at most one receipt.
    """

    phase: Phase = "new"
    intents: list[Intent] = []
    outcomes: dict[int, journal.Outcome] = {}
    questions: tuple[PendingCall, ...] = ()
    """The call's latest questions, answered or not."""
    asked: list[PendingCall] = []
    """Every question that the call has asked, oldest first."""
    result: Any = None
    """In an agent's turn, what the model is to be told. The gate never reads it."""
    is_inner: bool = False
    inner: list[CallState] = []
    """The calls that this call's tool made. The id of each is this call's id, a slash and a name."""

    def advance(self, event: Event) -> None:
        self.phase = TRANSITIONS.get((self.phase, event), self.phase)

    @property
    def live_questions(self) -> tuple[PendingCall, ...]:
        """The questions that no attempt or result has followed yet."""
        return self.questions if self.phase in ("waiting", "answered") else ()

    @property
    def own_questions(self) -> list[PendingCall]:
        """Every question about this call itself, and not about a call of the agent that it delegates to."""
        return [question for question in self.asked if not question.path]

    @property
    def inner_calls(self) -> list[CallState]:
        """The nested calls, at any depth."""
        return [call for each in self.inner for call in (each, *each.inner_calls)] if self.inner else []

    @property
    def unfinished(self) -> list[Intent]:
        return [intent for intent in self.intents if intent.attempt not in self.outcomes]

    @property
    def ran(self) -> list[Intent]:
        """The attempts that have ended, other than by asking to wait."""
        return [intent for intent in self.intents if self.status_of(intent) not in (None, "deferred")]

    @property
    def sent_out(self) -> Intent | None:
        """The attempt that raised `CallDeferred`, if the call is still waiting for its result."""
        external = any(q.kind == "external" and not q.path for q in self.live_questions)
        last = self.intents[-1] if external and self.intents else None
        return last if last and self.status_of(last) == "deferred" else None

    @property
    def latest_args(self) -> dict[str, Any] | None:
        """The arguments of the call's open question, or else those of its last attempt."""
        if (questions := self.live_questions) and not questions[0].path:
            return questions[0].args
        return self.intents[-1].args if self.intents else None

    @property
    def got_error_result(self) -> bool:
        """Whether an MCP server answered the last attempt with an error."""
        outcome = self.outcomes.get(len(self.intents))
        return outcome is not None and outcome.error_result

    def status_of(self, intent: Intent) -> str | None:
        outcome = self.outcomes.get(intent.attempt)
        return outcome.status if outcome else None

    def left_in_doubt(self, intent: Intent) -> bool:
        outcome = self.outcomes.get(intent.attempt)
        return outcome is not None and (outcome.in_doubt or outcome.status == "unknown")

    def may_have_acted(self, intent: Intent) -> bool:
        return self.status_of(intent) in (None, "passed") or self.left_in_doubt(intent)


class LedgerState:
    """All that the gate knows of a session. It holds only what is committed, and only `apply` changes it."""

    __slots__ = (
        "_askers",
        "agent",
        "answers",
        "attempted",
        "calls",
        "calls_begun",
        "doubts",
        "ended",
        "labels",
        "last_receipt",
        "owner",
        "questions",
        "receipts",
        "runtime",
        "settled",
        "turn",
    )

    def __init__(self, entries: Iterable[journal.Entry] = ()) -> None:
        self.owner: Principal | None = None
        """The principal of the first turn."""
        self.turn: journal.TurnStarted | None = None
        self.ended: journal.TurnEnded | None = None
        self.runtime = ""
        """The runtime that most recently ran the latest turn."""
        self.agent: str | None = None
        """The name of the agent that most recently ran the latest turn."""
        self.calls: dict[str, CallState] = {}
        self.calls_begun = 0
        """How many tool calls the latest turn has begun."""
        self.questions: dict[str, PendingCall] = {}
        """Every question that the session has asked, by id."""
        self.answers: dict[str, Answer] = {}
        self.attempted: dict[tuple[str, int], Intent] = {}
        """The latest turn's attempts that have or may have changed something, by call id and number."""
        self.doubts: dict[str, EarlierAttempt] = {}
        """The attempts that need approval to be repeated, by id, oldest first."""
        self.settled: set[str] = set()
        """The ids of the doubts that were settled here.

        Some of those doubts may be stored in the parent session.
        """
        self.labels: tuple[str, ...] = ()
        """The sources of untrusted text that the session has read."""
        self.receipts: list[Receipt] = []
        """The latest turn's receipts."""
        self.last_receipt: Receipt | None = None
        self._askers: dict[str, list[CallState]] = {}
        for entry in entries:
            self.apply(entry)

    @property
    def tenant(self) -> str | None:
        return self.owner.tenant if self.owner else None

    @property
    def pending(self) -> DeferredToolRequests:
        return DeferredToolRequests(
            question
            for call in self._calls_in_order()
            for question in call.live_questions
            if question.id not in self.answers
        )

    def waits_on(self, question_id: str) -> bool:
        """Whether the question is open: neither answered, nor expired, nor withdrawn."""
        return any(each.id == question_id and not each.expired for each in self.pending)

    def _calls_in_order(self) -> Iterable[CallState]:
        return self.calls.values()

    @property
    def waiting(self) -> bool:
        """Whether a call has a question open, or an answer that has not been acted on."""
        return bool(self.calls) and any(call.live_questions for call in self.calls.values())

    @property
    def status(self) -> Literal["empty", "open", "suspended", "completed", "failed", "cancelled"]:
        if self.turn is None:
            return "empty"
        if self.ended is not None:
            return self.ended.status
        return "suspended" if self.waiting and self.pending else "open"

    def apply(self, entry: journal.Entry) -> None:
        if applier := self._APPLIERS.get(type(entry)):
            applier(self, entry)

    def _apply_start(self, started: journal.TurnStarted) -> None:
        if self.turn is None:
            self.owner = started.principal
        self.turn, self.ended, self.runtime, self.agent = started, None, started.runtime, started.agent
        self.receipts, self.attempted, self.calls_begun = [], {}, 0

    def _apply_resumption(self, resumed: journal.TurnResumed) -> None:
        self.ended, self.runtime = None, resumed.runtime
        if resumed.agent is not None:
            self.agent = resumed.agent or None

    def _apply_end(self, ended: journal.TurnEnded) -> None:
        self.ended = ended
        if ended.in_doubt:
            self._doubt_digests(ended.in_doubt)
        self._retire_calls()

    def _apply_intent(self, intent: Intent) -> None:
        call = self._call(intent.tool_call_id)
        call.intents.append(intent)
        call.advance("admit")
        self._note_attempt(intent)

    def _apply_outcome(self, outcome: journal.Outcome) -> None:
        call = self._call(outcome.tool_call_id)
        call.outcomes[outcome.attempt] = outcome
        if len(call.outcomes) >= len(call.intents):
            call.advance("report")
        for intent in call.intents:
            if intent.attempt == outcome.attempt:
                break
        else:
            return
        if intent.labels:
            self._label(intent.labels)
        if outcome.status == "passed":
            if self.doubts or intent.settles:
                self._settle((*intent.settles, *self._continued_by(intent, call)))
            return
        if outcome.error_result:  # its target only names the tool, and would make every later call ask
            self._doubt_attempts([replace(intent, targets=())], doubt.FAILED)
        elif call.left_in_doubt(intent):
            self._doubt_attempts([intent], doubt.FAILED if outcome.status == "failed" else doubt.INTERRUPTED)
        else:
            self.attempted.pop((intent.tool_call_id, intent.attempt), None)
        # The results of its nested calls went to a tool that then returned nothing, so they are in doubt too.
        inner = [each for made in call.inner_calls for each in made.intents if made.may_have_acted(each)]
        self._doubt_attempts(inner, doubt.NOT_DELIVERED)

    def _continued_by(self, intent: Intent, call: CallState) -> list[str]:
        """The ids of a call's earlier attempts that this one ran again under the same key."""
        same = (each for each in call.intents if each.idempotent and each.digest == intent.digest)
        return [doubt.attempt_id(self._turn_id, each) for each in same if call.left_in_doubt(each)]

    def _apply_receipt(self, receipted: journal.Receipted) -> None:
        self.receipts.append(receipted.receipt)
        self.last_receipt = receipted.receipt

    def _apply_result(self, finished: journal.CallFinished) -> None:
        call = self._call(finished.result.tool_call_id)
        call.result = finished.result
        call.advance("finish")
        if finished.in_doubt:
            self._doubt_digests(finished.in_doubt)

    def _apply_closing(self, closed: journal.CallClosed) -> None:
        if call := self.calls.pop(closed.tool_call_id, None):
            call.advance("finish")

    def _apply_questions(self, asked: journal.Asked) -> None:
        call = self._call(asked.tool_call_id)
        call.questions = asked.questions
        call.asked += asked.questions
        call.advance("ask" if asked.questions else "withdraw")
        for question in asked.questions:
            self.questions[question.id] = question
            self._askers.setdefault(question.id, []).append(call)
            if question.id in self.answers:
                call.advance("answer")
        if sent_out := call.sent_out:
            self._note_attempt(sent_out)

    def _apply_answer(self, answered: journal.Answered) -> None:
        answer = self.answers[answered.question_id] = answered.answer
        for call in self._askers.pop(answered.question_id, ()):
            if any(question.id == answered.question_id for question in call.questions):
                call.advance("answer")
                if isinstance(answer, ToolOutcome) and answer.failed and call.intents:
                    self.attempted.pop((call.intents[-1].tool_call_id, len(call.intents)), None)

    def _apply_vote(self, voted: journal.Voted) -> None:
        if before := self.questions.get(voted.question_id):
            after = self.questions[before.id] = replace(before, votes=(*before.votes, voted.approval))
            for call in self._askers.get(before.id, ()):
                call.questions = tuple(after if each.id == after.id else each for each in call.questions)
                call.asked = [after if each.id == after.id else each for each in call.asked]

    def _apply_doubts(self, doubted: journal.Doubted) -> None:
        self._doubt(doubted.attempts)
        self._settle(doubted.settled)

    def _apply_labels(self, labelled: journal.Labelled) -> None:
        self._label(labelled.sources)

    _APPLIERS: ClassVar[dict[type, Callable[[Any, Any], None]]] = {
        journal.TurnStarted: _apply_start,
        journal.TurnResumed: _apply_resumption,
        journal.TurnEnded: _apply_end,
        journal.Intent: _apply_intent,
        journal.Outcome: _apply_outcome,
        journal.Receipted: _apply_receipt,
        journal.CallFinished: _apply_result,
        journal.CallClosed: _apply_closing,
        journal.Asked: _apply_questions,
        journal.Answered: _apply_answer,
        journal.Voted: _apply_vote,
        journal.Doubted: _apply_doubts,
        journal.Labelled: _apply_labels,
    }
    """The method for each kind of entry that changes this state."""

    @property
    def _turn_id(self) -> str:
        return self.turn.turn_id if self.turn else ""

    def _note_attempt(self, intent: Intent) -> None:
        if intent.effects and doubt.can_be_in_doubt(intent.effects):
            self.attempted[intent.tool_call_id, intent.attempt] = intent

    def _doubt_attempts(self, intents: Iterable[Intent], fate: str) -> None:
        harmful = (intent for intent in intents if doubt.can_be_in_doubt(intent.effects))
        self._doubt(doubt.earlier_attempt(self._turn_id, intent, fate) for intent in harmful)

    def _doubt_digests(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self.doubts[digest] = EarlierAttempt(
                id=digest, tool_name="", digest=digest, reason=f"It {doubt.INTERRUPTED}."
            )

    def _doubt(self, attempts: Iterable[EarlierAttempt]) -> None:
        for attempt in attempts:
            if attempt.id not in self.settled:
                self.doubts.setdefault(attempt.id, attempt)

    def _settle(self, ids: Iterable[str]) -> None:
        for id in ids:
            self.doubts.pop(id, None)
            self.settled.add(id)

    def _label(self, sources: Iterable[str]) -> None:
        self.labels = tuple(dict.fromkeys((*self.labels, *sources)))

    def _retire_calls(self) -> None:
        self.calls.clear()
        self._askers.clear()

    def _call(self, tool_call_id: str) -> CallState:
        if (call := self.calls.get(tool_call_id)) is None:
            call = self.calls[tool_call_id] = CallState()
            self.calls_begun += bool(tool_call_id)
            if "/" in tool_call_id and (outer := self.calls.get(tool_call_id.rpartition("/")[0])):
                call.is_inner = True
                outer.inner.append(call)
        return call
