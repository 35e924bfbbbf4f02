"""Gets credentials from a cloud's blocking credential library, without blocking the event loop.

The library keeps a credential and renews it before it expires, so it is asked at every attempt. It is asked
in a thread, and requests that ask at the same moment share one answer, whichever loop they are on. Logging in
can take seconds, so all the models of a process share a login for as long as the library's variables stay the
same. An `LLM` holds no credential, and so neither does its pickle.
"""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, Generic, Protocol, TypeVar

from turnbuckle.exceptions import UserError
from turnbuckle.llm._service import no_credential

_STUCK_SECONDS = 120.0  # after this long, new requests stop waiting for a library's answer and log in again


class Credential(Protocol):
    @property
    def secrets(self) -> set[str]: ...


C = TypeVar("C", bound=Credential)
C_co = TypeVar("C_co", bound=Credential, covariant=True)


class Library(Protocol[C_co]):
    """One vendor's credential library. Instances that are equal share a login."""

    @property
    def name(self) -> str: ...

    @property
    def variables(self) -> tuple[str, ...]:
        """The prefixes of the environment variables that choose the identity."""

    def log_in(self) -> Callable[[], C_co]:
        """Find the user's identity, and return a function that gives its current credential. Both block."""

    def is_passing(self, error: Exception) -> bool:
        """Whether the error is transient, so that a retry may succeed."""

    def __hash__(self) -> int: ...


async def credential(library: Library[C], secrets: set[str]) -> C:
    """Return the current credential, and add its secrets to `secrets`.

    If they are already in `secrets`, the service has refused a credential that the library still considers
    valid. Logging in again then finds its replacement, such as a file that another program has rewritten.
    """
    starts = (*library.variables, "HOME")
    environment = frozenset((name, os.environ.get(name)) for name in os.environ if name.startswith(starts))
    login: _Login[C] = _shared_login(library, environment, os.getpid())
    source = login.source
    current = await login.ask()
    if current.secrets <= secrets:
        if login.source is source:  # otherwise another refused request has logged in again already
            login.source = _Source(library)
        current = await login.ask()
    secrets |= current.secrets
    return current


@lru_cache(maxsize=32)
def _shared_login(library: Library[Any], environment: object, pid: int) -> _Login[Any]:
    """Return the shared login.

    `pid` is in the cache key, since a forked child cannot use its parent's threads.
    """
    return _Login(library)


class _Login(Generic[C]):
    """A login that many requests share. It replaces its source of credentials if that gets stuck."""

    def __init__(self, library: Library[C]) -> None:
        self._library = library
        self.source = _Source(library)

    async def ask(self) -> C:
        if self.source.is_stuck:
            self.source = _Source(self._library)
        outcome = await asyncio.wrap_future(self.source.answer())
        if isinstance(outcome, UserError):
            raise outcome
        if isinstance(outcome, Exception):
            raise no_credential(self._library.name, outcome, passing=self._library.is_passing(outcome))
        return outcome


class _Source(Generic[C]):
    """The library's credential object, and the one request for a credential that may be in flight."""

    def __init__(self, library: Library[C]) -> None:
        self._library = library
        self._lock = threading.Lock()
        self._current: Callable[[], C] | None = None
        self._answer: Future[C | Exception] | None = None
        self._asked_at = 0.0

    @property
    def is_stuck(self) -> bool:
        is_waiting = self._answer is not None and not self._answer.done()
        return is_waiting and time.monotonic() - self._asked_at > _STUCK_SECONDS

    def answer(self) -> Future[C | Exception]:
        with self._lock:
            if self._answer is None or self._answer.done():
                self._asked_at = time.monotonic()
                answer: Future[C | Exception] = Future()
                answer.set_running_or_notify_cancel()  # so that one waiter cannot cancel it for the others
                # A daemon, because a library that hangs must not keep the process from ending.
                threading.Thread(
                    target=self._fetch, args=(answer,), name="turnbuckle-login", daemon=True
                ).start()
                self._answer = answer
            return self._answer

    def _fetch(self, answer: Future[C | Exception]) -> None:
        try:
            self._current = self._current or self._library.log_in()
            answer.set_result(self._current())
        except Exception as error:
            self._current = None  # the user may log in again while this process runs
            answer.set_result(error)
