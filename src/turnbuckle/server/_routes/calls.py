"""The routes for an approver's cards."""

from typing import Annotated, Literal

from fastapi import Query, Response
from msgspec.structs import replace

from turnbuckle.server import _listing as listing
from turnbuckle.server._cards import Card, Cards, card_of, cards_of
from turnbuckle.server._depends import Cursor, Limit, Name, Reads, Served, SessionId, Where, gives, new_router
from turnbuckle.server._replies import reply
from turnbuckle.turn.pending import PendingKind

router = new_router()


@router.get("/v1/calls", responses=gives(Cards))
async def list_calls(
    caller: Reads,
    service: Served,
    where: Where,
    status: Annotated[list[Literal[PendingKind, "in_doubt"]] | None, Query()] = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Response:
    """The calls that wait for an answer: first those about an attempt in doubt, then the longest waiting."""
    page, total = await listing.waiting_calls(service, caller, replace(where, status=status), cursor, limit)
    cards = await cards_of(service, caller, page.items)
    return reply(Cards(cards, page.cursor is not None, page.cursor, total))


@router.get("/v1/call", responses=gives(Card))
async def get_call(caller: Reads, service: Served, session_id: SessionId, question_id: Name) -> Response:
    """One call that has asked, with who answered it and what then happened."""
    return reply(await card_of(service, caller, session_id, question_id))
