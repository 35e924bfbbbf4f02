"""The `gateway` command."""

import asyncio
import getpass
import os
import socket
from ipaddress import ip_address
from pathlib import Path

from turnbuckle.adapters.gateway._serving import serve_http, serve_stdio
from turnbuckle.adapters.gateway._tools import GatedTools
from turnbuckle.capabilities._mcp.endpoint import Server
from turnbuckle.capabilities._mcp.servers import read_servers
from turnbuckle.cli._gate_options import NO_OPTIONS, GateOptions
from turnbuckle.cli._terminal import say
from turnbuckle.exceptions import UserError

TOKEN_VARIABLE = "TURNBUCKLE_GATEWAY_TOKEN"


def gateway(
    config: Path, /, *, gate: GateOptions = NO_OPTIONS, port: int | None = None, host: str = "127.0.0.1"
) -> None:
    """Serve the tools of other MCP servers, with each call behind the gate.

    Args:
        config: A file with `mcpServers`, as editors and agent CLIs write it.
        port: Serve over HTTP, in place of stdio. 0 takes any free port.
        host: The address to listen on, 127.0.0.1 by default. Any other needs `TURNBUCKLE_GATEWAY_TOKEN`.
    """
    # MCP has no lasting sessions, so use a fixed id. After a crash, the next process then sees the calls in
    # doubt.
    session = gate.open("gateway")(gate.session or f"gateway-{getpass.getuser()}-{config.stem}")
    tools = GatedTools(_upstream_servers(config.expanduser()), session, gate.wait)
    token = os.environ.get(TOKEN_VARIABLE)
    listener = None if port is None else _listen(host, port, token)

    async def serve() -> None:
        async with tools:
            if listener is None:
                return await serve_stdio(tools)
            shown = f"[{host}]" if ":" in host else host
            say(f"Serving the session {session.id} at http://{shown}:{listener.getsockname()[1]}/mcp")
            return await serve_http(tools, listener, token)

    asyncio.run(serve())  # run on the main thread, where Uvicorn can handle signals


def _upstream_servers(config: Path) -> list[Server]:
    """A client's own settings list the gateway too, which would go on starting copies of itself."""
    servers = read_servers(config)
    for server in servers:
        words = map(os.path.expanduser, server.args)
        paths = (os.path.realpath(Path(server.cwd or "", word)) for word in words)
        if "gateway" in server.args and os.path.realpath(config) in paths:
            raise UserError(
                f"The server {server.name!r} in {config} is this gateway. Move the other servers to a file "
                "of their own, and give the gateway that file."
            )
    return servers


def _listen(host: str, port: int, token: str | None) -> socket.socket:
    try:
        address = ip_address("127.0.0.1" if host == "localhost" else host)
        if not (token or str(address) in ("127.0.0.1", "::1")):
            raise OSError(f"set {TOKEN_VARIABLE} to a secret that clients must send")
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        listener = socket.create_server((str(address), port), family=family)
    except (OSError, OverflowError, ValueError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
