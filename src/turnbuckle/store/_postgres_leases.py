"""Session leases for PostgreSQL.

A lease is a row that names a worker, and it is valid while that worker is alive. One connection proves that
for all of a worker's sessions. It holds an advisory lock, which is released the moment the process dies, and
it sends heartbeats, which stop when the process is paused or cut off.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakSet

import psycopg

from turnbuckle.exceptions import SessionBusyError, StoreError
from turnbuckle.store._codec import escape, unescape
from turnbuckle.store._journal import Lease
from turnbuckle.store._postgres_pool import Pool
from turnbuckle.store._rows import new_token
from turnbuckle.store._sql import Sql

# When one of its processes is killed, the server restarts under the same postmaster. The one trace of
# that which any user may read is that its statistics were reset.
_STARTED = "greatest(pg_postmaster_start_time(), pg_stat_get_bgwriter_stat_reset_time())"

# A restart drops every advisory lock, so a worker last seen before one has one lease's time to return.
_HOLDER = f"""SELECT token, CASE
        WHEN seen_at < {_STARTED} THEN {_STARTED} + lease > clock_timestamp()
        WHEN seen_at + lease > clock_timestamp() THEN NOT pg_try_advisory_xact_lock_shared(worker)
        ELSE false END
    FROM leases LEFT JOIN workers ON workers.id = worker WHERE session_id = ?"""

# The same check, for a reader. It looks up the worker's lock, since trying to take it could block a writer.
_HELD = f"""SELECT session_id FROM leases JOIN workers ON workers.id = worker
    WHERE session_id = ANY(?) AND CASE
        WHEN seen_at < {_STARTED} THEN {_STARTED} + lease > clock_timestamp()
        ELSE seen_at + lease > clock_timestamp() AND worker IN (
            SELECT CAST(classid AS bigint) << 32 | CAST(objid AS bigint) FROM pg_locks
            WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ExclusiveLock' AND granted
        ) END"""

_TAKE = "INSERT INTO leases (session_id, worker, token) VALUES (?, ?, ?) ON CONFLICT (session_id) DO NOTHING"

_TAKE_OVER = """INSERT INTO leases (session_id, worker, token) VALUES (?, ?, ?) ON CONFLICT (session_id)
    DO UPDATE SET worker = excluded.worker, token = excluded.token WHERE leases.token = ?"""

# A release need not wait for the disk. If a server's crash undoes it, the next heartbeat deletes the row.
_RELEASE = """DELETE FROM leases WHERE session_id = ? AND token = ?
    RETURNING set_config('synchronous_commit', 'off', true)"""

_BEAT = """INSERT INTO workers (id, seen_at, lease) VALUES (?, now(), make_interval(secs => ?))
    ON CONFLICT (id) DO UPDATE SET seen_at = now()"""

# This skips locked rows, since the transaction that is starting the heartbeat may have locked one.
_SWEEP = """WITH gone AS (DELETE FROM workers WHERE seen_at < now() - interval '1 day' RETURNING id),
    old AS (DELETE FROM commits WHERE writer IN (
        SELECT writer FROM commits WHERE made_at < now() - interval '1 day' FOR UPDATE SKIP LOCKED
    ))
    DELETE FROM leases WHERE worker IN (SELECT id FROM gone)"""


class Leases:
    """One process's leases, and the heartbeat that keeps them valid."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self.held: set[Lease] = set()
        """The leases that may have a row. A lease is added here before its row is written."""
        self._guard = threading.Lock()
        self._heartbeat: _Heartbeat | None = None

    def acquire(self, sql: Sql, lease: Lease) -> None:
        with self._guard:
            heartbeat = self._heartbeat = self._heartbeat or _Heartbeat(self._pool, self.held)
            self.held.add(lease)
        key = escape(lease.session_id)
        if sql(_TAKE, (key, heartbeat.worker, lease.token)).rowcount:
            return
        [(token, alive)] = sql(_HOLDER, (key,)).fetchall() or [(-1, False)]
        if token == lease.token:  # An earlier try took it, and the reply was lost.
            return
        # While its heartbeat reconnects, this worker looks dead to the server, so check `held` too.
        is_free = not alive and Lease(lease.session_id, token) not in self.held
        if not (is_free and sql(_TAKE_OVER, (key, heartbeat.worker, lease.token, token)).rowcount):
            self.held.discard(lease)
            raise SessionBusyError(lease.session_id)

    def holds(self, sql: Sql, lease: Lease) -> bool:
        found = "SELECT 1 FROM leases WHERE session_id = ? AND token = ? FOR UPDATE"
        return lease in self.held and sql(found, (escape(lease.session_id), lease.token)).rowcount > 0

    def in_use(self, sql: Sql, session_ids: Sequence[str]) -> set[str]:
        return {unescape(key) for (key,) in sql(_HELD, (list(map(escape, session_ids)),)).fetchall()}

    def release(self, sql: Sql, lease: Lease) -> None:
        sql(_RELEASE, (escape(lease.session_id), lease.token))

    def rest(self) -> None:
        with self._guard:
            if self._heartbeat is not None and not self.held:
                self._heartbeat.stop()
                self._heartbeat = None


class _Heartbeat:
    """Keeps a worker's leases valid, from when this is constructed until it is stopped."""

    def __init__(self, pool: Pool, held: set[Lease]) -> None:
        self.worker = new_token()
        self._pool, self._held = pool, held
        self._stopped = threading.Event()
        self._connection = pool.claim()
        try:
            self._connection.sql(_SWEEP)
            self._beat()
        except BaseException:
            self._connection.close()
            raise
        self._thread = threading.Thread(target=self._run, name="turnbuckle-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(min(self._pool.address.lease / 4, 2)):
            with suppress(psycopg.Error):  # Appends report a fault. The next beat tries again.
                self._beat()
            # Its lock is gone too, so reconnect without waiting for the next beat.
            if self._connection.closed:
                with suppress(psycopg.Error, StoreError):
                    self._connection = self._pool.claim()
                    self._beat()
        self._connection.close()

    def _beat(self) -> None:
        sql = self._connection.sql
        sql("SELECT pg_try_advisory_lock(?)", (self.worker,))
        sql(_BEAT, (self.worker, self._pool.address.lease))
        # Delete leases that could not be released. Read the rows before `held`, so that a new lease is not
        # mistaken for one.
        found = sql("SELECT token FROM leases WHERE worker = ?", (self.worker,)).fetchall()
        if stray := {token for (token,) in found} - {lease.token for lease in self._held.copy()}:
            sql("DELETE FROM leases WHERE worker = ? AND token = ANY(?)", (self.worker, list(stray)))


_all: WeakSet[Leases] = WeakSet()


def _forget_the_parents_leases() -> None:
    for leases in _all:
        leases._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_leases)
