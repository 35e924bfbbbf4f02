"""The background process that keeps a hook's gate loaded, in a folder that only its user can reach.

It holds nothing that must outlive it, so it may be killed at any time. It exits when it has been idle for a
while, or when its pipe is removed.
"""

from __future__ import annotations

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from turnbuckle.adapters.clis._hook import Hook, Reply
from turnbuckle.exceptions import TurnbuckleError

IDLE_SECONDS = 900
_LOOK_SECONDS = 1


class Resident(asyncio.Protocol):
    """Takes requests on the named pipe `address`, each as an id on a line.

    The event is in the file `ADDRESS.ID.event`, and the reply goes to the pipe `ADDRESS.ID.reply`. A reply is
    the hook's output and then its objection, each ended by a null byte. So one that was cut short is never
    taken for whole.
    """

    def __init__(self, hook: Hook, address: Path) -> None:
        self._hook = hook
        self._address = address
        self._unread = b""
        self._requests: set[asyncio.Task[None]] = set()
        self._last_used = time.monotonic()

    async def serve(self) -> None:
        self._address.unlink(missing_ok=True)
        os.mkfifo(self._address)
        # Open it for writing too, or it would reach end of file whenever no client has it open.
        with self._address.open("r+b", buffering=0) as request_pipe:
            await asyncio.get_running_loop().connect_read_pipe(lambda: self, request_pipe)
            # Closing stderr tells the client that we are listening.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            with suppress(FileNotFoundError):
                while os.path.samestat(self._address.stat(), os.fstat(request_pipe.fileno())):
                    if not self._requests and time.monotonic() - self._last_used > IDLE_SECONDS:
                        self._address.unlink()
                    await asyncio.sleep(_LOOK_SECONDS)  # also for a client that came just before that
            while self._requests:
                await asyncio.wait(self._requests)

    def data_received(self, data: bytes) -> None:
        *ids, self._unread = (self._unread + data).split(b"\n")
        self._last_used = time.monotonic()
        for id in filter(bytes.isalnum, ids):
            request = asyncio.create_task(self._answer(id.decode()))
            self._requests.add(request)
            request.add_done_callback(self._requests.discard)

    async def _answer(self, id: str) -> None:
        event_file, reply_pipe = (Path(f"{self._address}.{id}.{kind}") for kind in ("event", "reply"))
        try:
            event = event_file.read_bytes()
            pipe = os.fdopen(os.open(reply_pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0)
        except OSError:  # its client has gone already
            return
        finally:
            event_file.unlink(missing_ok=True)
            reply_pipe.unlink(missing_ok=True)
        transport, client = await asyncio.get_running_loop().connect_write_pipe(_Client, pipe)
        handling = asyncio.create_task(self._reply_to(event))
        # Cancel the call if its CLI has gone, so that it does not use up a later approval.
        client.gone.add_done_callback(lambda _: handling.cancel())
        transport.write(await handling)
        transport.close()
        await client.gone

    async def _reply_to(self, event: bytes) -> bytes:
        try:
            texts = await self._hook.handle(event)
        except Exception as error:
            problem = str(error) if isinstance(error, TurnbuckleError) else f"{type(error).__name__}: {error}"
            texts = Reply(objection=f"The Turnbuckle hook failed. {problem}")
        return b"".join(text.replace("\0", "").encode(errors="replace") + b"\0" for text in texts)


class _Client(asyncio.BaseProtocol):
    def __init__(self) -> None:
        self.gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def connection_lost(self, exc: Exception | None) -> None:
        self.gone.set_result(None)
