"""The store that lasts as long as its process. Turns without a session use it, so it must be cheap.

Journals are plain objects. Lists, events, request keys and queues use the other stores' tables, in a SQLite
database in memory that is made when one of them is first used. Until then an append costs nothing for them.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

from msgspec.structs import asdict

from turnbuckle._text import new_id
from turnbuckle.exceptions import SessionBusyError, StoreError
from turnbuckle.store import _request_rows as request_rows
from turnbuckle.store import _rows as rows
from turnbuckle.store._audit import Remains
from turnbuckle.store._base import (
    Access,
    BuiltinStore,
    Shared,
    check_listing,
    check_name,
    closed,
    erased,
    now,
    to_datetime,
    to_microseconds,
)
from turnbuckle.store._index import Update
from turnbuckle.store._memory_rules import MemoryRules
from turnbuckle.store._outline import Outline
from turnbuckle.store._queue import Dequeue, QueuedMessage
from turnbuckle.store._requests import RequestKey
from turnbuckle.store._search import SQLiteSearch
from turnbuckle.store._sql import Sql
from turnbuckle.store._tables import Tables
from turnbuckle.store._words import query_words, words
from turnbuckle.turn.journal import Entry, Journal, LateOutcome, Note, Receipted, SessionInfo
from turnbuckle.turn.session import SessionState

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")


class _Session:
    """One session. `state` has all of `entries` applied, and `writer` is its only open journal, if any."""

    __slots__ = (
        "_outline",
        "created_at",
        "entries",
        "id",
        "outlined",
        "parent_id",
        "state",
        "updated_at",
        "writer",
    )

    def __init__(self, session_id: str, parent_id: str | None) -> None:
        self.id = session_id
        self.parent_id = parent_id
        self.entries: list[Entry] = []
        self.state = SessionState()
        self.created_at = self.updated_at = now()
        self.writer: _MemoryJournal | None = None
        self._outline: Outline | None = None
        self.outlined = 0

    def add(self, entries: Sequence[Entry]) -> None:
        self.entries += entries
        self.updated_at = now()
        for entry in entries:
            self.state.apply(entry)

    def outline(self) -> Outline:
        """The session's outline, which is brought up to date only when it is read."""
        outline = self._outline = self._outline or Outline()
        if self.outlined < len(self.entries):
            outline.advance(self.entries[self.outlined :])
            outline.correct(self.state)
            self.outlined = len(self.entries)
        return outline

    def info(self) -> SessionInfo:
        return SessionInfo(
            id=self.id,
            created_at=to_datetime(self.created_at),
            updated_at=to_datetime(self.updated_at),
            parent_id=self.parent_id,
            **asdict(self.outline().summary),
        )

    def add_receipt_rows(self, sql: Sql, entries: Sequence[Entry], start: int) -> None:
        for position, entry in enumerate(entries, start):
            if type(entry) is Receipted:
                rows.add(sql, self.id, position, rows.encoded([entry], stamp=0))


class _MemoryJournal:
    """The writer of one session. It can append only while it is that session's `writer`."""

    __slots__ = ("_session", "_store", "state")

    def __init__(self, store: MemoryStore, session: _Session) -> None:
        self._store = store
        self._session = session
        self.state = session.state

    async def append(
        self, entries: Sequence[Entry], spend: Sequence[Any] = (), *, with_events: bool = True
    ) -> None:
        store, session = self._store, self._session
        with store._lock:
            if session.writer is not self:
                raise closed(session.id)
            if store._database is not None or (spend and any(map(_needs_tables, spend))):
                self._append_with_tables(entries, spend, with_events)
                return
            if spend:
                store._apply_rules(session.id, spend)
            if entries:
                session.add(entries)

    def _append_with_tables(self, entries: Sequence[Entry], spend: Sequence[Any], with_events: bool) -> None:
        store, session = self._store, self._session
        with store._transaction() as sql:
            outline, start = session.outline(), len(session.entries)
            outline.advance(entries)
            try:
                if entries:
                    update = Update(
                        session.id, session.parent_id, outline, entries, now(), is_first=not start
                    )
                    update.write_session(sql)
                    session.add_receipt_rows(sql, entries, start)
                    update.write_lists(sql, start)
                    if with_events:
                        update.write_events(sql, start)
                request_rows.apply(sql, session.id, spend)
                store._apply_rules(session.id, spend)  # Do this last, since it cannot be rolled back.
            except BaseException:
                outline.undo()
                raise
            if entries:
                session.add(entries)
                session.outlined = len(session.entries)
            if outline.correct(session.state):
                Update(session.id, session.parent_id, outline, (), now(), is_first=False).write_correction(
                    sql
                )

    async def close(self, *, discard: bool = False) -> None:
        store, session = self._store, self._session
        with store._lock:
            if session.writer is not self:
                return
            session.writer = None
            if discard:
                store._remove(store._family(session.id))
            elif not session.entries:
                store._remove([session.id])


class MemoryStore(MemoryRules, Tables, BuiltinStore):
    """Keeps sessions as objects in this process. Entries are held as given, not copied."""

    durable = False
    _search = SQLiteSearch()

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._sessions: dict[str, _Session] = {}
        self._database: sqlite3.Connection | None = None
        self._children: dict[str, set[str]] = {}
        self._notes: dict[str, dict[str, tuple[Note, frozenset[str]]]] = {}

    def __repr__(self) -> str:
        return "MemoryStore()"

    def __deepcopy__(self, memo: dict[int, Any]) -> MemoryStore:
        from turnbuckle._sync import run_sync
        from turnbuckle.store._copy import copy_store

        run_sync(copy_store(self, copy := MemoryStore()))
        return copy

    async def open(self, session_id: str, *, parent_id: str | None = None) -> Journal:
        check_name("session id", session_id)
        if parent_id is not None:
            check_name("session id", parent_id)
        with self._lock:
            session = self._sessions.get(session_id)
            if session is None:
                session = self._sessions[session_id] = _Session(session_id, parent_id)
                if parent_id is not None:
                    self._children.setdefault(parent_id, set()).add(session_id)
            elif session.writer is not None:
                raise SessionBusyError(session_id)
            elif session.state.last_receipt and session.state.last_receipt.erases:
                raise erased(session_id)
            session.writer = _MemoryJournal(self, session)
            return session.writer

    async def record_late(self, session_id: str, outcome: LateOutcome) -> None:
        with self._lock:
            if (session := self._sessions.get(session_id)) and session.entries:
                session.add([outcome])

    async def entries(self, session_id: str, *, start: int = 0) -> list[Entry]:
        with self._lock:
            session = self._sessions.get(session_id)
            return session.entries[max(start, 0) :] if session else []

    async def read_journals(self, starts: Mapping[str, int]) -> dict[str, list[Entry] | StoreError]:
        return {id: await self.entries(id, start=start) for id, start in starts.items()}

    async def descendants(self, session_ids: Sequence[str]) -> list[SessionInfo]:
        with self._lock:
            names = {name for id in session_ids for name in self._family(id)[1:]}
            found = [session for name in names if (session := self._sessions[name]).entries]
            return [each.info() for each in sorted(found, key=lambda each: (-each.updated_at, each.id))]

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
        with self._lock:
            names = self._sessions if parent_id is None else self._children.get(parent_id, ())
            found = [
                session
                for name in names
                if (session := self._sessions[name]).entries and status in (None, session.state.status)
            ]
            found.sort(key=lambda session: (-session.updated_at, session.id))
            infos = (session.info() for session in found)
            return [i for i in infos if owner in (None, i.owner) and tenant in (None, i.tenant)][:limit]

    async def delete(self, session_id: str) -> bool:
        with self._lock:
            family = self._idle_family(session_id)
            self._remove(family)
            return session_id in family

    async def erase_family(self, session_id: str, erase: Callable[[str, list[Entry]], Remains]) -> list[str]:
        with self._lock, self._transaction() as sql:
            family = {
                name: erase(name, self._sessions[name].entries[:]) for name in self._idle_family(session_id)
            }
            for name, remains in family.items():
                rows.replace_journal(sql, self._sessions[name].info(), remains.entries)
            for name, remains in family.items():
                old = self._sessions[name]
                new = self._sessions[name] = _Session(name, old.parent_id)
                new.add(remains.entries)
                new.created_at, new.updated_at = old.created_at, old.updated_at
                self._erase_rules(name, remains.accounts)
                for namespace, text in remains.notes:
                    notes = self._notes.get(namespace, {})
                    self._notes[namespace] = {id: kept for id, kept in notes.items() if kept[0].text != text}
            self._list_rules(sql)
            return list(family)

    def _idle_family(self, session_id: str) -> list[str]:
        family = [name for name in self._family(session_id) if name in self._sessions]
        for name in family:
            if self._sessions[name].writer is not None:
                raise SessionBusyError(name)
        return family

    async def remember(self, namespace: str, text: str) -> Note:
        check_name("namespace", namespace)
        note = Note(new_id("note"), text, to_datetime(now()))
        self._add_notes([(namespace, note)])
        return note

    async def search(self, namespace: str, query: str, *, limit: int = 10) -> list[Note]:
        check_listing(limit)
        wanted = set(query_words(query))
        with self._lock:
            notes = list(self._notes.get(namespace, {}).values())
        matches = [(note, shared) for note, known in notes if (shared := wanted & known)]
        frequency = Counter(word for _, shared in matches for word in shared)
        matches.sort(key=lambda m: (sum(1 / frequency[word] for word in m[1]), m[0].created_at), reverse=True)
        return [note for note, _ in matches[:limit]]

    async def forget(self, namespace: str, note_id: str) -> bool:
        with self._lock:
            return self._notes.get(namespace, {}).pop(note_id, None) is not None

    async def close(self) -> None:
        """Do nothing. There is no connection to close, and the sessions are kept."""

    def _family(self, session_id: str) -> list[str]:
        family = [session_id]
        for name in family:
            if name in self._children:
                family += self._children[name] - {session_id}
        return family

    def _remove(self, names: list[str]) -> None:
        for name in names:
            session = self._sessions.pop(name)
            session.writer = None
            if self._database is not None and session.entries:
                with self._transaction() as sql:
                    rows.remove(sql, name)
            if self._grants:
                self._remove_grants(name)
            if session.parent_id is not None:
                self._children[session.parent_id].remove(name)
                if not self._children[session.parent_id]:
                    del self._children[session.parent_id]

    async def _export(self) -> Shared:
        with self._lock:
            return Shared(
                self._export_rules(),
                [(namespace, note) for namespace, notes in self._notes.items() for note, _ in notes.values()],
            )

    async def _merge(self, shared: Shared) -> None:
        with self._lock:
            self._merge_rules(shared.rules)
        self._add_notes(shared.notes)

    def _add_notes(self, notes: list[tuple[str, Note]]) -> None:
        indexed = [(namespace, note, frozenset(words(note.text))) for namespace, note in notes]
        with self._lock:
            for namespace, note, known in indexed:
                self._notes.setdefault(namespace, {}).setdefault(note.id, (note, known))

    async def _append_copied(self, journal: Journal, entries: Sequence[Entry]) -> None:
        await cast(_MemoryJournal, journal).append(entries, with_events=False)

    async def _backdate(self, info: SessionInfo, entries: Sequence[Entry]) -> None:
        with self._lock:
            session = self._sessions[info.id]
            session.created_at = to_microseconds(info.created_at)
            session.updated_at = to_microseconds(info.updated_at)
            if self._database is not None:
                with self._transaction() as sql:
                    rows.reindex(sql, info, entries)

    async def queued(self, session_id: str) -> list[QueuedMessage]:
        return [] if self._database is None else await super().queued(session_id)

    async def in_use(self, session_ids: Sequence[str]) -> set[str]:
        with self._lock:
            return self._held(session_ids)

    def _in_use(self, sql: Sql, session_ids: Sequence[str]) -> set[str]:
        return self._held(session_ids)

    def _held(self, session_ids: Sequence[str]) -> set[str]:
        return {name for name in session_ids if (session := self._sessions.get(name)) and session.writer}

    async def _write(self, work: Callable[[Sql], T], access: Access = Access.WRITE) -> T:
        with self._lock, self._transaction() as sql:
            return work(sql)

    _read = _write

    async def _scan(self, work: Callable[[Sql], T]) -> T:
        with self._lock:
            if self._changed_accounts or self._changed_grants:
                with self._transaction() as sql:  # It is apart from `work`, which may raise and roll back.
                    self._list_rules(sql)
            with self._transaction() as sql:
                return work(sql)

    @contextmanager
    def _transaction(self) -> Iterator[Sql]:
        """Open a transaction on the tables. The caller must hold the lock."""
        database = self._database = self._database or self._make_tables()
        with database:
            database.execute("BEGIN")
            yield database.execute

    def _make_tables(self) -> sqlite3.Connection:
        from turnbuckle.store._sqlite_file import empty_store

        database = empty_store()
        weakref.finalize(self, database.close).atexit = False
        for session in self._sessions.values():
            if session.entries:
                session.add_receipt_rows(database.execute, session.entries, 0)
                rows.reindex(database.execute, session.info(), session.entries)
        return database


def _needs_tables(change: object) -> bool:
    return isinstance(change, RequestKey) or (isinstance(change, Dequeue) and bool(change.ids))
