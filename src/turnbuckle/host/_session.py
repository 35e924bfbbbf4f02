"""Writing to a session: commits, receipts, and closing what a crash or a cancellation left open."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from turnbuckle._cancellation import finish
from turnbuckle._record import Record
from turnbuckle._text import new_id
from turnbuckle.exceptions import SessionBusyError, StoreError, TurnSuspended, UserError
from turnbuckle.host._family import attempted, read_children, unheard, unreported
from turnbuckle.host._recovery import doubts, open_calls
from turnbuckle.host._results import last_word
from turnbuckle.messages import ModelRequest
from turnbuckle.policy import seal
from turnbuckle.turn import journal
from turnbuckle.turn.journal import Entry, GrantUse, Intent, Journal, Store
from turnbuckle.turn.receipt import Receipt, ReceiptStatus
from turnbuckle.turn.session import REPLY, CallState, SessionState

MAX_SESSION_ID = 400


class Conclusion(Record, frozen=True):
    """How an attempt ended. The first to be committed becomes its outcome and its one receipt."""

    intent: Intent
    status: Literal["passed", "failed", "unknown"]
    reason: str = ""
    reported: bool = False


Writable: TypeAlias = Entry | Receipt | Conclusion


class Session:
    """The writer's side of one session."""

    def __init__(
        self,
        store: Store,
        id: str,
        writer: Journal,
        key: bytes | None,
        parent: Session | None,
        *,
        named: bool,
    ) -> None:
        self.store = store
        self.id = id
        self.state = writer.state
        self.named = named
        """Whether the caller gave it its id, and so may well come back to it."""
        self.kept = named or store.durable
        """Whether the session outlives this run."""
        self.parent = parent
        self.children: dict[str, SessionState] = {}
        """The sessions that this turn has handed off to, at any depth."""
        self._descendants: list[Session] = []
        for ancestor in parent.lineage if parent else ():
            ancestor.children[id] = self.state
            ancestor._descendants.append(self)
        self._journal = writer
        self._key = key
        self._lock = asyncio.Lock()
        self._failure: StoreError | None = None

    @classmethod
    async def open(
        cls, store: Store, id: str | None, *, receipt_key: bytes | None = None, parent: Session | None = None
    ) -> Session:
        """With no id the session is new, and is kept only if the store is durable or the turn suspends."""
        if id is not None:
            check_session_id(id)
        named, id = parent.named if parent else id is not None, id or new_id("session")
        writer = await store.open(id, parent_id=parent.id if parent else None)
        return cls(store, id, writer, receipt_key, parent, named=named)

    async def close(self) -> None:
        """A child stays for as long as the session at the top does."""
        await self._journal.close(discard=not (self.kept or self.parent or self.waiting))

    def detach(self) -> None:
        """Write no more, here or in a handoff, so that the next writer finds what a crash would leave."""
        for session in (self, *self._descendants):
            session._failure = SessionBusyError(session.id)

    @property
    def mid_call(self) -> bool:
        """Whether detaching now could leave a call in doubt, or lose its result."""
        return any(
            session._lock.locked()
            or any(
                call.intents and not (call.intents[-1].idempotent or call.result or call.live_questions)
                for call in session.state.calls.values()
            )
            for session in (self, *self._descendants)
        )

    @property
    def lineage(self) -> tuple[Session, ...]:
        """This session, then each that handed off on the way to it."""
        return (self, *self.parent.lineage) if self.parent else (self,)

    @property
    def in_doubt(self) -> Set[str]:
        """Digests of calls that may already have had their effect, whichever agent of the turn made them."""
        if self.parent:
            return self.parent.in_doubt
        own = self.state.in_doubt
        return own.union(*map(unreported, self.children.values())) if self.children else own

    async def find_children(self) -> None:
        """Learn what the latest turn's handoffs did before this writer came."""
        self.children = await read_children(self.store, self.id, self.state) | self.children

    async def commit(self, *entries: Writable, spend: Sequence[GrantUse] = ()) -> None:
        """Write the entries as one, with each receipt chained to the last.

        After one failure every commit fails, so a hook that swallows the error cannot carry on unrecorded.
        """
        async with self._lock:
            try:
                if self._failure:
                    raise self._failure
                sealed, late = self._sealed(entries)
                await self._journal.append(sealed, spend)
            except journal.GrantSpent:
                raise
            except StoreError as error:
                self._failure = error
                if isinstance(error, SessionBusyError):
                    await self.record_late(*entries)
                raise
            except Exception as error:
                self._failure = StoreError(f"Session {self.id!r} could not be written: {error}")
                raise self._failure from error
        if late:
            await self.record_late(*late)

    def _sealed(self, entries: Sequence[Writable]) -> tuple[list[Entry], list[Conclusion]]:
        """What to append, and the conclusions of attempts that already have one."""
        sealed: list[Entry] = []
        late: list[Conclusion] = []
        concluded: set[tuple[str, int]] = set()
        previous = self.state.last_receipt
        for entry in entries:
            if isinstance(entry, Conclusion):
                attempt = entry.intent.tool_call_id, entry.intent.attempt
                if attempt in concluded:
                    continue
                if not self.awaits(entry.intent):
                    late.append(entry)
                    continue
                concluded.add(attempt)
                sealed.append(journal.Outcome(*attempt, entry.status))
                entry = self._receipt_for(entry)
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
        """Note how attempts really ended after they were given up on. This needs no lease."""
        for entry in entries:
            if isinstance(entry, Conclusion) and entry.status != "unknown":
                call_id, attempt, name = (
                    entry.intent.tool_call_id,
                    entry.intent.attempt,
                    entry.intent.tool_name,
                )
                await self.store.record_late(
                    self.id, journal.LateOutcome(call_id, attempt, name, entry.status, now())
                )

    def receipt(self, tool_call_id: str, tool_name: str, status: ReceiptStatus, **facts: Any) -> Receipt:
        turn = self.state.turn
        assert turn is not None
        return Receipt(
            session_id=self.id,
            turn_id=turn.turn_id,
            agent=turn.agent,
            tool_call_id=tool_call_id,
            tool_name=tool_name,
            status=status,
            created_at=now(),
            **facts,
        )

    def _receipt_for(self, conclusion: Conclusion) -> Receipt:
        intent = conclusion.intent
        return self.receipt(
            intent.tool_call_id,
            intent.tool_name,
            conclusion.status,
            runtime=intent.runtime,
            effects=intent.effects,
            targets=intent.targets,
            args=intent.args,
            allowed_by=intent.allowed_by,
            reason=conclusion.reason,
            reported=conclusion.reported,
        )

    async def recover(self) -> None:
        """Record what a crash left in doubt. The writer calls this before it does anything else."""
        if not self.state.calls:
            return
        entries: list[Writable] = [
            *doubts(self.state, self.children),
            *given_up(self.state.calls.values(), "The process ended."),
        ]
        outer = {REPLY, *(call.tool_call_id for call in open_calls(self.state))}
        for call_id, call in self.state.calls.items():
            if call_id not in outer and call.live_questions:  # asked from inside a tool that is now gone
                entries.append(journal.Asked(call_id, ()))
        if entries:
            await self.commit(*entries)

    async def adopt_answers(self) -> None:
        """Take up the answers that were given to a child's session and not to this one."""
        given = {id: answer for child in self.children.values() for id, answer in child.answers.items()}
        if answered := [
            journal.Answered(q.id, given[q.id], now()) for q in self.state.pending if q.id in given
        ]:
            await self.commit(*answered)

    async def make_way(self) -> None:
        """Get ready for a new prompt, or raise `TurnSuspended` if the last turn still waits."""
        state = self.state
        if state.turn is None or state.ended is not None:
            return
        await self.find_children()
        await self.recover()
        if self.waiting:
            raise TurnSuspended(self.id, state.pending)
        # The caller never learned what the crashed turn did, and is likely to be asking for it again.
        await self.end("failed", in_doubt=tuple(attempted(state, self.children)))
        self.children = {}

    @property
    def waiting(self) -> bool:
        """Whether a call has a question open, or an answer that has not been acted on."""
        calls = self.state.calls
        return bool(calls) and any(call.live_questions for call in calls.values())

    async def end(
        self, status: journal.TurnStatus, output: Any = None, in_doubt: tuple[str, ...] = ()
    ) -> None:
        """End the turn, giving each open call a result so that the history stays valid."""
        state = self.state
        entries: list[Writable] = (
            [*given_up(state.calls.values(), f"The turn was {status}.")] if state.calls else []
        )
        for call in state.calls.values():
            if call.sent_out:
                entries.append(Conclusion(call.sent_out, "unknown", "Its result never came."))
        if calls := open_calls(state):
            results = [last_word(call, state.calls.get(call.tool_call_id)) for call in calls]
            entries.append(journal.MessageAdded(ModelRequest(results, run_id=state.messages[-1].run_id)))
            in_doubt += tuple(
                digest for result in results for digest in unheard(state, self.children, result)
            )
        for child in self.children.values():
            in_doubt += tuple(unreported(child))
        await self.give_up(self.children, *entries, journal.TurnEnded(status, output, in_doubt))

    async def give_up(self, children: Iterable[str], *entries: Writable) -> None:
        """Commit entries that leave these handoffs with no caller, and end those that are unfinished.

        A cancellation is held back until both are done, since nobody would come back for the rest.
        """
        unfinished = [id for id in children if self.children[id].turn and not self.children[id].ended]

        async def both() -> None:
            if entries:
                await self.commit(*entries)
            for id in unfinished:
                with suppress(SessionBusyError):  # it is still running, and will end itself
                    await self._end_child(id)

        await (finish(asyncio.create_task(both())) if unfinished else both())

    async def _end_child(self, id: str) -> None:
        """Nothing can carry this handoff on now, so it must not go on waiting or keep a call unreceipted."""
        child = await Session.open(self.store, id, receipt_key=self._key, parent=self)
        try:
            last = child.state.last_receipt
            has_its_key = self._key is not None or last is None or not last.keyed
            if has_its_key and not child.state.ended:
                await child.end("cancelled")
        finally:
            await child.close()


def check_session_id(id: object) -> None:
    if not (isinstance(id, str) and 0 < len(id) <= MAX_SESSION_ID and id.isprintable()):
        raise UserError(f"A session id is 1 to {MAX_SESSION_ID} printable characters, not {id!r:.80}.")


def now() -> datetime:
    return datetime.now(UTC)


def given_up(calls: Iterable[CallState], reason: str) -> list[Conclusion]:
    """Concludes as unknown each attempt of these calls that has no outcome."""
    return [Conclusion(intent, "unknown", reason) for call in calls for intent in call.unfinished]
