"""The store in one SQLite file. Writes that queue up share a commit, and long reads have their own thread."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

from turnbuckle.exceptions import SessionBusyError, UserError
from turnbuckle.store import _locks, _sqlite_file
from turnbuckle.store._base import Access
from turnbuckle.store._durable import DurableStore
from turnbuckle.store._jobs import Job, settle
from turnbuckle.store._journal import Lease
from turnbuckle.store._search import SQLiteSearch
from turnbuckle.store._sql import Sql
from turnbuckle.store._workers import Workers

T = TypeVar("T")

_MAX_GROUP = 256
_MAX_REWRITTEN_BYTES = 256 * 2**20
"""An erasure rewrites a file up to this size. A larger one would hold writers up for too long."""
_FAULTS = (sqlite3.Error, OSError)


class SQLiteStore(DurableStore):
    """Keeps sessions in the file at `path`, which the first write creates. One machine may share it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        text = os.fspath(path)
        if not text or "\0" in text or "://" in text:
            raise UserError(
                "A SQLite store needs a file's path, such as 'agent.db'. For a URL, use open_store."
            )
        self.path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111  (this one never raises)
        self._file, scanned = _File(self.path), _File(self.path)
        self._search = SQLiteSearch()
        super().__init__(
            Workers(self._file.run, self._file.close, batch=_MAX_GROUP), Workers(scanned.run, scanned.close)
        )

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    def _acquire(self, sql: Sql, lease: Lease) -> None:
        if self._file.lock_path and not _locks.acquire(self._file.lock_path, lease):
            raise SessionBusyError(lease.session_id)

    def _holds(self, sql: Sql, lease: Lease) -> bool:
        return _locks.holds(lease)

    async def _release(self, lease: Lease) -> None:
        _locks.release(lease)

    def _disown(self, leases: Collection[Lease]) -> None:
        for lease in leases:
            _locks.release(lease)

    def _in_use(self, sql: Sql, session_ids: Sequence[str]) -> set[str]:
        return _locks.held(_lock_path(self.path.resolve()), session_ids)

    async def purge_indexes(self) -> None:
        await super().purge_indexes()
        # These are submitted as reads, since neither can run in a transaction.
        await self._read(_rewrite_file)
        await self._read(_empty_log)

    def _match(self, sql: Sql, namespace: str, wanted: list[str], limit: int) -> list[Any]:
        return sql(
            "SELECT id, text, created_at FROM note_index JOIN notes ON number = note_index.rowid"
            " WHERE note_index MATCH ? AND namespace = ? ORDER BY rank, created_at DESC LIMIT ?",
            (" OR ".join(f'"{word}"' for word in wanted), namespace, limit),
        ).fetchall()


class _File:
    """One connection to the file, and the transactions on it. It reconnects if the file is replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock_path: Path | None = None
        """None while there is no file, and so no session to hold."""
        self.in_use = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._identity: list[int] = []
        self._is_snapshot = False
        self._is_synced: bool | None = None
        with _files_guard:
            _files.add(self)

    def run(self, jobs: list[Job[Any]]) -> None:
        """Run the reads, then the leases, and then all the writes in one transaction."""
        reads, leases, writes = [], [], []
        for job in jobs:
            if job.access is Access.READ:
                reads.append(job)
            elif job.access is Access.LEASE:
                leases.append(job)
            else:
                writes.append(job)
        with self.in_use:
            for group in filter(None, (reads, leases, writes)):
                settle(group, self._outcomes(group))

    def close(self) -> None:
        with self.in_use:
            connection, self._connection, self.lock_path = self._connection, None, None
            self._is_snapshot, self._is_synced = False, None
            if connection is not None:
                connection.close()

    def _outcomes(self, jobs: list[Job[Any]]) -> list[Any]:
        """Return each job's result or error. One job's failure does not undo another's work."""
        accesses = set(map(attrgetter("access"), jobs))
        try:
            if connection := self._connect(max(accesses)):
                return self._run_on(connection, jobs, accesses)
            with closing(_sqlite_file.empty_store()) as connection:
                return self._run_on(connection, jobs, accesses)
        except Exception as error:
            return [self._explained(error)] * len(jobs)

    def _run_on(
        self, connection: sqlite3.Connection, jobs: list[Job[Any]], accesses: set[Access]
    ) -> list[Any]:
        if jobs[0].access is Access.LEASE:
            _sqlite_file.check_unchanged(connection, self.path)
        if jobs[0].access < Access.EDIT:
            return [self._outcome_of(job.work, connection.execute) for job in jobs]
        is_synced = accesses != {Access.WRITE_UNSYNCED}
        try:
            return self._transact(connection, jobs, is_synced)
        except sqlite3.Error:
            # Retry each job alone, since the fault may have passed, or be due to just one of them.
            return [
                self._outcome_of(lambda alone: self._transact(connection, [alone], is_synced)[0], job)
                for job in jobs
            ]

    def _outcome_of(self, work: Callable[[T], Any], argument: T) -> Any:
        try:
            return work(argument)
        except Exception as error:
            return self._explained(error)

    def _explained(self, error: Exception) -> Exception:
        return _sqlite_file.explain(self.path, error) if isinstance(error, _FAULTS) else error

    def _transact(self, connection: sqlite3.Connection, jobs: list[Job[Any]], is_synced: bool) -> list[Any]:
        if is_synced != self._is_synced:
            connection.execute(f"PRAGMA synchronous = {'FULL' if is_synced else 'NORMAL'}")
            self._is_synced = is_synced
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:  # The busy timeout has already passed, so do not retry.
            raise _sqlite_file.explain(self.path, error) from None
        with connection:
            _sqlite_file.check_unchanged(connection, self.path)
            if len(jobs) == 1:
                return [jobs[0].work(connection.execute)]
            # Jobs seldom fail, so they get a savepoint each only after one has.
            outcome = self._attempt(connection, lambda sql: [job.work(sql) for job in jobs])
            if isinstance(outcome, list):
                return outcome
            return [self._attempt(connection, job.work) for job in jobs]

    def _attempt(self, connection: sqlite3.Connection, work: Callable[[Sql], Any]) -> Any:
        connection.execute("SAVEPOINT job")
        try:
            outcome = work(connection.execute)
        except sqlite3.Error:
            raise
        except Exception as error:
            connection.execute("ROLLBACK TO job")
            outcome = self._explained(error)
        connection.execute("RELEASE job")
        return outcome

    def _connect(self, access: Access) -> sqlite3.Connection | None:
        # Writes to a file that has been deleted or replaced would succeed, and be lost.
        is_current = self._connection is not None and self._identity == self._identify()
        if is_current and not (self._is_snapshot and access is not Access.READ):
            return self._connection
        self.close()
        real = self.path.resolve()
        try:
            self._connection = _sqlite_file.connect(real, create=access not in (Access.READ, Access.EDIT))
        except sqlite3.Error as error:
            if access is not Access.READ or not _sqlite_file.is_unwritable(error):
                raise
            self._connection, self._is_snapshot = _sqlite_file.snapshot(real), True
        self._identity = self._identify()
        self.lock_path = _lock_path(real) if self._connection else None
        return self._connection

    def _identify(self) -> list[int]:
        """Return a value that changes if the file is replaced or, for a snapshot, if it is modified."""
        identity: list[int] = []
        try:
            status = self.path.stat()
            identity += status.st_dev, status.st_ino
            if self._is_snapshot:
                identity.append(status.st_mtime_ns)
                identity.append(Path(f"{self.path.resolve()}-wal").stat().st_mtime_ns)
        except FileNotFoundError:
            pass
        return identity


def _rewrite_file(sql: Sql) -> None:
    """When SQLite rebalances a page, it can leave a row's old copy in the page's unused space."""
    [(size,)] = sql("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchall()
    if size <= _MAX_REWRITTEN_BYTES:
        sql("VACUUM")


def _empty_log(sql: Sql) -> None:
    """Truncate the write-ahead log, which keeps erased text. The wait is short, since it blocks writers."""
    sql("PRAGMA busy_timeout = 1000")
    try:
        sql("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        sql(f"PRAGMA busy_timeout = {_sqlite_file.BUSY_SECONDS * 1000:.0f}")


def _lock_path(real: Path) -> Path:
    return real.with_name(f"{real.name}-lock")


_files: WeakSet[_File] = WeakSet()
_files_guard = threading.Lock()
_paused: list[_File] = []


def _close_before_fork() -> None:
    # A child that inherits a connection believes that it holds the parent's locks, and can corrupt the file.
    _files_guard.acquire()
    _paused.extend(_files)
    for file in _paused:
        file.in_use.acquire()
        file.close()


def _resume_after_fork() -> None:
    while _paused:
        _paused.pop().in_use.release()
    _files_guard.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork, after_in_parent=_resume_after_fork, after_in_child=_resume_after_fork
    )
