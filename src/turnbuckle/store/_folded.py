"""Folded sessions, kept between turns so that opening one again reads only what is new."""

from __future__ import annotations

import threading
from collections import ChainMap, OrderedDict
from collections.abc import Sequence
from copy import copy
from typing import Any, cast

from msgspec.structs import astuple

from turnbuckle.store._rows import Row, Summary
from turnbuckle.turn.journal import Asked, Entry
from turnbuckle.turn.session import CallState, SessionState

MAX_SESSIONS = 1024
MAX_BYTES = 64 * 2**20


class Folded:
    """The state after a session's first `length` entries, the last of which has `stamp`."""

    __slots__ = ("length", "size", "stamp", "state")

    def __init__(self) -> None:
        self.state = SessionState()
        self.length = self.stamp = self.size = 0

    def extend(self, rows: list[Row]) -> None:
        for row in rows:
            self.state.apply(row.entry)
            self.length += 1
            self.stamp = row.stamp
            self.size += len(row.data)

    def summary_after(self, entries: Sequence[Entry]) -> Summary:
        """Looks ahead without changing `state`, which shows only what is committed.

        The entries are folded onto a copy of the few parts that decide a status, whose size does not
        grow with the session.
        """
        state, trial = self.state, SessionState()
        trial.turn, trial.ended = state.turn, state.ended
        trial.answers = cast(Any, ChainMap({}, state.answers))
        asked = {entry.tool_call_id for entry in entries if type(entry) is Asked}
        trial.calls = {
            call_id: CallState(*map(copy, astuple(call)))
            for call_id, call in state.calls.items()
            if call.questions or call_id in asked
        }
        for entry in entries:
            trial.apply(entry)
        agent = trial.turn.agent if trial.turn else None
        return Summary(trial.status, agent, len(state.messages) + len(trial.messages))


class FoldedCache:
    """The most recently closed sessions. A writer takes its session out, so nobody shares a state."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[str, Folded] = OrderedDict()
        self._size = 0

    def take(self, session_id: str) -> Folded:
        with self._lock:
            folded = self._kept.pop(session_id, None) or Folded()
            self._size -= folded.size
            return folded

    def put(self, session_id: str, folded: Folded) -> None:
        with self._lock:
            if session_id in self._kept:
                return
            self._kept[session_id] = folded
            self._size += folded.size
            # The newest stays whatever its size: the longest sessions gain the most.
            while len(self._kept) > 1 and (len(self._kept) > MAX_SESSIONS or self._size > MAX_BYTES):
                self._size -= self._kept.popitem(last=False)[1].size
