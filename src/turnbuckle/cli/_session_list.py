"""Prints sessions as a table or as JSON, with what each has cost and why it needs attention."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from msgspec.structs import replace

from turnbuckle._text import to_plain
from turnbuckle.cli._terminal import brief, moment, write_json, write_table
from turnbuckle.store import Filter, ListStore, Store
from turnbuckle.store._lists import MAX_PAGE, ListedSession, SessionUsage, every_row
from turnbuckle.turn.journal import SessionInfo

_COLUMNS = ("Session", "Status", "Agent", "Messages", "Updated", "Cost", "Note")
_ATTENTION = {
    "in_doubt": "a call is in doubt",
    "crashed": "its process ended",
    "answered": "answered, and not yet acted on",
}


async def write_sessions(
    store: Store, sessions: Sequence[SessionInfo], *, json: bool = False, columns: Sequence[str] = _COLUMNS
) -> None:
    ids = [info.id for info in sessions]
    listed = {row.id: row for row in await _rows(store, "session_id", ids)}
    usage = await whole_usage(store, list(listed.values()))
    if json:
        write_json([_as_json(info, listed.get(info.id), usage.get(info.id)) for info in sessions])
        return
    rows = (_cells(info, listed.get(info.id), usage.get(info.id)) for info in sessions)
    write_table(columns, ([row[column] for column in columns] for row in rows))


def _cells(info: SessionInfo, row: ListedSession | None, usage: SessionUsage | None) -> dict[str, str]:
    return {
        "Session": info.id,
        "Status": info.status,
        "Agent": info.agent or "(gate)" * info.standalone,
        "Messages": str(info.message_count),
        "Updated": moment(info.updated_at),
        "Cost": cost_of(usage) if usage else "",
        "Note": _note(row) if row else "",
    }


async def session_usage(store: Store, session: str) -> SessionUsage:
    """What all the session's turns and their delegations have used."""
    usage = await whole_usage(store, await _rows(store, "session_id", [session]))
    return usage.get(session, SessionUsage())


async def whole_usage(store: Store, sessions: Sequence[ListedSession]) -> dict[str, SessionUsage]:
    """The usage of each session, with that of its delegations at any depth."""
    if not sessions:
        return {}
    by_model = {row.id: list(row.usage.by_model) for row in sessions}
    children = await _rows(store, "parent_id", list(by_model))
    theirs = await whole_usage(store, children)
    for child in children:
        by_model[str(child.parent_id)] += theirs[child.id].by_model
    return {id: SessionUsage(tuple(groups)) for id, groups in by_model.items()}


def cost_of(usage: SessionUsage) -> str:
    """Format the cost: empty if no request has a known price, and with "+" if only some have."""
    return "" if usage.cost is None else dollars(usage.cost) + "+" * bool(usage.unpriced_requests)


def dollars(cost: Decimal) -> str:
    return f"${cost:,.2f}" if cost >= 1 else f"${cost:.4f}"


async def _rows(
    store: Store, field: Literal["session_id", "parent_id"], ids: Sequence[str]
) -> list[ListedSession]:
    if not isinstance(store, ListStore):
        return []
    batches = (replace(Filter(), **{field: ids[at : at + MAX_PAGE]}) for at in range(0, len(ids), MAX_PAGE))
    return [row for batch in batches async for row in every_row(store.list_sessions, batch)]


def _note(row: ListedSession) -> str:
    needs = [_ATTENTION[why] for why in row.attention if why in _ATTENTION]
    return brief("; ".join(filter(None, [*needs, row.reason])) or row.title or "", 100)


def _as_json(info: SessionInfo, row: ListedSession | None, usage: SessionUsage | None) -> dict[str, object]:
    facts: dict[str, object] = to_plain(info)
    if row and usage:
        facts |= {"title": row.title, "attention": row.attention, "reason": row.reason or None}
        facts |= {"cost": usage.cost, "unpriced_requests": usage.unpriced_requests}
    return facts
