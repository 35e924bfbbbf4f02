"""Caches sessions' state between turns, so that opening a session again reads only new entries."""

from __future__ import annotations

import threading
from collections import OrderedDict

from turnbuckle.store._outline import Outline
from turnbuckle.store._rows import Row
from turnbuckle.turn.session import SessionState

MAX_SESSIONS = 1024
MAX_BYTES = 256 * 2**20


class Folded:
    """The state after a session's first `length` entries, the last of which has `stamp`."""

    __slots__ = ("length", "outline", "size", "stamp", "state")

    def __init__(self) -> None:
        self.state = SessionState()
        self.outline = Outline()
        """The writer advances this ahead of each commit."""
        self.length = self.stamp = self.size = 0

    def extend(self, rows: list[Row]) -> None:
        for row in rows:
            self.state.apply(row.entry)
        self.count(rows)

    def count(self, rows: list[Row]) -> None:
        """Advance past committed rows without applying them. The writer applies them to `state` itself."""
        for row in rows:
            self.length += 1
            self.stamp = row.stamp
            self.size += len(row.data)


class FoldedCache:
    """The most recently closed sessions. A writer removes its session, so no state is ever shared."""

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
            # Keep the newest whatever its size, since the longest sessions gain the most.
            while len(self._kept) > 1 and (len(self._kept) > MAX_SESSIONS or self._size > MAX_BYTES):
                self._size -= self._kept.popitem(last=False)[1].size
