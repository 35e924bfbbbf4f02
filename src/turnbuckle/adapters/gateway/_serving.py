"""Serves the gateway's clients, over stdio or HTTP. A call ends when its client disconnects."""

from __future__ import annotations

import asyncio
import hmac
import socket
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from turnbuckle._version import __version__
from turnbuckle.adapters.gateway._tools import GatedTools

_ENDED = "turnbuckle.request_ended"


class _Handlers:
    """The MCP request handlers. Each tool call runs in its own task.

    The SDK cancels a handler at every `await` until it ends, which would keep the gate from recording the
    call's outcome.
    """

    def __init__(self, tools: GatedTools) -> None:
        self._tools = tools
        self.calls: set[asyncio.Task[types.CallToolResult]] = set()

    async def list_tools(self, ctx: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(await self._tools.list()))

    async def call_tool(
        self, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        loop = asyncio.get_running_loop()
        relayed: list[Future[None]] = []

        async def relay(progress: float, total: float | None, message: str | None) -> None:
            """This runs on the thread of the upstream connections."""
            sending = ctx.session.report_progress(progress, total, message)
            relayed.append(asyncio.run_coroutine_threadsafe(sending, loop))

        call = asyncio.create_task(self._tools.call(params.name, params.arguments or {}, relay))
        self.calls.add(call)
        call.add_done_callback(self.calls.discard)
        # Before 2026, MCP over HTTP let a call go on after its connection was lost.
        ended = ctx.request.scope[_ENDED] if ctx.request else loop.create_future()
        try:
            await asyncio.wait([call, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left = call.cancel()
        if left:
            raise MCPError(types.CONNECTION_CLOSED, "The client has gone.")
        await asyncio.gather(*map(asyncio.wrap_future, relayed), return_exceptions=True)
        return call.result()


@asynccontextmanager
async def _server(tools: GatedTools) -> AsyncIterator[Server[Any]]:
    handlers = _Handlers(tools)
    try:
        yield Server(
            "turnbuckle",
            version=__version__,
            instructions=await tools.instructions(),
            on_list_tools=handlers.list_tools,
            on_call_tool=handlers.call_tool,
        )
    finally:
        await asyncio.gather(*handlers.calls, return_exceptions=True)


async def serve_stdio(tools: GatedTools) -> None:
    async with _server(tools) as server, stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


async def serve_http(tools: GatedTools, listener: socket.socket, token: str | None) -> None:
    """Serve at `/mcp` until a signal. With a `token`, every request must have it as its bearer token."""
    async with _server(tools) as server:
        app = _guarded(server.streamable_http_app(host=listener.getsockname()[0]), token)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=2
        )
        await uvicorn.Server(config).serve([listener])


def _guarded(app: ASGIApp, token: str | None) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if token and scope["type"] == "http":
            given = Headers(scope=scope).get("authorization", "")
            if not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
                refusal = PlainTextResponse("Send the header 'Authorization: Bearer TOKEN'.", 401)
                return await refusal(scope, receive, send)
        ended = scope[_ENDED] = asyncio.get_running_loop().create_future()
        try:
            return await app(scope, receive, send)
        finally:
            ended.set_result(None)

    return guarded
