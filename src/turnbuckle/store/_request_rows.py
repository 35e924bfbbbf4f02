"""The queries for request keys and for each session's queue of messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.store._base import erased, microseconds, now
from turnbuckle.store._codec import UNREADABLE, digest, dump, escape, load
from turnbuckle.store._outline import Details
from turnbuckle.store._queue import MAX_QUEUED, Dequeue, QueuedMessage
from turnbuckle.store._requests import RequestKey, RequestRepeated
from turnbuckle.store._rows import lock
from turnbuckle.store._rules import of_kind
from turnbuckle.store._sql import Sql, sweep
from turnbuckle.turn.shared import Conflict


def apply(sql: Sql, session_id: str, changes: Sequence[Any]) -> None:
    """Apply request keys and dequeues. Raises `Conflict`, after which the caller must roll back."""
    for request in sorted(of_kind(RequestKey, changes), key=lambda request: (request.scope, request.key)):
        if first := begin(sql, replace(request, session_id=request.session_id or session_id)):
            raise RequestRepeated(first)
    for taken in of_kind(Dequeue, changes):
        _dequeue(sql, escape(session_id), taken)


def begin(sql: Sql, request: RequestKey) -> RequestKey | None:
    while not _take(sql, request):
        if first := find(sql, request.scope, request.key):  # If not, it was dropped or expired just now.
            return first
    sweep(sql, "requests", 1)
    return None


def _take(sql: Sql, request: RequestKey) -> bool:
    time = now()
    taken = sql(
        "INSERT INTO requests (id, session_id, expires_at, data, value) VALUES (?, ?, ?, ?, ?)"
        " ON CONFLICT (id) DO UPDATE SET session_id = excluded.session_id, expires_at = excluded.expires_at,"
        " data = excluded.data, value = excluded.value WHERE requests.expires_at <= ?",
        (
            digest(request.scope, request.key),
            request.session_id and escape(request.session_id),
            time + microseconds(request.keep),
            # A caller's own key may name a customer or an order, so only its digest is stored.
            dump(replace(request, key="", scope="", value=None)),
            dump(request.value),
            time,
        ),
    )
    return taken.rowcount > 0


def find(sql: Sql, scope: str, key: str) -> RequestKey | None:
    statement = "SELECT data, value FROM requests WHERE id = ? AND expires_at > ?"
    for data, value in sql(statement, (digest(scope, key), now())).fetchall():
        try:
            return replace(load(data, RequestKey), key=key, scope=scope, value=value and load(value, object))
        except UNREADABLE as error:
            raise StoreError(f"The request with the key {key!r:.80} is damaged: {error}.") from None
    return None


def finish(sql: Sql, scope: str, key: str, value: Any) -> bool:
    # A null value was cleared by an erasure, which a late reply must not undo.
    statement = "UPDATE requests SET value = ? WHERE id = ? AND expires_at > ? AND value IS NOT NULL"
    return sql(statement, (dump(value), digest(scope, key), now())).rowcount > 0


def drop(sql: Sql, scope: str, key: str) -> bool:
    statement = "DELETE FROM requests WHERE id = ? AND expires_at > ?"
    return sql(statement, (digest(scope, key), now())).rowcount > 0


def enqueue(sql: Sql, session_id: str, queued: QueuedMessage, request: RequestKey | None) -> None:
    key = escape(session_id)
    # Locking the session's row orders this against an append that finds the queue empty and ends the turn.
    if not lock(sql, session_id):
        raise UserError(f"There is no session {session_id!r} in this store.")
    apply(sql, session_id, [request])
    [(details, count, last)] = sql(
        "SELECT (SELECT details FROM sessions WHERE id = ?), count(*), max(place) FROM queue"
        " WHERE session_id = ?",
        (key, key),
    ).fetchall()
    if load(details, Details).erased_at:
        raise erased(session_id)
    if count >= MAX_QUEUED:
        raise UserError(
            f"Session {session_id!r} has {MAX_QUEUED} messages queued, which is the limit. "
            "Send more when its turn has read them."
        )
    statement = "INSERT INTO queue (session_id, id, place, data) VALUES (?, ?, ?, ?)"
    sql(statement, (key, queued.id, (last or 0) + 1, dump(queued)))


def has_queued(sql: Sql, session_id: str) -> bool:
    return bool(sql("SELECT 1 FROM queue WHERE session_id = ? LIMIT 1", (escape(session_id),)).fetchall())


def queued(sql: Sql, session_id: str) -> list[QueuedMessage]:
    rows = sql("SELECT data FROM queue WHERE session_id = ? ORDER BY place", (escape(session_id),)).fetchall()
    try:
        return [load(data, QueuedMessage) for (data,) in rows]
    except UNREADABLE as error:
        raise StoreError(
            f"A message that is queued for session {session_id!r} is damaged: {error}."
        ) from None


def _dequeue(sql: Sql, key: str, taken: Dequeue) -> None:
    for message_id in taken.ids:
        if not sql("DELETE FROM queue WHERE session_id = ? AND id = ?", (key, escape(message_id))).rowcount:
            raise Conflict(f"The message {message_id!r} is no longer queued.")
    if taken.last and sql("SELECT 1 FROM queue WHERE session_id = ? LIMIT 1", (key,)).fetchall():
        raise Conflict("Another message has been queued in the meantime.")
