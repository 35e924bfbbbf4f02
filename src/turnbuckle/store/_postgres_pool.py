"""Connections to PostgreSQL, and transactions that are retried without ever being committed twice.

A worker thread uses one connection at a time, so the threads bound the pool and nothing waits on it.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakSet

import psycopg
from psycopg import errors

from turnbuckle.exceptions import StoreError
from turnbuckle.store import _postgres_schema as schema
from turnbuckle.store._base import Access
from turnbuckle.store._jobs import Job, settle
from turnbuckle.store._postgres_connection import Connection, watchdog
from turnbuckle.store._postgres_url import Address
from turnbuckle.store._rows import new_token

_LEAST_SECONDS = 2
"""The shortest timeout for any answer, which is also libpq's shortest for connecting."""
_MIGRATION_SECONDS = 1800

_PASSING = ("08", "40", "57P", "25P03", "55P03")
"""SQLSTATE prefixes: a lost connection, a deadlock, a shutdown, and the idle and lock time limits."""

_SETTINGS = """SELECT
    set_config('search_path', 'turnbuckle', false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('lock_timeout', '1s', false),
    set_config('idle_in_transaction_session_timeout', ?, false),
    set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)"""

# A transaction first records its token. If the token is already there, the last try did commit. If the last
# try is still in flight, its row lock makes this one wait for the outcome.
_MARK = """INSERT INTO commits (writer, token, made_at) VALUES (?, ?, now()) ON CONFLICT (writer)
    DO UPDATE SET token = excluded.token, made_at = now() WHERE commits.token <> excluded.token"""

# The idle limit misses a worker that was paused half way through sending a statement or reading a result.
_END_STALLED = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND application_name = 'turnbuckle'
    AND xact_start IS NOT NULL AND wait_event_type = 'Client'
    AND state_change < now() - make_interval(secs => ?)"""

_RIGHTS = (
    " Let this user create schemas, or create the schema 'turnbuckle' and make it the owner. If the store"
    " is there already, grant it USAGE on the schema, and SELECT, INSERT, UPDATE and DELETE on the tables."
)


class _Outage(NamedTuple):
    began: float
    last_seen: float
    message: str


class Pool:
    """Runs jobs on a database's connections, and retries transient faults for up to `retry` seconds.

    A connection is either idle in the pool or in use by exactly one thread.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self._reached = False
        self._answered_at = 0.0
        # Half of `retry` is left for a new connection, in case only this one has gone silent.
        self._patience = max(address.retry / 2, _LEAST_SECONDS)
        self._outage: _Outage | None = None
        self._id = new_token()
        self._idle: deque[Connection] = deque()
        self._connections: WeakSet[Connection] = WeakSet()
        _pools.add(self)

    def _connect(self, seconds_left: float = math.inf) -> Connection:
        """Open a new connection, to tables in the current format."""
        parameters = self.address.parameters
        with suppress(ValueError):  # psycopg explains a timeout that is not a number.
            if seconds_left < float(parameters["connect_timeout"]):
                parameters = parameters | {"connect_timeout": max(int(seconds_left), _LEAST_SECONDS)}
        try:
            connection = Connection.connect(autocommit=True, **parameters)
        except UnicodeError:  # psycopg lets this through from its look-up of a malformed host
            raise psycopg.OperationalError("the host's name is not valid") from None
        self._connections.add(connection)
        self._reached = True
        connection.patience = self._patience
        watchdog.watch(connection)
        try:
            connection.sql(_SETTINGS, (f"{self.address.lease * 1000:.0f}ms",))
            if schema.check_format(connection.sql, self.address.name) < len(schema.MIGRATIONS):
                connection.patience = _MIGRATION_SECONDS
                with connection.atomic():
                    schema.migrate(connection.sql, self.address.name)
                connection.patience = self._patience
        except BaseException:
            connection.close()
            raise
        return connection

    def claim(self) -> Connection:
        """Return a connection for the caller to keep: a new one, or an idle one if the server is full."""
        try:
            return self._connect()
        except psycopg.OperationalError:
            with suppress(IndexError):
                return self._idle.pop()
            raise

    def run(self, jobs: list[Job[Any]]) -> None:
        for job in jobs:
            try:
                outcome = self._transact(job)
            except Exception as error:
                outcome = error
            settle([job], [outcome])

    def rest(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    @property
    def is_down(self) -> bool:
        """Whether the latest try to reach the server failed."""
        return self._outage is not None

    def is_stuck(self, job: Job[Any]) -> bool:
        """Whether the job has had no answer for a while. A queued job is not stuck while others finish."""
        return time.monotonic() - (job.started_at or max(job.queued_at, self._answered_at)) > _LEAST_SECONDS

    def _transact(self, job: Job[Any]) -> Any:
        mark = (f"{self._id}/{threading.get_ident()}", new_token())
        failed_at, pause = None, 0.0
        result, blocked = None, False
        message, job.started_at = "Nobody waits for this write any more.", time.monotonic()
        if outage := self._outage:  # Time in the queue counts, or each job would wait out `retry` in turn.
            failed_at = max(job.queued_at, outage.began)
            if outage.last_seen - failed_at > self.address.retry:
                raise StoreError(outage.message)
        while not job.abandoned:
            connection, tried_at = None, time.monotonic()
            try:
                connection = self._take(failed_at + self.address.retry - tried_at if failed_at else math.inf)
                self._outage = None
                if blocked:
                    connection.sql(_END_STALLED, (self.address.lease,))
                if job.access in (Access.READ, Access.LEASE):
                    result = job.work(connection.sql)
                else:
                    with connection.atomic():
                        if connection.sql(_MARK, mark).rowcount:
                            result = job.work(connection.sql)
                self._answered_at = time.monotonic()
                return result
            except psycopg.Error as error:
                now, message, passing = time.monotonic(), self._explain(error), self._may_pass(error)
                blocked = isinstance(error, errors.LockNotAvailable)
                # The time that a silent server was waited for counts towards `retry`.
                silent_since = connection.silent_since if connection is not None else tried_at
                if silent_since and passing and not blocked:
                    outage = self._outage
                    self._outage = _Outage(outage.began if outage else silent_since, now, message)
                patience = self.address.retry + (self.address.lease + 1 if blocked else 0)
                if not passing or (failed_at and now - failed_at > patience):
                    break
                failed_at = failed_at or silent_since or now
                if connection is not None and connection.closed:
                    self.rest()  # Whatever ended this one has most likely ended the others.
            finally:
                if connection is not None and not connection.closed:
                    self._idle.append(connection)
            time.sleep(pause)
            pause = min(2 * pause + 0.02, 0.5)
        raise StoreError(message)  # Outside the handler, since psycopg's error carries the password.

    def _take(self, seconds_left: float) -> Connection:
        with suppress(IndexError):
            return self._idle.pop()
        return self._connect(seconds_left)

    def _may_pass(self, error: psycopg.Error) -> bool:
        if error.sqlstate is not None:
            return error.sqlstate.startswith(_PASSING)
        # A database that has never answered is more likely a wrong URL than a restart.
        return self._reached and isinstance(error, psycopg.OperationalError)

    def _explain(self, error: psycopg.Error) -> str:
        cause = (error.diag.message_primary or str(error)).partition("\n")[0].rstrip(".")
        if isinstance(error, errors.InsufficientPrivilege):
            advice = _RIGHTS
        else:
            advice = "" if error.sqlstate else " Check the URL, and that the server is running."
        return f"Cannot use the store {self.address.name}: {cause}.{advice}"

    def _leave_to_parent(self) -> None:
        # While a child keeps these sockets open, the server cannot tell that the parent has died.
        for connection in self._connections:
            if not connection.closed:
                os.close(connection.fileno())
                _inherited.append(connection)
        self._connections.clear()
        self._idle.clear()
        self._id = new_token()


_pools: WeakSet[Pool] = WeakSet()
_inherited: list[Connection] = []
"""Connections inherited in a fork. They are kept, since collecting an open one gives a warning."""


def _after_fork() -> None:
    for pool in _pools:
        pool._leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
