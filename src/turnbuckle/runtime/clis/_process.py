"""A child process that speaks one JSON object a line, and that never outlives its turn or its host."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeAlias

import msgspec

from turnbuckle._text import to_json
from turnbuckle.runtime.clis import _reaper

Json: TypeAlias = dict[str, Any]

_KEPT_NOISE = 4000
_WATCH = 'read _; exec "$@"'


class Broken(Exception):
    """The CLI cannot go on. The message completes a sentence that starts with its name."""


class Exited(Broken):
    """The process's output ended."""


class Process:
    """A CLI's process. Its messages arrive in `inbox`, and a watcher ends the process if the host dies."""

    def __init__(
        self, command: Sequence[str], cwd: str, env: Mapping[str, str], scratch: Path, max_line_bytes: int
    ) -> None:
        self.inbox: asyncio.Queue[Json | Broken] = asyncio.Queue()
        self.noise = b""
        """The last output that was not part of the protocol, kept to explain a crash."""
        self._limit = max_line_bytes
        self._line = bytearray()
        self._unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        # asyncio's subprocess is avoided because it reaps the child at once, which frees its pid for reuse.
        pipe = subprocess.PIPE
        self._child = child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd, env=env, start_new_session=True
        )
        assert child.stdin
        assert child.stdout
        assert child.stderr
        self._pipes = child.stdin, child.stdout, child.stderr
        self._in, self._out, self._err = fds = [each.fileno() for each in self._pipes]
        # The watcher's input ends when the host dies. It holds the child's pipes too, so that the child
        # neither takes a lost answer for consent nor exits and orphans its commands.
        reap = [sys.executable, "-I", "-S", _reaper.__file__, str(child.pid), str(scratch)]
        try:
            self._watcher = subprocess.Popen(
                ["/bin/sh", "-c", _WATCH, "sh", *reap],
                stdin=pipe,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=fds,
                env={"PATH": os.defpath},
                start_new_session=True,
            )
        except OSError:
            with child:
                _reaper.signal_groups([child.pid], signal.SIGKILL)
            raise
        for fd in fds:
            os.set_blocking(fd, False)
        self._loop.add_reader(self._out, self._read_output)
        self._loop.add_reader(self._err, self._read_errors)

    @property
    def status(self) -> int | None:
        """The exit status, once a failure has ended it."""
        return self._child.returncode

    def send(self, message: Json) -> None:
        self._unsent += to_json(message) + b"\n"
        self._write()

    async def receive(self, seconds: float) -> Json | None:
        """The next message, or None after that much silence. Raises `Broken` once there can be no more."""
        try:
            async with asyncio.timeout(seconds):
                message = await self.inbox.get()
        except TimeoutError:
            return None
        if isinstance(message, Broken):
            raise message
        return message

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """End the process and its descendants.

        Its input is closed last, or it might take a lost answer for consent.
        """
        pid = self._child.pid
        groups = _reaper.groups_under(pid)
        _reaper.signal_groups(groups, signal.SIGTERM)
        try:
            await asyncio.sleep(_reaper.GRACE)
        finally:
            _reaper.signal_groups(groups | _reaper.groups_under(pid), signal.SIGKILL)
            with self._watcher:
                self._watcher.kill()
            self._read_errors()
            self._loop.remove_writer(self._in)
            for pipe in self._pipes:
                self._loop.remove_reader(pipe.fileno())
                pipe.close()
            if failure:
                await asyncio.to_thread(self._child.wait)
            else:  # the process can do nothing more, and the answer should not wait while its memory is freed
                threading.Thread(target=self._child.wait, daemon=True).start()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._in, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the process has gone, which the end of its output will report
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._in, self._write)
        else:
            self._loop.remove_writer(self._in)

    def _read(self, fd: int) -> bytes | None:
        try:
            data = os.read(fd, 1 << 18)
        except BlockingIOError:
            return None
        if not data:
            self._loop.remove_reader(fd)
        return data

    def _read_errors(self) -> None:
        self._note(self._read(self._err) or b"")

    def _read_output(self) -> None:
        if (data := self._read(self._out)) is None:
            return
        for piece in (data or b"\n").splitlines(keepends=True):
            self._line += piece
            if len(self._line) > self._limit:
                self._loop.remove_reader(self._out)
                problem = f"wrote a line of over {self._limit} bytes. Raise runtime.metadata.max_line_bytes."
                self.inbox.put_nowait(Broken(problem))
                return
            if piece.endswith(b"\n"):
                self._take(bytes(self._line))
                self._line.clear()
        if not data:
            self.inbox.put_nowait(Exited())

    def _take(self, line: bytes) -> None:
        with suppress(ValueError, RecursionError):
            if isinstance(message := _decode(line), dict):
                self.inbox.put_nowait(message)
                return
        self._note(line)  # a banner, or a wrapper script's chatter

    def _note(self, data: bytes) -> None:
        self.noise = (self.noise + data)[-_KEPT_NOISE:]


def _decode(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except ValueError:  # JavaScript writes half of a surrogate pair where it cuts a string
        import json

        return msgspec.json.decode(to_json(json.loads(line.decode(errors="replace"))))
