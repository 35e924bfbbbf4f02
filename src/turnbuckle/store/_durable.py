"""The base of the SQL stores. Subclasses supply transactions, leases and the search query.

A lease keeps a second writer out. As a second defence, every append checks that nobody else has written. So
even a lost lease cannot put two writers' entries in one journal.
"""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar, cast

from turnbuckle._text import new_id
from turnbuckle.exceptions import StoreError
from turnbuckle.store import _rows as rows
from turnbuckle.store import _rule_rows as rule_rows
from turnbuckle.store._audit import Remains
from turnbuckle.store._base import (
    Access,
    BuiltinStore,
    Shared,
    check_listing,
    check_name,
    erased,
    now,
    to_datetime,
)
from turnbuckle.store._codec import escape
from turnbuckle.store._folded import Folded, FoldedCache
from turnbuckle.store._jobs import Job
from turnbuckle.store._journal import DurableJournal, Lease
from turnbuckle.store._rows import Head
from turnbuckle.store._rules import total
from turnbuckle.store._sql import Sql
from turnbuckle.store._tables import Tables
from turnbuckle.store._words import query_words
from turnbuckle.store._workers import Workers
from turnbuckle.turn.journal import Entry, Journal, LateOutcome, Note, SessionInfo
from turnbuckle.turn.pending import EarlierAttempt
from turnbuckle.turn.shared import Account, StoredGrant

T = TypeVar("T")


class DurableStore(Tables, BuiltinStore):
    """A store on a SQL database. All its I/O runs on its own threads, so any event loop may use it."""

    durable = True

    def __init__(self, workers: Workers[Job[Any]], scanners: Workers[Job[Any]]) -> None:
        self._workers, self._scanners = workers, scanners
        self._cache = FoldedCache()
        self._unused_ids: set[str] = set()

    @abstractmethod
    def _acquire(self, sql: Sql, lease: Lease) -> None:
        """Take the lease, or keep it. Raises `SessionBusyError` if another live writer has the session."""

    @abstractmethod
    def _holds(self, sql: Sql, lease: Lease) -> bool:
        """Whether the lease is still held. If so, it stays held until the transaction ends."""

    @abstractmethod
    async def _release(self, lease: Lease) -> None:
        """Release the lease. This never fails, and does nothing if the lease was lost or never taken."""

    @abstractmethod
    def _disown(self, leases: Collection[Lease]) -> None:
        """Give the leases up without waiting for the database."""

    @abstractmethod
    def _match(self, sql: Sql, namespace: str, wanted: list[str], limit: int) -> list[Any]:
        """Return the id, text and time of the notes that have any of these words, best first."""

    def _is_stuck(self, job: Job[Any]) -> bool:
        """Whether a caller that has been cancelled should stop waiting for this write."""
        return False

    def _submit(self, work: Callable[[Sql], T], access: Access) -> Job[T]:
        self._workers.submit(job := Job(work, access))
        return job

    async def _read(self, work: Callable[[Sql], T]) -> T:
        return await self._submit(work, Access.READ).wait()

    async def _scan(self, work: Callable[[Sql], T]) -> T:
        self._scanners.submit(job := Job(work, Access.READ))
        return await job.wait()

    async def _write(self, work: Callable[[Sql], T], access: Access = Access.WRITE) -> T:
        return await self._submit(work, access).finish(self._is_stuck)

    def _new_session_id(self) -> str:
        """Make up an id. Nobody else can know it, so opening it needs no trip to the database."""
        self._unused_ids.add(session_id := new_id("session"))
        return session_id

    async def open(self, session_id: str, *, parent_id: str | None = None) -> Journal:
        check_name("session id", session_id)
        check_name("session id", parent_id or "")
        lease = Lease(session_id, rows.new_token())
        if session_id in self._unused_ids:
            self._unused_ids.discard(session_id)
            return DurableJournal(self, lease, parent_id, Folded(), is_new=True)

        def acquire(sql: Sql) -> Head:
            self._acquire(sql, lease)
            return rows.head(sql, session_id)

        job = self._submit(acquire, Access.LEASE)
        try:
            head = await job.finish(self._is_stuck)
            folded = self._cache.take(session_id)
            if (folded.length, folded.stamp) != (head.length, head.stamp):
                folded = await self._scan(partial(_catch_up, session_id, folded))
            if folded.outline.details.erased_at:
                raise erased(session_id)
            return DurableJournal(self, lease, head.parent_id if head.length else parent_id, folded)
        except (Exception, asyncio.CancelledError):
            await self._release_after(job, [lease])
            raise

    async def _release_after(self, job: Job[Any], leases: Collection[Lease]) -> None:
        """Release the leases that `job` takes once it is done, since an abandoned job may still take them."""
        if job.is_done:
            await asyncio.shield(asyncio.gather(*map(self._release, leases)))
        else:
            job.when_done(partial(self._disown, leases))

    async def record_late(self, session_id: str, outcome: LateOutcome) -> None:
        late = rows.encoded([outcome], rows.new_token())
        await self._write(lambda sql: rows.append_late(sql, session_id, late), Access.EDIT)

    async def entries(self, session_id: str, *, start: int = 0) -> list[Entry]:
        return await self._scan(lambda sql: [row.entry for row in rows.read(sql, session_id, max(start, 0))])

    async def read_journals(self, starts: Mapping[str, int]) -> dict[str, list[Entry] | StoreError]:
        return await self._scan(lambda sql: rows.read_many(sql, starts))

    async def descendants(self, session_ids: Sequence[str]) -> list[SessionInfo]:
        return await self._scan(lambda sql: rows.descendants(sql, session_ids))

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
        return await self._scan(
            lambda sql: rows.sessions(
                sql, limit, status=status, parent_id=parent_id, owner=owner, tenant=tenant
            )
        )

    async def delete(self, session_id: str) -> bool:
        return session_id in await self._with_family(session_id, self._remove)

    async def erase_family(self, session_id: str, erase: Callable[[str, list[Entry]], Remains]) -> list[str]:
        def work(sql: Sql, family: list[str]) -> list[str]:
            found = [info for name in family if (info := rows.find(sql, name))]
            accounts: list[Account] = []
            for info in found:
                self._cache.take(info.id)
                rows.lock(sql, info.id)
                remains = erase(info.id, [row.entry for row in rows.read(sql, info.id, 0)])
                rows.replace_journal(sql, info, remains.entries)
                rows.erase_notes(sql, remains.notes)
                accounts += remains.accounts
            erased_ids = [info.id for info in found]
            rule_rows.erase(sql, erased_ids, accounts)
            return erased_ids

        return await self._with_family(session_id, work)

    async def _with_family(self, session_id: str, work: Callable[[Sql, list[str]], T]) -> T:
        """Run `work` in one transaction that holds the leases of the session and all its descendants."""
        check_name("session id", session_id)
        token = rows.new_token()
        leases: set[Lease] = set()

        def holding(sql: Sql) -> T:
            family = rows.family(sql, session_id)
            for name in family:
                leases.add(lease := Lease(name, token))
                self._acquire(sql, lease)
            return work(sql, family)

        job = self._submit(holding, Access.EDIT)
        try:
            return await job.finish(self._is_stuck)
        finally:
            await self._release_after(job, leases)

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
        """Stop the threads and close the connections. Open journals stay open, and later use reconnects."""
        stopped = [workers.stop() for workers in {self._workers, self._scanners}]
        await asyncio.wait([asyncio.wrap_future(future) for future in stopped])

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

    async def _append_copied(self, journal: Journal, entries: Sequence[Entry]) -> None:
        await cast(DurableJournal, journal).append(entries, with_events=False)

    async def _backdate(self, info: SessionInfo, entries: Sequence[Entry]) -> None:
        await self._write(lambda sql: rows.reindex(sql, info, entries))


def _catch_up(session_id: str, folded: Folded, sql: Sql) -> Folded:
    unseen = rows.read_after(sql, session_id, folded.length, folded.stamp)
    if unseen is None:
        folded, unseen = Folded(), rows.read(sql, session_id, 0)
    folded.extend(unseen)
    folded.outline.advance([row.entry for row in unseen])
    folded.outline.correct(folded.state)
    return folded
