"""Running the async loop from sync code.

Each call borrows a private event loop, and runs it on the caller's thread, so that async tools can use
what the caller opened there. If that thread already runs a loop, as in a notebook, the private loop runs
on a thread of its own. It also runs there between calls, which keeps its connections and tasks alive.
"""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from turnbuckle.exceptions import UserError

T = TypeVar("T")

_MAX_IDLE = 8
_POLL_SECONDS = 0.5
"""Python runs signal handlers only when a wait ends, and not every signal ends one."""
_TAKE_OVER_SECONDS = 0.05
"""How soon the background thread resumes an idle loop. Waking it after each call costs too much."""
_idle: list[PrivateLoop] = []
private_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
"""The private loops. Other code must not run one, even a stopped one, since its thread may be about to."""


class PrivateLoop:
    """An event loop that one sync caller borrows at a time.

    Only one thread runs the loop at any moment: the borrower's, or else the loop's own background thread.
    """

    def __init__(self) -> None:
        if _uses_gevent():
            raise _gevent_error()
        self._loop = asyncio.new_event_loop()
        private_loops.add(self._loop)
        self._closing = False
        self._running = threading.Lock()
        """Held while the background thread runs the loop."""
        self._on_borrowers_thread = False
        self._wanted = threading.Event()
        """Set to have the background thread run the loop at once."""
        self._thread = threading.Thread(target=self._serve, name="turnbuckle-loop", daemon=True)
        self._thread.start()

    @classmethod
    def borrow(cls) -> PrivateLoop:
        try:
            return _idle.pop()
        except IndexError:
            return cls()

    def give_back(self) -> None:
        if len(_idle) < _MAX_IDLE:
            _idle.append(self)
        else:
            self.close()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._end)
        self._leave_this_thread()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=5)

    def give_back_after(self, cleanup: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `cleanup` and then return the loop to the pool, for a borrower that cannot wait."""
        self._leave_this_thread()
        asyncio.run_coroutine_threadsafe(cleanup(), self._loop).add_done_callback(lambda _: self.give_back())

    def run(self, coroutine: Coroutine[Any, Any, T], *, pause: bool = False) -> T:
        """Wait for `coroutine`. With `pause`, the loop's other tasks then wait for the next `run`.

        The first Ctrl-C cancels the coroutine, and waits for it to record how it ended. A second stops the
        wait.
        """
        call = _Call(self._loop, coroutine)
        try:
            if _has_running_loop():
                self._leave_this_thread()
                self._loop.call_soon_threadsafe(call.start)
                call.wait()
            else:
                with _cancelled_by_ctrl_c(call):
                    self._come_to_this_thread()
                    call.drive()
        except BaseException:  # Ctrl-C, or what another signal's handler raised, such as a time limit.
            self._leave_this_thread()
            if not call.interrupted:
                self._loop.call_soon_threadsafe(call.cancel)
                call.wait()
            raise
        if not pause:
            self._on_borrowers_thread = False
        return call.result()

    def _come_to_this_thread(self) -> None:
        self._on_borrowers_thread = True
        if self._running.locked():
            self._loop.call_soon_threadsafe(self._loop.stop)
            with self._running:  # The background thread has now stopped the loop, and will not restart it.
                pass

    def _leave_this_thread(self) -> None:
        self._on_borrowers_thread = False
        self._wanted.set()

    def _end(self) -> None:
        self._closing = True
        self._loop.stop()

    def _serve(self) -> None:
        while not self._closing:
            self._wanted.wait(_TAKE_OVER_SECONDS)
            self._wanted.clear()
            # If a task raises one of these, its caller will too.
            with self._running, suppress(SystemExit, KeyboardInterrupt):
                if not self._on_borrowers_thread:
                    self._loop.run_forever()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()


class _Call(Generic[T]):
    """A coroutine's task. `start` and `cancel` are for the thread that runs the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> None:
        self._loop = loop
        self._coroutine = coroutine
        self._context = contextvars.copy_context()
        self._task: asyncio.Task[T] | None = None
        self._ended = threading.Event()
        self.interrupted = False

    def start(self) -> asyncio.Task[T]:
        if self._task is None:
            self._task = self._loop.create_task(self._coroutine, context=self._context)
            self._task.add_done_callback(self._note_end)
        return self._task

    def _note_end(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # If the caller has left with another error, asyncio need not log this one.
        self._ended.set()

    def cancel(self) -> None:
        self.start().cancel()

    def interrupt(self) -> None:
        self.interrupted = True
        self._loop.call_soon_threadsafe(self.cancel)

    def drive(self) -> None:
        task = self.start()
        task.add_done_callback(lambda _: self._loop.stop())
        while not self._ended.is_set():
            polling = self._loop.call_later(_POLL_SECONDS, self._loop.stop)
            self._loop.run_forever()
            polling.cancel()

    def wait(self) -> None:
        while not self._ended.wait(_POLL_SECONDS):
            pass

    def result(self) -> T:
        return self.start().result()


@contextmanager
def _cancelled_by_ctrl_c(call: _Call[Any]) -> Iterator[None]:
    """Make Ctrl-C cancel `call`.

    A `KeyboardInterrupt` could otherwise be raised half way through a commit.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        call.interrupt()

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if call.interrupted:
        raise KeyboardInterrupt


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    if _uses_gevent():  # gevent's threads share one OS thread, where asyncio runs one loop at a time.
        if _has_running_loop():
            coroutine.close()
            raise _gevent_error()
        return asyncio.run(coroutine)
    loop = PrivateLoop.borrow()
    try:
        return loop.run(coroutine)
    finally:
        loop.give_back()


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _uses_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def _gevent_error() -> UserError:
    return UserError(
        "gevent has patched threading, so sync calls cannot overlap or stream in this process. Use threads "
        "or processes instead, as with `celery worker --pool threads` or `gunicorn --worker-class gthread`."
    )


@atexit.register
def _close_idle_loops() -> None:
    while _idle:
        _idle.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # The loops' threads do not exist in the child.
