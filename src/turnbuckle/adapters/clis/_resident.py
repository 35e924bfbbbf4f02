"""The process that keeps a hook's gate loaded, on a socket that only its user can reach.

It holds nothing that must outlive it, so it may be ended at any time. It leaves by itself when it has been
idle for a while, or when its socket is removed.
"""

from __future__ import annotations

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from turnbuckle.adapters.clis._hook import Hook
from turnbuckle.exceptions import TurnbuckleError

IDLE_SECONDS = 900
_LOOK_SECONDS = 1


class Resident:
    """A request is four bytes of length, then an event. A reply is "+" and output, or "-" and an error."""

    def __init__(self, hook: Hook, address: Path) -> None:
        self._hook = hook
        self._address = address
        self._requests: set[asyncio.Task[None]] = set()
        self._last_used = time.monotonic()

    async def serve(self) -> None:
        async with await asyncio.start_unix_server(self._accept, self._address):
            own = self._address.stat().st_ino
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # which tells the client that we listen
            with suppress(FileNotFoundError):
                while self._address.stat().st_ino == own:
                    if not self._requests and time.monotonic() - self._last_used > IDLE_SECONDS:
                        self._address.unlink()
                    await asyncio.sleep(_LOOK_SECONDS)  # also for a client that connected just before that
            while self._requests:
                await asyncio.wait(self._requests)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._last_used = time.monotonic()
        request = asyncio.create_task(self._answer(reader, writer))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            event = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
            handling = asyncio.create_task(self._hook.handle(event))
            # A call whose CLI has gone must not use up an approval that comes later.
            leaving = asyncio.create_task(reader.read(1))
            leaving.add_done_callback(lambda _: handling.cancel())
            writer.write(b"+" + await handling)
        except Exception as error:
            problem = str(error) if isinstance(error, TurnbuckleError) else f"{type(error).__name__}: {error}"
            writer.write(b"-" + problem.encode(errors="replace"))
        finally:
            writer.close()
