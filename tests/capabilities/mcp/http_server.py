"""A server on the SDK, over HTTP on a loopback port that it prints. Its argument is the transport."""

import os
import socket
import sys

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from starlette.responses import Response

server = MCPServer("shop", instructions="Prices are in cents.", log_level="CRITICAL")


@server.tool()
def total(prices: list[int]) -> int:
    return sum(prices)


@server.tool()
def photo(size: int) -> Image:
    return Image(data=b"x" * size, format="png")


@server.tool()
def header(name: str, ctx: Context) -> str:
    return ctx.request_context.request.headers[name]


@server.tool()
def grow() -> None:
    server.add_tool(lambda: "new", name="grown")


@server.tool()
def die() -> None:
    os._exit(1)


inner = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()


async def app(scope, receive, send):
    allowed = scope["type"] != "http" or (b"authorization", b"Bearer right-token") in scope["headers"]
    await (inner if allowed else Response(status_code=401))(scope, receive, send)


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
