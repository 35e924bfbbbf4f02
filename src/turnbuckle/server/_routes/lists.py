"""The lists of sessions. Each takes the same filters, and gives a cursor when it has more."""

from typing import Annotated, Literal

from fastapi import Query, Response
from msgspec.structs import replace

from turnbuckle.server import _listing as listing
from turnbuckle.server import _reading as reading
from turnbuckle.server import _replies as replies
from turnbuckle.server._callers import Caller
from turnbuckle.server._depends import Cursor, Limit, Reads, Served, SessionId, Where, gives, new_router
from turnbuckle.server._replies import reply
from turnbuckle.server._service import Service
from turnbuckle.store import ListedSession, Page
from turnbuckle.store._lists import Attention

router = new_router()

Statuses = Annotated[list[Literal["open", "suspended", "completed", "failed", "cancelled"]] | None, Query()]
Reasons = Annotated[list[Attention] | None, Query()]


@router.get("/v1/sessions", responses=gives(replies.Sessions))
async def list_sessions(
    caller: Reads,
    service: Served,
    where: Where,
    status: Statuses = None,
    attention: Reasons = None,
    parent_id: SessionId | None = None,
    oldest_first: bool = False,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """Sessions, or with `parent_id` the delegations of one. The status "open" takes in those that run."""
    where = replace(where, status=status, attention=attention, parent_id=parent_id)
    return _rows(service, caller, await listing.sessions(service, caller, where, cursor, limit, oldest_first))


@router.get("/v1/attention", responses=gives(replies.Sessions))
async def list_attention(
    caller: Reads,
    service: Served,
    where: Where,
    attention: Reasons = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Response:
    """The sessions that need a person: in doubt, crashed, waiting, answered but not resumed, and failed."""
    where = replace(where, attention=attention)
    return _rows(service, caller, await listing.needing_attention(service, caller, where, cursor, limit))


def _rows(service: Service, caller: Caller, page: Page[ListedSession]) -> Response:
    rows = [listing.row_of(service, caller, session) for session in page.items]
    return reply(replies.Sessions(rows, page.cursor is not None, page.cursor))


@router.get("/v1/pending", responses=gives(replies.Inbox))
async def list_pending(
    caller: Reads, service: Served, where: Where, cursor: Cursor = None, limit: Limit = 100
) -> Response:
    """The calls that wait for an answer, by session. `/v1/calls` says more about each."""
    page = await listing.waiting_sessions(service, caller, where, cursor, limit)
    waiting = await reading.waiting_in(service, caller, page.items)
    return reply(replies.Inbox(waiting[:limit], bool(page.cursor or waiting[limit:]), page.cursor))


@router.get("/v1/usage", responses=gives(replies.TotalUsage))
async def get_usage(caller: Reads, service: Served, session_id: SessionId) -> Response:
    """What a session has used and cost, with its delegations."""
    return reply(await reading.total_usage(service, await service.read(caller, session_id)))


@router.get("/v1/receipts", responses=gives(replies.Chains))
async def list_receipts(
    caller: Reads, service: Served, where: Where, cursor: Cursor = None, limit: Limit = 50
) -> Response:
    """The verified chains of one session, or of a page of sessions, with those of their delegations."""
    if isinstance(where.session_id, str):
        ids, cursor = [(await service.read(caller, where.session_id)).session_id], None
    else:
        page = await listing.sessions(service, caller, where, cursor, limit)
        ids, cursor = [session.id for session in page.items], page.cursor
    return reply(replies.Chains(await reading.chains(service, ids), cursor is not None, cursor))
