"""Running the async loop from sync code.

Each call borrows a private event loop on its own thread. That works the same in a script, a notebook
or a tool that is itself being run this way, and it keeps connections alive between calls.
"""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import os
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_IDLE = 8
_idle: list[_LoopThread] = []


class _LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="turnbuckle-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while not self._stopping:
            with suppress(SystemExit, KeyboardInterrupt):  # a task raised it, and its caller will too
                self.loop.run_forever()
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()

    def stop(self) -> None:
        self._stopping = True
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(timeout=5)


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Wait for `coroutine`. Ctrl-C cancels it and waits for it to close its records. A second does not."""
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _LoopThread()
    loop, tasks, finished = worker.loop, [], threading.Lock()
    finished.acquire()

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(lambda _: finished.release())

    try:
        loop.call_soon_threadsafe(start, context=contextvars.copy_context())
        while not finished.acquire(timeout=0.5):  # on Windows an endless wait cannot be interrupted
            pass
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks and tasks[0].cancel())
        while not (tasks and tasks[0].done()) and not finished.acquire(timeout=0.5):
            pass
        raise
    finally:
        if len(_idle) < _MAX_IDLE:
            _idle.append(worker)
        else:
            worker.stop()
    return tasks[0].result()


@atexit.register
def _stop_idle_loops() -> None:
    while _idle:
        _idle.pop().stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # their threads do not exist in the child
