"""Running the app on a socket, until a signal."""

from __future__ import annotations

import asyncio
import signal
import socket
from contextlib import suppress
from types import FrameType

import uvicorn

from turnbuckle.exceptions import UserError
from turnbuckle.server._app import AgentServer


def bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server((address[0], port), family=family, backlog=2048)
    except (OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def allow_open_files() -> None:
    """Each stream is an open file, and the usual allowance is 1,024 or fewer."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < 10240:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10240) if hard > 0 else 10240, hard))


class Listener(uvicorn.Server):
    """Uvicorn waits for connections to close before it tells an app to stop, and a stream never would."""

    def __init__(self, app: AgentServer) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                server_header=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=2,
            )
        )
        self._app = app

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
