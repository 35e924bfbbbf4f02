"""Defines `AgentServer`, the ASGI app that serves the API and the console."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from turnbuckle._version import __version__
from turnbuckle.agent import Agent
from turnbuckle.agent._connections import keep_connected
from turnbuckle.exceptions import StoreError, TurnbuckleError, UserError
from turnbuckle.gate import Gate
from turnbuckle.notify import Destination, Notifier, Slack
from turnbuckle.policy import Policy
from turnbuckle.server._access import Guard
from turnbuckle.server._authentication import Authenticate, Authenticator
from turnbuckle.server._callers import Token
from turnbuckle.server._depends import SCHEMA_REF, SHAPES
from turnbuckle.server._oidc import OIDC
from turnbuckle.server._replies import Refused
from turnbuckle.server._routes import ROUTERS
from turnbuckle.server._service import Limits, Service, TurnRequest, refusal
from turnbuckle.server._turns import InProcess, OnTemporal
from turnbuckle.store import Store, open_store

if TYPE_CHECKING:
    from turnbuckle.temporal import TemporalClient

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class AgentServer:
    """An ASGI app that serves named agents. It can be mounted under any prefix.

    A caller is identified by one of `tokens`, by a JWT of the `oidc` provider, or by `authenticate(request)`,
    a sync or async function that returns a `Principal`, a `Caller` or None.

    With a `policy`, the server is also the gate that `Gate.connect` reaches, and needs no agent.

    The agents share one store: `store`, which is assigned to each, or the one that they already have. `deps`
    is a sync or async function that makes a turn's deps, each time that a turn starts or resumes. With
    `temporal`, an address or a client, turns run on workers that have the same agents and store. `notify`
    lists the webhooks and Slack channels that are sent the store's events.

    `hosts` are the server's host names, besides loopback. Pages from `origins`, such as
    "https://shop.example", may call the chat routes.
    """

    def __init__(
        self,
        agents: Iterable[Agent[Any, Any]] = (),
        *,
        policy: Policy | None = None,
        tokens: Iterable[Token] = (),
        oidc: OIDC | None = None,
        authenticate: Authenticate | None = None,
        store: Store | str | os.PathLike[str] | None = None,
        deps: Callable[[TurnRequest], Any] | None = None,
        hosts: Iterable[str] = (),
        origins: Iterable[str] = (),
        limits: Limits | None = None,
        temporal: TemporalClient | str | None = None,
        notify: Iterable[Destination] = (),
    ) -> None:
        named, limits = _by_name(agents), limits or Limits()
        if not (named or policy):
            raise UserError("Name at least one agent to serve, or give a policy= to serve only a gate.")
        app = _Api(
            title="Turnbuckle",
            version=__version__,
            docs_url=None,  # FastAPI's own pages load from a CDN
            redoc_url=None,
            lifespan=self._lifespan,
            exception_handlers=dict.fromkeys(_EXPECTED, _explain),
        )
        for router in ROUTERS:
            app.include_router(router)
        _add_console(app)
        app.state.authenticator = Authenticator(tokens, oidc, authenticate)
        self._guard = Guard(app, app.state.authenticator, hosts, limits.body_bytes, origins)
        shared = _shared(named.values(), store)
        if policy is not None:
            Gate(policy, store=shared)  # this raises if the store lacks something that the policy needs
        if temporal is not None and deps:
            raise UserError("With Temporal, turns run on workers, so give deps to those.")
        if temporal is not None and not shared.durable:
            raise UserError("With Temporal, the server needs the workers' store, such as 'postgresql://...'.")
        turns = InProcess() if temporal is None else OnTemporal(temporal)
        self._service = app.state.service = Service(named, shared, turns, limits, deps, policy)
        self._notifier = Notifier(shared, notify) if notify else None
        destinations = self._notifier.destinations if self._notifier else ()
        app.state.slack_channels = [each for each in destinations if isinstance(each, Slack)]
        self._needs_startup = self._notifier is not None
        self._connections = AsyncExitStack()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._needs_startup and scope["type"] == "http":
            try:
                await self.startup()
            # Refuse the request, or a turn could ask for approval with nobody being notified.
            except StoreError as error:
                return await refusal(error).response()(scope, receive, send)
        return await self._guard(scope, receive, send)

    async def startup(self) -> None:
        """Start sending notifications, and keep the agents' MCP servers up between turns.

        If the app that mounts this one does not call it, and there are notifications, the first request does.
        """
        if self._notifier:
            await self._notifier.start()
        await self._connections.enter_async_context(keep_connected(self._service.agents.values()))
        self._needs_startup = False

    async def shutdown(self) -> None:
        """Refuse new turns, give running ones the grace period, cancel the rest, and end the streams.

        Cancelling this cuts the grace period short. A mounted app gets no lifespan events, so the app that
        mounts it must call this.
        """
        self._needs_startup = False
        try:
            await self._service.shutdown()
        finally:
            await self._connections.aclose()
            if self._notifier:
                await self._notifier.stop()

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        await self.startup()
        yield
        await self.shutdown()


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the schemas of the replies, which are msgspec structs that FastAPI cannot describe."""
        document = super().openapi()
        _, schemas = msgspec.json.schema_components(SHAPES, ref_template=SCHEMA_REF)
        document["components"]["schemas"].update(schemas)
        return document


def _by_name(agents: Iterable[Agent[Any, Any]]) -> dict[str, Agent[Any, Any]]:
    named: dict[str, Agent[Any, Any]] = {}
    for agent in [agents] if isinstance(agents, Agent) else agents:
        if not agent.name:
            raise UserError(
                "A served agent needs a name, by which its sessions find it again. Give it name=."
            )
        if named.setdefault(agent.name, agent) is not agent:
            raise UserError(f"Two agents are named {agent.name!r}. Give each its own name.")
    return named


def _shared(agents: Iterable[Agent[Any, Any]], given: Store | str | os.PathLike[str] | None) -> Store:
    if not (agents := list(agents)):
        if given is None:
            raise UserError("A server with no agents needs a store, such as store='gate.db'.")
        return open_store(given)
    first, *others = agents
    if given is None and any(other.store is not first.store for other in others):
        raise UserError("Served agents share one store, and these do not. Name one with store= or --store.")
    store = first.store if given is None else open_store(given)
    for agent in agents:
        agent.store = store
    return store


def _add_console(app: FastAPI) -> None:
    def serving(content: bytes, media_type: str) -> Callable[[Request], Any]:
        async def endpoint(_: Request) -> Response:
            return Response(content, media_type=media_type)

        return endpoint

    for file in (files(__package__) / "console").iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/console/{file.name}"
            app.add_route(path, serving(file.read_bytes(), media_type), include_in_schema=False)


_EXPECTED = (Refused, TurnbuckleError, RequestValidationError, HTTPException)


async def _explain(request: Request, error: Exception) -> Response:
    """Convert any error to a `Problem` response, so that all refusals have the same shape."""
    match error:
        case Refused():
            return error.response()
        case RequestValidationError(body=bytes()):  # FastAPI did not parse the body as JSON
            return Refused(
                422, "invalid_request", "Send the header 'Content-Type: application/json'."
            ).response()
        case RequestValidationError():
            faults = (
                f"{'.'.join(map(str, each['loc'])):.200}: {each['msg']:.300}" for each in error.errors()[:5]
            )
            return Refused(422, "invalid_request", "; ".join(faults)).response()
        case HTTPException():
            # Once a route has matched, a 404 is from the `deps` function.
            missing = "refused" if isinstance(request.scope.get("route"), APIRoute) else "no_route"
            code = {400: "invalid_request", 404: missing, 405: "no_route"}.get(error.status_code, "refused")
            response = Refused(error.status_code, code, str(error.detail)).response()
            response.headers.update(error.headers or {})
            return response
    return refusal(error).response()
