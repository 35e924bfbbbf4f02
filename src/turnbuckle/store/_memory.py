"""The store that lasts as long as its process. Every turn without a session runs on it, so it does little."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import asdict

from turnbuckle._text import new_id
from turnbuckle.exceptions import SessionBusyError
from turnbuckle.store._base import (
    BuiltinStore,
    Shared,
    check_listing,
    check_name,
    closed,
    now,
    to_datetime,
    to_microseconds,
)
from turnbuckle.store._memory_rules import MemoryRules
from turnbuckle.store._outline import Outline
from turnbuckle.store._words import query_words, words
from turnbuckle.turn.journal import Entry, Journal, LateOutcome, Note, SessionInfo
from turnbuckle.turn.session import SessionState
from turnbuckle.turn.shared import Change


class _Session:
    __slots__ = (
        "_outline",
        "_outlined",
        "created_at",
        "entries",
        "id",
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
        self._outlined = 0

    def add(self, entries: Sequence[Entry]) -> None:
        self.entries += entries
        self.updated_at = now()
        for entry in entries:
            self.state.apply(entry)

    def info(self) -> SessionInfo:
        outline = self._outline = self._outline or Outline()
        outline.advance(self.entries[self._outlined :])
        self._outlined = len(self.entries)
        return SessionInfo(
            id=self.id,
            created_at=to_datetime(self.created_at),
            updated_at=to_datetime(self.updated_at),
            parent_id=self.parent_id,
            **asdict(outline.summary),
        )


class _MemoryJournal:
    __slots__ = ("_session", "_store", "state")

    def __init__(self, store: MemoryStore, session: _Session) -> None:
        self._store = store
        self._session = session
        self.state = session.state

    async def append(self, entries: Sequence[Entry], spend: Sequence[Change] = ()) -> None:
        with self._store._lock:
            if self._session.writer is not self:
                raise closed(self._session.id)
            if spend:
                self._store._apply_rules(self._session.id, spend)
            if entries:
                self._session.add(entries)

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


class MemoryStore(MemoryRules, BuiltinStore):
    """Keeps sessions as objects in this process. Entries are held as given, not copied."""

    durable = False

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._sessions: dict[str, _Session] = {}
        self._children: dict[str, set[str]] = {}
        self._notes: dict[str, dict[str, tuple[Note, frozenset[str]]]] = {}

    def __repr__(self) -> str:
        return "MemoryStore()"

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
            family = [name for name in self._family(session_id) if name in self._sessions]
            for name in family:
                if self._sessions[name].writer is not None:
                    raise SessionBusyError(name)
            self._remove(family)
            return session_id in family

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
        """There is nothing to let go of, so the sessions stay."""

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
            if self._grants:
                self._grants = {id: k for id, k in self._grants.items() if k.grant.session_id != name}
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

    async def _backdate(self, info: SessionInfo) -> None:
        with self._lock:
            session = self._sessions[info.id]
            session.created_at = to_microseconds(info.created_at)
            session.updated_at = to_microseconds(info.updated_at)
