"""Builds the API's replies from journals: sessions, the inbox, receipts and the runtime table."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from turnbuckle.exceptions import RuntimeUnavailableError, StoreError
from turnbuckle.gate._delegation import child_id
from turnbuckle.messages import UserPromptPart
from turnbuckle.policy import Verification, verify
from turnbuckle.runtime._declarations import declarations
from turnbuckle.runtime._registry import runtime_names
from turnbuckle.runtime._selection import Selected
from turnbuckle.server import _replies as replies
from turnbuckle.server._callers import Caller
from turnbuckle.server._reader import Reader
from turnbuckle.server._service import Service
from turnbuckle.store import ListedReceipt, ListedSession, ListStore, SessionInfo
from turnbuckle.store._batches import in_batches
from turnbuckle.turn.journal import Answered, Asked, Entry, Intent, LateOutcome, Receipted, Store, TurnStarted
from turnbuckle.turn.pending import PendingCall, ToolOutcome
from turnbuckle.turn.receipt import Receipt
from turnbuckle.turn.session import SessionState

_PROMPT_SHOWN = 500


async def waiting_in(
    service: Service, caller: Caller, rows: Sequence[ListedSession]
) -> list[replies.Waiting]:
    """Return a top-level session's waiting calls, which include those of its delegations."""
    idle = [row for row in rows if row.id not in service.running]
    readers, found = await service.readers.read_many(row.id for row in idle), []
    for row in idle:
        if isinstance(reader := readers[row.id], StoreError):  # One damaged journal must not hide the others.
            replies.log.warning("Session %r is left out of the inbox: %s", row.id, reader)
        elif caller.may_see(reader.state.owner):  # Its id may be someone else's since it was listed.
            if "crashed" in row.attention or not isinstance(service.store, ListStore):
                await service.notice_crash(reader)
            if calls := list(reader.state.pending):
                found.append(replies.Waiting(row.id, row.agent, _prompt(reader.state), calls))
    return found


def _prompt(state: SessionState) -> str | None:
    for message in state.messages[state.turn_start :]:
        for part in message.parts:
            if isinstance(part, UserPromptPart):
                return part.text[:_PROMPT_SHOWN] + "\u2026" * (len(part.text) > _PROMPT_SHOWN)
    return None


async def chains(service: Service, session_ids: Sequence[str]) -> list[replies.Chain]:
    """The chains of these sessions, each followed by its delegations', and checked with its agent's key."""
    store = in_batches(service.store)
    members = _with_delegations(session_ids, await store.descendants(session_ids))
    journals = await store.read_journals(dict.fromkeys(members, 0))
    turns = {id: _latest_turn(entries) for id, entries in journals.items()}
    # A delegation signs with the key of its caller, which is not among these if it was asked for by itself.
    if callers := {turn.caller for turn in turns.values() if turn and turn.caller} - turns.keys():
        others = await store.read_journals(dict.fromkeys(callers, 0))
        turns |= {id: _latest_turn(entries) for id, entries in others.items()}
        journals |= others
    found = []
    for id in members:
        entries, turn = journals[id], turns[id]
        signer = turn.caller if turn and turn.caller else id
        if isinstance(entries, StoreError):
            found.append(_damaged(id, entries))
        elif receipts := [entry.receipt for entry in entries if isinstance(entry, Receipted)]:
            if isinstance(error := journals[signer], StoreError):
                found.append(_damaged(id, error))
            else:
                verification = verify(receipts, service.receipt_key(turns[signer]))
                found.append(replies.Chain(id, verification, receipts, _reports(entries)))
    return found


def _with_delegations(session_ids: Sequence[str], descendants: Sequence[SessionInfo]) -> list[str]:
    children: dict[str | None, list[str]] = {}
    for info in descendants:
        children.setdefault(info.parent_id, []).append(info.id)
    members = []
    for session_id in session_ids:
        family = [session_id]
        for member in family:
            family += children.pop(member, ())
        members += family
    return list(dict.fromkeys(members))


def _latest_turn(entries: list[Entry] | StoreError) -> TurnStarted | None:
    return None if isinstance(entries, StoreError) else SessionState(entries).turn


def _damaged(session_id: str, error: StoreError) -> replies.Chain:
    message = replies.describe(error)
    failed = Verification(ok=False, count=0, message=message, problem="altered", session_id=session_id)
    return replies.Chain(session_id, failed, [])


def _reports(entries: Sequence[Entry]) -> list[replies.Report]:
    """Match later reports to unknown receipts. A report may be stored before or after its receipt."""
    receipts: dict[tuple[str, int], int] = {}
    asked_about: dict[str, tuple[str, int]] = {}
    latest: dict[str, Intent] = {}
    learnt: dict[tuple[str, int], dict[str, Any]] = {}
    facts: dict[str, Any]
    for entry in entries:
        match entry:
            case Intent():
                latest[entry.tool_call_id] = entry
            case Receipted(receipt=Receipt(status="unknown") as receipt) if receipt.tool_call_id in latest:
                receipts[receipt.tool_call_id, latest[receipt.tool_call_id].attempt] = receipt.sequence
            case Asked(questions=[PendingCall(kind="outcome_unknown", path=()) as question]):
                if intent := latest.get(question.tool_call_id):
                    asked_about[question.id] = intent.tool_call_id, intent.attempt
            case Answered(answer=ToolOutcome() as outcome) if entry.question_id in asked_about:
                status = "failed" if outcome.failed else "passed"
                facts = {"status": status, "by": outcome.by, "reported_at": entry.answered_at}
                learnt.setdefault(asked_about[entry.question_id], facts)
            case LateOutcome():
                facts = {"status": entry.status, "by": None, "reported_at": entry.ended_at, "late": True}
                learnt[entry.tool_call_id, entry.attempt] = facts
    return [
        replies.Report(sequence=number, **learnt[key]) for key, number in receipts.items() if key in learnt
    ]


async def receipt_rows(store: Store, listed: Sequence[ListedReceipt]) -> list[replies.ReceiptRow]:
    reports: dict[tuple[str, int], replies.Report] = {}
    unknown = {row.session_id: 0 for row in listed if row.receipt and row.receipt.status == "unknown"}
    for id, entries in (await in_batches(store).read_journals(unknown) if unknown else {}).items():
        if not isinstance(entries, StoreError):  # Verifying reports a damaged journal.
            reports |= {(id, report.sequence): report for report in _reports(entries)}
    return [
        replies.ReceiptRow(
            row.session_id,
            row.position,
            row.receipt,
            row.damage,
            reports.get((row.session_id, row.receipt.sequence)) if row.receipt else None,
        )
        for row in listed
    ]


async def total_usage(service: Service, top: Reader) -> replies.TotalUsage:
    delegations, family = [], [top]
    for parent in family:
        children = await service.store.sessions(parent_id=parent.session_id)
        calls = _calls_by_child(await parent.entries(0)) if children else {}
        for info in reversed(children):
            family.append(await service.readers.read(info.id))
            view = family[-1].view(running=False, error=None)
            delegations.append(
                replies.Delegation(
                    session_id=info.id,
                    parent_id=parent.session_id,
                    tool_call_id=calls.get(info.id),
                    agent=view.agent,
                    status=view.status,
                    usage=view.usage,
                    unpriced_requests=view.unpriced_requests,
                )
            )
    parts: list[replies.Session | replies.Delegation] = [top.view(running=False, error=None), *delegations]
    costs = [part.usage.cost for part in parts if part.usage.cost is not None]
    usage = replies.Usage(
        sum(part.usage.requests for part in parts),
        sum(part.usage.input_tokens for part in parts),
        sum(part.usage.output_tokens for part in parts),
        sum(costs, Decimal()) if costs else None,
    )
    return replies.TotalUsage(usage, sum(part.unpriced_requests for part in parts), delegations)


def _calls_by_child(entries: Sequence[Entry]) -> dict[str, str]:
    calls, turn = {}, None
    for entry in entries:
        if isinstance(entry, TurnStarted):
            turn = entry
        elif turn and isinstance(entry, Intent):
            calls[child_id(turn, entry.tool_call_id)] = entry.tool_call_id
    return calls


def runtimes() -> replies.Runtimes:
    """List the runtimes, each with its own matrix. An agent's policy may replace that matrix."""
    rows = []
    for name in runtime_names():
        with suppress(RuntimeUnavailableError):  # one broken plugin must not hide the rest
            runtime = Selected.named(name)
            rows.append(replies.Runtime(problem=runtime.problem({}) or None, **declarations(runtime)))
    return replies.Runtimes(rows)
