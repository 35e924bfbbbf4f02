"""Runs the app on a socket until a signal stops it."""

from __future__ import annotations

import asyncio
import errno
import math
import os
import signal
import socket
import sys
from contextlib import suppress
from types import FrameType
from typing import Any, ClassVar

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from turnbuckle.exceptions import UserError
from turnbuckle.server._app import AgentServer
from turnbuckle.server._replies import log

HEAD_SECONDS = 10
_OPEN_FILES = 10240


def bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server((address[0], port), family=family, backlog=2048)
    except (OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def allow_open_files() -> None:
    """Raise the limit on open files. Each stream uses one, and the usual limit is 1,024 or fewer."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES, hard)
            )


class _Impatient(H11Protocol):
    """Drops a connection that sends no whole request head in time. Uvicorn has no setting for that."""

    waiting: ClassVar[dict[_Impatient, asyncio.TimerHandle]] = {}
    """The connections with no request in progress, oldest first."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle and not self.cycle.response_complete:
            self._stop_waiting()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:  # Otherwise the client had already sent its next request.
            self._wait()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _wait(self) -> None:
        self._stop_waiting()
        self.waiting[self] = self.loop.call_later(HEAD_SECONDS, self._drop)
        # Keep half of the open files for connections with requests.
        if len(self.waiting) > _open_files_allowed() // 2:
            next(iter(self.waiting))._drop()

    def _stop_waiting(self) -> None:
        if timer := self.waiting.pop(self, None):
            timer.cancel()

    def _drop(self) -> None:
        self._stop_waiting()
        self.transport.close()


def _open_files_allowed() -> int:
    return (sys.platform != "win32" and max(os.sysconf("SC_OPEN_MAX"), 0)) or _OPEN_FILES


class Listener(uvicorn.Server):
    """A Uvicorn server that shuts the app down first, since Uvicorn would wait for ever for streams."""

    def __init__(self, app: AgentServer) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                server_header=False,
                lifespan="off",
                ws="none",
                http=_Impatient,
                timeout_graceful_shutdown=2,
            )
        )
        self._app = app
        self._complained_at = -math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(self._report)
        await self._app.startup()
        await super().startup(sockets)

    def _report(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Log running out of files once a minute. asyncio would log a traceback for each connection."""
        if getattr(context.get("exception"), "errno", None) != errno.EMFILE:
            loop.default_exception_handler(context)
        elif loop.time() - self._complained_at > 60:
            self._complained_at = loop.time()
            log.warning("New connections must wait, since too many files are open. Raise `ulimit -n`.")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts the grace period, a second ends it, and a third ends the process."""
        if self.should_exit:
            signal.signal(sig, signal.SIG_DFL)
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        stopping = asyncio.create_task(self._app.shutdown())
        while True:
            await asyncio.wait([stopping], timeout=0.1)
            if stopping.done():
                break
            if self.force_exit and not stopping.cancelling():
                stopping.cancel()
        await super().shutdown(sockets)
