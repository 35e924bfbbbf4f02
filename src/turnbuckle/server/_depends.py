"""What a route is given, and the types that all routes share.

A route under /v1/ names its scope by taking a `Reads`, `Runs`, `Approves` or `Erases`. That is the `Caller`,
whose `principal` came from the request's credentials. It reaches a session only through `Service.read`,
`Service.show` or `_commands`, since those answer 404 for a session that the caller may not see.
"""

from contextlib import suppress
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response, Security
from fastapi.security import HTTPBearer, SecurityScopes
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field

from turnbuckle.exceptions import StoreError
from turnbuckle.gate._ledger import MAX_SESSION_ID
from turnbuckle.server._callers import Caller
from turnbuckle.server._replies import Problem, Refused
from turnbuckle.server._service import Service
from turnbuckle.store import Filter

SCHEMA_REF = "#/components/schemas/{name}"
SHAPES: list[type[msgspec.Struct]] = []
"""The reply types that routes have declared, for the OpenAPI document."""


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _caller(
    request: Request, needed: SecurityScopes, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> Caller:
    caller: Caller | None = request.scope["auth"]
    if caller is None:
        raise Refused(401, "unauthorized", "Only routes under /v1/ have a caller.")
    if (scope := needed.scopes[0]) not in caller.scopes:
        raise Refused(403, "missing_scope", f"{caller.name!r} lacks the scope {scope!r}.")
    return caller


Served = Annotated[Service, Depends(_service)]
Reads = Annotated[Caller, Security(_caller, scopes=["read"])]
Runs = Annotated[Caller, Security(_caller, scopes=["run"])]
Approves = Annotated[Caller, Security(_caller, scopes=["approve"])]
Erases = Annotated[Caller, Security(_caller, scopes=["erase"])]


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it must hold printable characters only")
    return text


Name = Annotated[str, Field(min_length=1, max_length=MAX_SESSION_ID), AfterValidator(_printable)]
SessionId = Name
Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[str | None, Query(max_length=100, description="From the page before this one.")]
Moment = Annotated[AwareDatetime, Field(strict=False)]
_AnyOf = Annotated[
    list[Annotated[str, Field(max_length=MAX_SESSION_ID)]] | None,
    Query(max_length=100, description="Repeat it to match any of several."),
]


async def _where(
    request: Request,
    service: Served,
    agent: _AnyOf = None,
    tool: _AnyOf = None,
    target: _AnyOf = None,
    person: _AnyOf = None,
    owner: _AnyOf = None,
    tenant: _AnyOf = None,
    session_id: SessionId | None = None,
    text: Annotated[str | None, Query(max_length=1000, description="Words that must all be there.")] = None,
    since: Moment | None = None,
    until: Moment | None = None,
) -> Filter:
    if session_id is not None:
        with suppress(StoreError):  # A list can still show a session whose journal is damaged.
            await service.read(request.auth, session_id)
    return Filter(
        agent=agent,
        tool=tool,
        target=target,
        person=person,
        owner=owner,
        tenant=tenant,
        session_id=session_id,
        text=text,
        since=since,
        until=until,
    )


Where = Annotated[Filter, Depends(_where)]
"""The filters that every list takes. Pass it through `narrowed` before a store sees it."""


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


def _json(
    shape: type[msgspec.Struct], description: str, media_type: str = "application/json"
) -> dict[str, Any]:
    SHAPES.append(shape)
    schema = {"$ref": SCHEMA_REF.format(name=shape.__name__)}
    return {"description": description, "content": {media_type: {"schema": schema}}}


def gives(
    shape: type[msgspec.Struct], media_type: str = "application/json"
) -> dict[int | str, dict[str, Any]]:
    """Return the `responses` of a route that replies with `shape`."""
    return {200: _json(shape, "Done.", media_type)}


def takes(shape: type[msgspec.Struct]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its body itself."""
    return {"requestBody": {"required": True, **_json(shape, "The request.")}}


def new_router() -> APIRouter:
    return APIRouter(
        responses={"4XX": _json(Problem, "Refused."), 503: _json(Problem, "Try again later.")},
        default_response_class=Response,
        generate_unique_id_function=lambda route: route.name,
    )
