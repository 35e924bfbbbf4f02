"""Caches sessions' state between requests, so that each request reads only new entries."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from collections.abc import Iterable
from copy import copy
from typing import NamedTuple

from turnbuckle.exceptions import StoreError
from turnbuckle.host._usage import read_side_request, request_of
from turnbuckle.messages import ModelRequest, ModelResponse
from turnbuckle.server import _replies as replies
from turnbuckle.server._callers import Caller
from turnbuckle.server._sequels import Sequels
from turnbuckle.store._batches import in_batches
from turnbuckle.store._outline import title_of
from turnbuckle.turn.journal import (
    SIDE_REQUEST,
    Answered,
    Entry,
    MessageAdded,
    Receipted,
    Store,
    TurnResumed,
    TurnStarted,
    ValueSet,
)
from turnbuckle.turn.session import SessionState
from turnbuckle.usage import RequestUsage, request_cost

_MAX_READERS = 1024
_MAX_ENTRIES = 200_000
_EARLIER_TURNS = 16


class _Fetched(NamedTuple):
    """Entries that were read for a reader while it stood at `place`."""

    place: tuple[int, int]
    entries: list[Entry]


class Reader:
    """One session's state, folded from its journal.

    Any process may delete or erase the session. So each read checks that the entries read before are still
    there, and starts again if they are not.
    """

    def __init__(self, store: Store, session_id: str) -> None:
        self.session_id = session_id
        self._store = store
        self._lock = asyncio.Lock()
        self._start_over()

    def _start_over(self) -> None:
        self.state = SessionState()
        self.position = 0
        self.first_turn: str | None = None
        self.answered: dict[str, Answered] = {}
        """Each question's answer, by the question's id."""
        self.sequels = Sequels()
        self.turns: dict[str, int] = {}
        """Where each turn starts in the journal, by its id."""
        self.title: str | None = None
        self.agents: set[str] = set()
        """The names of all the agents that have run in the session."""
        self._latest: list[Entry] = []
        """The entries from the latest turn's start."""
        self._anchor = 0
        """The position of the last entry that has a time or a hash, which identifies this journal."""
        self._earlier: deque[replies.Session] = deque(maxlen=_EARLIER_TURNS)
        self._usage, self._unpriced = replies.Usage(), 0

    @property
    def turn_id(self) -> str | None:
        return self.state.turn.turn_id if self.state.turn else None

    @property
    def standalone(self) -> bool:
        return bool(self.state.turn and self.state.turn.standalone)

    @property
    def is_delegation(self) -> bool:
        return bool(self.state.turn and self.state.turn.caller)

    @property
    def erased(self) -> bool:
        return bool(self.state.last_receipt and self.state.last_receipt.erases)

    @property
    def place(self) -> tuple[int, int]:
        """Where the next read starts, and where the last one ended."""
        return self._anchor, self.position

    async def read(self, fetched: _Fetched | None = None) -> None:
        async with self._lock:
            known = self._latest[self._anchor - self.position :]
            if fetched and fetched.place == self.place:
                entries = fetched.entries
            else:
                entries = await self._store.entries(self.session_id, start=self._anchor)
            if entries[: len(known)] == known:
                entries = entries[len(known) :]
            else:
                entries = await self._store.entries(self.session_id)
                self._start_over()
            for entry in entries:
                self._apply(entry)

    async def entries(self, start: int) -> list[Entry]:
        """Return the entries from `start` up to the reader's position when this was called."""
        wanted = self.position - start
        if wanted <= len(self._latest):
            return self._latest[-wanted:] if wanted > 0 else []
        return (await self._store.entries(self.session_id, start=start))[:wanted]

    def _apply(self, entry: Entry) -> None:
        match entry:
            case TurnStarted():
                if self.state.turn:
                    self._earlier.append(self.view(running=False, error=None))
                self.first_turn = self.first_turn or entry.turn_id
                self.turns[entry.turn_id], self._latest = self.position, []
            # Responses that come before the first turn were copied in as history, and cost nothing here.
            case MessageAdded(message=ModelResponse() as response) if self.state.turn:
                self._count(*request_of(response))
            case MessageAdded(message=ModelRequest() as request) if self.title is None:
                self.title = title_of(request)
            case Answered():
                self.answered[entry.question_id] = entry
            case ValueSet() if entry.key.startswith(SIDE_REQUEST) and entry.owner != "user":
                self._count(*read_side_request(entry.value))
        if isinstance(entry, TurnStarted | MessageAdded | Receipted):
            self._anchor = self.position
        self.state.apply(entry)
        if isinstance(entry, TurnStarted | TurnResumed):
            self.agents.add(self.state.agent or "")
        self.sequels.apply(entry)
        self._latest.append(entry)
        self.position += 1

    def _count(self, used: RequestUsage, provider: str | None, model: str | None) -> None:
        usage = self._usage
        usage.requests += 1
        usage.input_tokens += used.input_tokens
        usage.output_tokens += used.output_tokens
        if (cost := request_cost(provider, model, used)) is None:
            self._unpriced += 1
        else:
            usage.cost = cost + (usage.cost or 0)

    def view(self, *, running: bool, error: str | None) -> replies.Session:
        state, turn = self.state, self.state.turn
        if running or state.status not in ("failed", "open", "empty"):
            error = None
        return replies.Session(
            session_id=self.session_id,
            status="running" if running else state.status,
            agent=turn.agent if turn else None,
            runtime=state.runtime or None,
            caller=turn.caller if turn else None,
            output=state.ended.output if state.ended and not running else None,
            truncated=state.truncated and not running,
            error=error,
            reason=state.ended.reason if state.ended and not running else "",
            pending=[] if running else list(state.pending),
            usage=copy(self._usage),
            unpriced_requests=self._unpriced,
            turn_id=self.turn_id,
            title=self.title,
            owner=state.owner,
            standalone=self.standalone,
            erased=self.erased,
            doubts=[doubt for doubt in state.doubts.values() if doubt.kind == "in_doubt"],
        )

    async def earlier_view(self, turn_id: str) -> replies.Session | None:
        """The session as it stood before the turn after this one, if one has started."""
        if turn_id not in self.turns or turn_id == self.turn_id:
            return None
        for view in self._earlier:
            if view.turn_id == turn_id:
                return copy(view)
        end = min(start for start in self.turns.values() if start > self.turns[turn_id])
        then = Reader(self._store, self.session_id)
        for entry in (await self._store.entries(self.session_id))[:end]:
            then._apply(entry)
        return then.view(running=False, error=None)


def shown_to(caller: Caller, view: replies.Session) -> replies.Session:
    """Remove what an end user must not see from a view of a session.

    A stored reason may quote any exception, and a delegate's output has not passed its caller's hooks.
    """
    if caller.sees == "own":
        view.reason, view.output = "", None if view.caller else view.output
    view.error = view.error or view.reason or None
    return view


class Readers:
    """A cache of the readers of the most recently used sessions."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: OrderedDict[str, tuple[Reader, int]] = OrderedDict()
        self._entries = 0

    async def read(self, session_id: str) -> Reader:
        return await self._catch_up(self._reader_of(session_id))

    async def read_many(self, session_ids: Iterable[str]) -> dict[str, Reader | StoreError]:
        """One read of the store brings what is new in all of them. A damaged session gives its error."""
        readers = {id: self._reader_of(id) for id in session_ids}
        places = {id: reader.place for id, reader in readers.items()}
        journals = await in_batches(self._store).read_journals(
            {id: start for id, (start, _) in places.items()}
        )
        found: dict[str, Reader | StoreError] = {}
        for id, entries in journals.items():
            if isinstance(entries, StoreError):
                found[id] = entries
                continue
            try:
                found[id] = await self._catch_up(readers[id], _Fetched(places[id], entries))
            except StoreError as error:  # The reader had to read again by itself.
                found[id] = error
        return found

    def _reader_of(self, session_id: str) -> Reader:
        kept = self._kept.get(session_id)
        return kept[0] if kept else Reader(self._store, session_id)

    async def _catch_up(self, reader: Reader, fetched: _Fetched | None = None) -> Reader:
        await reader.read(fetched)
        self.forget(reader.session_id)
        if reader.position:
            self._kept[reader.session_id] = reader, reader.position
            self._entries += reader.position
        while len(self._kept) > 1 and (len(self._kept) > _MAX_READERS or self._entries > _MAX_ENTRIES):
            self.forget(next(iter(self._kept)))
        return reader

    def forget(self, session_id: str) -> None:
        if kept := self._kept.pop(session_id, None):
            self._entries -= kept[1]

    def clear(self) -> None:
        self._kept.clear()
        self._entries = 0
