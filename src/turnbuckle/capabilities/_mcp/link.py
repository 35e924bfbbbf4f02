"""Shares a server's connection between the turns of one tenant.

Turns overlap and run on different event loops, while a connection belongs to one loop. So all connections
live on one background loop, and each stays open for as long as anything holds its `Link`.
"""

from __future__ import annotations

import asyncio
import os
import threading
import time
import warnings
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from turnbuckle.capabilities._mcp.endpoint import Server
from turnbuckle.capabilities._mcp.oauth import LoginStore
from turnbuckle.exceptions import MCPConnectionError, ToolFailed, TurnbuckleWarning, UserError
from turnbuckle.gate._failures import FailedInDoubt

if TYPE_CHECKING:
    from mcp import types
    from mcp.shared.dispatcher import ProgressFnT

    from turnbuckle.capabilities._mcp.connection import Connection, Listing
    from turnbuckle.capabilities._mcp.logins import Logins

T = TypeVar("T")
Elicit = Callable[[str, dict[str, Any]], Mapping[str, Any] | None]


_BACKOFF_FACTOR = 20
"""An optional server that fails is skipped for this many times as long as it took to fail."""

_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""The background loop for each process id, since a forked child has none of its parent's threads."""
_starting = threading.Lock()


class CallNotDelivered(ToolFailed):
    """The connection had gone stale, so the server cannot have run the call."""


class CallRefused(ToolFailed):
    """The server answered the call with a JSON-RPC error."""

    summary = "The server refused the call"

    def __init__(self, error: types.ErrorData) -> None:
        super().__init__(f"{self.summary}: {error.message:.2000}")
        self.error = error


class CallFailed(CallRefused, FailedInDoubt):
    """The code is the server's own, such as the SDK's 0 for an exception, so its tool may have run."""

    summary = "The call failed at the server"


async def _on_own_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    with _starting:
        if (loop := _loops.get(os.getpid())) is None:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="turnbuckle-mcp", daemon=True).start()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


@dataclass(eq=False, kw_only=True)
class Connector:
    """Makes the connections to one server, for any tenant."""

    server: Server
    startup_timeout: float
    elicit: Elicit | None
    login_store: Path | LoginStore | None
    whole_tools: bool = False
    """Keep the fields of a tool that an agent never reads, for a caller that passes tools on."""

    @cached_property
    def logins(self) -> Logins:
        from turnbuckle.capabilities._mcp.logins import Logins

        return Logins(self.login_store)

    def connect(self, server: Server, tenant: str | None) -> Connection:
        from turnbuckle.capabilities._mcp.connection import Connection
        from turnbuckle.capabilities._mcp.transports import Transport

        transport = Transport(server, self.logins, tenant)
        return Connection(transport, self.startup_timeout, self.elicit, whole_tools=self.whole_tools)

    async def log_in(
        self, tenant: str | None, scopes: Sequence[str], open_url: Callable[[str], object] | None
    ) -> None:
        from turnbuckle.capabilities._mcp.logins import login_options

        login_options(server := self.server.resolved())
        # The server says where to log in, and for which scopes, when it refuses a request without a token.
        async with aclosing(self.connect(replace(server, oauth=None), tenant)) as anonymous:
            try:
                await anonymous.ready()
                await anonymous.tools()
            except MCPConnectionError:
                if anonymous.transport.challenge is None:
                    raise
        await self.logins.log_in(server, tenant, anonymous.transport.challenge, scopes, open_url)


class Link:
    """One tenant's connection to one server. It connects on first use, and again if disconnected.

    Use a link only between `hold` and `release`. Those are counted, from any thread, and the connection
    closes when the count reaches zero.
    """

    def __init__(self, connector: Connector, tenant: str | None) -> None:
        self.server = connector.server
        self._connector = connector
        self._tenant = tenant
        self._holders = 0
        self._counting = threading.Lock()
        self._connection: Connection | None = None
        self._listed: Listing | None = None
        self._left_out_until: float | None = None
        self._instructions: str | None = None
        self._closing: set[asyncio.Task[None]] = set()

    def hold(self) -> None:
        with self._counting:
            self._holders += 1

    async def release(self) -> None:
        """Release the link. The last holder waits for the server to stop, which it does even if cancelled."""
        with self._counting:
            self._holders -= 1
        await asyncio.shield(_on_own_loop(self._close_if_idle()))

    async def tools(self) -> Listing | None:
        """Return the server's tools, or None if it is optional and has never been reached.

        If the server goes down, the last list is reused. The turn continues, and its calls report the
        failure.
        """
        started = time.monotonic()
        if self._listed is None and started < (self._left_out_until or started):
            return None
        try:
            self._listed = await _on_own_loop(self._tools())
        except (MCPConnectionError, UserError) as error:
            if self._listed is None:
                if self.server.required:
                    raise
                self._leave_out(error, took=time.monotonic() - started)
        return self._listed

    def _leave_out(self, error: Exception, took: float) -> None:
        """Skip the server for a while, so that a hung one does not cost every step a `startup_timeout`."""
        if self._left_out_until is None:
            warnings.warn(f"Going on without {self.server.name!r}. {error}", TurnbuckleWarning, stacklevel=2)
        self._left_out_until = time.monotonic() + _BACKOFF_FACTOR * took

    async def instructions(self) -> str | None:
        return self._instructions if self._listed or await self.tools() else None

    async def call(
        self, name: str, arguments: dict[str, Any], on_progress: ProgressFnT | None = None
    ) -> types.CallToolResult:
        return await _on_own_loop(self._call(name, arguments, on_progress))

    async def _connected(self) -> Connection:
        if self._connection is None or self._connection.is_over:
            self._retire()
            self._connection = self._connector.connect(self.server.resolved(), self._tenant)
        connection = self._connection
        await connection.ready()
        self._instructions = connection.instructions
        return connection

    async def _tools(self) -> Listing:
        before = self._connection
        connection = await self._connected()
        try:
            return await connection.tools()
        except MCPConnectionError:
            if connection is not before:
                raise
        return await (await self._connected()).tools()  # the connection was stale, and listing again is safe

    async def _call(
        self, name: str, arguments: dict[str, Any], on_progress: ProgressFnT | None
    ) -> types.CallToolResult:
        with suppress(CallNotDelivered):  # Retry once, since a server may restart or end an idle session.
            return await self._send(name, arguments, on_progress)
        return await self._send(name, arguments, on_progress)

    async def _send(
        self, name: str, arguments: dict[str, Any], on_progress: ProgressFnT | None
    ) -> types.CallToolResult:
        try:
            connection = await self._connected()
        except MCPConnectionError as error:
            raise ToolFailed(f"The call was not sent. {error}") from None
        return await connection.call(name, arguments, on_progress)

    def _retire(self) -> None:
        if self._connection:
            closing = asyncio.create_task(self._connection.aclose())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        self._connection = None

    async def _close_if_idle(self) -> None:
        if not self._holders:
            self._listed = self._left_out_until = None
            self._retire()
            if self._closing:
                await asyncio.wait(self._closing)
