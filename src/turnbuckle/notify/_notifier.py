"""Delivers events from a store's outbox to their destinations, and retries until they arrive."""

from __future__ import annotations

import asyncio
import os
import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Protocol, Self, runtime_checkable
from urllib.parse import quote

from yarl import URL

from turnbuckle import sessions
from turnbuckle._text import did_you_mean
from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.notify._crashes import CrashFinder, log
from turnbuckle.policy import redact_text
from turnbuckle.store import Delivery, ListStore, OutboxEvent, OutboxStore, Store, open_store
from turnbuckle.store._outbox import EVENT_KINDS

SEND_SECONDS = 15
_HOLD = timedelta(seconds=2 * SEND_SECONDS)
_AT_ONCE = 10
_POLL_SECONDS = 0.5
_CRASH_POLL_SECONDS = 5
_LONGEST_PAUSE = 3600


class Undelivered(Exception):
    """Raised by `Destination.send` to have the event retried, no sooner than `retry_after` seconds.

    With `give_up`, this event is not retried. With `unsubscribe`, the destination gets no more events until a
    notifier starts again.
    """

    def __init__(
        self, message: str, *, retry_after: float = 0, give_up: bool = False, unsubscribe: bool = False
    ) -> None:
        super().__init__(message)
        self.retry_after, self.give_up, self.unsubscribe = retry_after, give_up, unsubscribe


@runtime_checkable
class Destination(Protocol):
    """A receiver of events, such as a `Webhook`. The store tracks its deliveries under `name`."""

    @property
    def name(self) -> str: ...

    @property
    def events(self) -> Sequence[str]: ...

    @property
    def tenant(self) -> str | None: ...

    async def send(self, event: OutboxEvent, outbox: OutboxStore) -> str:
        """Deliver the event, and return a note to store with the delivery. Any exception causes a retry."""


class Notifier:
    """Delivers a store's events for as long as its `async with` block lasts.

    Starting a notifier subscribes its destinations. The subscriptions stay in the store, so events that occur
    while no notifier runs are delivered by the next one. Any number of notifiers may share a store's work.
    """

    def __init__(self, store: Store | str | os.PathLike[str], destinations: Iterable[Destination]) -> None:
        self._store = opened = open_store(store)
        if not isinstance(opened, OutboxStore):
            raise UserError(f"A {type(opened).__name__} cannot notify, since it is not an OutboxStore.")
        self._outbox: OutboxStore = opened
        self.destinations = tuple(destinations if isinstance(destinations, Iterable) else [destinations])
        if not all(isinstance(each, Destination) for each in self.destinations):
            raise UserError("Each destination is a Webhook, a Slack or another Destination.")
        if len({each.name for each in self.destinations}) < len(self.destinations):
            raise UserError("Two destinations have one name, and would split the events. Give each name=.")
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self.stop()

    async def start(self) -> None:
        """Subscribe the destinations and start delivering. This does nothing if the notifier is running."""
        for each in self.destinations if not self._tasks else ():
            await self._outbox.subscribe(each.name, each.events, tenant=each.tenant)
        if self._tasks:
            return
        loops = [_repeat(partial(self._deliver_due, each), _POLL_SECONDS) for each in self.destinations]
        if isinstance(self._store, ListStore):
            crashes = CrashFinder(self._store, partial(sessions.pending, self._store))
            loops.append(_repeat(crashes.look, _CRASH_POLL_SECONDS))
        self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def stop(self) -> None:
        """Stop delivering. An event that was being sent is sent again by the next notifier."""
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _deliver_due(self, destination: Destination) -> None:
        while due := await self._outbox.claim_deliveries(destination.name, limit=_AT_ONCE, hold=_HOLD):
            results = await asyncio.gather(
                *(self._deliver(destination, delivery) for delivery in due), return_exceptions=True
            )
            if errors := [result for result in results if isinstance(result, Exception)]:
                raise errors[0]

    async def _deliver(self, destination: Destination, delivery: Delivery) -> None:
        try:
            async with asyncio.timeout(SEND_SECONDS):
                note = await destination.send(delivery.event, self._outbox)
        except asyncio.CancelledError:
            await self._outbox.settle_delivery(delivery, "pending", note="The notifier was stopped.")
            raise
        except Undelivered as failure:
            await self._settle_failure(delivery, failure)
        except Exception as error:
            await self._settle_failure(delivery, Undelivered(f"{type(error).__name__}: {error}"))
        else:
            await self._outbox.settle_delivery(delivery, "delivered", note=note or "")

    async def _settle_failure(self, delivery: Delivery, failure: Undelivered) -> None:
        name, why = delivery.destination, redact_text(str(failure), limit=500)
        log.warning("Attempt %d to send %s to %s failed: %s", delivery.attempts, delivery.event.id, name, why)
        if failure.unsubscribe:
            await self._outbox.unsubscribe(name)
            return
        backoff = 2 ** min(delivery.attempts - 1, 20) * random.uniform(0.75, 1)
        pause = timedelta(seconds=min(max(backoff, failure.retry_after), _LONGEST_PAUSE))
        await self._outbox.settle_delivery(
            delivery, "failed" if failure.give_up else "pending", note=why, retry_in=pause
        )


async def _repeat(work: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await work()
        except Exception as error:  # If this loop ended, all notifications would stop.
            log.warning("Notifications wait: %s", error, exc_info=not isinstance(error, StoreError))
            await asyncio.sleep(_CRASH_POLL_SECONDS)
        await asyncio.sleep(seconds)


def checked_events(events: Iterable[str]) -> tuple[str, ...]:
    chosen = (events,) if isinstance(events, str) else tuple(events)
    for kind in chosen:
        if kind not in EVENT_KINDS:
            raise UserError(f"There is no event {kind!r:.80}. {did_you_mean(kind, EVENT_KINDS)}")
    return chosen


def checked_url(what: str, given: str) -> URL:
    """Parse an HTTP address. The error does not quote the address, which may hold a secret."""
    try:
        url = URL(given.strip())
    except (ValueError, AttributeError):
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError(f"{what} is an address that begins with https:// or http://.")
    return url


def link_to(console: URL | None, session_id: str) -> str | None:
    """Return the session's console link. Opening it changes nothing, so a link scanner cannot approve."""
    return f"{str(console).rstrip('/')}/#sessions/{quote(session_id, safe='')}" if console else None


def seconds_in(retry_after: str | None) -> float:
    return float(retry_after) if retry_after and retry_after.isdecimal() else 0
