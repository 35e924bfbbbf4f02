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
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from turnbuckle._sync import private_loops
from turnbuckle.exceptions import ModelConnectionError, ModelTimeoutError
from turnbuckle.llm._addresses import Endpoint
from turnbuckle.llm._failures import Failure, from_status
from turnbuckle.llm._tls import ClientCert

if TYPE_CHECKING:
    from aiohttp import ClientResponse

    from turnbuckle.llm._pool import Pool

_MAX_ERROR_BYTES = 2**16
_STALE_SECONDS = 5.0  # a stale connection fails within a round trip; later, the server had the request
_CLIENT_CERTIFICATE_ALERT = r"ALERT_(UNKNOWN_CA|\w*CERTIFICATE\w*)"


class Sink(Protocol):
    @property
    def complete(self) -> bool:
        """Whether losing the connection now would lose nothing that matters."""

    def feed(self, data: bytes) -> bool:
        """Take more of the body, or `b""` at its end. True once there is no need to read on."""


class Request(Struct, frozen=True, gc=False):
    endpoint: Endpoint
    headers: dict[str, str]
    """With lower-case names. They have been checked to be single lines of ASCII."""
    body: bytes
    client_cert: ClientCert | None
    repeatable: bool
    """Whether it is safe for the server to receive this request twice."""


class Overdue(Exception):
    """The deadline passed."""


class Patience(Struct, frozen=True, gc=False):
    """A request's timeouts: seconds to connect, seconds between pieces, and the loop-clock deadline."""

    connect: float
    idle: float
    deadline: float


class Progress(Struct, gc=False):
    """How far a request has come."""

    at: float = math.inf
    """When data last moved.

    It starts at infinity, since the idle timeout does not run until there is a connection.
    """
    opened_connection: bool = False


async def post(request: Request, sink: Sink, patience: Patience) -> Failure | None:
    """Feed the response to `sink`. If the status is an error, return that error and feed nothing.

    Raises `Overdue` at the deadline, `Failure` for a network error, and whatever `sink` raises.
    """
    loop = asyncio.get_running_loop()
    pool = _pools.get(loop) or await _open_pool(loop)
    progress = Progress()
    watch = _Watch(loop, patience, progress)
    response, feeding, read_enough, error_body = None, False, False, b""
    try:
        async with watch.timeout:
            response = await _start(pool, request, patience, progress)
            content = response.content
            progress.at = loop.time()
            while response.status >= 300 and len(error_body) < _MAX_ERROR_BYTES:
                if not (data := await content.readany()):
                    break
                error_body += data
            while response.status < 300 and not read_enough:
                has_ended = content.at_eof() and content.exception() is None
                data = b"" if has_ended else await content.readany()
                feeding = True
                read_enough = sink.feed(data)
                feeding = False
                progress.at = loop.time()
    except pool.faults as error:
        if feeding:  # a listener's own error is not the network's
            raise
        # An error's status says enough without the rest of its body.
        if response is None or not (response.status >= 300 or sink.complete):
            where = f"at {request.endpoint.origin}"
            raise watch.expiry(where) or _network_failure(error, where, patience) from None
    finally:
        watch.timer.cancel()
        if response is not None and not read_enough:
            response.close()
        elif response is not None and not response.closed:
            pool.linger(response)
    if response.status >= 300:
        return from_status(response.status, response.headers, error_body[:_MAX_ERROR_BYTES])
    return None


async def _start(pool: Pool, request: Request, patience: Patience, progress: Progress) -> ClientResponse:
    """Send the request. A pooled connection that the server has dropped is replaced at once."""
    if request.repeatable:
        try:
            return await pool.send(pool.session, request, patience.connect, progress)
        except pool.disconnections as error:
            was_pooled = not (progress.opened_connection or isinstance(error, pool.failures_to_connect))
            if not was_pooled or pool.loop.time() - progress.at > _STALE_SECONDS:
                raise
        progress.at = math.inf
    return await pool.send(pool.unpooled_session, request, patience.connect, progress)


class _Watch:
    """Enforces a request's idle timeout and its deadline, with one timer.

    Progress only notes the time, since a stream makes thousands of steps. When the timer fires, it looks at
    that time and may set itself again.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, patience: Patience, progress: Progress) -> None:
        self._loop, self._patience, self._progress = loop, patience, progress
        self.timeout = asyncio.timeout(None)
        self._set_timer(loop.time())

    def _set_timer(self, silent_since: float) -> None:
        # The time is kept here because uvloop rounds a timer's, and has none for a timer that is due at once.
        self._check_at = min(silent_since + self._patience.idle, self._patience.deadline)
        self.timer = self._loop.call_at(self._check_at, self._check_time)

    def _check_time(self) -> None:
        due = min(self._progress.at + self._patience.idle, self._patience.deadline)
        if due <= self._check_at:
            self.timeout.reschedule(due)
        else:
            self._set_timer(min(self._progress.at, self._loop.time()))

    def expiry(self, where: str) -> Exception | None:
        """The error for the limit that has passed, if one has."""
        if not self.timeout.expired():
            return None
        if self.timeout.when() == self._patience.deadline:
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


_pools: dict[asyncio.AbstractEventLoop, Pool] = {}
_inherited: list[Pool] = []
"""A parent process's pools. Collecting them would close connections that the parent still uses."""


async def _open_pool(loop: asyncio.AbstractEventLoop) -> Pool:
    from turnbuckle.llm._pool import Pool  # it imports aiohttp, which is slow to load

    _close_orphans()
    pool = _pools[loop] = Pool(loop, on_close=lambda: _pools.pop(loop, None))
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
