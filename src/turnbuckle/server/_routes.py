"""The HTTP API.

A session's id is always in the query or the body, never in the path: ids may hold slashes and dots, which
proxies and browsers rewrite in a path however they are escaped.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, Header, Query, Request, Response, Security
from fastapi.security import HTTPBearer, SecurityScopes
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue
from starlette.types import Receive, Scope, Send

from turnbuckle._text import new_id
from turnbuckle.exceptions import StoreError
from turnbuckle.gate._ledger import MAX_SESSION_ID
from turnbuckle.server import _reading as reading
from turnbuckle.server import _replies as replies
from turnbuckle.server._access import Token, require
from turnbuckle.server._events import EVENT_ID
from turnbuckle.server._replies import reply
from turnbuckle.server._service import Service, TurnRequest, Work
from turnbuckle.turn.pending import Answer, ToolApproved, ToolDenied, ToolOutcome

SCHEMA_REF = "#/components/schemas/{name}"
REPLIES = (
    *(replies.Problem, replies.Health, replies.Caller, replies.Session),
    *(replies.Sessions, replies.Inbox, replies.Chains, replies.Runtimes),
)


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it must hold printable characters only")
    return text


SessionId = Annotated[str, Field(min_length=1, max_length=MAX_SESSION_ID), AfterValidator(_printable)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Wait = Annotated[bool, Field(description="Reply only when the turn has ended or has to wait.")]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class NewTurn(_Body):
    prompt: Annotated[str, Field(min_length=1)]
    agent: Annotated[str | None, Field(min_length=1, description="By default the session's.")] = None
    session_id: SessionId | None = None
    wait: Wait = False


class Approve(_Body):
    kind: Literal["approved"]

    def given_by(self, name: str) -> Answer:
        return ToolApproved(by=name)


class Deny(_Body):
    kind: Literal["denied"]
    message: Annotated[str | None, Field(min_length=1, description="The model is told this.")] = None

    def given_by(self, name: str) -> Answer:
        return ToolDenied(self.message, by=name) if self.message else ToolDenied(by=name)


class Report(_Body):
    kind: Literal["outcome"]
    value: JsonValue
    failed: bool = False

    def given_by(self, name: str) -> Answer:
        return ToolOutcome(self.value, by=name, failed=self.failed)


class Cancel(_Body):
    session_id: SessionId


class Resume(Cancel):
    wait: Wait = False


class Answers(Resume):
    answers: Annotated[
        dict[str, Annotated[Approve | Deny | Report, Field(discriminator="kind")]],
        Field(min_length=1, description="By the id of each pending call."),
    ]


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _caller(
    request: Request, needed: SecurityScopes, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> Token:
    return require(request.scope, needed.scopes[0])


Served = Annotated[Service, Depends(_service)]
Reads = Annotated[Token, Security(_caller, scopes=["read"])]
Runs = Annotated[Token, Security(_caller, scopes=["run"])]
Approves = Annotated[Token, Security(_caller, scopes=["approve"])]


def _json(shape: type[msgspec.Struct], description: str) -> dict[str, Any]:
    schema = {"$ref": SCHEMA_REF.format(name=shape.__name__)}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _gives(shape: type[msgspec.Struct]) -> dict[int | str, dict[str, Any]]:
    return {200: _json(shape, "Done.")}


router = APIRouter(
    responses={"4XX": _json(replies.Problem, "Refused."), 503: _json(replies.Problem, "Try again later.")},
    default_response_class=Response,
    generate_unique_id_function=lambda route: route.name,
)


@router.get("/health", responses=_gives(replies.Health))
async def check_health(service: Served) -> Response:
    """Whether the server takes turns and reaches its store. Needs no token."""
    service.check_open()
    try:
        async with asyncio.timeout(5):
            await service.store.sessions(limit=1)
    except (StoreError, TimeoutError):
        raise replies.Refused(503, "unavailable", "The store cannot be read.") from None
    return reply(replies.Health())


@router.get("/v1/me", responses=_gives(replies.Caller))
async def get_caller(token: Reads, service: Served) -> Response:
    """The token's name and scopes, and the agents."""
    return reply(replies.Caller(token.name, list(token.scopes), list(service.agents)))


@router.post("/v1/turns", responses=_gives(replies.Session))
async def start_turn(token: Runs, body: NewTurn, request: Request, service: Served) -> Response:
    """Start a turn, in a new session or after those that one has. It runs on if the client goes away."""
    session_id = body.session_id or new_id("session")
    agent = await service.agent_for(session_id, body.agent, new=True)
    asked = TurnRequest(agent, session_id, token.name, request)
    return reply(
        await service.launch(asked, partial(service.turns.start, prompt=body.prompt), wait=body.wait)
    )


@router.post("/v1/answers", responses=_gives(replies.Session))
async def answer_calls(token: Approves, body: Answers, request: Request, service: Served) -> Response:
    """Answer pending calls in the token's name. The turn goes on when none is left."""
    answers = {id: answer.given_by(token.name) for id, answer in body.answers.items()}
    return await _carry_on(token, body, request, service, partial(service.answer, answers=answers))


@router.post("/v1/resume", responses=_gives(replies.Session))
async def resume_turn(token: Runs, body: Resume, request: Request, service: Served) -> Response:
    """Carry on a turn that crashed or failed, or was answered elsewhere."""
    return await _carry_on(token, body, request, service, service.turns.resume)


async def _carry_on(token: Token, body: Resume, request: Request, service: Service, work: Work) -> Response:
    asked = TurnRequest(await service.agent_for(body.session_id), body.session_id, token.name, request)
    return reply(await service.launch(asked, work, wait=body.wait))


@router.post("/v1/cancel", responses=_gives(replies.Session))
async def cancel_turn(_: Runs, body: Cancel, service: Served) -> Response:
    """End the session's turn, whether it runs or waits."""
    return reply(await service.cancel(body.session_id))


@router.get("/v1/sessions", responses=_gives(replies.Sessions))
async def list_sessions(
    _: Reads,
    service: Served,
    status: Literal["open", "suspended", "completed", "failed", "cancelled"] | None = None,
    parent_id: SessionId | None = None,
    limit: Limit = 100,
) -> Response:
    """Sessions, or with `parent_id` the handoffs of one. The status "open" takes in those that run."""
    found, more = await reading.recent(service.store, status, parent_id, limit)
    rows = [
        replies.SessionRow(
            info.id,
            "running" if info.id in service.running else info.status,
            info.agent,
            info.message_count,
            info.created_at,
            info.updated_at,
        )
        for info in found
    ]
    return reply(replies.Sessions(rows, more))


@router.get("/v1/session", responses=_gives(replies.Session))
async def get_session(_: Reads, service: Served, session_id: SessionId) -> Response:
    """One session's status, output, pending calls and usage."""
    return reply(await service.show(session_id))


@router.get("/v1/events", responses={200: {"description": "Events.", "content": {"text/event-stream": {}}}})
async def stream_events(
    _: Reads,
    service: Served,
    session_id: SessionId,
    follow: Annotated[bool, Query(description="Stay open when no turn is under way.")] = False,
    last_event_id: Annotated[str | None, Header(pattern=EVENT_ID)] = None,
) -> Response:
    """The session from its start, or from `Last-Event-ID`, as server-sent events."""
    await service.show(session_id)
    return _EventStream(service, service.channels.stream(session_id, last_event_id, follow=follow))


@router.get("/v1/pending", responses=_gives(replies.Inbox))
async def list_pending(_: Reads, service: Served, limit: Limit = 100) -> Response:
    """The calls of the served agents that wait for an answer, by session."""
    return reply(await reading.inbox(service.store, service.agents, service.running, limit))


@router.get("/v1/receipts", responses=_gives(replies.Chains))
async def list_receipts(
    _: Reads, service: Served, session_id: SessionId | None = None, limit: Limit = 50
) -> Response:
    """The verified chains of one session, or of the latest `limit`, with those of their handoffs."""
    if session_id:
        ids, more = [(await service.show(session_id)).session_id], False
    else:
        found, more = await reading.recent(service.store, None, None, limit)
        ids = [info.id for info in found]
    chains = [chain for id in ids for chain in await reading.chains(service.store, id, service.agents)]
    return reply(replies.Chains(chains, more))


@router.get("/v1/runtimes", responses=_gives(replies.Runtimes))
def list_runtimes(_: Reads) -> Response:
    """Each runtime's features and matrix."""
    return reply(reading.runtimes())


class _EventStream(Response):
    """Unlike Starlette's streaming response, gives up its place as soon as the client goes."""

    def __init__(self, service: Service, frames: AsyncGenerator[bytes]) -> None:
        super().__init__()
        self._service, self._frames = service, frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]

        async def pour() -> None:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                async with aclosing(self._frames) as frames:
                    async for data in frames:
                        await send({"type": "http.response.body", "body": data, "more_body": True})
            except StoreError as error:  # the client reconnects, and is then told
                replies.log.warning("A stream ended early: %s", error)
            await send({"type": "http.response.body"})

        async def gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._service.streaming():
            tasks = [asyncio.create_task(pour()), asyncio.create_task(gone())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            done.pop().result()
