"""Handles a chat's HTTP requests, both for the server's routes and for an application's own."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from turnbuckle._text import did_you_mean, to_json
from turnbuckle.agent import Agent
from turnbuckle.exceptions import TurnbuckleError, UserError
from turnbuckle.server import _commands as commands
from turnbuckle.server._callers import Caller
from turnbuckle.server._chat import ag_ui, ai_sdk, items
from turnbuckle.server._chat.items import Batches, Json, Writer
from turnbuckle.server._chat.thread import Thread
from turnbuckle.server._events import one_line
from turnbuckle.server._replies import Refused, log
from turnbuckle.server._routes.events import EventStream
from turnbuckle.server._service import Limits, Service, refusal
from turnbuckle.server._turns import InProcess
from turnbuckle.turn.people import Principal

ChatProtocol: TypeAlias = Literal["ag-ui", "ai-sdk"]
B = TypeVar("B", ag_ui.AgUiRequest, ai_sdk.AiSdkRequest)

_QUIET_SECONDS = 7
_DEPS = "turnbuckle.deps"


async def chat_response(
    request: Request,
    agent: Agent[Any, Any],
    *,
    protocol: ChatProtocol,
    principal: Principal,
    deps: Any = None,
    may_approve: bool = False,
    limits: Limits | None = None,
) -> Response:
    """Answer a chat front end from a FastAPI or Starlette route of your own, as the server's routes do.

    `principal` is the person whom your application has signed in. With `may_approve` they are offered the
    approvals that no `Review` keeps for others. A GET or DELETE route names its path parameter `thread_id`.
    The agent's first request sets its `limits`.
    """
    if protocol not in get_args(ChatProtocol):
        raise UserError(f"protocol is 'ag-ui' or 'ai-sdk', not {protocol!r:.80}.")
    if not agent.name:
        raise UserError("A served agent needs a name, by which its sessions find it again. Give it name=.")
    caller = Caller(principal, ("run", "approve") if may_approve else ("run",))
    request.scope[_DEPS] = deps
    try:
        return await respond(_service_of(request, agent, limits), caller, request, protocol, agent.name)
    except Refused as refused:
        return refused.response()


def _service_of(request: Request, agent: Agent[Any, Any], limits: Limits | None) -> Service:
    """Return the agent's `Service`. The application keeps it, since turns outlive their requests."""
    name, state = str(agent.name), request.app.state
    state.turnbuckle_chats = services = getattr(state, "turnbuckle_chats", {})
    if name not in services:
        services[name] = Service(
            {name: agent},
            agent.store,
            InProcess(),
            limits or Limits(),
            lambda asked: asked.request.scope[_DEPS],
        )
    service: Service = services[name]
    if service.agents[name] is not agent:
        raise UserError(f"Two agents are named {name!r}. Make an agent once, and pass what varies as deps=.")
    return service


async def respond(
    service: Service, caller: Caller, request: Request, protocol: ChatProtocol, agent: str
) -> Response:
    """Handle one chat request. Raises `Refused` for a request that gets no stream."""
    if agent not in service.agents:
        raise Refused(
            404, "no_agent", f"No agent is named {agent!r:.100}. {did_you_mean(agent, service.agents)}"
        )
    try:
        if request.method == "POST":
            return await _post(service, caller, request, protocol, agent)
        thread = Thread(service, caller, request, agent, request.path_params["thread_id"])
        return await _about_thread(thread, request)
    except TurnbuckleError as error:
        raise refusal(error) from None


async def _post(
    service: Service, caller: Caller, request: Request, protocol: ChatProtocol, agent: str
) -> Response:
    writer: Writer
    try:
        if protocol == "ag-ui":
            run = await _body(request, service, ag_ui.AgUiRequest)
            posted, writer = run.posted(), ag_ui.Writer(run)
        else:
            posted = (await _body(request, service, ai_sdk.AiSdkRequest)).posted()
            writer = ai_sdk.Writer(_version(request), is_reconnection=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise Refused(
            422, "invalid_request", f"This is not a request in {protocol}: {error!s:.300}."
        ) from None
    thread = Thread(service, caller, request, agent, posted.thread_id)
    with service.streaming():  # reserve a stream first, so that no turn starts that could not be streamed
        try:
            batches = await thread.take(posted, rewinds=writer.rewinds)
        except (TurnbuckleError, Refused) as error:
            # Both clients display an error in the stream better than an HTTP error.
            refused = error if isinstance(error, Refused) else refusal(error)
            if refused.status not in (409, 422):
                raise refused from None
            batches = _only(refused)
    return _stream(thread, writer, batches)


async def _about_thread(thread: Thread, request: Request) -> Response:
    service, is_known = thread.service, bool((await thread.read()).position)
    is_known |= thread.session_id in service.running
    if request.method == "DELETE":
        if is_known:
            await commands.cancel(service, thread.caller, thread.session_id)
        return Response(status_code=204)
    if not request.scope["path"].endswith(f"{request.path_params['thread_id']}/stream"):
        return Response(to_json(ai_sdk.ui_messages(await thread.history())), media_type="application/json")
    if not is_known:
        return Response(status_code=204)
    writer = ai_sdk.Writer(_version(request), is_reconnection=True)
    return _stream(thread, writer, thread.reconnect(rewinds=False))


async def _body(request: Request, service: Service, shape: type[B]) -> B:
    # Require JSON. A form on another site can post any text with the user's cookies, but not with this type.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refused(422, "invalid_request", "Send the header 'Content-Type: application/json'.")
    data, limit = bytearray(), service.limits.body_bytes
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise Refused(413, "body_too_large", f"A request's body has at most {limit} bytes.")
    return msgspec.json.decode(data, type=shape)


def _version(request: Request) -> int:
    """Read the SDK's version from the query, since the headers do not say. Output for 6 works with 7."""
    if (version := request.query_params.get("version", "6")) not in ("6", "7"):
        raise Refused(422, "invalid_request", f"The AI SDK's version is 6 or 7, not {version!r:.20}.")
    return int(version)


async def _only(refused: Refused) -> Batches:
    yield [items.End("failed", refused.problem.message, refused.problem.error)]


def _stream(thread: Thread, writer: Writer, batches: Batches) -> Response:
    headers = {
        **dict(writer.headers),
        "cache-control": "no-store",
        "turnbuckle-session-id": thread.session_id,
    }
    return EventStream(thread.service, _frames(thread, writer, batches), headers)


async def _frames(thread: Thread, writer: Writer, batches: Batches) -> AsyncGenerator[bytes]:
    """Encode the stream. It always ends with an end event, since neither client notices a cut."""
    yield b"".join(map(_frame, writer.opening())) or b":\n\n"
    sent_at = time.monotonic()
    try:
        async with aclosing(batches):
            async for batch in batches:
                data = b"".join(_frame(event) for item in batch for event in writer.write(item))
                if data or time.monotonic() - sent_at > _QUIET_SECONDS:
                    yield data or b":\n\n"
                    sent_at = time.monotonic()
    except Exception as error:
        if not isinstance(error, TurnbuckleError | Refused):
            log.error("The chat in session %r raised an error.", thread.session_id, exc_info=error)
        problem = (error if isinstance(error, Refused) else refusal(error)).problem
        yield b"".join(map(_frame, writer.write(items.End("failed", problem.message, problem.error))))
    yield writer.trailer


def _frame(event: Json) -> bytes:
    return b"data: %b\n\n" % one_line(to_json(event))
