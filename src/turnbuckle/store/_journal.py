"""The writer of one session in a SQL store."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import msgspec

from turnbuckle.exceptions import SessionBusyError, StoreError
from turnbuckle.messages import ModelRequest
from turnbuckle.store import _request_rows as request_rows
from turnbuckle.store import _rows as rows
from turnbuckle.store import _rule_rows as rule_rows
from turnbuckle.store._base import Access, closed, now
from turnbuckle.store._folded import Folded
from turnbuckle.store._index import Update
from turnbuckle.store._queue import Dequeue
from turnbuckle.store._rows import Row
from turnbuckle.store._sql import Sql
from turnbuckle.turn import journal
from turnbuckle.turn.journal import Entry

if TYPE_CHECKING:
    from turnbuckle.store._durable import DurableStore

# These entries need no fsync. If a power cut loses one, the session looks as if it had crashed just before,
# since no tool or notification depends on the entry. The next synced commit takes it to disk too.
_NEED_NO_SYNC = {
    journal.TurnStarted,
    journal.TurnResumed,
    journal.MessageAdded,
    journal.CallFinished,
    Dequeue,
}

_QUICK_TO_READ = 2**16
"""A new session of up to this many bytes is not cached. It would push out others, and may never be used."""


class Lease(msgspec.Struct, frozen=True, gc=False):
    session_id: str
    token: int


class DurableJournal:
    """A `BatchingJournal`. Its `state` has the committed entries, and then those held for the next commit."""

    def __init__(
        self,
        store: DurableStore,
        lease: Lease,
        parent_id: str | None,
        folded: Folded,
        *,
        is_new: bool = False,
    ) -> None:
        """`is_new` means that the id was just made up. The first append then takes the lease."""
        self._is_new, self._is_leased = is_new, not is_new
        self._store, self._lease, self._parent_id, self._folded = store, lease, parent_id, folded
        self._closed = self._abandoned = False
        self._held: list[Row] = []
        self.state = folded.state
        self.queue_was_empty = False

    def hold(self, entries: Sequence[Entry]) -> None:
        self._held += self._rows(entries)
        self.queue_was_empty = False
        for entry in entries:
            self.state.apply(entry)

    async def append(
        self, entries: Sequence[Entry], spend: Sequence[Any] = (), *, with_events: bool = True
    ) -> None:
        store, folded, session_id = self._store, self._folded, self._lease.session_id
        new, length, stamp = self._held + self._rows(entries), folded.length, folded.stamp
        batch = [row.entry for row in new]
        kinds = set(map(type, chain(batch, spend)))
        folded.outline.advance(batch)
        update = Update(session_id, self._parent_id, folded.outline, batch, now(), is_first=not length)
        ends_a_step = journal.TurnStarted not in kinds and any(map(_is_request, batch))

        def work(sql: Sql) -> tuple[list[Row], bool]:
            if not self._is_leased:
                store._acquire(sql, self._lease)
            elif not store._holds(sql, self._lease):
                raise SessionBusyError(session_id)
            if new:
                update.write_session(sql)
            added = rows.append(sql, session_id, length, stamp, new)
            if spend:
                rule_rows.apply(sql, session_id, spend)
                request_rows.apply(sql, session_id, spend)
            if new:
                start = length + len(added) - len(new)
                update.write_lists(sql, start)
                if with_events:
                    update.write_events(sql, start)
            return added, ends_a_step and not request_rows.has_queued(sql, session_id)

        job = store._submit(work, Access.WRITE_UNSYNCED if kinds <= _NEED_NO_SYNC else Access.WRITE)
        try:
            await job.finish(store._is_stuck)
        finally:
            if job.succeeded:
                added, self.queue_was_empty = job.result()
                self._held, self._is_leased = [], True
                folded.count(added)  # These may include late outcomes, which change no state.
                for entry in entries:
                    self.state.apply(entry)
            else:
                folded.outline.undo()
                self._abandoned = job.abandoned
                if job.abandoned and not self._is_leased:  # It may yet take the lease, after `close`.
                    job.when_done(partial(store._disown, [self._lease]))
        if folded.outline.correct(self.state):
            await self._correct_lists()

    def _rows(self, entries: Sequence[Entry]) -> list[Row]:
        session_id = self._lease.session_id
        if self._closed:
            raise closed(session_id)
        if self._abandoned:
            raise StoreError(
                f"The store did not confirm the last write to session {session_id!r}. Open the session again."
            )
        return rows.encoded(entries, self._lease.token)

    async def _correct_lists(self) -> None:
        store, outline = self._store, self._folded.outline
        update = Update(self._lease.session_id, self._parent_id, outline, (), now(), is_first=False)

        def work(sql: Sql) -> None:
            if store._holds(sql, self._lease):
                update.write_correction(sql)

        with suppress(StoreError):  # The entries are committed, and a later turn corrects the lists.
            await store._write(work, Access.WRITE_UNSYNCED)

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
            elif not self._held and self._folded.size > (_QUICK_TO_READ if self._is_new else 0):
                store._cache.put(lease.session_id, self._folded)
        finally:
            await store._release(lease)


def _is_request(entry: Entry) -> bool:
    return type(entry) is journal.MessageAdded and type(entry.message) is ModelRequest
