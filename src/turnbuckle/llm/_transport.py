"""HTTP: post a body and feed the answer to a reader. The only module that touches aiohttp.

A connection belongs to the loop that opened it, so each loop has its own pool, which closes with it.
aiohttp connects, tunnels and parses. Its sessions are not used: they cost as much as all the rest of a
step, for cookies, redirects and tracing, which a model request must not have or does not need.
"""

from __future__ import annotations

import asyncio
import atexit
import math
import os
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

from turnbuckle.exceptions import ModelConnectionError, ModelTimeoutError, UserError
from turnbuckle.llm._failures import Failure, from_status
from turnbuckle.llm._providers import Provider

if TYPE_CHECKING:
    from aiohttp import ClientTimeout, StreamReader
    from aiohttp.client_proto import ResponseHandler
    from aiohttp.connector import Connection
    from aiohttp.http import RawResponseMessage
    from yarl import URL

_MAX_ERROR_BYTES = 2**16
_MAX_HEADER_BYTES = 2**16  # a gateway's cookies and policies can pass aiohttp's 8 KB
_LINGER_SECONDS = 1.0
_MAX_ROUTES = 256
_ONE_WRITE = 2**16  # past this, copying a body costs more than a second write
_ONE_READ = 2**16  # asyncio asks for 256 KB, which glibc maps, shrinks and unmaps again at every read
_FRAMING = ("content-length", "transfer-encoding")


class Sink(Protocol):
    @property
    def complete(self) -> bool:
        """Whether losing the connection now would lose nothing that matters."""

    def feed(self, data: bytes) -> bool:
        """Take more of the body, or `b""` at its end. True once there is no need to read on."""


class Endpoint(NamedTuple):
    url: URL
    origin: str
    """Scheme, host and port alone, which are safe to show."""


@lru_cache(maxsize=256)
def endpoint_at(address: str, provider: Provider, path: str) -> Endpoint:
    """`path`, which may have a query, below an address as a person would write it."""
    from yarl import URL

    try:
        base = URL(address if "://" in address else f"http://{address}")
        if "://" not in address and not base.explicit_port and provider.address.startswith("http:"):
            base = base.with_port(URL(provider.address).port)
        valid = base.scheme in ("http", "https") and base.host and base.port
    except ValueError:
        valid = False
    if not valid or base.user or base.password:
        source = " or ".join(["api_base", *provider.address_variables])
        raise UserError(f"{source} must be like 'https://host/v1', with no user name or password in it.")
    tail = URL(path)
    stem = base.raw_path.rstrip("/") or provider.default_path
    # Accept an address that already has the API's version on it, or the whole path.
    stem = stem.removesuffix(tail.raw_path).removesuffix(f"/{tail.parts[1]}")
    url = base.with_path(stem + tail.raw_path, encoded=True).with_query({**base.query, **tail.query})
    return Endpoint(url, str(base.origin()))


class Overdue(Exception):
    """The deadline passed."""


class Patience(NamedTuple):
    """Seconds to wait for a connection and for more of a response, and the loop's time to give up by."""

    connect: float
    idle: float
    deadline: float


async def post(
    endpoint: Endpoint, headers: dict[str, str], body: bytes, sink: Sink, patience: Patience
) -> None:
    """Raises `Overdue` at the deadline, `Failure` for any other fault, and whatever `sink` raises."""
    loop = asyncio.get_running_loop()
    pool = _pools.get(loop) or await _open_pool(loop)
    route = pool.route(endpoint)
    try:
        connection = await pool.connect(route, min(patience.connect, patience.deadline - loop.time()))
    except pool.faults as error:
        if loop.time() >= patience.deadline:
            raise Overdue from None
        raise _network_failure(error, endpoint, patience) from None
    watchdog = _Watchdog(loop, connection, patience)
    feeding = False
    try:
        response, content = await _send(connection, route.head(headers, len(body)), body)
        watchdog.heard(content)
        if response.code >= 300:
            raise from_status(response.code, response.headers, await _error_body(content, pool.faults))
        while True:
            data = await content.readany()
            watchdog.heard(content)
            feeding = True
            if sink.feed(data):
                break
            feeding = False
    except pool.faults as error:
        _abandon(connection)
        if feeding:  # a listener's own error is not the network's
            raise
        if not sink.complete:
            watchdog.check_deadline()
            raise _network_failure(error, endpoint, patience) from None
    except BaseException:
        _abandon(connection)
        raise
    else:
        pool.release(connection, content)
    finally:
        watchdog.stop()


async def _send(connection: Connection, head: bytes, body: bytes) -> tuple[RawResponseMessage, StreamReader]:
    protocol, transport = connection.protocol, connection.transport
    if protocol is None or transport is None:
        raise ConnectionResetError
    if hasattr(transport, "max_size"):
        transport.max_size = _ONE_READ
    protocol.set_response_params(read_until_eof=True, max_field_size=_MAX_HEADER_BYTES)
    for piece in (head + body,) if len(body) < _ONE_WRITE else (head, body):
        transport.write(piece)
    while True:
        response, content = await protocol.read()
        if response.code >= 200:  # anything lower only says that the real response is coming
            return response, content


def _abandon(connection: Connection) -> None:
    """Closing alone would first send the rest of the request, for as long as the server takes to read it."""
    if transport := connection.transport:
        transport.abort()
    connection.close()


class _Silence(OSError):
    """The watchdog ended the wait."""


class _Watchdog:
    """Ends a wait that is silent or late. One timer serves a request, however many pieces arrive.

    It fails the reader itself. Ending the connection would not do: after a malformed chunk aiohttp has
    ended it already, and left the reader waiting.
    """

    __slots__ = ("_awaited", "_fired", "_heard_at", "_loop", "_patience", "_timer")

    def __init__(self, loop: asyncio.AbstractEventLoop, connection: Connection, patience: Patience) -> None:
        self._loop, self._patience = loop, patience
        self._awaited: ResponseHandler | StreamReader | None = connection.protocol
        self._fired = False
        self._heard_at = loop.time()
        self._timer = loop.call_at(self._due, self._look)

    @property
    def _due(self) -> float:
        return min(self._heard_at + self._patience.idle, self._patience.deadline)

    def _look(self) -> None:
        if self._due > self._timer.when():
            self._timer = self._loop.call_at(self._due, self._look)
        elif self._awaited is not None:
            self._fired = True
            self._awaited.set_exception(_Silence())

    def heard(self, content: StreamReader) -> None:
        if self._fired:  # just as this arrived, and it will not fire again
            raise _Silence
        self._awaited, self._heard_at = content, self._loop.time()

    def check_deadline(self) -> None:
        if self._fired and self._due == self._patience.deadline:
            raise Overdue from None

    def stop(self) -> None:
        self._timer.cancel()


async def _error_body(content: StreamReader, faults: tuple[type[Exception], ...]) -> bytes:
    body = b""
    with suppress(*faults):  # the status says enough
        while len(body) < _MAX_ERROR_BYTES and (data := await content.readany()):
            body += data
    return body[:_MAX_ERROR_BYTES]


def _network_failure(error: Exception, endpoint: Endpoint, patience: Patience) -> Failure:
    import aiohttp

    where = f"at {endpoint.origin}"
    if isinstance(error, TimeoutError):
        return Failure(
            ModelTimeoutError, f"{where} did not connect in {patience.connect:g} s (connect_timeout)."
        )
    if isinstance(error, _Silence):
        return Failure(ModelTimeoutError, f"{where} was silent for {patience.idle:g} s (idle_timeout).")
    if isinstance(error, aiohttp.ClientSSLError):
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            cause = getattr(error.certificate_error, "verify_message", "its certificate was refused")
            advice = "To trust a private authority, set SSL_CERT_FILE."
        else:
            cause = getattr(error.os_error, "reason", None) or error.strerror
            advice = "If the server does not use TLS, start its address with http://."
        message = f"{where} failed TLS: {str(cause).rstrip('.')}. {advice}"
        return Failure(ModelConnectionError, message, retryable=False)
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        cause = f"HTTP {error.status}" if isinstance(error, aiohttp.ClientHttpProxyError) else error.strerror
        advice = "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
        return Failure(ModelConnectionError, f"{where} is behind a proxy that failed: {cause}. {advice}")
    if isinstance(error, aiohttp.ClientConnectorError):
        advice = "Check the address, and that the server is running."
        cause = error.strerror or "it hung up"
        return Failure(ModelConnectionError, f"{where} cannot be reached: {cause}. {advice}")
    if isinstance(error, aiohttp.http.HttpProcessingError):
        return Failure(ModelConnectionError, f"{where} did not answer in valid HTTP. Check the address.")
    return Failure(ModelConnectionError, f"{where} broke off the connection ({type(error).__name__}).")


def proxy_for(url: URL) -> str | None:
    """Looked up once per endpoint, since aiohttp's `trust_env` would visit a thread on every request."""
    import ipaddress
    import urllib.request

    host = url.host or ""
    with suppress(ValueError):
        if host == "localhost" or (ip := ipaddress.ip_address(host)).is_loopback or ip.is_unspecified:
            return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    if "://" in proxy and not proxy.startswith(("http://", "https://")):
        raise UserError(
            f"Only HTTP proxies are supported. Set HTTPS_PROXY to one, or add {host} to NO_PROXY."
        )
    return proxy if "://" in proxy else f"http://{proxy}"


class _Route:
    """How to reach one endpoint, and the part of a request's head that never changes."""

    def __init__(self, url: URL, loop: asyncio.AbstractEventLoop) -> None:
        from aiohttp import ClientRequest
        from yarl import URL

        proxy = proxy_for(url)
        self.request = ClientRequest("POST", url, loop=loop, proxy=URL(proxy) if proxy else None)
        target = str(url) if proxy and url.scheme == "http" else url.raw_path_qs
        self._line = f"POST {target} HTTP/1.1\r\n"
        self._latest: tuple[dict[str, str], bytes] = ({}, b"")

    def head(self, headers: dict[str, str], length: int) -> bytes:
        """`headers` have lower-case names, and have been checked to be single lines of ASCII."""
        if headers != self._latest[0]:
            # aiohttp has put the host there, what it can decompress, and any credentials for a proxy.
            usual = {
                name: value for name, value in self.request.headers.items() if name.lower() not in headers
            }
            lines = (
                f"{name}: {value}\r\n"
                for name, value in (usual | headers).items()
                if name.lower() not in _FRAMING
            )
            self._latest = headers, (self._line + "".join(lines)).encode()
        return b"%bcontent-length: %d\r\n\r\n" % (self._latest[1], length)


class _Pool:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        import aiohttp

        self.faults = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, aiohttp.EofStream, OSError)
        self.loop = loop
        self.pid = os.getpid()
        self.lifetime = self._live()
        self._connector = aiohttp.TCPConnector(limit=0)
        self._routes: dict[Endpoint, _Route] = {}
        self._lingering: set[Connection] = set()

    async def _live(self) -> AsyncGenerator[None]:
        # Closing its async generators is the one thing that a loop does for others as it shuts down.
        try:
            yield
        finally:
            _pools.pop(self.loop, None)
            await self._connector.close()  # first, since it alone copes with a loop that is closed
            for connection in tuple(self._lingering):
                connection.close()

    def route(self, endpoint: Endpoint) -> _Route:
        if (route := self._routes.get(endpoint)) is None:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            route = self._routes[endpoint] = _Route(endpoint.url, self.loop)
        return route

    def connect(self, route: _Route, seconds: float) -> Awaitable[Connection]:
        return self._connector.connect(route.request, [], _within(max(seconds, 1e-3)))

    def release(self, connection: Connection, content: StreamReader) -> None:
        """Keep the connection. A stream that has said all it will gets a moment to end its body."""
        if content.is_eof():
            connection.release()
            return

        def let_go() -> None:
            timer.cancel()
            self._lingering.discard(connection)
            connection.release()  # which closes it, unless its body has ended

        self._lingering.add(connection)
        timer = self.loop.call_later(_LINGER_SECONDS, let_go)
        content.on_eof(let_go)


@lru_cache(maxsize=8)
def _within(seconds: float) -> ClientTimeout:
    from aiohttp import ClientTimeout

    return ClientTimeout(connect=seconds if math.isfinite(seconds) else None)


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def _open_pool(loop: asyncio.AbstractEventLoop) -> _Pool:
    _close_orphans()
    pool = _pools[loop] = _Pool(loop)
    await anext(pool.lifetime)
    return pool


def _close_orphans() -> None:
    """Drop the pools of loops that were closed without being shut down. Closing those never waits."""
    for loop in list(_pools):
        if loop.is_closed() and (pool := _pools.pop(loop, None)):
            with suppress(StopIteration):
                pool.lifetime.aclose().send(None)


@atexit.register
def _close_at_exit() -> None:
    _close_orphans()
    for loop, pool in list(_pools.items()):
        if pool.pid == os.getpid() and not loop.is_running():
            loop.run_until_complete(pool.lifetime.aclose())
