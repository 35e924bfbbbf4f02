"""Works out what lists show of a session from its entries, before they are committed.

A `SessionState` shows only what is committed, and cannot be rolled back. An outline keeps only what lists and
events need, so each entry costs the same however many calls wait.

Only the gate's state knows which attempts are in doubt. So an outline assumes that a doubt may have begun and
that none has ended. In the rare case that this is wrong, the writer corrects the lists after the commit.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from turnbuckle.messages import ModelMessage, ModelRequest, ModelResponse, UserPromptPart
from turnbuckle.store._lists import Attention, ModelUsage
from turnbuckle.store._outbox import EventKind
from turnbuckle.turn import journal
from turnbuckle.turn.journal import Entry
from turnbuckle.turn.pending import PendingCall
from turnbuckle.turn.receipt import Receipt
from turnbuckle.turn.session import SessionState
from turnbuckle.usage import RequestUsage

V = TypeVar("V")

MAX_TITLE = 200
MAX_REASON = 500
MAX_RECENT = 50

PRICE_STEPS = (32_000, 100_000, 128_000, 199_999, 200_000, 256_000, 272_000, 512_000, 524_288)
"""The numbers of input tokens above which some model charges more."""

_REPLY = ""
"""The call id under which a copy-and-paste runtime asks."""


class Summary(msgspec.Struct, gc=False):
    """The fields of `SessionInfo` that come from the entries."""

    status: Literal["empty", "open", "suspended", "completed", "failed", "cancelled"] = "empty"
    agent: str | None = None
    message_count: int = 0
    owner: str | None = None
    tenant: str | None = None
    standalone: bool = False


class Details(msgspec.Struct, omit_defaults=True, gc=False):
    """The rest of what a list shows. It is stored as JSON."""

    title: str | None = None
    attention: tuple[Attention, ...] = ()
    """Here "crashed" and "answered" apply only if no live process is working on the session."""
    witnesses: tuple[str, ...] = ()
    """For a session with no agent, the leases that its running attempts hold."""
    report_by: datetime | None = None
    """For a session with no agent, the earliest time by which a running attempt must be reported."""
    waiting: int = 0
    reason: str = ""
    usage: tuple[ModelUsage, ...] = ()
    erased_at: datetime | None = None
    damage: str | None = None


class Happening(NamedTuple):
    """An event, before it is known whether anyone subscribes to it."""

    kind: EventKind
    subject: str
    facts: dict[str, Any]


class _Call(msgspec.Struct, frozen=True, gc=False):
    questions: tuple[str, ...] = ()
    has_result: bool = False


class _Waiting(NamedTuple):
    question: PendingCall
    askers: int
    """How many calls ask this question. A call may ask the same one as a call inside it."""


class Outline:
    """The list data of one session.

    `advance` applies entries before they are committed. If the commit fails, the writer must call `undo`,
    which reverts only the latest `advance`.
    """

    def __init__(self) -> None:
        self.summary, self.details = Summary(), Details()
        self.recent: dict[tuple[str, str], bool] = {}
        """The latest tools, targets and people, each with its field in `Filter`."""
        self._turn: journal.TurnStarted | None = None
        self._ended: journal.TurnEnded | None = None
        self._calls: dict[str, _Call] = {}
        self._asking: dict[str, bool] = {}
        """The calls that have questions, answered or not."""
        self._running: dict[str, journal.Intent] = {}
        """The outermost calls with an attempt that has neither ended nor asked."""
        self._waiting: dict[str, _Waiting] = {}
        self._answered: dict[str, bool] = {}
        self._doubts: dict[str, bool] = {}
        """The waiting questions about an attempt in doubt."""
        self._in_doubt = False
        self._unknown: dict[str, bool] = {}
        """The calls whose latest attempt has been asked about as an unknown outcome."""
        self._begin()

    def _begin(self) -> None:
        self._before = self.summary, self.details, self._turn, self._ended, self._in_doubt
        self._overwritten: list[tuple[dict[Any, Any], Any, Any]] = []
        self._has_news = False
        self.happenings: list[Happening] = []
        """The events of the latest `advance`."""
        self.changed_questions: dict[str, PendingCall | None] = {}
        """The questions that the latest `advance` changed, by id. None means that one no longer waits."""

    def advance(self, entries: Sequence[Entry]) -> None:
        self._begin()
        self.summary, self.details = replace(self.summary), replace(self.details)
        for entry in entries:
            self._apply(entry)
        if self._turn is not None:
            running: Literal["open", "suspended"] = "suspended" if self._waiting else "open"
            self.summary.status = self._ended.status if self._ended else running
        if self.summary.standalone:
            attempts = self._running.values()
            self.details.witnesses = tuple(each.witness for each in attempts if each.witness)
            self.details.report_by = min(
                (each.report_by for each in attempts if each.report_by), default=None
            )
        self.details.waiting, self.details.attention = len(self._waiting), self._attention()

    def correct(self, state: SessionState) -> bool:
        """Update whether any attempt is in doubt from the gate's state. Return whether that changed."""
        in_doubt = bool(state.doubts) and any(each.kind == "in_doubt" for each in state.doubts.values())
        if in_doubt == self._in_doubt:
            return False
        self._in_doubt = in_doubt
        self.advance(())
        return True

    def undo(self) -> None:
        """Revert the latest `advance`, whose entries were not committed."""
        self.summary, self.details, self._turn, self._ended, self._in_doubt = self._before
        while self._overwritten:
            _put(*self._overwritten.pop())

    @property
    def moved(self) -> bool:
        """Whether the latest `advance` changed how the session is listed. Most steps of a turn do not."""
        summary, details, turn, ended, _ = self._before
        return (
            turn is not self._turn
            or ended is not self._ended
            or (summary.status, summary.agent) != (self.summary.status, self.summary.agent)
            or (details.title, details.attention) != (self.details.title, self.details.attention)
            or (self._has_news and (self.summary.standalone or self.summary.status != "open"))
        )

    def _attention(self) -> tuple[Attention, ...]:
        has_agent = not self.summary.standalone
        unfinished = has_agent and self._turn is not None and self._ended is None
        mid_step = bool(self._running) or not self._asking
        # A cancelled turn has a reason only if nobody asked for it to stop.
        was_cut_short = self.summary.status == "cancelled" and self.details.reason
        reasons: dict[Attention, object] = {
            "in_doubt": self._in_doubt or self._doubts,
            "crashed": (unfinished and mid_step) or self.details.witnesses or self.details.report_by,
            "waiting": self._waiting,
            "answered": unfinished and not mid_step and not self._waiting,
            "failed": (self.summary.status == "failed" or was_cut_short) and not self.details.erased_at,
        }
        return tuple(filter(reasons.get, reasons))

    def _set(self, table: dict[Any, V], key: Any, value: V | None) -> None:
        if (before := table.get(key)) is not value:
            self._overwritten.append((table, key, before))
            _put(table, key, value)

    def _apply(self, entry: Entry) -> None:
        match entry:
            case journal.MessageAdded():
                self._add(entry.message)
            case journal.PromptWithdrawn():
                self.summary.message_count -= 1
            case journal.Intent():
                self._attempt(entry)
            case journal.Outcome():
                self._set(self._running, entry.tool_call_id, None)
                self._in_doubt |= entry.in_doubt or entry.status == "unknown"
            case journal.Receipted():
                self._receipt(entry.receipt)
            case journal.CallFinished():
                self._close([entry.result.tool_call_id])
                self._set(self._calls, entry.result.tool_call_id, _Call(has_result=True))
            case journal.TurnStarted():
                self._start(entry)
            case journal.TurnEnded():
                self._end(entry)
            case journal.TurnResumed():
                self._ended, self.details.reason = None, ""
                if entry.agent is not None:
                    self.summary.agent = entry.agent or None
            case journal.Asked():
                self._ask(entry.tool_call_id, entry.questions)
            case journal.Answered():
                self._set(self._answered, entry.question_id, True)
                self._stop_waiting(entry.question_id, "answered", answer=entry.answer)
                self._note("person", [entry.answer.by])
            case journal.Voted() if waiting := self._waiting.get(entry.question_id):
                question = replace(waiting.question, votes=(*waiting.question.votes, entry.approval))
                self._wait(question, waiting.askers)
                self._note("person", [entry.approval.by])
            case journal.CallClosed():
                self._close([entry.tool_call_id])
            case journal.Doubted():
                self._in_doubt |= any(attempt.kind == "in_doubt" for attempt in entry.attempts)
            case journal.ValueSet() if entry.key.startswith(journal.SIDE_REQUEST) and entry.owner != "user":
                with suppress(msgspec.ValidationError):  # In format 1, a user could have chosen this key.
                    self._count(*msgspec.convert(entry.value, tuple[RequestUsage, str | None, str | None]))

    def _start(self, turn: journal.TurnStarted) -> None:
        summary = self.summary
        if self._turn is None:
            summary.standalone = turn.standalone
            if turn.principal:
                summary.owner, summary.tenant = turn.principal.id, turn.principal.tenant
        self._turn, self._ended, summary.agent, self.details.reason = turn, None, turn.agent, ""
        self._note("person", [turn.principal.id] if turn.principal else [])

    def _end(self, ended: journal.TurnEnded) -> None:
        self._ended, self.details.reason = ended, ended.reason[:MAX_REASON]
        self._close([*self._calls, *self._running])
        if self._turn and not self._turn.standalone:
            facts = {"status": ended.status, "reason": ended.reason}
            self.happenings.append(Happening("ended", self._turn.turn_id, facts))

    def _add(self, message: ModelMessage) -> None:
        self.summary.message_count += 1
        if type(message) is ModelRequest:
            self._close([*self._calls, *self._running])
            if self.details.title is None:
                self.details.title = title_of(message)
            return
        self._close([_REPLY])
        # Responses that come before the first turn were copied in as history, and cost nothing here.
        if self._turn is not None and isinstance(message, ModelResponse):
            self._count(message.usage, message.provider_name, message.model_name)

    def _count(self, used: RequestUsage, provider: str | None, model: str | None) -> None:
        new, groups = ModelUsage(provider, model, 1, used), list(self.details.usage)
        prices = _prices(new)
        for index, group in enumerate(groups):
            if _prices(group) == prices:
                sums = {name: getattr(group.usage, name) + n for name, n in asdict(used).items() if n}
                total = replace(group.usage, **sums)
                groups[index] = ModelUsage(provider, model, group.requests + 1, total)
                break
        else:
            groups.append(new)
        self.details.usage = tuple(groups)

    def _attempt(self, intent: journal.Intent) -> None:
        call_id = intent.tool_call_id
        self._ask(call_id, ())
        self._set(self._unknown, call_id, None)
        outer, is_inner, _ = call_id.partition("/")
        if not (is_inner and outer in self._running):
            self._set(self._running, call_id, intent)

    def _receipt(self, receipt: Receipt) -> None:
        if receipt.erases:
            self.details.erased_at = receipt.created_at
        self._note("tool", [receipt.tool_name])
        self._note("target", receipt.targets)
        self._note("person", people(receipt))
        if is_in_doubt(receipt) and receipt.tool_call_id not in self._unknown:
            self.happenings.append(Happening("in_doubt", receipt.tool_call_id, {"receipt": receipt}))

    def _note(self, field: str, values: Iterable[str | None]) -> None:
        for value in filter(None, values):
            self._has_news |= (field, value) not in self.recent
            self._set(self.recent, (field, value), None)
            self._set(self.recent, (field, value), True)
            if len(self.recent) > MAX_RECENT:
                self._set(self.recent, next(iter(self.recent)), None)

    def _ask(self, call_id: str, questions: Sequence[PendingCall]) -> None:
        """Replace the call's open questions with these."""
        call = self._calls.get(call_id, _Call())
        if call.has_result or not (questions or call.questions):
            return
        for question in questions:
            self._set(self._running, call_id, None)
            if question.kind == "outcome_unknown":
                self._set(self._unknown, call_id, True)
            if question.id not in self._answered:
                waiting = self._waiting.get(question.id)
                self._wait(question, waiting.askers + 1 if waiting else 1)
        for question_id in call.questions:
            if (waiting := self._waiting.get(question_id)) and waiting.askers > 1:
                self._set(self._waiting, question_id, waiting._replace(askers=waiting.askers - 1))
            else:
                self._stop_waiting(question_id, "withdrawn")
        self._set(self._calls, call_id, replace(call, questions=tuple(question.id for question in questions)))
        self._set(self._asking, call_id, bool(questions) or None)

    def _wait(self, question: PendingCall, askers: int) -> None:
        before = self._waiting.get(question.id)
        self._set(self._waiting, question.id, _Waiting(question, askers))
        if before is None or before.question != question:
            self.changed_questions[question.id] = question
        if before is None:
            kind: EventKind = "in_doubt" if question.kind == "outcome_unknown" else "asked"
            self.happenings.append(Happening(kind, question.id, {"question": question}))
            self._set(self._doubts, question.id, asks_about_doubt(question) or None)
            self._note("tool", [question.tool_name])
            self._note("target", question.targets)

    def _stop_waiting(self, question_id: str, kind: EventKind, **facts: Any) -> None:
        if waiting := self._waiting.get(question_id):
            self._set(self._waiting, question_id, None)
            self._set(self._doubts, question_id, None)
            self.changed_questions[question_id] = None
            self.happenings.append(Happening(kind, question_id, {"question": waiting.question, **facts}))

    def _close(self, call_ids: list[str]) -> None:
        for call_id in call_ids:
            self._set(self._running, call_id, None)
            if call_id in self._calls:
                self._ask(call_id, ())
                self._set(self._calls, call_id, None)
                self._set(self._unknown, call_id, None)


def is_in_doubt(receipt: Receipt) -> bool:
    return receipt.in_doubt or (receipt.status == "unknown" and bool(receipt.effects))


def asks_about_doubt(question: PendingCall) -> bool:
    return question.kind == "outcome_unknown" or bool(
        question.repeats and question.repeats.kind == "in_doubt"
    )


def people(receipt: Receipt) -> list[str]:
    """Who asked for the attempt, and who answered."""
    reasons = (receipt.allowed_by or "").split(", ")
    approvers = [reason.removeprefix("approval:") for reason in reasons if reason.startswith("approval:")]
    return [name for name in (receipt.requested_by, *receipt.answered_by, *approvers) if name]


def title_of(request: ModelRequest) -> str | None:
    for part in request.parts:
        if isinstance(part, UserPromptPart) and (words := part.text[: 10 * MAX_TITLE].split()):
            title = " ".join(words)
            return title if len(title) <= MAX_TITLE else f"{title[: MAX_TITLE - 1]}\u2026"
    return None


def _prices(group: ModelUsage) -> tuple[object, ...]:
    """Return a key that is equal for requests with the same price per token."""
    step = bisect_left(PRICE_STEPS, group.usage.input_tokens / group.requests)
    return group.provider, group.model, group.usage.reported_cost is None, step


def _put(table: dict[Any, V], key: Any, value: V | None) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
