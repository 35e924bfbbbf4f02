"""Routes about the server itself."""

import asyncio

from fastapi import Response

from turnbuckle.exceptions import StoreError
from turnbuckle.server import _reading as reading
from turnbuckle.server import _replies as replies
from turnbuckle.server._depends import Reads, Served, gives, new_router
from turnbuckle.server._replies import reply

router = new_router()


@router.get("/health", responses=gives(replies.Health))
async def check_health(service: Served) -> Response:
    """Whether the server takes turns and reaches its store. Needs no token."""
    service.check_open()
    try:
        async with asyncio.timeout(5):
            await service.store.sessions(limit=1)
    except (StoreError, TimeoutError):
        raise replies.Refused(503, "unavailable", "The store cannot be read.") from None
    return reply(replies.Health())


@router.get("/v1/me", responses=gives(replies.Caller))
async def get_caller(caller: Reads, service: Served) -> Response:
    """Who the caller is and what they may do, and the agents."""
    who, agents = caller.principal, list(service.agents)
    return reply(
        replies.Caller(who.id, list(caller.scopes), agents, who.tenant, list(who.roles), caller.sees)
    )


@router.get("/v1/runtimes", responses=gives(replies.Runtimes))
def list_runtimes(_: Reads) -> Response:
    """Each runtime's features and matrix."""
    return reply(reading.runtimes())
