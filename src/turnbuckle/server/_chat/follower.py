"""Follows one turn, wherever it runs, until it ends or has to wait."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from turnbuckle.exceptions import SessionBusyError
from turnbuckle.messages import AgentStreamEvent
from turnbuckle.server._chat import items
from turnbuckle.server._chat.items import Item
from turnbuckle.server._chat.narrator import Narrator
from turnbuckle.server._events import Channel
from turnbuckle.server._reader import Reader, shown_to
from turnbuckle.turn.journal import TurnStarted

if TYPE_CHECKING:
    from turnbuckle.server._chat.thread import Thread

_decode = msgspec.json.Decoder(AgentStreamEvent).decode
_PAUSE_SECONDS = 0.05


class Follower:
    """Produces the items of one turn, from its start.

    A turn has one run for its start and one for each resume. Each run is read from only one source, so
    nothing is sent twice. A run in this process is read from its live events, if all of them are still
    buffered. Any other is read from the journal. If live events are lost midway, the rest comes from the
    journal too, and the only model text that is sent is the final output.
    """

    def __init__(
        self, thread: Thread, turn_id: str, narrator: Narrator, *, hold: bool = False, quiet_until: int = 0
    ) -> None:
        self._thread, self._turn_id, self._narrator = thread, turn_id, narrator
        self._hold = hold
        """Whether to keep the stream open while the turn waits for someone else."""
        self._quiet_until = quiet_until
        """The journal position before which the client already has every entry."""
        self._position: int | None = None
        self._heard_until: int | None = 0
        """The journal position before which the model's text was sent live.

        None stands for the end of the run that just ended.
        """
        self._run = self._seen = 0
        """The latest run that was followed live, and how many of the channel's events have been read."""
        self._is_live = self._has_caught_up = self._is_over = False
        self._waiting: items.Waiting | None = None
        self._carried_on_at: tuple[int, int] | None = None
        """How many questions and answers the session had when this stream last resumed the turn."""

    async def batches(self) -> items.Batches:
        """Yield batches of items. The last ends with an `End`, and an empty one is a keep-alive."""
        with self._thread.service.channels.watch(self._thread.session_id) as (channel, woken):
            while True:
                woken.clear()
                yield (batch := await self._next(channel, woken))
                if batch and isinstance(batch[-1], items.End):
                    return
                self._thread.check_may_stream()
                await woken.wait()

    async def _next(self, channel: Channel, woken: asyncio.Event) -> list[Item]:
        batch = list(self._events(channel)) if self._is_live else []
        if self._is_live:
            return self._after_any_wait(batch)
        letters = [] if self._has_caught_up else await self._thread.letters()
        reader = await self._thread.read()
        batch = self._after_any_wait(batch + await self._entries(channel, reader))
        is_live = self._is_live
        if is_live:
            batch += self._events(channel)
        if not self._has_caught_up:
            batch += [*self._narrator.letters(letters), items.CaughtUp()]
            self._has_caught_up = True
        if self._is_over:
            batch.append(self._ending(None))
        elif is_live or woken.is_set() or self._position not in (None, reader.position):
            if not self._is_live:  # The journal has changed since it was read, so read it again.
                woken.set()
        elif not channel.running:
            batch += await self._at_rest(channel, reader, woken)
        return batch

    def _events(self, channel: Channel) -> Iterator[Item]:
        is_latest = channel.runs == self._run
        events = channel.after(self._seen)
        if len(events) < channel.count - self._seen or channel.runs > self._run + 1:
            self._is_live, self._heard_until = False, sys.maxsize
            yield from self._narrator.lose_track()
            return
        for data in events if is_latest else events[: channel.run_start - self._seen]:
            yield from self._narrator.event(_decode(data))
        self._seen = channel.count
        if not (is_latest and channel.running):
            self._is_live, self._heard_until = False, None if is_latest else channel.run_from

    async def _entries(self, channel: Channel, reader: Reader) -> list[Item]:
        """Return the items for new journal entries, up to the start of any run that can be followed live."""
        if self._turn_id not in reader.turns:
            return []
        start = reader.turns[self._turn_id]
        position, end = start if self._position is None else self._position, reader.position
        if self._heard_until is None:
            self._heard_until = channel.run_from if channel.runs > self._run else end
        # The turn's start and its prompt have no events.
        live_from = max(channel.run_from, start + 2)
        if self._turn_id == reader.turn_id and position <= live_from <= end and self._can_hear(channel):
            self._is_live, self._run, self._seen, end = True, channel.runs, channel.run_start, live_from
        told: list[Item] = []
        for index, entry in enumerate((await reader.entries(position))[: end - position], position):
            self._is_over |= isinstance(entry, TurnStarted) and index > start
            if self._is_over:
                break
            new = list(self._narrator.entry(entry, heard=index < self._heard_until))
            if index >= self._quiet_until:
                told += new
        self._position = end
        return told

    def _can_hear(self, channel: Channel) -> bool:
        return (
            channel.running
            and self._thread.service.turns.local
            and channel.runs != self._run
            and channel.turn_id in (None, self._turn_id)
            and len(channel.after(channel.run_start)) == channel.count - channel.run_start
        )

    def _after_any_wait(self, batch: list[Item]) -> list[Item]:
        """Clear any waiting notice before sending other items."""
        if batch and self._waiting:
            batch, self._waiting = [items.Waiting(self._waiting.id, ()), *batch], None
        return batch

    async def _at_rest(self, channel: Channel, reader: Reader, woken: asyncio.Event) -> list[Item]:
        """Handle a turn that is not running here. It may have ended, wait, run elsewhere or have stalled."""
        thread, state = self._thread, reader.state
        error = shown_to(thread.caller, reader.view(running=False, error=channel.error)).error
        if self._turn_id not in reader.turns:  # It was refused, or a hook answered in its place.
            return [items.End("failed", channel.error) if channel.error else items.End("completed")]
        if state.ended:
            return [self._ending(error)]
        if await thread.has_stalled(reader):
            if self._carried_on_at == (progress := (len(state.questions), len(state.answers))):
                return [items.End("failed", error or "The turn could not be carried on.", "stopped")]
            try:
                await thread.carry_on()
                self._carried_on_at = progress
            except SessionBusyError:
                await asyncio.sleep(_PAUSE_SECONDS)
            woken.set()
            return []
        if reader.position != self._position:
            woken.set()
            return []
        return self._questions(reader) if state.pending else []

    def _questions(self, reader: Reader) -> list[Item]:
        pending = reader.state.pending
        mine = [question for question in pending if self._thread.may_answer(question)]
        told = list(self._narrator.offers(mine))
        others = [question for question in pending if question not in mine]
        if others and (self._waiting is None or self._waiting.calls != others):
            self._waiting = items.Waiting(f"{self._turn_id}-waiting", others)
            told.append(self._waiting)
        return told if self._hold and not mine else [*told, items.End("waiting")]

    def _ending(self, error: str | None) -> items.End:
        status = self._narrator.ended.status if self._narrator.ended else "completed"
        return items.End(status, error or "The agent could not finish its answer.")
