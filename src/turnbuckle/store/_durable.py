"""A store on a SQL database. Subclasses supply transactions, leases and the search query.

A lease keeps a second writer out. Behind it, every append checks that nobody else has written, so a
lease that is lost in any way cannot put two writers' entries in one journal.
"""

from __future__ import annotations

import asyncio
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from decimal import Decimal
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

from turnbuckle._cancellation import finish
from turnbuckle._text import new_id
from turnbuckle.exceptions import SessionBusyError
from turnbuckle.store import _rows as rows
from turnbuckle.store import _rule_rows as rule_rows
from turnbuckle.store._base import BuiltinStore, Shared, check_listing, check_name, closed, now, to_datetime
from turnbuckle.store._codec import escape
from turnbuckle.store._folded import Folded, FoldedCache
from turnbuckle.store._rows import Row
from turnbuckle.store._rules import total
from turnbuckle.store._sql import Sql
from turnbuckle.store._words import query_words
from turnbuckle.store._workers import Workers
from turnbuckle.turn import journal
from turnbuckle.turn.journal import Entry, Journal, LateOutcome, Note, SessionInfo
from turnbuckle.turn.pending import EarlierAttempt
from turnbuckle.turn.shared import Account, Change, StoredGrant

T = TypeVar("T")

# A power cut that loses one of these leaves what a crash just before it would have left: no tool has
# run and nobody has been told anything on its strength. The next synced commit takes it to disk too.
_NEED_NO_SYNC = (journal.TurnStarted, journal.TurnResumed, journal.MessageAdded, journal.CallFinished)


class Access(IntEnum):
    READ = 0
    EDIT = 1
    """Changes only what is there, so a missing file stays missing."""
    WRITE_UNSYNCED = 2
    WRITE = 3


class Job(NamedTuple):
    """One transaction. `work` may be run again after a fault, and its result counts only once committed."""

    work: Callable[[Sql], Any]
    access: Access
    future: Future[Any]
    queued_at: float


class Lease(NamedTuple):
    session_id: str
    token: int


class DurableStore(BuiltinStore):
    durable = True

    def __init__(self, workers: Workers[Job]) -> None:
        self._workers = workers
        self._cache = FoldedCache()

    @abstractmethod
    def _acquire(self, sql: Sql, lease: Lease) -> None:
        """Raises `SessionBusyError` if a live writer has the session."""

    @abstractmethod
    def _holds(self, sql: Sql, lease: Lease) -> bool:
        """Whether the lease is still held. If so, it is until the transaction ends."""

    @abstractmethod
    async def _release(self, lease: Lease) -> None:
        """Never fails, and does nothing to a lease that was lost or never won."""

    @abstractmethod
    def _match(self, sql: Sql, namespace: str, wanted: list[str], limit: int) -> list[Any]:
        """The id, text and time of the notes that have any of these words, best first."""

    def _submit(self, work: Callable[[Sql], T], access: Access) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._workers.submit(Job(work, access, future, time.monotonic()))
        return future

    async def _read(self, work: Callable[[Sql], T]) -> T:
        return await asyncio.wrap_future(self._submit(work, Access.READ))

    async def _write(self, work: Callable[[Sql], T], access: Access = Access.WRITE) -> T:
        return await finish(self._submit(work, access))

    async def open(self, session_id: str, *, parent_id: str | None = None) -> Journal:
        check_name("session id", session_id)
        check_name("session id", parent_id or "")
        lease = Lease(session_id, rows.new_token())

        def load(sql: Sql) -> Folded:
            folded = self._cache.take(session_id)
            unseen = rows.read_after(sql, session_id, folded.length, folded.stamp)
            if unseen is None:
                folded, unseen = Folded(), rows.read(sql, session_id, 0)
            folded.extend(unseen)
            folded.outline.advance([row.entry for row in unseen])
            return folded

        try:
            await self._write(lambda sql: self._acquire(sql, lease), Access.WRITE_UNSYNCED)
            return _DurableJournal(self, lease, parent_id, await self._read(load))
        except (Exception, asyncio.CancelledError):
            await self._release(lease)
            raise

    async def record_late(self, session_id: str, outcome: LateOutcome) -> None:
        row = Row.of(outcome)
        await self._write(lambda sql: rows.append_late(sql, session_id, row), Access.EDIT)

    async def entries(self, session_id: str, *, start: int = 0) -> list[Entry]:
        return await self._read(lambda sql: [row.entry for row in rows.read(sql, session_id, max(start, 0))])

    async def sessions(
        self,
        *,
        status: str | None = None,
        parent_id: str | None = None,
        limit: int | None = None,
        owner: str | None = None,
        tenant: str | None = None,
    ) -> list[SessionInfo]:
        check_listing(limit, status)
        return await self._read(
            lambda sql: rows.sessions(
                sql, limit, status=status, parent_id=parent_id, owner=owner, tenant=tenant
            )
        )

    async def delete(self, session_id: str) -> bool:
        check_name("session id", session_id)
        token = rows.new_token()
        leases: set[Lease] = set()

        def work(sql: Sql) -> bool:
            family = rows.family(sql, session_id)
            for name in family:
                leases.add(lease := Lease(name, token))
                self._acquire(sql, lease)
            return session_id in self._remove(sql, family)

        try:
            return await self._write(work, Access.EDIT)
        finally:
            await asyncio.shield(asyncio.gather(*map(self._release, leases)))

    def _remove(self, sql: Sql, names: list[str]) -> list[str]:
        for name in names:
            self._cache.take(name)
        return [name for name in names if rows.remove(sql, name)]

    async def remember(self, namespace: str, text: str) -> Note:
        check_name("namespace", namespace)
        note = Note(new_id("note"), text, to_datetime(now()))
        await self._write(lambda sql: rows.add_notes(sql, [(namespace, note)]))
        return note

    async def search(self, namespace: str, query: str, *, limit: int = 10) -> list[Note]:
        check_listing(limit)

        def work(sql: Sql) -> list[Note]:
            wanted = query_words(query)
            found = self._match(sql, escape(namespace), wanted, min(limit, 2**62)) if wanted else []
            return [rows.note(*fields) for fields in found]

        return await self._read(work)

    async def forget(self, namespace: str, note_id: str) -> bool:
        return await self._write(lambda sql: rows.forget(sql, namespace, note_id), Access.EDIT)

    async def close(self) -> None:
        """Let go of threads and connections. Open journals stay open, and any later use reconnects."""
        await finish(self._workers.stop())

    async def totals(self, accounts: Sequence[Account]) -> dict[Account, Decimal]:
        return await self._read(lambda sql: rule_rows.totals(sql, accounts))

    async def accounts(
        self, *, budget_id: str | None = None, tenant: str | None = None, period: str | None = None
    ) -> dict[Account, Decimal]:
        found = await self._read(
            lambda sql: rule_rows.accounts(sql, budget_id=budget_id, tenant=tenant, period=period)
        )
        return {account: total(shares) for account, shares in found.items()}

    async def holders(self, keys: Sequence[str]) -> dict[str, EarlierAttempt]:
        return await self._read(lambda sql: rule_rows.holders(sql, keys))

    async def grants_for(
        self, tool_name: str, tenant: str | None, session_ids: Sequence[str]
    ) -> list[StoredGrant]:
        return await self._read(lambda sql: rule_rows.grants_for(sql, tool_name, tenant, session_ids))

    async def stored_grants(self, *, tenant: str | None = None) -> list[StoredGrant]:
        return await self._read(lambda sql: rule_rows.stored_grants(sql, tenant))

    async def revoke_grant(self, grant_id: str, *, tenant: str | None = None) -> bool:
        return await self._write(lambda sql: rule_rows.revoke_grant(sql, grant_id, tenant), Access.EDIT)

    async def _export(self) -> Shared:
        return await self._read(lambda sql: Shared(rule_rows.export(sql), rows.all_notes(sql)))

    async def _merge(self, shared: Shared) -> None:
        def work(sql: Sql) -> None:
            rule_rows.merge(sql, shared.rules)
            rows.add_notes(sql, shared.notes)

        await self._write(work)

    async def _backdate(self, info: SessionInfo) -> None:
        await self._write(lambda sql: rows.backdate(sql, info))


class _DurableJournal:
    def __init__(self, store: DurableStore, lease: Lease, parent_id: str | None, folded: Folded) -> None:
        self._store, self._lease, self._parent_id, self._folded = store, lease, parent_id, folded
        self._closed = False
        self.state = folded.state

    async def append(self, entries: Sequence[Entry], spend: Sequence[Change] = ()) -> None:
        folded, session_id = self._folded, self._lease.session_id
        if self._closed:
            raise closed(session_id)
        new = [Row.of(entry) for entry in entries]
        folded.outline.advance(entries)
        summary = folded.outline.summary

        def work(sql: Sql) -> list[Row]:
            if not self._store._holds(sql, self._lease):
                raise SessionBusyError(session_id)
            if new:
                rows.summarise(sql, session_id, self._parent_id, summary)
            added = rows.append(sql, session_id, folded.length, folded.stamp, new)
            rule_rows.apply(sql, session_id, spend)
            return added

        unsynced = not spend and all(isinstance(entry, _NEED_NO_SYNC) for entry in entries)
        future = self._store._submit(work, Access.WRITE_UNSYNCED if unsynced else Access.WRITE)
        try:
            await finish(future)
        finally:
            if future.done() and future.exception() is None:
                folded.extend(future.result())
            else:
                folded.outline.undo()

    async def close(self, *, discard: bool = False) -> None:
        if self._closed:
            return
        self._closed = True
        store, lease = self._store, self._lease

        def remove(sql: Sql) -> None:
            if store._holds(sql, lease):
                store._remove(sql, rows.family(sql, lease.session_id))

        try:
            if discard:
                await store._write(remove, Access.EDIT)
            elif self._folded.length:
                store._cache.put(lease.session_id, self._folded)
        finally:
            await store._release(lease)
