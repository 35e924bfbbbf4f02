"""One transaction for a store's threads, and how its caller waits for it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from turnbuckle.exceptions import StoreError
from turnbuckle.store._base import Access
from turnbuckle.store._sql import Sql

T = TypeVar("T")

_LOOK_AGAIN_SECONDS = 0.1


class Job(Generic[T]):
    """`work` may be run again after a fault, and its result counts only once committed."""

    __slots__ = ("abandoned", "access", "future", "queued_at", "started_at", "work")

    def __init__(self, work: Callable[[Sql], T], access: Access) -> None:
        self.work, self.access = work, access
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self.queued_at = time.monotonic()
        self.started_at: float | None = None
        self.abandoned = False
        """Nobody waits for it any more, so it must not be started or tried again."""

    async def finish(self, is_stuck: Callable[[Job[Any]], bool]) -> T:
        """The result. A cancellation is held back until the job is done, unless the job is stuck.

        A task that is cleaning up after a cancellation does not wait for a stuck job either.
        """
        loop, task, future = asyncio.get_running_loop(), asyncio.current_task(), self.future
        cancellation = None
        while not future.done():
            woken = loop.create_future()
            future.add_done_callback(partial(_wake, loop, woken))
            try:
                if cancellation is None and not (task and task.cancelling()):
                    await woken
                elif is_stuck(self):
                    self.abandoned = True
                    raise cancellation or StoreError("The run was cancelled, and its store does not answer.")
                else:
                    await asyncio.wait([woken], timeout=_LOOK_AGAIN_SECONDS)
            except asyncio.CancelledError as error:
                if self.abandoned:
                    raise
                cancellation = error
        if cancellation is not None:
            raise cancellation from future.exception()
        return future.result()


def _wake(loop: asyncio.AbstractEventLoop, woken: asyncio.Future[None], _: object) -> None:
    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(wake)
