"""Reads pages of the store's lists, restricted to what a caller may see."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from turnbuckle.exceptions import UserError
from turnbuckle.server import _reading as reading
from turnbuckle.server import _replies as replies
from turnbuckle.server._callers import Caller, narrowed
from turnbuckle.server._service import Service
from turnbuckle.store import ATTENTION, Filter, ListedCall, ListedSession, ListStore, Page, Store
from turnbuckle.store._outline import asks_about_doubt

T = TypeVar("T")

_SPARE_READS = 8
"""The extra store reads for one page, beyond one for each part. After that, a short page is sent."""


class Part(NamedTuple, Generic[T]):
    """One section of a list that joins several queries. `keeps` drops rows that earlier sections had."""

    read: Callable[..., Awaitable[Page[T]]]
    """It takes `cursor` and `limit`."""
    keeps: Callable[[T], bool] = lambda _: True


def lists_of(store: Store) -> ListStore:
    if not isinstance(store, ListStore):
        raise UserError(f"This needs a store with lists, and a {type(store).__name__} is not a ListStore.")
    return store


async def sessions(
    service: Service,
    caller: Caller,
    where: Filter,
    cursor: str | None,
    limit: int,
    oldest_first: bool = False,
) -> Page[ListedSession]:
    store, where = service.store, narrowed(where, caller)
    is_plain = where == Filter(status=where.status, parent_id=where.parent_id) and not oldest_first
    if is_plain and not isinstance(store, ListStore):
        return await _scan(store, where, cursor, limit)
    return await lists_of(store).list_sessions(where, cursor=cursor, limit=limit, oldest_first=oldest_first)


async def _scan(store: Store, where: Filter, cursor: str | None, limit: int) -> Page[ListedSession]:
    """List sessions by reading them all, for a store that is not a `ListStore`."""
    parent_id = where.parent_id if isinstance(where.parent_id, str) else None
    rows = [
        ListedSession(**asdict(info))
        for info in await store.sessions(parent_id=parent_id)
        if info.parent_id == parent_id and (where.status is None or info.status in where.status)
    ]
    return slice_of(rows, cursor, limit)


def slice_of(rows: list[T], cursor: str | None, limit: int) -> Page[T]:
    """A page of a list that is read whole. The cursor counts the rows before it."""
    if not ((cursor := cursor or "0").isdecimal() and len(cursor) < 20):
        raise _bad_cursor(cursor)
    end = int(cursor) + limit
    return Page(rows[int(cursor) : end], str(end) if end < len(rows) else None)


async def needing_attention(
    service: Service, caller: Caller, where: Filter, cursor: str | None, limit: int
) -> Page[ListedSession]:
    """List the sessions that need a person. Each appears once, under its most urgent reason."""
    store = lists_of(service.store)
    reasons = [reason for reason in ATTENTION if where.attention is None or reason in where.attention]

    def part(reason: str) -> Part[ListedSession]:
        more_urgent = set(reasons[: reasons.index(reason)])  # type: ignore[arg-type]
        wanted = replace(narrowed(where, caller), attention=reason)
        return Part(
            partial(store.list_sessions, wanted, oldest_first=reason in ("waiting", "answered")),
            keeps=lambda row: more_urgent.isdisjoint(row.attention),
        )

    return await joined([*map(part, reasons)], cursor, limit)


async def waiting_sessions(
    service: Service, caller: Caller, where: Filter, cursor: str | None, limit: int
) -> Page[ListedSession]:
    """List waiting sessions, longest first. Without a `ListStore`, list all that may be waiting."""
    if not isinstance(service.store, ListStore):
        everyone = await sessions(service, caller, replace(where, status=["open", "suspended"]), None, 2**62)
        served = [row for row in everyone.items if row.standalone or row.agent in service.agents]
        return Page(served[::-1])
    where = await _answerable(service, caller, where, cursor)
    return await service.store.list_sessions(
        replace(where, attention="waiting"), cursor=cursor, limit=limit, oldest_first=True
    )


async def waiting_calls(
    service: Service, caller: Caller, where: Filter, cursor: str | None, limit: int
) -> tuple[Page[ListedCall], int]:
    """Return a page of waiting calls, and the total. Calls in doubt come first, then the oldest."""
    if where.status is None and not isinstance(service.store, ListStore):
        rows = await _scan_calls(service, caller, where)
        return slice_of(rows, cursor, limit), len(rows)
    store, where = lists_of(service.store), await _answerable(service, caller, where, cursor)
    read = partial(store.list_waiting, oldest_first=True)
    parts: list[Part[ListedCall]] = [Part(partial(read, where))]
    if where.status is None:
        parts = [
            Part(partial(read, replace(where, status="in_doubt"))),
            Part(partial(read, where), lambda row: not (row.call and asks_about_doubt(row.call))),
        ]
    return await joined(parts, cursor, limit), await store.count_waiting(where)


async def _scan_calls(service: Service, caller: Caller, where: Filter) -> list[ListedCall]:
    """List waiting calls without a `ListStore`, by reading every session that may be waiting."""
    listed = {row.id: row for row in (await waiting_sessions(service, caller, where, None, 0)).items}
    rows = [
        ListedCall(session=listed[waiting.session_id], question_id=call.id, call=call)
        for waiting in await reading.waiting_in(service, caller, list(listed.values()))
        for call in waiting.calls
    ]
    return sorted(rows, key=lambda row: not (row.call and asks_about_doubt(row.call)))


async def _answerable(service: Service, caller: Caller, where: Filter, cursor: str | None) -> Filter:
    """Restrict the filter to what this server can answer. A first page also looks for crashed calls."""
    if cursor is None and service.crashes:
        await service.crashes.look()
    return replace(narrowed(where, caller), served_by=list(service.agents))


async def joined(parts: Sequence[Part[T]], cursor: str | None, limit: int) -> Page[T]:
    """Page through the parts in order. A cursor is a part's number, a dot, and the store's cursor."""
    number, _, inner = (cursor or "0.").partition(".")
    if number not in map(str, range(len(parts))):
        raise _bad_cursor(cursor)
    index, items = int(number), list[T]()
    for _ in range(len(parts) + _SPARE_READS):
        part, room = parts[index], limit - len(items)
        page = await part.read(cursor=inner or None, limit=room or 1)
        kept = [row for row in page.items if part.keeps(row)]
        if kept and not room:  # The page is full, and that read only showed that there is more.
            break
        items += kept
        index, inner = (index, page.cursor) if page.cursor else (index + 1, "")
        if index == len(parts):
            return Page(items)
    return Page(items, f"{index}.{inner}")


def _bad_cursor(cursor: str | None) -> UserError:
    return UserError(f"{cursor!r:.80} is not a cursor. Pass the one that came with the last page.")


def row_of(service: Service, caller: Caller, session: ListedSession) -> replies.SessionRow:
    running, usage = session.id in service.running, session.usage
    return replies.SessionRow(
        session.id,
        "running" if running else session.status,
        session.agent,
        session.message_count,
        session.created_at,
        session.updated_at,
        title=session.title,
        owner=session.owner,
        tenant=session.tenant,
        standalone=session.standalone,
        running=running or session.running,
        attention=[each for each in session.attention if not (running and each in ("crashed", "answered"))],
        reason="" if caller.sees == "own" else session.reason,
        waiting=session.waiting,
        usage=replies.Usage(usage.requests, usage.input_tokens, usage.output_tokens, usage.cost),
        unpriced_requests=usage.unpriced_requests,
        erased_at=session.erased_at,
        damage=session.damage,
    )
