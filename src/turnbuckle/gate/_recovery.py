"""What the gate records about calls that a crash, a cancellation or the end of their turn left open."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from turnbuckle.gate import _doubt as doubt
from turnbuckle.gate._delegation import (
    Children,
    as_parent_questions,
    attempts_in,
    child_id,
    doubts_of,
    shared_doubts,
    started_by,
)
from turnbuckle.gate._ledger import Ledger, Writable, now
from turnbuckle.gate._receipts import AttemptResult, answerers
from turnbuckle.gate._request import CallRequest
from turnbuckle.gate._state import CallState, LedgerState
from turnbuckle.turn.journal import Asked, Doubted, Intent, Labelled
from turnbuckle.turn.pending import EarlierAttempt, PendingCall

PROCESS_ENDED = "The process ended."
_MAX_UNASKED = 5
"""How often an idempotent call may be interrupted before a person is asked.

The call may be what kills its workers.
"""


async def recover(ledger: Ledger) -> None:
    """Record what a crash left in doubt. A turn's new writer calls this before it does anything else.

    Each attempt that was running gets an `unknown` receipt. Its call then waits on an `outcome_unknown`
    question, unless it is idempotent and so may simply run again.
    """
    calls = ledger.state.calls
    if not calls:
        return
    entries: list[Writable] = [
        *recovery_questions(ledger.state, ledger.children),
        *unknown_results(calls.values(), PROCESS_ENDED),
        *(Asked(id, ()) for id, call in calls.items() if call.is_inner and call.live_questions),
    ]
    if entries:
        await ledger.commit(*entries)


def recovery_questions(state: LedgerState, children: Children) -> list[Asked]:
    """Return a question for each call that a dead writer left running, unless it can simply run again.

    A delegation can run again, but its child's unknown outcomes are asked about first.
    """
    asked = []
    for call_id, call in state.calls.items():
        if call.phase != "running" or call.is_inner or state.turn is None:
            continue
        if child := children.get(child_id(state.turn, call_id)):
            inner = [question for each in recovery_questions(child, children) for question in each.questions]
            if questions := [q for q in (*child.pending, *inner) if q.id not in state.answers]:
                asked.append(Asked(call_id, as_parent_questions(child, questions)))
        elif intent := not_to_repeat(call):
            asked.append(Asked(call_id, (outcome_unknown(state, intent),)))
    return asked


def not_to_repeat(call: CallState) -> Intent | None:
    """The call's unfinished attempt that a person must decide about, if it has one."""
    cut_short = sum(call.status_of(intent) == "unknown" for intent in call.intents) + 1
    return next((each for each in call.unfinished if cut_short >= _MAX_UNASKED or not each.idempotent), None)


def outcome_unknown(state: LedgerState, intent: Intent, cause: str = "The process ended") -> PendingCall:
    """Build the question about an interrupted attempt.

    The question's id is derived from the attempt, so a reader can name it before any writer has stored it.
    """
    turn_id = state.turn.turn_id if state.turn else ""
    itself = doubt.earlier_attempt(turn_id, intent, doubt.INTERRUPTED)
    return PendingCall(
        id=f"ask_{itself.id}",
        kind="outcome_unknown",
        tool_name=intent.tool_name,
        tool_call_id=intent.tool_call_id,
        args=intent.args,
        reason=f"{cause} while this call ran, so it may or may not have taken effect.",
        effects=intent.effects,
        targets=intent.targets,
        digest=intent.digest,
        asked_at=now(),
        repeats=itself if doubt.can_be_in_doubt(intent.effects) else None,
        also_repeats=tuple(id for id in _related(state, turn_id, intent) if id != itself.id),
        requester=intent.requester,
        reviews=intent.reviews,
        labels=intent.after_untrusted,
    )


def _related(state: LedgerState, turn_id: str, intent: Intent) -> Iterable[str]:
    """Return the ids of the attempts that this one repeated, and of similar ones interrupted with it."""
    request = CallRequest(
        tool_name=intent.tool_name,
        effects=intent.effects,
        targets=intent.targets,
        args=intent.args,
        digest=intent.digest,
    )
    beside = [
        doubt.earlier_attempt(turn_id, other, doubt.INTERRUPTED)
        for call in state.calls.values()
        for other in call.unfinished
        if other.tool_name == intent.tool_name
    ]
    found = [*filter(None, [intent.repeats]), *doubt.repeated_by(request, beside)]
    return dict.fromkeys((*intent.settles, *(attempt.id for attempt in found)))


def unknown_results(calls: Iterable[CallState], reason: str) -> list[AttemptResult]:
    """An unknown result for each attempt of these calls that has no outcome."""
    return [unknown_result(intent, reason) for call in calls for intent in call.unfinished]


def unknown_result(intent: Intent, reason: str) -> AttemptResult:
    return AttemptResult(intent, "unknown", reason, doubt.can_be_in_doubt(intent.effects))


def closing_entries(ledger: Ledger, status: str) -> list[Writable]:
    """Return the entries that end a turn, so that every call has a receipt and no doubt is lost."""
    state, reason = ledger.state, f"The turn was {status}."
    entries: list[Writable] = []
    for call in state.calls.values():
        entries += unknown_results([call], reason)
        if call.sent_out:
            entries.append(unknown_result(call.sent_out, "Its result never came."))
        elif (ledger.has_key or not ledger.turn.keyed) and (question := never_run(call)):
            answered_by = answerers(call, state.answers)
            receipt = ledger.receipts.for_question(question, "denied", answered_by, cancelled=True)
            entries.append(replace(receipt, reason=f"The call never ran. {reason}"))
    unfinished = (call for call in state.calls.values() if call.phase != "finished" and not call.is_inner)
    doubts = {each.id: each for call in unfinished for each in undelivered(ledger, call)}
    settled: tuple[str, ...] = ()
    if ledger.children:  # the next turn will not read these children, so copy their doubts and labels here
        doubts |= shared_doubts(state, ledger.children)
        settled = tuple(id for id in state.doubts if id not in doubts)
        for id, child in ledger.children.items():
            if child.ended is None:
                doubts |= {each.id: each for each in attempts_in(id, child, doubt.NOT_DELIVERED)}
        if labels := tuple(label for label in ledger.labels if label not in state.labels):
            entries.append(Labelled(labels))
    if (new := tuple(each for id, each in doubts.items() if id not in state.doubts)) or settled:
        entries.append(Doubted(new, settled))
    return entries


def never_run(call: CallState) -> PendingCall | None:
    """The question on which the call waits to run. An unknown outcome already has its receipt."""
    own = (question for question in call.live_questions if not question.path)
    return next((question for question in own if question.kind in ("approval", "external")), None)


def undelivered(ledger: Ledger, call: CallState) -> Iterator[EarlierAttempt]:
    """Yield a doubt for each successful attempt of a call whose result is lost, and of its nested calls."""
    for each in (call, *call.inner_calls):
        for intent in each.intents:
            if each.status_of(intent) == "passed" and doubt.can_be_in_doubt(intent.effects):
                yield doubt.earlier_attempt(ledger.turn.turn_id, intent, doubt.NOT_DELIVERED)


def doubts_of_call(ledger: Ledger, call_id: str, *, delivered: bool) -> Iterable[EarlierAttempt]:
    """Return a call's doubts, with its nested calls' and its delegates'. See `GatedCall.in_doubt`."""
    state = ledger.state
    call = state.calls[call_id]
    intents = [intent for each in (call, *call.inner_calls) for intent in each.intents]
    ids = [doubt.attempt_id(ledger.turn.turn_id, intent) for intent in intents]
    found = {id: state.doubts[id] for id in ids if id in state.doubts}
    if not delivered:
        found = {each.id: each for each in undelivered(ledger, call)} | found
    if ledger.children:
        live = {attempt.id for attempt in ledger.doubts}
        for id in started_by(state, ledger.children, call_id):
            child = ledger.children[id]
            if not (delivered and child.status == "completed"):
                theirs = doubts_of(id, child, delivered=False)
                found |= {each.id: each for each in theirs if each.id in live or each.id not in child.doubts}
    return found.values()


async def doubt_finished_calls(ledger: Ledger) -> None:
    """Make repeating a failed or cancelled turn's calls need approval. Call this before the next prompt.

    Whoever asked for that turn never got its answer, and is likely to ask for the same thing again.
    """
    known = {attempt.id.partition("-")[0] for attempt in ledger.doubts}
    finished = tuple(
        attempt
        for id, state in {ledger.id: ledger.state, **ledger.children}.items()
        for attempt in attempts_in(id, state, doubt.FINISHED, "finished")
        if attempt.id.partition("-")[0] not in known
    )
    if finished:
        await ledger.commit(Doubted(finished))
