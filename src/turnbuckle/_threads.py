"""Running users' plain functions off the event loop, where they may block or use Django's ORM."""

from __future__ import annotations

import asyncio
import contextvars
import os
import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any, TypeVar

T = TypeVar("T")

MAX_THREADS = 256

current_executor: contextvars.ContextVar[Executor | None] = contextvars.ContextVar(
    "current_executor", default=None
)
"""Where a sync tool runs, if `ThreadExecutor` has chosen another place than the shared pool."""


@cache
def _shared_threads(_pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="turnbuckle-tool")


def submit(function: Callable[[], T], executor: Executor | None = None) -> Future[T]:
    """Start `function`, with this context's variables, on `executor` or else on the shared threads."""
    work = partial(contextvars.copy_context().run, _call, function)
    return executor.submit(work) if executor else _shared_threads(os.getpid()).submit(_as_a_request, work)


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(submit(partial(function, *args)))


async def call_off_loop(function: Callable[..., Any], *args: Any) -> Any:
    """Call a sync or async function and return its result.

    A sync one runs in a thread, and may return an awaitable.
    """
    value = function(*args) if iscoroutinefunction(function) else await in_thread(function, *args)
    return await value if isawaitable(value) else value


def _call(function: Callable[[], T]) -> T:
    try:
        return function()
    except StopIteration as error:  # A future cannot hold StopIteration, and would never finish.
        raise RuntimeError("A function raised StopIteration.") from error


def _as_a_request(work: Callable[[], T]) -> T:
    """Run `work`, and retire Django's stale database connections as a request would.

    Django keeps a connection for each thread, and closes old or broken ones only around requests. These
    threads serve no requests, so their connections would pile up, and stay broken after a database restart.
    """
    _retire_django_connections()
    try:
        return work()
    finally:
        _retire_django_connections()


def _retire_django_connections() -> None:
    if database := sys.modules.get("django.db"):
        with suppress(Exception):  # Django may have no settings, and the work's own outcome matters more.
            database.close_old_connections()
