"""Runs a child process in its own process group, and kills the whole group when it ends. POSIX only.

Our own process may be killed before it can clean up. So each group has a watchdog: a shell that reads a pipe
from us, and kills the group when that pipe closes.
"""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

_GRACE = 2.0
_WATCHDOG = ("/bin/sh", "-c", 'read -r group && { read -r _; kill -s KILL -- "-$group"; }')


class Child(asyncio.SubprocessProtocol):
    """A running child process. `exited` is set when it ends, and `drained` when its pipes close too.

    Unlike `asyncio.subprocess.Process`, this notices an exit while a grandchild still holds the pipes.
    """

    _transport: asyncio.SubprocessTransport

    def __init__(
        self, on_output: Callable[[int, bytes], None], tell_watchdog: Callable[[bytes], Any]
    ) -> None:
        self._on_output = on_output
        self._tell_watchdog = tell_watchdog
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._tell_watchdog(b"%d\n" % transport.get_pid())

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._on_output(fd, data)

    def process_exited(self) -> None:
        self._signal(signal.SIGKILL)  # kill any processes that the child left running
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()

    @property
    def ending(self) -> str:
        """How the process ended, such as "exit code 3"."""
        code = self._transport.get_returncode() or 0
        return f"signal {-code}" if code < 0 else f"exit code {code}"

    @property
    def stdin(self) -> asyncio.WriteTransport:
        pipe: Any = self._transport.get_pipe_transport(0)
        return pipe  # type: ignore[no-any-return]

    async def ends_within(self, seconds: float) -> bool:
        return await _is_set_within(self.exited, seconds)

    async def _stop(self) -> None:
        try:
            if not self.exited.is_set():
                self._signal(signal.SIGTERM)
                if not await self.ends_within(_GRACE):
                    self._signal(signal.SIGKILL)
                    await self.ends_within(_GRACE)
            await _is_set_within(self.drained, _GRACE)
        finally:
            if not self.exited.is_set():  # cancelled while waiting
                self._signal(signal.SIGKILL)
            self._transport.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._transport.get_pid(), number)


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


@asynccontextmanager
async def child_process(
    argv: Sequence[str],
    on_output: Callable[[int, bytes], None],
    *,
    env: Mapping[str, str],
    cwd: Path | str | None,
    stdin: int = subprocess.DEVNULL,
    stderr: int = subprocess.STDOUT,
) -> AsyncIterator[Child]:
    """Run `argv` with exactly `env`. When the block ends, its group gets SIGTERM and then SIGKILL."""
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": {}}
    with subprocess.Popen(_WATCHDOG, 0, stdin=subprocess.PIPE, start_new_session=True, **quiet) as watchdog:
        assert watchdog.stdin is not None
        child = Child(on_output, watchdog.stdin.write)
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: child, *argv, env=env, cwd=cwd, stdin=stdin, stderr=stderr, start_new_session=True
            )
            try:
                yield child
            finally:
                await child._stop()
        finally:
            watchdog.kill()  # the group is gone, and its id may be reused
