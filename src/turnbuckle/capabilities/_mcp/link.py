"""Sharing a server between turns.

Turns overlap and run on different event loops, while a connection belongs to one. So every connection
lives on one loop of its own thread, and is open for as long as anything holds its link.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from turnbuckle.capabilities._mcp.servers import Server
from turnbuckle.exceptions import MCPConnectionError, ToolFailed

if TYPE_CHECKING:
    from mcp import types

    from turnbuckle.capabilities._mcp.connection import Connection, Elicit

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""By process id, since a fork has none of its parent's threads."""
_starting = threading.Lock()


async def _on_own_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    with _starting:
        if (loop := _loops.get(os.getpid())) is None:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="turnbuckle-mcp", daemon=True).start()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


class Link:
    """Connects when it is first needed, and again if the connection is lost. Use it only while it is held."""

    def __init__(self, server: Server, startup_timeout: float, elicit: Elicit | None) -> None:
        self.server = server
        self._terms = startup_timeout, elicit
        self._holders = 0
        self._counting = threading.Lock()
        self._connection: Connection | None = None
        self._listed: list[types.Tool] | None = None
        self._instructions: str | None = None
        self._closing: set[asyncio.Task[None]] = set()

    def hold(self) -> None:
        with self._counting:
            self._holders += 1

    async def release(self) -> None:
        """The last to let go waits until the server has gone. Cancelling that does not keep it alive."""
        with self._counting:
            self._holders -= 1
        await asyncio.shield(_on_own_loop(self._close_if_idle()))

    async def tools(self) -> list[types.Tool]:
        """If the server goes down, the last list stands: a turn goes on, and its calls say what is wrong."""
        try:
            self._listed = await _on_own_loop(self._tools())
        except MCPConnectionError:
            if self._listed is None:
                raise
        return self._listed

    async def instructions(self) -> str | None:
        if self._listed is None:
            await self.tools()
        return self._instructions

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        return await _on_own_loop(self._call(name, arguments))

    async def _connected(self) -> Connection:
        from turnbuckle.capabilities._mcp.connection import Connection

        if self._connection is None or self._connection.is_over:
            self._retire()
            self._connection = Connection(self.server, *self._terms)
        connection = self._connection
        await connection.ready()
        self._instructions = connection.instructions
        return connection

    async def _tools(self) -> list[types.Tool]:
        before = self._connection
        connection = await self._connected()
        try:
            return await connection.tools()
        except MCPConnectionError:
            if connection is not before:
                raise
        return await (await self._connected()).tools()  # it had gone stale, and asking again does no harm

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            connection = await self._connected()
        except MCPConnectionError as error:
            raise ToolFailed(f"The call was not sent. {error}") from None
        return await connection.call(name, arguments)

    def _retire(self) -> None:
        if self._connection:
            closing = asyncio.create_task(self._connection.close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        self._connection = None

    async def _close_if_idle(self) -> None:
        if not self._holders:
            self._listed = None
            self._retire()
            if self._closing:
                await asyncio.wait(self._closing)
