"""The routes that search, verify and export receipts, and erase sessions."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from fastapi import Query, Response
from fastapi.responses import StreamingResponse
from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from turnbuckle import audit
from turnbuckle._text import to_json
from turnbuckle.exceptions import StoreError
from turnbuckle.policy import Verification
from turnbuckle.server import _export as export
from turnbuckle.server import _reading as reading
from turnbuckle.server import _replies as replies
from turnbuckle.server._callers import for_staff, narrowed, tenant_seen_by
from turnbuckle.server._depends import (
    Body,
    Cursor,
    Erases,
    Limit,
    Moment,
    Name,
    Reads,
    Served,
    SessionId,
    Where,
    gives,
    new_router,
)
from turnbuckle.server._listing import lists_of
from turnbuckle.server._replies import Refused, reply
from turnbuckle.store import Filter
from turnbuckle.store._lists import MAX_PAGE
from turnbuckle.turn.people import Principal
from turnbuckle.turn.receipt import ReceiptStatus

router = new_router()

Statuses = Annotated[list[Literal[ReceiptStatus, "in_doubt"]] | None, Query()]

_JSON_LINES = "application/x-ndjson"
_PROGRESS_SECONDS = 0.2
_MAX_FAILURES = 100


class Progress(Struct):
    """A line of a verification. The last line has `result`, or `error` if the store failed."""

    total: int
    checked: int = 0
    chains: int = 0
    erased: int = 0
    failed: int = 0
    """How many chains do not hold. `failures` has the first 100."""
    failures: list[Verification] = []
    heads: dict[str, str] = {}
    """On the last line, if they were asked for: the last hash of each chain that holds."""
    result: Verification | None = None
    error: str | None = None

    def add(self, chain: Verification) -> None:
        self.checked += chain.count
        self.chains += 1
        self.erased += len(chain.erased)
        self.failed += not chain.ok
        if not chain.ok and self.failed <= _MAX_FAILURES:
            self.failures.append(chain)


class Verify(Body):
    tenant: Name | None = None
    heads: Annotated[dict[str, str], Field(description="By session, hashes from an earlier check.")] = {}
    with_heads: Annotated[bool, Field(description="Whether to return each chain's last hash.")] = False


class Erase(Body):
    session_id: SessionId | None = None
    owner: Name | None = None
    tenant: Name | None = None
    before: Annotated[Moment | None, Field(description="Sessions that have not changed since.")] = None


@router.get("/v1/receipts/search", responses=gives(replies.Receipts))
async def search_receipts(
    caller: Reads,
    service: Served,
    where: Where,
    status: Statuses = None,
    oldest_first: bool = False,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Response:
    """Single receipts, the latest first. They are not verified."""
    page = await lists_of(service.store).list_receipts(
        narrowed(replace(where, status=status), caller), cursor=cursor, limit=limit, oldest_first=oldest_first
    )
    rows = await reading.receipt_rows(service.store, page.items)
    return reply(replies.Receipts(rows, page.cursor is not None, page.cursor))


@router.get(
    "/v1/receipts/export",
    responses={200: {"description": "Receipts.", "content": {_JSON_LINES: {}, "text/csv": {}}}},
)
async def export_receipts(
    caller: Reads,
    service: Served,
    where: Where,
    status: Statuses = None,
    format: Literal["jsonl", "csv"] = "jsonl",
) -> Response:
    """Every receipt that matches, oldest first. If the store fails midway, the connection is broken off."""
    store, where = lists_of(service.store), narrowed(replace(where, status=status), caller)
    first = await store.list_receipts(where, limit=MAX_PAGE, oldest_first=True)

    async def chunks() -> AsyncGenerator[bytes]:
        page, lines = first, export.csv_lines if format == "csv" else export.json_lines
        if format == "csv":
            yield export.csv_heading()
        yield lines(page.items)
        while page.cursor:
            page = await store.list_receipts(where, cursor=page.cursor, limit=MAX_PAGE, oldest_first=True)
            yield lines(page.items)

    return StreamingResponse(
        chunks(),
        media_type="text/csv" if format == "csv" else _JSON_LINES,
        headers={"content-disposition": f'attachment; filename="receipts.{format}"'},
    )


@router.post("/v1/receipts/verify", responses=gives(Progress, _JSON_LINES))
async def verify_receipts(caller: Reads, body: Verify, service: Served) -> Response:
    """Check every chain of the store or of one tenant, and send a line of progress five times a second."""
    tenant = tenant_seen_by(for_staff(caller), body.tenant)
    progress = Progress(await lists_of(service.store).count_receipts(Filter(tenant=tenant)))

    heads: dict[str, str] = {}

    def on_chain(chain: Verification) -> None:
        progress.add(chain)
        if body.with_heads:
            heads.update(chain.heads)

    async def lines() -> AsyncGenerator[bytes]:
        keys = service.receipt_keys
        checking = asyncio.create_task(
            audit.verify_store(service.store, keys, heads=body.heads, tenant=tenant, on_chain=on_chain)
        )
        try:
            while not checking.done():
                yield to_json(progress) + b"\n"
                await asyncio.wait([checking], timeout=_PROGRESS_SECONDS)
            progress.result, progress.heads = checking.result(), heads
        except StoreError as error:
            progress.error = replies.describe(error)
        finally:
            checking.cancel()
        yield to_json(progress) + b"\n"

    return StreamingResponse(lines(), media_type=_JSON_LINES, headers={"x-accel-buffering": "no"})


@router.post("/v1/erase", responses=gives(audit.Erasure))
async def erase_sessions(caller: Erases, body: Erase, service: Served) -> Response:
    """Erase the text of the sessions that match all that is given. Who approved what, and when, stays."""
    if not (body.session_id or body.owner or body.before):
        raise Refused(422, "invalid_request", "Say what to erase: a session_id, an owner, or before.")
    tenant, name = tenant_seen_by(caller, body.tenant), body.owner
    if body.session_id:
        await service.read(caller, body.session_id)
    if caller.sees == "own":
        if name not in (None, caller.name):
            return reply(audit.Erasure(0, {}))
        name = caller.name
    owner = Principal(name, tenant=tenant or None) if name else None
    try:
        done = await audit.erase(
            service.store,
            body.session_id,
            owner=owner,
            before=body.before,
            tenant=tenant,
            by=caller.name,
            receipt_key=service.receipt_keys,
        )
    finally:
        service.forget_idle()
    return reply(done)
