"""The threads that do a store's I/O for every event loop. They start on demand and end when idle."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")

IDLE_SECONDS = 10.0


class Workers(Generic[T]):
    """A pool that passes jobs to `run`, up to `batch` at a time. The last thread to end calls `rest`.

    Neither function may raise, and `rest` may overlap a new thread's `run`.
    """

    def __init__(
        self, run: Callable[[list[T]], None], rest: Callable[[], None], *, threads: int = 1, batch: int = 1
    ) -> None:
        self._run, self._rest = run, rest
        self._threads, self._batch = threads, batch
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._jobs: SimpleQueue[T | None] = SimpleQueue()
        """None only wakes a thread, so that it can end."""
        self._running = 0
        self._unfinished = 0
        """The jobs that are queued or being run. A thread may end only if the others are enough for them."""
        self._stopping: list[Future[None]] = []

    def submit(self, job: T) -> None:
        with self._lock:
            if self._running <= self._unfinished and self._running < self._threads:
                threading.Thread(target=self._serve, name="turnbuckle-store", daemon=True).start()
                self._running += 1
            self._unfinished += 1
            self._jobs.put(job)

    def stop(self) -> Future[None]:
        """End the threads once the jobs are done. A later job starts them again."""
        stopped: Future[None] = Future()
        with self._lock:
            if self._running:
                self._stopping.append(stopped)
                self._jobs.put(None)
            else:
                stopped.set_result(None)
        return stopped

    def _serve(self) -> None:
        while True:
            if jobs := self._take():
                self._run(jobs)
            with self._lock:
                self._unfinished -= len(jobs)
                if jobs or self._running <= self._unfinished:
                    continue
                self._running -= 1
                if self._running:
                    if self._stopping:
                        self._jobs.put(None)
                    return
                stopping, self._stopping = self._stopping, []
                break
        self._rest()
        for stopped in stopping:
            stopped.set_result(None)

    def _take(self) -> list[T]:
        """Wait for a batch of jobs. It is empty if the pool has been idle for long, or is stopping."""
        jobs: list[T] = []
        try:
            while True:
                may_wait = not (jobs or self._stopping)
                if (job := self._jobs.get(block=may_wait, timeout=IDLE_SECONDS)) is None:
                    break
                jobs.append(job)
                if len(jobs) == self._batch or self._jobs.empty():
                    break
        except Empty:
            pass
        return jobs


_all: WeakSet[Workers[Any]] = WeakSet()


@atexit.register
def _stop_all() -> None:
    wait([workers.stop() for workers in list(_all)], timeout=5)


def _forget_threads() -> None:
    for workers in _all:
        workers._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
