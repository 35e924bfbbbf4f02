"""A connection to PostgreSQL that gives up on a server that has gone silent.

TCP notices a server that vanishes, but not one behind a proxy that accepts requests and never answers.
libpq has no time limit for that, so a thread shuts the socket, and the query fails as on a lost connection.
"""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any
from weakref import WeakSet

import psycopg

from turnbuckle.store._sql import Cursor

_WATCH_SECONDS = 0.25
_MAX_CURSORS = 64
_MAX_KEPT_BYTES = 2**16


class Connection(psycopg.Connection[Any]):
    patience = 0.0
    """How many seconds a statement may go unanswered."""
    asked_at: float | None = None
    silent_since: float | None = None
    """When the server stopped answering. This is set once the connection has been cut."""

    def sql(self, statement: str, values: Sequence[Any] = (), /, *, prepare: bool | None = None) -> Cursor:
        cursors = self._cursors
        if statement in cursors:
            query, cursor = cursors.pop(statement)
        else:
            query, cursor = statement.replace("?", "%s"), self.cursor(binary=True)
        self.asked_at = time.monotonic()
        try:
            cursor.execute(query, values, prepare=prepare)
        finally:
            self.asked_at = None
        # A cursor holds on to its rows and to the values that it sent, so keep it only if both are small.
        has_few_rows = cursor.pgresult and cursor.pgresult.ntuples <= 1
        if has_few_rows and sum(map(sys.getsizeof, values)) <= _MAX_KEPT_BYTES:
            cursors[statement] = query, cursor
            if len(cursors) > _MAX_CURSORS:
                del cursors[next(iter(cursors))]
        return cursor

    @cached_property
    def _cursors(self) -> dict[str, tuple[str, psycopg.Cursor[Any]]]:
        """The cursors of recent statements. One that repeats its query can reuse its type converters."""
        return {}

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Open a transaction whose BEGIN and COMMIT have the same time limit as any other statement."""
        self.sql("BEGIN", prepare=False)
        try:
            yield
        except BaseException:
            with suppress(psycopg.Error):  # The connection is lost, and the server rolls back by itself.
                self.sql("ROLLBACK", prepare=False)
            raise
        self.sql("COMMIT", prepare=False)

    def cut_if_silent(self) -> None:
        asked_at = self.asked_at
        if asked_at is not None and time.monotonic() - asked_at > self.patience:
            self.silent_since = asked_at
            with suppress(psycopg.Error, OSError), socket.socket(fileno=socket.dup(self.fileno())) as own:
                own.shutdown(socket.SHUT_RDWR)


class _Watchdog:
    """Cuts connections whose statements time out. Its thread runs while any connection is open."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._guard = threading.Lock()
        self._connections: WeakSet[Connection] = WeakSet()
        self._is_running = False

    def watch(self, connection: Connection) -> None:
        with self._guard:
            self._connections.add(connection)
            if not self._is_running:
                threading.Thread(target=self._run, name="turnbuckle-watchdog", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while self._look():
            time.sleep(_WATCH_SECONDS)

    def _look(self) -> bool:
        with self._guard:
            live = [connection for connection in self._connections if not connection.closed]
            for connection in live:
                connection.cut_if_silent()
            self._is_running = bool(live)
            return self._is_running


watchdog = _Watchdog()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=watchdog.reset)
