"""The queries that SQLite and PostgreSQL share. Each takes `sql`, which runs one statement."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from turnbuckle.exceptions import SessionBusyError, StoreError
from turnbuckle.store._base import Shared, closed, now, to_datetime, to_microseconds
from turnbuckle.store._codec import decode, encode, escape, unescape
from turnbuckle.turn.journal import Entry, GrantSpent, GrantUse, LateOutcome, Note, SessionInfo

_ROWS_PER_INSERT = 150


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> list[Any]: ...


class Sql(Protocol):
    def __call__(self, statement: str, values: Sequence[Any] = (), /) -> Cursor: ...


class Row(NamedTuple):
    entry: Entry
    data: bytes
    stamp: int
    """Random, so that a position and a stamp name one history, even after a delete or a restored backup."""

    @classmethod
    def of(cls, entry: Entry) -> Row:
        return cls(entry, encode(entry), new_token())


class Summary(NamedTuple):
    """What a listing shows of a session. It is written with each append, so that listings fold nothing."""

    status: str
    agent: str | None
    message_count: int


def new_token() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


def read(sql: Sql, session_id: str, start: int) -> list[Row]:
    found = sql(
        "SELECT position, stamp, data FROM entries WHERE session_id = ? AND position >= ? ORDER BY position",
        (escape(session_id), start),
    ).fetchall()
    return _decoded(session_id, start, found)


def read_after(sql: Sql, session_id: str, length: int, stamp: int) -> list[Row] | None:
    """What follows the first `length` entries, or None unless the last of those has this stamp."""
    if not length:
        return read(sql, session_id, 0)
    found = sql(
        "SELECT position, stamp, CASE WHEN position >= ? THEN data END FROM entries"
        " WHERE session_id = ? AND position >= ? ORDER BY position",
        (length, escape(session_id), length - 1),
    ).fetchall()
    return _decoded(session_id, length, found[1:]) if found and found[0][1] == stamp else None


def _decoded(session_id: str, start: int, found: list[Any]) -> list[Row]:
    rows = []
    for expected, (position, stamp, data) in enumerate(found, start):
        try:
            if position != expected:
                raise ValueError("it is missing")
            rows.append(Row(decode(data), data, stamp))
        except (TypeError, ValueError, RecursionError) as error:
            raise StoreError(
                f"Session {session_id!r} is damaged at entry {expected}: {error}. "
                "Restore the store from a backup, or delete the session."
            ) from None
    return rows


def summarise(sql: Sql, session_id: str, parent_id: str | None, summary: Summary) -> None:
    """This also locks the session's row, which orders an append against a late outcome."""
    time = now()
    sql(
        "INSERT INTO sessions (id, parent_id, status, agent, message_count, created_at, updated_at)"
        " VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET status = excluded.status,"
        " agent = excluded.agent, message_count = excluded.message_count, updated_at = excluded.updated_at",
        (
            escape(session_id),
            parent_id and escape(parent_id),
            summary.status,
            summary.agent and escape(summary.agent),
            summary.message_count,
            time,
            time,
        ),
    )


def append(sql: Sql, session_id: str, length: int, stamp: int, rows: list[Row]) -> list[Row]:
    """Add `rows`, unless another writer has. Returns all that follows `length`, late outcomes too."""
    unseen = read_after(sql, session_id, length, stamp)
    if unseen is None:
        raise closed(session_id)
    if any(type(row.entry) is not LateOutcome for row in unseen):
        raise SessionBusyError(session_id)
    _insert(sql, escape(session_id), length + len(unseen), rows)
    return unseen + rows


def append_late(sql: Sql, session_id: str, row: Row) -> None:
    key = escape(session_id)
    if sql("UPDATE sessions SET updated_at = ? WHERE id = ?", (now(), key)).rowcount:
        [(last,)] = sql("SELECT max(position) FROM entries WHERE session_id = ?", (key,)).fetchall()
        _insert(sql, key, last + 1, [row])


def _insert(sql: Sql, key: str, start: int, rows: list[Row]) -> None:
    values = [
        (key, position, row.stamp, row.entry.__struct_config__.tag, row.data)
        for position, row in enumerate(rows, start)
    ]
    for offset in range(0, len(values), _ROWS_PER_INSERT):
        chunk = values[offset : offset + _ROWS_PER_INSERT]
        marks = ", ".join(["(?, ?, ?, ?, ?)"] * len(chunk))
        sql(
            f"INSERT INTO entries (session_id, position, stamp, kind, data) VALUES {marks}",
            [value for row in chunk for value in row],
        )


def charge(sql: Sql, spend: Sequence[GrantUse]) -> None:
    """Counting first takes the row's lock, and doing so in order of id rules out deadlock."""
    for grant_id, max_uses in sorted({use.grant_id: use.max_uses for use in spend}.items()):
        key = escape(grant_id)
        sql(
            "INSERT INTO grant_uses (grant_id, origin, uses) VALUES (?, (SELECT id FROM store), 1)"
            " ON CONFLICT (grant_id, origin) DO UPDATE SET uses = grant_uses.uses + 1",
            (key,),
        )
        [(uses,)] = sql("SELECT sum(uses) FROM grant_uses WHERE grant_id = ?", (key,)).fetchall()
        if uses > max_uses:
            raise GrantSpent(grant_id)


def sessions(sql: Sql, status: str | None, parent_id: str | None, limit: int | None) -> list[SessionInfo]:
    filters = {"status = ?": status, "parent_id = ?": parent_id}
    given = {clause: escape(value) for clause, value in filters.items() if value is not None}
    found = sql(
        "SELECT id, status, created_at, updated_at, agent, parent_id, message_count FROM sessions"
        f" WHERE {' AND '.join(given) or 'TRUE'} ORDER BY updated_at DESC, id LIMIT ?",
        (*given.values(), 2**62 if limit is None else min(limit, 2**62)),
    ).fetchall()
    return [
        SessionInfo(
            id=unescape(key),
            status=state,
            created_at=to_datetime(created_at),
            updated_at=to_datetime(updated_at),
            agent=agent and unescape(agent),
            parent_id=parent and unescape(parent),
            message_count=message_count,
        )
        for key, state, created_at, updated_at, agent, parent, message_count in found
    ]


def family(sql: Sql, session_id: str) -> list[str]:
    """The id itself, whether or not it is stored, and those of its descendants."""
    found = sql(
        "WITH RECURSIVE family (id) AS (SELECT CAST(? AS TEXT)"
        " UNION SELECT sessions.id FROM sessions JOIN family ON sessions.parent_id = family.id)"
        " SELECT id FROM family",
        (escape(session_id),),
    ).fetchall()
    return [unescape(key) for (key,) in found]


def remove(sql: Sql, session_id: str) -> bool:
    key = escape(session_id)
    existed = sql("DELETE FROM sessions WHERE id = ?", (key,)).rowcount > 0
    sql("DELETE FROM entries WHERE session_id = ?", (key,))
    return existed


def backdate(sql: Sql, info: SessionInfo) -> None:
    sql(
        "UPDATE sessions SET created_at = ?, updated_at = ? WHERE id = ?",
        (to_microseconds(info.created_at), to_microseconds(info.updated_at), escape(info.id)),
    )


def note(note_id: str, text: str, created_at: int) -> Note:
    return Note(note_id, unescape(text), to_datetime(created_at))


def export(sql: Sql) -> Shared:
    uses = sql("SELECT grant_id, origin, uses FROM grant_uses").fetchall()
    notes = sql("SELECT namespace, id, text, created_at FROM notes ORDER BY created_at").fetchall()
    return Shared(
        {(unescape(grant_id), origin): count for grant_id, origin, count in uses},
        [(unescape(namespace), note(*fields)) for namespace, *fields in notes],
    )


def merge(sql: Sql, uses: dict[tuple[str, str], int], notes: list[tuple[str, Note, str]]) -> None:
    """Each note comes with its namespace and its words."""
    for (grant_id, origin), count in sorted(uses.items()):
        sql(
            "INSERT INTO grant_uses (grant_id, origin, uses) VALUES (?, ?, ?) ON CONFLICT (grant_id, origin)"
            " DO UPDATE SET uses = excluded.uses WHERE excluded.uses > grant_uses.uses",
            (escape(grant_id), origin, count),
        )
    for namespace, added, words in notes:
        sql(
            "INSERT INTO notes (id, namespace, text, words, created_at) VALUES (?, ?, ?, ?, ?)"
            " ON CONFLICT (id) DO NOTHING",
            (added.id, escape(namespace), escape(added.text), words, to_microseconds(added.created_at)),
        )


def forget(sql: Sql, namespace: str, note_id: str) -> bool:
    keys = (escape(namespace), escape(note_id))
    return sql("DELETE FROM notes WHERE namespace = ? AND id = ?", keys).rowcount > 0
