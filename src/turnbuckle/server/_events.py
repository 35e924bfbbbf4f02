"""Streams a session as server-sent events.

A stream carries the journal, which is never lost, and live events such as text deltas, which are kept only in
a bounded buffer. An event's id holds a position in both. A turn never waits for a stream: a client that falls
behind the buffer is told that it lost events, and continues.
"""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections import OrderedDict, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import islice
from typing import Any

from turnbuckle._text import to_json
from turnbuckle.exceptions import StoreError
from turnbuckle.messages import AgentStreamEvent, PartDeltaEvent
from turnbuckle.server._callers import Caller
from turnbuckle.server._reader import Reader, shown_to
from turnbuckle.server._replies import Refused, Session
from turnbuckle.server._screening import entry_for_end_user, is_note_for_model
from turnbuckle.turn.journal import Entry, Store, ValueSet
from turnbuckle.turn.people import Principal

EVENT_ID = r"^([0-9]{1,12})\.([0-9a-f]{8})\.([0-9]{1,12})$"
"""An event id: the number of entries sent, the buffer's name, and the number of live events sent."""

_HEARTBEAT_SECONDS = 15
_POLL_SECONDS = 0.25
_HEARTBEAT_TICKS = round(_HEARTBEAT_SECONDS / _POLL_SECONDS)
_POLL_ROWS = 200
_IDLE_CHANNELS = 256


class _ForStaff(bytes):
    """A live event that end users are not sent."""


class Channel:
    """One session's live state in this process: whether it runs, its recent events and its listeners.

    `count` includes events that the buffer has dropped. `clear` renames the buffer, so older event ids no
    longer match.
    """

    def __init__(self, max_bytes: int) -> None:
        self.running = False
        self.version = 0
        """Goes up whenever the journal may have grown."""
        self.runs = self.run_from = 0
        """How many runs have begun here, and the journal's length before the latest."""
        self.users = 0
        self.listeners: set[asyncio.Event] = set()
        self._max_bytes = max_bytes
        self.clear()

    def clear(self) -> None:
        """Forget the turns that ran here."""
        self.name = os.urandom(4).hex()
        self.accepted = False
        """Whether a turn was ever accepted. A turn may end without having written anything."""
        self.error: str | None = None
        self.owner: Principal | None = None
        self.turn_id: str | None = None
        """The turn that the latest run started, if it started one."""
        self.count = self.run_start = 0
        """How many live events there have been in all, and before the latest run."""
        self._first_turn: str | None = None
        self._buffer: deque[bytes] = deque()
        self._room = self._max_bytes

    def is_about(self, reader: Reader) -> bool:
        """False if the session that ran here was deleted, and another now has its id."""
        return None in (self._first_turn, reader.first_turn) or self._first_turn == reader.first_turn

    def begin(
        self, owner: Principal | None, turn_id: str | None, first_turn: str | None, position: int
    ) -> None:
        self.runs, self.run_from = self.runs + 1, position
        if self._first_turn not in (None, first_turn):
            self.clear()
        self.owner, self.turn_id, self._first_turn = owner, turn_id, first_turn
        self.running, self.run_start = True, self.count
        self.wake()

    def end(self, error: str | None, *, accepted: bool) -> None:
        self.running = False
        if accepted:
            self.accepted, self.error = True, error
        self.wake()

    def publish(self, event: AgentStreamEvent) -> None:
        data = to_json(event)
        self._buffer.append(_ForStaff(data) if is_note_for_model(event) else data)
        self.count += 1
        self._room -= len(data)
        while self._room < 0:
            self._room += len(self._buffer.popleft())
        self.wake(journal=type(event) is not PartDeltaEvent)

    def after(self, seen: int) -> list[bytes]:
        """Return the events after the first `seen`, or as many of them as are still buffered."""
        return list(islice(reversed(self._buffer), self.count - seen))[::-1]

    def wake(self, *, journal: bool = True) -> None:
        self.version += journal
        for listener in self.listeners:
            listener.set()


class Channels:
    """The channels in use, and a few recent idle ones for clients that connect late or reconnect."""

    def __init__(
        self,
        store: Store,
        read: Callable[[Caller, str], Awaitable[Reader]],
        is_screened: Callable[[Reader], bool],
        buffer_bytes: int,
    ) -> None:
        self._store, self._read, self._buffer_bytes = store, read, buffer_bytes
        self._is_screened = is_screened
        self._used: dict[str, Channel] = {}
        self._idle: OrderedDict[str, Channel] = OrderedDict()
        self._poller: asyncio.Task[None] | None = None
        self.closed = False

    def find(self, session_id: str) -> Channel | None:
        return self._used.get(session_id) or self._idle.get(session_id)

    @contextmanager
    def use(self, session_id: str) -> Iterator[Channel]:
        channel = (
            self._used.get(session_id) or self._idle.pop(session_id, None) or Channel(self._buffer_bytes)
        )
        self._used[session_id] = channel
        channel.users += 1
        try:
            yield channel
        finally:
            channel.users -= 1
            if not channel.users:
                self._idle[session_id] = self._used.pop(session_id)
                if len(self._idle) > _IDLE_CHANNELS:
                    self._idle.popitem(last=False)

    def forget_idle(self) -> None:
        """Drop the idle channels, and wake the others so that their streams notice any change."""
        self._idle.clear()
        for channel in self._used.values():
            channel.wake()

    def close(self) -> None:
        """End every stream, once it has sent what is available."""
        self.closed = True
        for channel in self._used.values():
            channel.wake()

    async def stream(
        self, caller: Caller, session_id: str, last_id: str | None, *, follow: bool
    ) -> AsyncGenerator[bytes]:
        """Yield the session's events. Without `follow`, end as soon as no turn is in progress.

        The stream also ends when the caller's sign-in expires, or they may no longer see the session.
        """
        with self.watch(session_id) as (channel, woken):
            cursor = _Cursor(channel, caller, last_id)
            version, shown, sent_at = -1, None, 0.0
            while not caller.expired:
                woken.clear()
                # Read these before the journal, so that a turn is never reported as over too early.
                running, error, closed = channel.running, channel.error, self.closed
                frames: list[bytes] = []
                view = shown
                if version != channel.version:
                    version = channel.version
                    try:
                        reader = await self._read(caller, session_id)
                    except Refused:
                        return
                    view = shown_to(caller, reader.view(running=running, error=error))
                    frames += await cursor.entries(reader, is_screened=self._is_screened(reader))
                frames += cursor.live()
                if view != shown:
                    frames.append(cursor.frame("session", shown := view))
                if frames or time.monotonic() - sent_at > _HEARTBEAT_SECONDS / 2:
                    yield b"".join(frames) or b":\n\n"
                    sent_at = time.monotonic()
                if closed or (not follow and shown and _at_rest(shown)):
                    return
                await woken.wait()

    @contextmanager
    def watch(self, session_id: str) -> Iterator[tuple[Channel, asyncio.Event]]:
        """The channel, and an event that is set whenever the session may have changed."""
        with self.use(session_id) as channel:
            channel.listeners.add(woken := asyncio.Event())
            if self._poller is None or self._poller.done():
                self._poller = asyncio.create_task(self._poll())
            try:
                yield channel, woken
            finally:
                channel.listeners.remove(woken)

    async def _poll(self) -> None:
        """Wake streams when any process writes, with one query however many streams are open."""
        known: set[tuple[str, datetime]] = set()
        tick = 0
        while any(channel.listeners for channel in self._used.values()):
            with suppress(StoreError):  # streams report the error when they next read
                latest = {(info.id, info.updated_at) for info in await self._store.sessions(limit=_POLL_ROWS)}
                changed, known = [session_id for session_id, _ in latest - known], latest
                for session_id in self._used if len(changed) == _POLL_ROWS else changed:
                    if channel := self._used.get(session_id):
                        channel.wake()
            # Wake every stream now and then, to send a keep-alive and to find changes that the query missed
            # because other machines' clocks differ.
            tick = (tick + 1) % _HEARTBEAT_TICKS
            for session_id, channel in self._used.items():
                if hash(session_id) % _HEARTBEAT_TICKS == tick:
                    channel.wake()
            await asyncio.sleep(_POLL_SECONDS)


def _at_rest(session: Session) -> bool:
    return session.status != "running" and (session.status != "open" or session.error is not None)


class _Cursor:
    """How much one client has been sent."""

    def __init__(self, channel: Channel, caller: Caller, last_id: str | None) -> None:
        self._channel, self._caller, self._buffer_name = channel, caller, channel.name
        self._journal: tuple[str | None, bool] | None = None
        """The first turn's id and whether it was erased. A change means that the journal was replaced."""
        self._entries, self._live, self._lost = 0, channel.run_start, False
        if match := re.match(EVENT_ID, last_id or ""):
            self._entries = int(match[1])
            self._lost = match[2] != channel.name or int(match[3]) > channel.count
            self._live = channel.count if self._lost else int(match[3])

    async def entries(self, reader: Reader, *, is_screened: bool) -> list[bytes]:
        frames, journal = [], (reader.first_turn, reader.erased)
        if self._entries > reader.position or (self._entries and self._journal not in (None, journal)):
            self._entries = 0
            frames.append(self.frame("reset", {"message": "The session was replaced. It starts over."}))
        self._journal = journal
        for entry in await reader.entries(self._entries):
            self._entries += 1
            if isinstance(entry, ValueSet):  # a capability's own state
                continue
            shown: Entry | None = entry
            if self._caller.sees == "own":
                shown = entry_for_end_user(entry, is_screened=is_screened, is_delegation=reader.is_delegation)
            if shown:
                frames.append(self.frame("entry", shown))
        return frames

    def live(self) -> Iterator[bytes]:
        if self._buffer_name != self._channel.name:
            self._buffer_name, self._live = self._channel.name, 0
        events = self._channel.after(self._live)
        first = self._channel.count - len(events)
        if self._lost or first > self._live:
            self._live, self._lost = first, False
            yield self.frame("gap", {"message": "Live events may be missing. The entries are complete."})
        for data in events:
            self._live += 1
            if self._caller.sees != "own" or type(data) is not _ForStaff:
                yield self._frame("live", data)

    def frame(self, kind: str, value: Any) -> bytes:
        return self._frame(kind, to_json(value))

    def _frame(self, kind: str, data: bytes) -> bytes:
        head = f"id: {self._entries}.{self._channel.name}.{self._live}\nevent: {kind}\ndata: "
        return b"%b%b\n\n" % (head.encode(), one_line(data))


def one_line(json: bytes) -> bytes:
    """Escape three Unicode line separators that JSON allows, since some clients split lines at them."""
    if not json.isascii():
        for separator in "\x85\u2028\u2029":
            json = json.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return json
