"""The queries for subscriptions and deliveries."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from turnbuckle._text import new_id
from turnbuckle.store._base import microseconds, now, to_datetime
from turnbuckle.store._codec import UNREADABLE, digest, dump, escape, load, unescape
from turnbuckle.store._outbox import Delivery, OutboxEvent
from turnbuckle.store._outline import Details, Happening, Summary
from turnbuckle.store._sql import Sql, insert, sweep

MAX_NOTE = 2000

_DUE = """SELECT id, attempts, note, data FROM deliveries AS due
    WHERE destination = ? AND status = 'pending' AND due_at <= ? AND expires_at > ? AND NOT EXISTS (
        SELECT 1 FROM deliveries WHERE session_id = due.session_id AND subject = due.subject
        AND destination = due.destination AND status = 'pending' AND place < due.place AND expires_at > ?
    ) ORDER BY due_at, place LIMIT ?"""


def publish(
    sql: Sql, session_id: str, summary: Summary, details: Details, happenings: Sequence[Happening], start: int
) -> None:
    """Queue events for subscribers. They are ordered by `start`, the append's position, not by clocks."""
    subscriptions = sql(
        "SELECT destination, kinds, keep FROM subscriptions WHERE tenant IS NULL OR tenant = ?",
        (escape(summary.tenant or ""),),
    ).fetchall()
    if not subscriptions:
        return
    time, key, rows = now(), escape(session_id), []
    for place, (kind, subject, facts) in enumerate(happenings, start << 20):
        event = OutboxEvent(
            id=new_id("event"),
            kind=kind,
            subject=subject,
            created_at=to_datetime(time),
            session_id=session_id,
            agent=summary.agent,
            owner=summary.owner,
            tenant=summary.tenant,
            title=details.title,
            **facts,
        )
        rows += [
            (_id(to, event), to, key, digest(subject), place, time, time, time + keep, dump(event))
            for to, kinds, keep in subscriptions
            if kind in kinds.split()
        ]
    columns = "id, destination, session_id, subject, place, created_at, due_at, expires_at, data"
    insert(sql, f"INSERT INTO deliveries ({columns}) VALUES {{}}", rows)
    sweep(sql, "deliveries", len(rows))


def _id(destination_key: str, event: OutboxEvent) -> str:
    return f"{event.id} {digest(destination_key)}"


def subscribe(sql: Sql, destination: str, kinds: Sequence[str], tenant: str | None, keep: timedelta) -> None:
    sql(
        "INSERT INTO subscriptions (destination, kinds, tenant, keep) VALUES (?, ?, ?, ?)"
        " ON CONFLICT (destination) DO UPDATE SET kinds = excluded.kinds, tenant = excluded.tenant,"
        " keep = excluded.keep",
        (escape(destination), " ".join(kinds), tenant and escape(tenant), microseconds(keep)),
    )


def unsubscribe(sql: Sql, destination: str) -> bool:
    existed = sql("DELETE FROM subscriptions WHERE destination = ?", (escape(destination),)).rowcount > 0
    sql("DELETE FROM deliveries WHERE destination = ?", (escape(destination),))
    return existed


def subscriptions(sql: Sql) -> list[str]:
    return sorted(unescape(key) for (key,) in sql("SELECT destination FROM subscriptions").fetchall())


def due(sql: Sql, destination: str, limit: int) -> list[Any]:
    time = now()
    return sql(_DUE, (escape(destination), time, time, time, limit)).fetchall()


def claim(sql: Sql, destination: str, limit: int, hold: timedelta) -> list[Delivery]:
    # Locking the subscription makes workers take turns, so each sees what the last one claimed.
    sql("UPDATE subscriptions SET keep = keep WHERE destination = ?", (escape(destination),))
    claimed = []
    for key, attempts, note, data in due(sql, destination, limit):
        try:
            event = load(data, OutboxEvent)
        except UNREADABLE:  # If it stayed pending, it would block the queue until it expired.
            sql("UPDATE deliveries SET status = 'failed' WHERE id = ?", (key,))
            continue
        take = "UPDATE deliveries SET attempts = attempts + 1, due_at = ? WHERE id = ? AND status = 'pending'"
        if sql(take, (now() + microseconds(hold), key)).rowcount:
            claimed.append(
                Delivery(destination=destination, event=event, attempts=attempts + 1, note=unescape(note))
            )
    return claimed


def settle(sql: Sql, delivery: Delivery, status: str, note: str, retry_in: timedelta) -> bool:
    key, due_at = _id(escape(delivery.destination), delivery.event), now() + microseconds(retry_in)
    settled = sql(
        "UPDATE deliveries SET status = ?, note = ?, due_at = ?"
        " WHERE id = ? AND attempts = ? AND status = 'pending'",
        (status, escape(note[:MAX_NOTE]), due_at, key, delivery.attempts),
    )
    return settled.rowcount > 0


def deliveries(
    sql: Sql, destination: str, session_id: str | None, subject: str | None, status: str | None, limit: int
) -> list[Delivery]:
    filters = {
        "destination = ?": escape(destination),
        "session_id = ?": session_id and escape(session_id),
        "subject = ?": None if subject is None else digest(subject),
        "status = ?": status,
        "expires_at > ?": now(),
    }
    given = {condition: value for condition, value in filters.items() if value is not None}
    rows = sql(
        f"SELECT status, attempts, note, data FROM deliveries WHERE {' AND '.join(given)}"
        " ORDER BY created_at DESC, place DESC LIMIT ?",
        (*given.values(), limit),
    ).fetchall()
    found = []
    for state, attempts, note, data in rows:
        try:
            event = load(data, OutboxEvent)
        except UNREADABLE:
            continue
        found.append(
            Delivery(
                destination=destination, event=event, status=state, attempts=attempts, note=unescape(note)
            )
        )
    return found
