"""The one writer of a session: it commits entries, and turns attempts' results into chained receipts."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Self, TypeAlias, cast

from turnbuckle._text import new_id
from turnbuckle.exceptions import SessionBusyError, StoreError, UserError
from turnbuckle.gate._delegation import read_children, shared_doubts
from turnbuckle.gate._receipts import AttemptResult, ReceiptWriter
from turnbuckle.policy import seal
from turnbuckle.turn import journal
from turnbuckle.turn.journal import BatchingJournal, Entry, Intent, Journal, Store, TurnStarted
from turnbuckle.turn.pending import EarlierAttempt
from turnbuckle.turn.receipt import Receipt
from turnbuckle.turn.session import SessionState
from turnbuckle.turn.shared import Change, Conflict

if TYPE_CHECKING:
    from turnbuckle.store._queue import Dequeue

MAX_SESSION_ID = 400
MAX_HOLD = 0.005
"""The longest that entries wait to share the next commit, in seconds, before they are committed alone."""

Writable: TypeAlias = Entry | Receipt | AttemptResult


class Ledger:
    """A session that this process holds.

    Commits never overlap, and `state` shows what is committed, followed by any entries that wait to share the
    next commit. So nothing is stored without all that came before it. After one commit has failed, every
    later one fails too, so a hook that swallows the error cannot continue unrecorded.
    """

    def __init__(
        self, store: Store, id: str, writer: Journal, key: bytes | None, parent: Self | None, *, named: bool
    ) -> None:
        self.store = store
        self.id = id
        self.state = writer.state
        self.named = named
        """Whether the caller chose the session's id, and so is likely to use the session again."""
        self.kept = named or store.durable
        """Whether the session outlives this run."""
        self.parent: Self | None = parent
        self.children: dict[str, SessionState] = {}
        """The sessions that this turn has delegated to, at any depth."""
        self._descendants: list[Ledger] = []
        for ancestor in parent.lineage if parent else ():
            ancestor.children[id] = self.state
            ancestor._descendants.append(self)
        self._journal = writer
        self._batching = cast("BatchingJournal", writer) if hasattr(writer, "hold") else None
        self._held: list[Writable] = []
        self._timer: asyncio.TimerHandle | None = None
        self._flushing: asyncio.Task[None] | None = None
        self._key = key
        self._lock = asyncio.Lock()
        self._failure: StoreError | None = None
        self._opening: TurnStarted | None = None

    @classmethod
    async def open(
        cls, store: Store, id: str | None, *, receipt_key: bytes | None = None, parent: Self | None = None
    ) -> Self:
        """Open a session for writing.

        With no id it is new, and is kept only if the store is durable or the turn suspends.
        """
        if id is not None:
            check_session_id(id)
        named, id = parent.named if parent else id is not None, id or _new_session_id(store)
        writer = await store.open(id, parent_id=parent.id if parent else None)
        return cls(store, id, writer, receipt_key, parent, named=named)

    async def close(self) -> None:
        """Release the session. A child session is kept for as long as its top-level session is."""
        try:
            if self._held:
                await self._flush_quietly()
        finally:
            await self._journal.close(discard=not (self.kept or self.parent or self.state.waiting))

    def detach(self) -> None:
        """Stop writing to this session and its children. The next writer finds them as after a crash."""
        for ledger in (self, *self._descendants):
            ledger._failure = SessionBusyError(ledger.id)

    @property
    def mid_call(self) -> bool:
        """Whether detaching now could leave a call in doubt, or lose its result."""
        return any(
            ledger._lock.locked()
            or ledger._held
            or any(
                call.phase in ("running", "ran") and call.intents and not call.intents[-1].idempotent
                for call in ledger.state.calls.values()
            )
            for ledger in (self, *self._descendants)
        )

    @property
    def lineage(self) -> tuple[Self, ...]:
        """This session, then its ancestors, nearest first."""
        return (self, *self.parent.lineage) if self.parent else (self,)

    @property
    def doubts(self) -> Collection[EarlierAttempt]:
        """The attempts that need approval to be repeated, whichever agent of the turn made them."""
        if self.parent:
            return self.parent.doubts
        return (shared_doubts(self.state, self.children) if self.children else self.state.doubts).values()

    @property
    def labels(self) -> tuple[str, ...]:
        """The sources of untrusted text that any agent of the turn has read, since agents share text."""
        if self.parent:
            return self.parent.labels
        if not self.children:
            return self.state.labels
        states = (self.state, *self.children.values())
        return tuple(dict.fromkeys(label for state in states for label in state.labels))

    async def find_children(self) -> None:
        """Load the sessions that the latest turn delegated to before this writer opened the session."""
        self.children = await read_children(self.store, self.id, self.state) | self.children

    def begin(self, turn: TurnStarted) -> None:
        """Record a turn's start with the next commit, so that a turn that commits nothing leaves no trace."""
        self._opening = turn

    @property
    def turn(self) -> TurnStarted:
        turn = self._opening or self.state.turn
        assert turn is not None
        return turn

    @property
    def receipts(self) -> ReceiptWriter:
        runner = self._opening or self.state
        return ReceiptWriter(self.id, self.turn.turn_id, runner.agent, runner.runtime)

    @property
    def has_key(self) -> bool:
        return self._key is not None

    @property
    def lacks_key(self) -> bool:
        """Whether a receipt from this writer would break a chain that is sealed with a key."""
        last = self.state.last_receipt
        return self._key is None and last is not None and last.keyed

    async def commit(
        self, *entries: Writable, spend: Sequence[Change | Dequeue] = (), with_next: bool = False
    ) -> None:
        """Commit the entries and changes atomically. Raises `Conflict` if another writer got there first.

        `with_next` delays the entries until the next commit. Use it only if nothing acts on them before then,
        since a crash may lose them.
        """
        async with self._lock:
            try:
                if self._failure:
                    raise self._failure
                sealed, late = self._sealed(entries)
                if with_next and self._batching and not spend:
                    self._batching.hold(sealed)
                    self._held += entries
                elif sealed or spend or self._held:
                    if self._timer:
                        self._timer.cancel()
                        self._timer = None
                    await self._journal.append(sealed, spend)
                    self._held = []
                self._opening = None
            except Conflict:
                raise
            except StoreError as error:
                self._failure = error
                if isinstance(error, SessionBusyError):
                    held, self._held = self._held, []
                    await self.record_late(*held, *entries)
                raise
            except Exception as error:
                self._failure = StoreError(f"Session {self.id!r} could not be written: {error}")
                raise self._failure from error
            finally:
                # A running timer is left alone, or each new entry would make the first wait longer.
                if self._held and not (self._failure or self._timer):
                    self._timer = asyncio.get_running_loop().call_later(MAX_HOLD, self._flush_in_background)
        if late:
            await self.record_late(*late)

    async def flush(self) -> None:
        """Write the entries that wait for the next commit."""
        if self._held:
            await self.commit()

    def _flush_in_background(self) -> None:
        self._flushing = asyncio.create_task(self._flush_quietly())

    async def _flush_quietly(self) -> None:
        # The next commit raises the error. If there is none, the turn looks crashed.
        with suppress(StoreError):
            await self.flush()

    def _sealed(self, entries: Sequence[Writable]) -> tuple[list[Entry], list[AttemptResult]]:
        """Return the entries to append, with sealed receipts, and the results of attempts that have one."""
        sealed: list[Entry] = [self._opening] if self._opening else []
        late: list[AttemptResult] = []
        concluded: set[tuple[str, int]] = set()
        previous = self.state.last_receipt
        for entry in entries:
            if isinstance(entry, AttemptResult):
                attempt = entry.intent.tool_call_id, entry.intent.attempt
                if attempt in concluded:
                    continue
                if not self.awaits(entry.intent):
                    late.append(entry)
                    continue
                concluded.add(attempt)
                in_doubt = entry.in_doubt and entry.status == "failed"
                sealed.append(journal.Outcome(*attempt, entry.status, in_doubt, entry.error_result))
                entry = self.receipts.for_attempt(entry)
            if isinstance(entry, Receipt):
                previous = seal(entry, previous, self._key)
                entry = journal.Receipted(previous)
            sealed.append(entry)
        return sealed, late

    def awaits(self, intent: Intent) -> bool:
        """Whether the attempt has yet to get its receipt."""
        call = self.state.calls.get(intent.tool_call_id)
        return call is not None and (intent.attempt not in call.outcomes or intent is call.sent_out)

    async def record_late(self, *entries: Writable) -> None:
        """Record the real outcomes of attempts that were given up on. This needs no lease."""
        for entry in entries:
            if isinstance(entry, AttemptResult) and entry.status != "unknown":
                await self.store.record_late(self.id, late_outcome(entry.intent, entry.status == "passed"))


def _new_session_id(store: Store) -> str:
    """A SQL store makes the id up itself, and so knows that there is nothing to read when it is opened."""
    return str(store._new_session_id()) if hasattr(store, "_new_session_id") else new_id("session")


def late_outcome(intent: Intent, passed: bool) -> journal.LateOutcome:
    call_id, attempt, name = intent.tool_call_id, intent.attempt, intent.tool_name
    return journal.LateOutcome(call_id, attempt, name, "passed" if passed else "failed", now())


def check_session_id(id: object) -> None:
    if not (isinstance(id, str) and 0 < len(id) <= MAX_SESSION_ID and id.isprintable()):
        raise UserError(f"A session id is 1 to {MAX_SESSION_ID} printable characters, not {id!r:.80}.")


def now() -> datetime:
    return datetime.now(UTC)
