"""The queries that SQLite and PostgreSQL share. Each takes `sql`, which runs one statement."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from turnbuckle.exceptions import SessionBusyError, StoreError
from turnbuckle.store import _index as index
from turnbuckle.store._base import closed, now, to_datetime, to_microseconds
from turnbuckle.store._codec import UNREADABLE, decode, encode, escape, unescape
from turnbuckle.store._rule_rows import remove_grants
from turnbuckle.store._sql import Sql, insert, select_in, select_with
from turnbuckle.store._words import words
from turnbuckle.turn.journal import Entry, LateOutcome, Note, SessionInfo

INFO_COLUMNS = (
    "id, status, created_at, updated_at, agent, parent_id, message_count, owner, tenant, standalone"
)


class Head(NamedTuple):
    """Where a journal ends."""

    length: int
    stamp: int
    parent_id: str | None


class Row(msgspec.Struct, gc=False):
    entry: Entry
    data: bytes
    stamp: int
    """The writer's random token. With a position it names one history, even after a delete or restore."""


def encoded(entries: Iterable[Entry], stamp: int) -> list[Row]:
    return [Row(entry, encode(entry), stamp) for entry in entries]


def new_token() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


def read(sql: Sql, session_id: str, start: int) -> list[Row]:
    found = sql(
        "SELECT position, stamp, kind, data FROM entries WHERE session_id = ? AND position >= ?"
        " ORDER BY position",
        (escape(session_id), start),
    ).fetchall()
    return _decoded(session_id, start, found)


def read_many(sql: Sql, starts: Mapping[str, int]) -> dict[str, list[Entry] | StoreError]:
    stored: dict[str, list[Any]] = {escape(session_id): [] for session_id in starts}
    # SQLite takes a CROSS JOIN's tables in the order written, so it looks each session up by its key.
    for key, *row in select_with(
        sql,
        "SELECT session_id, position, stamp, kind, data FROM (VALUES {}) AS wanted CROSS JOIN entries"
        " WHERE session_id = wanted.column1 AND position >= wanted.column2",
        [(escape(session_id), max(start, 0)) for session_id, start in starts.items()],
    ):
        stored[key].append(row)
    found: dict[str, list[Entry] | StoreError] = {}
    for session_id, start in starts.items():
        try:
            decoded = _decoded(session_id, max(start, 0), sorted(stored[escape(session_id)]))
            found[session_id] = [row.entry for row in decoded]
        except StoreError as error:
            found[session_id] = error
    return found


def read_after(sql: Sql, session_id: str, length: int, stamp: int) -> list[Row] | None:
    """Return the rows after the first `length`, or None if the last of those lacks this stamp."""
    if not length:
        return read(sql, session_id, 0)
    found = sql(
        "SELECT position, stamp, kind, CASE WHEN position >= ? THEN data END FROM entries"
        " WHERE session_id = ? AND position >= ? ORDER BY position",
        (length, escape(session_id), length - 1),
    ).fetchall()
    return _decoded(session_id, length, found[1:]) if found and found[0][1] == stamp else None


def _decoded(session_id: str, start: int, found: list[Any]) -> list[Row]:
    rows = []
    for expected, (position, stamp, kind, data) in enumerate(found, start):
        try:
            if position != expected:
                raise ValueError("it is missing")
            entry = decode(data)
            if entry.__struct_config__.tag != kind:  # A check of all receipts finds them by their kind.
                raise ValueError(f"it is filed as {kind!r:.80}")
            rows.append(Row(entry, data, stamp))
        except UNREADABLE as error:
            raise StoreError(
                f"Session {session_id!r} is damaged at entry {expected}: {error}. "
                "Restore the store from a backup, or delete the session."
            ) from None
    return rows


def head(sql: Sql, session_id: str) -> Head:
    found = sql(
        "SELECT position + 1, stamp, (SELECT parent_id FROM sessions WHERE id = session_id) FROM entries"
        " WHERE session_id = ? ORDER BY position DESC LIMIT 1",
        (escape(session_id),),
    ).fetchall()
    [(length, stamp, parent_key)] = found or [(0, 0, None)]
    return Head(length, stamp, parent_key and unescape(parent_key))


def append(sql: Sql, session_id: str, length: int, stamp: int, rows: list[Row]) -> list[Row]:
    """Add `rows`, unless another writer has appended. Return all rows after `length`, late outcomes too."""
    unseen = read_after(sql, session_id, length, stamp)
    if unseen is None:
        raise closed(session_id)
    if any(type(row.entry) is not LateOutcome for row in unseen):
        raise SessionBusyError(session_id)
    add(sql, session_id, length + len(unseen), rows)
    return unseen + rows


def append_late(sql: Sql, session_id: str, rows: list[Row]) -> None:
    key = escape(session_id)
    if sql("UPDATE sessions SET updated_at = ? WHERE id = ?", (now(), key)).rowcount:
        [(last,)] = sql("SELECT max(position) FROM entries WHERE session_id = ?", (key,)).fetchall()
        add(sql, session_id, last + 1, rows)


def add(sql: Sql, session_id: str, start: int, rows: list[Row]) -> None:
    key = escape(session_id)
    values = [
        (key, position, row.stamp, row.entry.__struct_config__.tag, row.data)
        for position, row in enumerate(rows, start)
    ]
    insert(sql, "INSERT INTO entries (session_id, position, stamp, kind, data) VALUES {}", values)


def sessions(sql: Sql, limit: int | None, **filters: str | None) -> list[SessionInfo]:
    given = {f"{column} = ?": escape(value) for column, value in filters.items() if value is not None}
    found = sql(
        f"SELECT {INFO_COLUMNS} FROM sessions"
        f" WHERE {' AND '.join(given) or 'TRUE'} ORDER BY updated_at DESC, id LIMIT ?",
        (*given.values(), 2**62 if limit is None else min(limit, 2**62)),
    ).fetchall()
    return [session_info(row) for row in found]


def session_info(row: Sequence[Any]) -> SessionInfo:
    key, status, created_at, updated_at, agent, parent, count, owner, tenant, standalone = row
    return SessionInfo(
        id=unescape(key),
        status=status,
        created_at=to_datetime(created_at),
        updated_at=to_datetime(updated_at),
        agent=agent and unescape(agent),
        parent_id=parent and unescape(parent),
        message_count=count,
        owner=owner and unescape(owner),
        tenant=tenant and unescape(tenant),
        standalone=bool(standalone),
    )


def find(sql: Sql, session_id: str) -> SessionInfo | None:
    found = sql(f"SELECT {INFO_COLUMNS} FROM sessions WHERE id = ?", (escape(session_id),)).fetchall()
    return session_info(found[0]) if found else None


def lock(sql: Sql, session_id: str) -> bool:
    """Block writes that need no lease until the transaction ends. Return whether the session exists."""
    statement = "UPDATE sessions SET message_count = message_count WHERE id = ?"
    return sql(statement, (escape(session_id),)).rowcount > 0


def family(sql: Sql, session_id: str) -> list[str]:
    """Return the id itself, whether or not it is stored, and the ids of its descendants."""
    found = sql(
        "WITH RECURSIVE family (id) AS (SELECT CAST(? AS TEXT)"
        " UNION SELECT sessions.id FROM sessions JOIN family ON sessions.parent_id = family.id)"
        " SELECT id FROM family",
        (escape(session_id),),
    ).fetchall()
    return [unescape(key) for (key,) in found]


def descendants(sql: Sql, session_ids: Sequence[str]) -> list[SessionInfo]:
    found = select_in(
        sql,
        "WITH RECURSIVE family (id) AS (SELECT id FROM sessions WHERE parent_id IN ({})"
        " UNION SELECT sessions.id FROM sessions JOIN family ON sessions.parent_id = family.id)"
        f" SELECT {INFO_COLUMNS} FROM family JOIN sessions USING (id)",
        map(escape, session_ids),
    )
    by_id = [session_info(row) for _, row in sorted({row[0]: row for row in found}.items())]
    return sorted(by_id, key=lambda info: info.updated_at, reverse=True)


def remove(sql: Sql, session_id: str) -> bool:
    key = escape(session_id)
    existed = sql("DELETE FROM sessions WHERE id = ?", (key,)).rowcount > 0
    sql("DELETE FROM entries WHERE session_id = ?", (key,))
    remove_grants(sql, session_id)
    index.clear(sql, session_id)
    return existed


def reindex(sql: Sql, info: SessionInfo, entries: Sequence[Entry]) -> None:
    """Rebuild the session's rows in the lists, from these entries and the times in `info`."""
    created_at, updated_at = to_microseconds(info.created_at), to_microseconds(info.updated_at)
    index.relist(sql, info.id, index.whole(info.id, info.parent_id, entries, updated_at))
    sql("UPDATE sessions SET created_at = ? WHERE id = ?", (created_at, escape(info.id)))


def replace_journal(sql: Sql, info: SessionInfo, entries: Sequence[Entry]) -> None:
    sql("DELETE FROM entries WHERE session_id = ?", (escape(info.id),))
    stamp = new_token()
    add(sql, info.id, 0, encoded(entries, stamp))
    index.clear(sql, info.id)
    reindex(sql, info, entries)


def note(note_id: str, text: str, created_at: int) -> Note:
    return Note(note_id, unescape(text), to_datetime(created_at))


def all_notes(sql: Sql) -> list[tuple[str, Note]]:
    notes = sql("SELECT namespace, id, text, created_at FROM notes ORDER BY created_at").fetchall()
    return [(unescape(namespace), note(*fields)) for namespace, *fields in notes]


def add_notes(sql: Sql, notes: list[tuple[str, Note]]) -> None:
    for namespace, added in notes:
        known = " ".join(words(added.text))
        sql(
            "INSERT INTO notes (id, namespace, text, words, created_at) VALUES (?, ?, ?, ?, ?)"
            " ON CONFLICT (id) DO NOTHING",
            (added.id, escape(namespace), escape(added.text), known, to_microseconds(added.created_at)),
        )


def erase_notes(sql: Sql, notes: Sequence[tuple[str, str]]) -> None:
    for namespace, text in notes:
        sql("DELETE FROM notes WHERE namespace = ? AND text = ?", (escape(namespace), escape(text)))


def forget(sql: Sql, namespace: str, note_id: str) -> bool:
    keys = (escape(namespace), escape(note_id))
    return sql("DELETE FROM notes WHERE namespace = ? AND id = ?", keys).rowcount > 0
