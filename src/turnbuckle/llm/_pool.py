"""One event loop's connections, and how a request is handed to aiohttp."""

from __future__ import annotations

import asyncio
import math
import os
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import aiohttp
from aiohttp import ClientResponse, ClientSession, ClientTimeout
from aiohttp.abc import AbstractStreamWriter

from turnbuckle.llm._addresses import proxy_for
from turnbuckle.llm._tls import tls_context

if TYPE_CHECKING:
    from turnbuckle.llm._transport import Progress, Request

_MAX_HEADER_BYTES = 2**16  # a gateway's cookies and policies can pass aiohttp's 8 KB
_ONE_WRITE = 2**18
_LINGER_SECONDS = 1.0
_MAX_PROXIES = 256
_FRAMING = frozenset({"content-length", "transfer-encoding", "expect"})
"""Headers that say how the body is sent, which is not for a caller to choose."""
# A model may think in silence for longer than a NAT gateway remembers an idle connection (350 s on AWS).
# The first two are the names of one option on Linux and on macOS.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 5}

_sending: ContextVar[Progress] = ContextVar("sending")
"""The progress of this task's latest request. aiohttp does not tell a socket factory whom a socket is for."""


class Pool:
    """One loop's sessions. `unpooled_session` opens a connection for each request, which cannot be stale."""

    faults = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
    disconnections = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError)
    failures_to_connect = aiohttp.ClientConnectorError

    def __init__(self, loop: asyncio.AbstractEventLoop, on_close: Callable[[], object]) -> None:
        self.loop = loop
        self.session, self.unpooled_session = _session(pooled=True), _session(pooled=False)
        self.lifetime = self._live(os.getpid(), on_close)
        self._proxy = lru_cache(_MAX_PROXIES)(proxy_for)
        self._lingering: set[ClientResponse] = set()

    async def _live(self, pid: int, on_close: Callable[[], object]) -> AsyncGenerator[None]:
        # This is an async generator because a loop closes those at shutdown, and offers no other shutdown
        # hook.
        try:
            yield
        finally:
            if pid == os.getpid():
                on_close()
                await self.session.close()  # before the responses, since it copes with a closed loop
                await self.unpooled_session.close()
                for response in tuple(self._lingering):
                    response.close()

    def send(
        self, session: ClientSession, request: Request, connect_timeout: float, progress: Progress
    ) -> Awaitable[ClientResponse]:
        url, headers = request.endpoint.url, request.headers
        if not _FRAMING.isdisjoint(headers):
            headers = {name: value for name, value in headers.items() if name not in _FRAMING}
        _sending.set(progress)
        return session.post(
            url,
            data=_Body(request.body, progress, self.loop),
            headers=headers,
            allow_redirects=False,
            proxy=self._proxy(url),
            ssl=tls_context(request.client_cert) if url.scheme == "https" else True,
            timeout=_connect_timeout(connect_timeout),
        )

    def linger(self, response: ClientResponse) -> None:
        """Give a stream that has sent its last event a moment to end its body.

        aiohttp pools the connection as soon as the body ends.
        """
        self._lingering.add(response)
        self.loop.call_later(_LINGER_SECONDS, self._let_go, response)

    def _let_go(self, response: ClientResponse) -> None:
        self._lingering.discard(response)
        response.close()


class _Body(aiohttp.Payload):
    """A request's body. aiohttp asks for it once there is a connection, which starts the idle timeout."""

    def __init__(self, body: bytes, progress: Progress, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(body, content_type="application/json")
        self._body, self._progress, self._loop = body, progress, loop

    @property
    def size(self) -> int:
        return len(self._body)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._body.decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        """Write in pieces, so that the rest of an abandoned request is never sent."""
        rest = memoryview(self._body)
        while rest:
            self._progress.at = self._loop.time()
            await writer.write(rest[:_ONE_WRITE])
            rest = rest[_ONE_WRITE:]


def _session(*, pooled: bool) -> ClientSession:
    return ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not pooled, socket_factory=_open_socket),
        cookie_jar=aiohttp.DummyCookieJar(),
        max_field_size=_MAX_HEADER_BYTES,
    )


@lru_cache(maxsize=8)
def _connect_timeout(seconds: float) -> ClientTimeout:
    return ClientTimeout(connect=seconds if math.isfinite(seconds) else None)


def _open_socket(address: tuple[Any, ...]) -> socket.socket:
    _sending.get().opened_connection = True
    family, kind, protocol, *_ = address
    opened = socket.socket(family, kind, protocol)
    with suppress(OSError):  # some sandboxes refuse these options, and a request works without them
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened
