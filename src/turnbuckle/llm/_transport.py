"""HTTP: post a body and feed the answer to a reader. The only module that touches aiohttp.

A connection belongs to the loop that opened it, so each loop has its own pool, which closes with it.
"""

from __future__ import annotations

import asyncio
import atexit
import io
import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

from turnbuckle.exceptions import ModelConnectionError, ModelTimeoutError, UserError
from turnbuckle.llm._failures import Failure, from_status
from turnbuckle.llm._providers import Provider

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession
    from yarl import URL

_MAX_ERROR_BYTES = 2**16
_LINGER_SECONDS = 1.0
_LARGE_BODY = 2**20  # from here on, writing a body in one piece would hold up the loop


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


async def post(
    endpoint: Endpoint, headers: Mapping[str, str], body: bytes, sink: Sink, timeouts: tuple[float, float]
) -> None:
    """Raises `Failure` for every fault of the network or the server, and whatever `sink` raises."""
    import aiohttp

    loop = asyncio.get_running_loop()
    pool = _pools.get(loop) or await _open_pool(loop)
    session = pool.session(endpoint, timeouts)
    payload = body if len(body) < _LARGE_BODY else io.BytesIO(body)
    try:
        response = await session.post(endpoint.url, data=payload, headers=headers, allow_redirects=False)
    except (aiohttp.ClientError, OSError) as error:
        raise _network_failure(error, endpoint, timeouts) from None
    try:
        if response.status >= 300:
            raise from_status(response.status, response.headers, await _error_body(response))
        while True:
            try:
                data = await response.content.readany()
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
                if sink.complete:
                    break
                raise _network_failure(error, endpoint, timeouts) from None
            if sink.feed(data):
                break
    except BaseException:
        response.close()
        raise
    if not response.closed:
        pool.linger(response)


async def _error_body(response: ClientResponse) -> bytes:
    import aiohttp

    body = b""
    with suppress(aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):  # the status says enough
        while len(body) < _MAX_ERROR_BYTES and (data := await response.content.readany()):
            body += data
    return body[:_MAX_ERROR_BYTES]


def _network_failure(error: Exception, endpoint: Endpoint, timeouts: tuple[float, float]) -> Failure:
    import aiohttp

    where = f"at {endpoint.origin}"
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return Failure(ModelTimeoutError, f"{where} did not connect in {timeouts[0]:g} s (connect_timeout).")
    if isinstance(error, TimeoutError):
        return Failure(ModelTimeoutError, f"{where} was silent for {timeouts[1]:g} s (idle_timeout).")
    if isinstance(error, aiohttp.ClientSSLError):
        advice = "To trust a private authority, set SSL_CERT_FILE."
        return Failure(ModelConnectionError, f"{where} failed TLS: {error}. {advice}", retryable=False)
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        cause = f"HTTP {error.status}" if isinstance(error, aiohttp.ClientHttpProxyError) else error.strerror
        advice = "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
        return Failure(ModelConnectionError, f"{where} is behind a proxy that failed: {cause}. {advice}")
    if isinstance(error, aiohttp.ClientConnectorError):
        advice = "Check the address, and that the server is running."
        return Failure(ModelConnectionError, f"{where} cannot be reached: {error.strerror}. {advice}")
    return Failure(ModelConnectionError, f"{where} broke off the connection ({type(error).__name__}).")


def _proxy_for(url: URL) -> str | None:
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


class _Pool:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.pid = os.getpid()
        self.lifetime = self._live()
        self._sessions: dict[tuple[str, tuple[float, float]], ClientSession] = {}
        self._lingering: set[ClientResponse] = set()

    async def _live(self) -> AsyncGenerator[None]:
        # Closing its async generators is the one thing that a loop does for others as it shuts down.
        try:
            yield
        finally:
            _pools.pop(self.loop, None)
            for response in self._lingering:
                response.close()
            for session in self._sessions.values():
                await session.close()

    def session(self, endpoint: Endpoint, timeouts: tuple[float, float]) -> ClientSession:
        session = self._sessions.get((endpoint.origin, timeouts))
        if session is None:
            import aiohttp

            session = self._sessions[endpoint.origin, timeouts] = aiohttp.ClientSession(
                proxy=_proxy_for(endpoint.url),
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(connect=timeouts[0], sock_read=timeouts[1]),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return session

    def linger(self, response: ClientResponse) -> None:
        """Give a finished stream a moment to end its body, so that its connection can be used again."""

        def close() -> None:
            self._lingering.discard(response)
            response.close()

        self._lingering.add(response)
        self.loop.call_later(_LINGER_SECONDS, close)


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
