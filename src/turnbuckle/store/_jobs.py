"""Defines `Job`: one transaction for a store's threads, and how its caller waits for it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from turnbuckle.exceptions import StoreError
from turnbuckle.store._base import Access
from turnbuckle.store._sql import Sql

T = TypeVar("T")

_LOOK_AGAIN_SECONDS = 0.1


class Job(Generic[T]):
    """Work that one task submits and one of the store's threads runs.

    `work` may be run again after a fault, and its result counts only once committed. `outcome` is that result
    or an error, and is set before `is_done`.
    """

    __slots__ = (
        "_then",
        "abandoned",
        "access",
        "is_done",
        "outcome",
        "queued_at",
        "started_at",
        "woken",
        "work",
    )

    def __init__(self, work: Callable[[Sql], T], access: Access) -> None:
        self.work, self.access = work, access
        self.queued_at = time.monotonic()
        self.started_at: float | None = None
        self.outcome: Any = None
        self.is_done = False
        self.abandoned = False
        """True once nobody waits for the job, after which it must not be started or retried."""
        self.woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._then: Callable[[], None] | None = None

    @property
    def succeeded(self) -> bool:
        return self.is_done and not isinstance(self.outcome, Exception)

    def result(self) -> T:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        result: T = self.outcome
        return result

    def when_done(self, then: Callable[[], None]) -> None:
        """Call `then` once the job is done, even if its loop has closed. It may be called twice."""
        self._then = then
        if self.is_done:
            then()

    async def wait(self) -> T:
        """Wait for the result of a read. If the caller is cancelled, the read is simply ignored."""
        await self.woken
        return self.result()

    async def finish(self, is_stuck: Callable[[Job[Any]], bool]) -> T:
        """Wait for the result of a write. A cancellation is delayed until the job is done or stuck.

        A task that is cleaning up after a cancellation does not wait for a stuck job either.
        """
        task, cancellation = asyncio.current_task(), None
        while not self.is_done:
            try:
                if cancellation is None and not (task and task.cancelling()):
                    await self.woken
                elif is_stuck(self):
                    self.abandoned = True
                    raise cancellation or StoreError("The run was cancelled, and its store does not answer.")
                else:
                    await asyncio.wait([self.woken], timeout=_LOOK_AGAIN_SECONDS)
            except asyncio.CancelledError as error:
                if self.abandoned:
                    raise
                cancellation = error
                self.woken = self.woken.get_loop().create_future()  # The old one was cancelled too.
        if cancellation is not None:
            raise cancellation from self.outcome if isinstance(self.outcome, Exception) else None
        return self.result()


def settle(jobs: Sequence[Job[Any]], outcomes: Sequence[Any]) -> None:
    """Give each job its outcome. A loop is woken once for all of its jobs, since that takes a system call."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Job[Any]]] = {}
    for job, outcome in zip(jobs, outcomes, strict=True):
        job.outcome, job.is_done = outcome, True
        if job._then:
            job._then()
        by_loop.setdefault(job.woken.get_loop(), []).append(job)
    for loop, its_jobs in by_loop.items():
        try:
            loop.call_soon_threadsafe(_wake, its_jobs)
        except RuntimeError:  # The loop has closed.
            continue


def _wake(jobs: list[Job[Any]]) -> None:
    for job in jobs:
        if not job.woken.done():
            job.woken.set_result(None)
