"""Finding a submitted turn in its journal, and saying where it stands."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from turnbuckle._text import to_plain
from turnbuckle.exceptions import ModelAPIError, StoreError
from turnbuckle.gate._ledger import now
from turnbuckle.temporal._errors import describe
from turnbuckle.temporal._wire import MAX_PAYLOAD_BYTES, Report, TurnInput
from turnbuckle.turn.journal import Entry, TurnEnded, TurnResumed, TurnStarted
from turnbuckle.turn.pending import PendingCall

_SOONEST_LOOK, _LATEST_LOOK = 2.0, 600.0


def is_of(turn: TurnInput, started: TurnStarted) -> bool:
    """Whether this submission, or another with its key, is what started a turn."""
    return turn.id in (None, started.turn_id) or bool(turn.key and started.turn_id.startswith(turn.key))


def ending_of(turn: TurnInput, entries: Sequence[Entry]) -> Report | None:
    """How the turn ended, wherever in the session it is. None if it has not, or has not begun."""
    started, report = None, None
    for entry in entries:
        if isinstance(entry, TurnStarted):
            started = entry if is_of(turn, entry) else None
        elif started and isinstance(entry, TurnResumed):
            report = None
        elif started and isinstance(entry, TurnEnded):
            report = ended(started.turn_id, entry.status, entry.output)
    return report


def ended(turn_id: str | None, status: Any, output: Any = None) -> Report:
    error = "The turn had already failed. Resume the session to try again." if status == "failed" else None
    report = Report(status, turn_id, to_plain(output), error)
    return report if _fits(report) else replace(report, output=None, truncated=True)


def suspended(turn_id: str | None, pending: Sequence[PendingCall]) -> Report:
    report = Report("suspended", turn_id, pending=to_plain(list(pending)), delay=next_look(pending))
    if _fits(report):
        return report
    bare: list[dict[str, Any]] = [
        {**call, "args": {}, "targets": [], "metadata": None} for call in report.pending
    ]
    return replace(report, pending=bare, truncated=True)


def failed(turn_id: str | None, error: BaseException) -> Report:
    """Report a failure. A `turn_id` means that the turn has begun, so no retry may start its prompt again."""
    passing = isinstance(error, StoreError) or (isinstance(error, ModelAPIError) and error.retryable)
    delay = (getattr(error, "retry_after", None) or 0) if passing else None
    return Report("failed", turn_id, error=describe(error), delay=delay)


def next_look(pending: Sequence[PendingCall]) -> float:
    """Return the seconds until the store should next be checked, for an expiry or a directly stored answer.

    Checks get rarer as the wait grows: the interval is a tenth of the time since the latest question.
    """
    moment = now()
    waited = moment - max((call.asked_at or moment for call in pending), default=moment)
    left = ((call.expires_at - moment).total_seconds() for call in pending if call.expires_at)
    return min([max(waited.total_seconds() / 10, _SOONEST_LOOK), _LATEST_LOOK, *(s for s in left if s > 0)])


def _fits(report: Report) -> bool:
    return len(json.dumps([report.output, report.pending])) <= MAX_PAYLOAD_BYTES
