"""Reads pages of the lists. No query here takes a lock, and a damaged row affects no other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import asdict

from turnbuckle.exceptions import UserError
from turnbuckle.store._base import now, to_microseconds
from turnbuckle.store._codec import UNREADABLE, decode, dump, escape, load, unescape
from turnbuckle.store._lists import ListedCall, ListedReceipt, ListedSession, Page, SessionUsage
from turnbuckle.store._outline import Details
from turnbuckle.store._rows import INFO_COLUMNS, session_info
from turnbuckle.store._search import Search
from turnbuckle.store._sql import Sql, select_in
from turnbuckle.store._terms import List, Query
from turnbuckle.turn.journal import Receipted
from turnbuckle.turn.pending import PendingCall

T = TypeVar("T")

InUse: TypeAlias = Callable[[Sql, Sequence[str]], set[str]]

_MAX_BATCH = 900


def page(
    sql: Sql, search: Search, query: Query, limit: int, read: Callable[[list[Any]], dict[int, T]]
) -> Page[T]:
    """Read one page. `read` maps rows to items by number; if it drops some, more rows are fetched."""
    items: dict[int, T] = {}
    wanted = limit + 1
    while all(query.clauses) and len(items) <= limit:
        rows = search.rows(sql, query, wanted)
        items |= read(rows)
        if len(rows) < wanted:
            break
        query, wanted = query.after(rows[-1][0]), max(wanted, _MAX_BATCH)
    numbers = sorted(items, reverse=not query.oldest_first)
    cursor = str(numbers[limit - 1]) if len(numbers) > limit else None
    return Page([items[number] for number in numbers[:limit]], cursor)


def sessions(
    sql: Sql, in_use: InUse, attention: Iterable[str] | None, rows: list[Any]
) -> dict[int, ListedSession]:
    """Read listed sessions. One that is indexed as crashed is left out if it has a live writer."""
    found = _sessions(sql, in_use, [key for _, key, _ in rows])
    wanted = None if attention is None else set(attention)
    return {
        number: session
        for number, key, _ in rows
        if (session := found.get(key))
        and (wanted is None or session.damage or wanted.intersection(session.attention))
    }


def _sessions(sql: Sql, in_use: InUse, keys: Iterable[str]) -> dict[str, ListedSession]:
    stored = select_in(sql, f"SELECT {INFO_COLUMNS}, details FROM sessions WHERE id IN ({{}})", set(keys))
    rows = {row[0]: (row[:-1], _details(row[-1])) for row in stored}
    leases = {
        key: details.witnesses if details.witnesses or details.report_by else (unescape(key),)
        for key, (_, details) in rows.items()
        if "crashed" in details.attention or "answered" in details.attention
    }
    held = in_use(sql, [name for names in leases.values() for name in names]) if leases else set()
    unheld = [key for key, names in leases.items() if not held.issuperset(names) or _is_overdue(rows[key][1])]
    # A writer that finished between the two reads has not crashed, and has changed its session's row.
    again = select_in(sql, f"SELECT {INFO_COLUMNS} FROM sessions WHERE id IN ({{}})", unheld)
    idle = {row[0] for row in again if row == rows[row[0]][0]}
    return {
        key: ListedSession(
            **asdict(session_info(row)),
            title=details.title,
            attention=tuple(
                reason for reason in details.attention if key in idle or reason not in ("crashed", "answered")
            ),
            running=key in leases and key not in idle,
            waiting=details.waiting,
            reason=details.reason,
            usage=SessionUsage(details.usage),
            erased_at=details.erased_at,
            damage=details.damage,
        )
        for key, (row, details) in rows.items()
    }


def _is_overdue(details: Details) -> bool:
    return details.report_by is not None and to_microseconds(details.report_by) <= now()


def _details(data: bytes) -> Details:
    try:
        return load(data, Details)
    except UNREADABLE as error:
        return Details(damage=_damage(error))


def waiting(sql: Sql, in_use: InUse, rows: list[Any]) -> dict[int, ListedCall]:
    statement = f"SELECT number, session_id, key, data FROM {List.WAITING} WHERE number IN ({{}})"
    stored = select_in(sql, statement, [number for number, _, _ in rows])
    found, asked_by = {}, _sessions(sql, in_use, [key for _, key, _ in rows])
    for number, session_key, key, data in stored:
        if session := asked_by.get(session_key):
            try:
                call, damage = load(data, PendingCall), None
            except UNREADABLE as error:
                call, damage = None, _damage(error)
            found[number] = ListedCall(session=session, question_id=unescape(key), call=call, damage=damage)
    return found


def receipts(sql: Sql, rows: list[Any]) -> dict[int, ListedReceipt]:
    stored = select_in(
        sql,
        "SELECT number, session_id, key, (SELECT data FROM entries"
        " WHERE session_id = listed.session_id AND position = CAST(listed.key AS BIGINT))"
        f" FROM {List.RECEIPTS} AS listed WHERE number IN ({{}})",
        [number for number, _, _ in rows],
    )
    return {number: _receipt(key, int(position), data) for number, key, position, data in stored}


def chains(sql: Sql, tenant: str | None, cursor: str | None, limit: int) -> Page[ListedReceipt]:
    try:
        after = ("", -1) if cursor is None else load(bytes.fromhex(cursor), tuple[str, int])
    except UNREADABLE:
        raise UserError(
            f"{cursor!r:.80} is not a cursor. Pass the one that came with the last page."
        ) from None
    in_tenant = " AND (SELECT coalesce(tenant, '') FROM sessions WHERE id = session_id) = ?"
    found = sql(
        "SELECT session_id, position, data FROM entries WHERE (session_id, position) > (?, ?)"
        f" AND kind = 'receipt'{'' if tenant is None else in_tenant} ORDER BY session_id, position LIMIT ?",
        (*after, *([] if tenant is None else [escape(tenant)]), limit + 1),
    ).fetchall()
    cursor = dump(found[limit - 1][:2]).hex() if len(found) > limit else None
    return Page([_receipt(*row) for row in found[:limit]], cursor)


def _receipt(key: str, position: int, data: bytes | None) -> ListedReceipt:
    try:
        if data is None:
            raise ValueError("its entry is missing")
        if not isinstance(entry := decode(data), Receipted):
            raise ValueError("its entry is not a receipt")
    except UNREADABLE as error:
        return ListedReceipt(session_id=unescape(key), position=position, receipt=None, damage=_damage(error))
    return ListedReceipt(session_id=unescape(key), position=position, receipt=entry.receipt)


def _damage(error: Exception) -> str:
    return f"This row cannot be read: {error}."
