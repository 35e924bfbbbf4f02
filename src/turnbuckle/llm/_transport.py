"""HTTP: post a body and feed the answer to a reader, through aiohttp's `ClientSession`.

A connection belongs to the process and the loop that opened it, so each loop has its own pool, which
closes with it. Cookies are not kept and redirects are not followed.
"""

from __future__ import annotations

import asyncio
import atexit
import math
import os
import re
import socket
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from turnbuckle._sync import private_loops
from turnbuckle.exceptions import ModelConnectionError, ModelTimeoutError
from turnbuckle.llm._addresses import Endpoint, proxy_for
from turnbuckle.llm._failures import Failure, from_status
from turnbuckle.llm._tls import ClientCert, tls_context

if TYPE_CHECKING:
    from types import SimpleNamespace

    from aiohttp import ClientResponse, ClientSession, ClientTimeout

_MAX_ERROR_BYTES = 2**16
_MAX_HEADER_BYTES = 2**16  # a gateway's cookies and policies can pass aiohttp's 8 KB
_ONE_WRITE = 2**18
_LINGER_SECONDS = 1.0
_STALE_SECONDS = 5.0  # a stale connection fails within a round trip; later, the server had the request
_MAX_PROXIES = 256
_CLIENT_CERTIFICATE_ALERT = r"ALERT_(UNKNOWN_CA|\w*CERTIFICATE\w*)"
# A model may think in silence for longer than a NAT gateway remembers an idle connection (350 s on AWS).
# The first two are the names of one option on Linux and on macOS.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 5}


class Sink(Protocol):
    @property
    def complete(self) -> bool:
        """Whether losing the connection now would lose nothing that matters."""

    def feed(self, data: bytes) -> bool:
        """Take more of the body, or `b""` at its end. True once there is no need to read on."""


class Request(NamedTuple):
    endpoint: Endpoint
    headers: dict[str, str]
    """With lower-case names. They have been checked to be single lines of ASCII."""
    body: bytes
    client_cert: ClientCert | None
    repeatable: bool
    """Whether it is safe for the server to receive this request twice."""


class Overdue(Exception):
    """The deadline passed."""


class Patience(NamedTuple):
    """A request's timeouts: seconds to connect, seconds between pieces, and the loop-clock deadline."""

    connect: float
    idle: float
    deadline: float


async def post(request: Request, sink: Sink, patience: Patience) -> Failure | None:
    """Feed the response to `sink`. If the status is an error, return that error and feed nothing.

    Raises `Overdue` at the deadline, `Failure` for a network error, and whatever `sink` raises.
    """
    loop = asyncio.get_running_loop()
    pool = _pools.get(loop) or await _open_pool(loop)
    return await _Exchange(pool, request, patience).run(sink)


class _Exchange:
    """One request and its response.

    One timer enforces both the idle timeout and the deadline. Progress only notes the time, since a stream
    makes thousands of steps. When the timer fires, it looks at that time and may set itself again.
    """

    def __init__(self, pool: _Pool, request: Request, patience: Patience) -> None:
        self._pool, self._request, self._patience = pool, request, patience
        self._timeout = asyncio.timeout(None)
        self._progress_at = math.inf
        """When data last moved.

        It starts at infinity, since the idle timeout does not run until there is a connection.
        """
        self.reused_connection = False

    async def run(self, sink: Sink) -> Failure | None:
        response, feeding, read_enough, error_body = None, False, False, b""
        self._watch()
        try:
            async with self._timeout:
                response = await self._start()
                self.note_progress()
                while response.status >= 300 and len(error_body) < _MAX_ERROR_BYTES:
                    if not (data := await response.content.readany()):
                        break
                    error_body += data
                while response.status < 300 and not read_enough:
                    data = await response.content.readany()
                    feeding = True
                    read_enough = sink.feed(data)
                    feeding = False
                    self.note_progress()
        except self._pool.faults as error:
            if feeding:  # a listener's own error is not the network's
                raise
            # An error's status says enough without the rest of its body.
            if response is None or not (response.status >= 300 or sink.complete):
                raise self._explain(error) from None
        finally:
            self._timer.cancel()
            if response is not None and read_enough:
                self._pool.release(response)
            elif response is not None:
                response.close()
        if response.status >= 300:
            return from_status(response.status, response.headers, error_body[:_MAX_ERROR_BYTES])
        return None

    async def _start(self) -> ClientResponse:
        """Send the request. A pooled connection that the server has dropped is replaced at once."""
        pool = self._pool
        if self._request.repeatable:
            try:
                return await self._send(pool.session)
            except pool.disconnections:
                if not self.reused_connection or pool.loop.time() - self._progress_at > _STALE_SECONDS:
                    raise
            self._progress_at = math.inf
        return await self._send(pool.unpooled_session)

    async def _send(self, session: ClientSession) -> ClientResponse:
        endpoint, headers, body, client_cert, _ = self._request
        headers = headers | {"content-length": str(len(body))}
        headers.pop("transfer-encoding", None)
        return await session.post(
            endpoint.url,
            data=body if len(body) <= _ONE_WRITE else self._pieces(),
            headers=headers,
            allow_redirects=False,
            proxy=self._pool.proxy(endpoint),
            ssl=tls_context(client_cert) if endpoint.url.scheme == "https" else True,
            timeout=_connect_timeout(self._patience.connect),
            trace_request_ctx=self,
        )

    async def _pieces(self) -> AsyncIterator[memoryview]:
        """Yield a long body in pieces, so that the rest of an abandoned request is never sent."""
        body = memoryview(self._request.body)
        for start in range(0, len(body), _ONE_WRITE):
            self.note_progress()
            yield body[start : start + _ONE_WRITE]

    def note_progress(self) -> None:
        self._progress_at = self._pool.loop.time()

    def _watch(self) -> None:
        loop, (_, idle, deadline) = self._pool.loop, self._patience
        # The time is kept here because uvloop rounds a timer's, and has none for a timer that is due at once.
        self._check_at = min(min(self._progress_at, loop.time()) + idle, deadline)
        self._timer = loop.call_at(self._check_at, self._check_time)

    def _check_time(self) -> None:
        due = min(self._progress_at + self._patience.idle, self._patience.deadline)
        if due <= self._check_at:
            self._timeout.reschedule(due)
        else:
            self._watch()

    def _explain(self, error: Exception) -> Exception:
        where = f"at {self._request.endpoint.origin}"
        if not self._timeout.expired():
            return _network_failure(error, where, self._patience)
        if self._timeout.when() == self._patience.deadline:
            return Overdue()
        return Failure(ModelTimeoutError, f"{where} was silent for {self._patience.idle:g} s (idle_timeout).")


def _network_failure(error: Exception, where: str, patience: Patience) -> Failure:
    import aiohttp

    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return Failure(
            ModelTimeoutError, f"{where} did not connect in {patience.connect:g} s (connect_timeout)."
        )
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", None) or "its certificate was refused"
        advice = "To trust a private authority, add it to the system's store or set SSL_CERT_FILE."
        return _tls_failure(where, cause, advice)
    if alert := re.search(_CLIENT_CERTIFICATE_ALERT, str(error)):
        advice = "If the server wants a client certificate, check client_cert= or TURNBUCKLE_CLIENT_CERT."
        return _tls_failure(where, alert[0], advice)
    if isinstance(error, aiohttp.ClientSSLError):
        cause = getattr(error.os_error, "reason", None) or error.strerror
        return _tls_failure(where, cause, "If the server does not use TLS, start its address with http://.")
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        cause = f"HTTP {error.status}" if isinstance(error, aiohttp.ClientHttpProxyError) else error.strerror
        advice = "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
        return Failure(ModelConnectionError, f"{where} is behind a proxy that failed: {cause}. {advice}")
    if isinstance(error, aiohttp.ClientConnectorError):
        advice = "Check the address, and that the server is running."
        cause = error.strerror or "it hung up"
        return Failure(ModelConnectionError, f"{where} cannot be reached: {cause}. {advice}")
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
        return Failure(ModelConnectionError, f"{where} did not answer in valid HTTP. Check the address.")
    return Failure(ModelConnectionError, f"{where} broke off the connection ({type(error).__name__}).")


def _tls_failure(where: str, cause: object, advice: str) -> Failure:
    message = f"{where} failed TLS: {str(cause).rstrip('.')}. {advice}"
    return Failure(ModelConnectionError, message, retryable=False)


@lru_cache(maxsize=8)
def _connect_timeout(seconds: float) -> ClientTimeout:
    from aiohttp import ClientTimeout

    return ClientTimeout(connect=seconds if math.isfinite(seconds) else None)


def _socket_with_keep_alive(address: tuple[Any, ...]) -> socket.socket:
    family, kind, protocol, *_ = address
    opened = socket.socket(family, kind, protocol)
    with suppress(OSError):  # some sandboxes refuse these options, and a request works without them
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened


async def _note_reuse(_session: ClientSession, context: SimpleNamespace, _params: object) -> None:
    context.trace_request_ctx.reused_connection = True
    context.trace_request_ctx.note_progress()


async def _note_connection(_session: ClientSession, context: SimpleNamespace, _params: object) -> None:
    context.trace_request_ctx.note_progress()


class _Pool:
    """One loop's sessions. `unpooled_session` opens a connection for each request, which cannot be stale."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        import aiohttp

        def session(*, pooled: bool) -> ClientSession:
            tracing = aiohttp.TraceConfig()
            tracing.on_connection_reuseconn.append(_note_reuse)
            tracing.on_connection_create_end.append(_note_connection)
            return aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, force_close=not pooled, socket_factory=_socket_with_keep_alive
                ),
                cookie_jar=aiohttp.DummyCookieJar(),
                max_field_size=_MAX_HEADER_BYTES,
                trace_configs=[tracing],
            )

        self.faults = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
        self.disconnections = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError)
        self.loop = loop
        self.session, self.unpooled_session = session(pooled=True), session(pooled=False)
        self.lifetime = self._live(os.getpid())
        self._proxies: dict[Endpoint, str | None] = {}
        self._lingering: set[ClientResponse] = set()

    async def _live(self, pid: int) -> AsyncGenerator[None]:
        # This is an async generator because a loop closes those at shutdown, and offers no other shutdown
        # hook.
        try:
            yield
        finally:
            if pid == os.getpid():
                _pools.pop(self.loop, None)
                await self.session.close()  # before the responses, since it copes with a closed loop
                await self.unpooled_session.close()
                for response in tuple(self._lingering):
                    response.close()

    def proxy(self, endpoint: Endpoint) -> str | None:
        if endpoint not in self._proxies:
            if len(self._proxies) >= _MAX_PROXIES:
                self._proxies.clear()
            self._proxies[endpoint] = proxy_for(endpoint.url)
        return self._proxies[endpoint]

    def release(self, response: ClientResponse) -> None:
        """Return the connection to the pool.

        A stream that has sent its last event gets a moment to end its body.
        """
        if response.content.is_eof():
            response.release()
        else:
            self._lingering.add(response)  # aiohttp pools the connection as soon as the body ends
            self.loop.call_later(_LINGER_SECONDS, self._let_go, response)

    def _let_go(self, response: ClientResponse) -> None:
        self._lingering.discard(response)
        response.close()


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}
_inherited: list[_Pool] = []
"""A parent process's pools. Collecting them would close connections that the parent still uses."""


async def _open_pool(loop: asyncio.AbstractEventLoop) -> _Pool:
    _close_orphans()
    pool = _pools[loop] = _Pool(loop)
    await anext(pool.lifetime)
    return pool


def _close_orphans() -> None:
    """Drop the pools of loops that were closed without being shut down.

    Such a pool has nothing to wait for, so its closing is stepped through here, without a loop.
    """
    for loop in list(_pools):
        if loop.is_closed() and (pool := _pools.pop(loop, None)):
            for _ in pool.lifetime.aclose().__await__():
                pass


@atexit.register
def _close_at_exit() -> None:
    _close_orphans()
    for loop, pool in list(_pools.items()):
        if not (loop.is_running() or loop in private_loops):
            loop.run_until_complete(pool.lifetime.aclose())


def _leave_pools_to_the_parent() -> None:
    _inherited.extend(_pools.values())
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_pools_to_the_parent)
