"""The SDK's transports, each with a note of what went wrong, since the SDK says only "Connection closed".

On POSIX the stdio one is our own: the SDK's hides the exit code, and leaves a wrapper script's children
running if the wrapper itself exits.
"""

from __future__ import annotations

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from math import inf
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from turnbuckle.capabilities._child import Child, child_process
from turnbuckle.capabilities._mcp.servers import Server

MAX_MESSAGE_BYTES = 64 * 2**20
_KEPT_STDERR = 20_000
_SHOWN_STDERR = 2000
_EXIT_GRACE = 1.0


class Transport:
    """For one connection."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._stderr = b""
        self._trouble = ""
        self.closed = asyncio.Event()
        """Set when the connection is over, by either side."""

    def explain(self, error: BaseException) -> str:
        """Why the connection failed, without secrets."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = self._trouble or f"{str(error).rstrip('.') or type(error).__name__}."
        said = self._server.scrubbed(self._stderr.decode("utf-8", "replace")).strip()[-_SHOWN_STDERR:]
        return self._server.scrubbed(cause)[:_SHOWN_STDERR] + (f" Its last output:\n{said}" if said else "")

    def open(self) -> AbstractAsyncContextManager[Any]:
        server = self._server
        if server.url:
            by_address = "sse" if urlsplit(server.url).path.rstrip("/").endswith("/sse") else "http"
            if (server.transport or by_address) == "http":
                return self._http(server.url)
            return sse_client(
                server.url, httpx_client_factory=self._client, max_sse_event_size=MAX_MESSAGE_BYTES
            )
        if os.name == "posix":
            return self._stdio([server.command or "", *server.args])
        return stdio_client(
            StdioServerParameters(
                command=server.command or "", args=[*server.args], env={**server.env}, cwd=server.cwd
            )
        )

    def _client(
        self, headers: object = None, timeout: object = None, auth: object = None
    ) -> httpx2.AsyncClient:
        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                status = response.status_code
                advice = " Check authorization_token or headers." if status in (401, 403) else ""
                self._trouble = f"It answered HTTP {status}.{advice}" if status >= 400 else ""

        return httpx2.AsyncClient(
            headers=dict(self._server.headers),
            timeout=httpx2.Timeout(30, read=None),  # each call has a timeout of its own
            event_hooks={"response": [note]},
        )

    @asynccontextmanager
    async def _http(self, url: str) -> AsyncIterator[Any]:
        async with (
            self._client() as client,
            streamable_http_client(url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _stdio(self, argv: list[str]) -> AsyncIterator[Any]:
        received, incoming = anyio.create_memory_object_stream[SessionMessage](inf)
        outgoing, to_send = anyio.create_memory_object_stream[SessionMessage](inf)
        unfinished = bytearray()

        def hang_up(trouble: str) -> None:
            self._trouble = self._trouble or trouble
            self.closed.set()
            received.close()

        def on_output(fd: int, data: bytes) -> None:
            if fd == 2:
                self._stderr = (self._stderr + data)[-_KEPT_STDERR:]
                return
            *ends, rest = data.split(b"\n")
            for end in ends:
                line = bytes(unfinished + end)
                unfinished.clear()
                try:
                    message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
                except ValueError:  # servers do log to the wrong stream
                    on_output(2, line + b"\n")
                else:
                    with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                        received.send_nowait(SessionMessage(message))
            unfinished.extend(rest)
            if len(unfinished) > MAX_MESSAGE_BYTES:
                unfinished.clear()
                hang_up(f"It sent a message of more than {MAX_MESSAGE_BYTES >> 20} MB.")

        async def send(child: Child) -> None:
            async for each in to_send:
                if not child.stdin.is_closing():
                    text = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                    child.stdin.write(f"{text}\n".encode())

        async def watch(child: Child) -> None:
            await child.exited.wait()
            with anyio.move_on_after(_EXIT_GRACE):
                await child.drained.wait()
            hang_up(f"It ended with {child.ending}.")

        env, pipe = {**get_default_environment(), **self._server.env}, subprocess.PIPE
        with received, incoming, outgoing, to_send:
            async with child_process(
                argv, on_output, env=env, cwd=self._server.cwd, stdin=pipe, stderr=pipe
            ) as child:
                tasks = [asyncio.create_task(send(child)), asyncio.create_task(watch(child))]
                try:
                    yield incoming, outgoing
                finally:
                    for task in tasks:
                        task.cancel()
                    child.stdin.close()
                    await child.ends_within(_EXIT_GRACE)
