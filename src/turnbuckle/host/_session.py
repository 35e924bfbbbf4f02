"""An agent's session: the gate's ledger, and the ending of turns so that the transcript stays valid."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import suppress
from typing import Any, cast

from turnbuckle._cancellation import finish
from turnbuckle.exceptions import SessionBusyError, TurnSuspended, UserError
from turnbuckle.gate._ledger import Ledger
from turnbuckle.gate._recovery import closing_entries, doubt_finished_calls, recover
from turnbuckle.gate._reviews import check_tenant
from turnbuckle.host._results import closing_result
from turnbuckle.messages import ModelRequest, ModelResponse, ToolCallPart, UserPromptPart
from turnbuckle.store._queue import QueuedMessage, QueueStore
from turnbuckle.turn import journal
from turnbuckle.turn.envelope import is_from_user
from turnbuckle.turn.people import Principal
from turnbuckle.turn.session import SessionState


class Session(Ledger):
    """A `Ledger` for an agent's session.

    When it ends a turn, every tool call in the transcript gets a result.
    """

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.unsent: list[ModelRequest] = []
        """Messages from `ctx.enqueue`, on any thread, that are not in the store's queue yet."""
        self._has_sent = False

    async def send_unsent(self) -> None:
        while self.unsent:
            await cast("QueueStore", self.store).enqueue(self.id, self.unsent.pop(0))
            self._has_sent = True

    async def queued(self, *, as_of_last_commit: bool = False) -> list[QueuedMessage]:
        """Return the queued messages.

        `as_of_last_commit` saves a read, but may miss a message that has just arrived.
        """
        await self.send_unsent()
        if as_of_last_commit and self._batching and self._batching.queue_was_empty and not self._has_sent:
            return []
        is_reachable = self._has_sent or (self.kept and not self.parent)
        if is_reachable and issubclass(type(self.store), QueueStore):  # `isinstance` is not cached.
            return await cast("QueueStore", self.store).queued(self.id)
        return []

    async def close_previous_turn(self) -> None:
        """Get ready for a new prompt, or raise `TurnSuspended` if the last turn still waits."""
        state = self.state
        if state.status in ("empty", "completed"):
            return
        await self.find_children()
        if state.ended is None:
            await recover(self)
            if state.waiting:
                raise TurnSuspended(self.id, state.pending)
            await self.end("failed", reason="Its process ended, and a new prompt took its place.")
        await doubt_finished_calls(self)
        self.children = {}

    async def withdraw_refused_prompt(self) -> None:
        """Remove a refused prompt from the transcript.

        Its sender does not expect the model to act on it later.
        """
        state = self.state
        if state.ended and state.ended.prompt_refused and len(state.messages) > state.turn_start:
            await self.commit(journal.PromptWithdrawn())

    async def end(
        self,
        status: journal.TurnStatus,
        output: Any = None,
        reason: str = "",
        *,
        prompt_refused: bool = False,
    ) -> None:
        """End the turn, giving each open call a result so that the history stays valid."""
        state = self.state
        entries = closing_entries(self, status) if state.calls or self.children else []
        if calls := open_calls(state):
            results = [closing_result(call, state.calls.get(call.tool_call_id)) for call in calls]
            entries.append(journal.MessageAdded(ModelRequest(results, run_id=state.messages[-1].run_id)))
        ending = self.commit(*entries, journal.TurnEnded(status, output, (), reason, prompt_refused))
        await (self.cancel_children(self.children, after=ending) if self.children else ending)

    async def cancel_children(self, children: Iterable[str], *, after: Awaitable[None] | None = None) -> None:
        """Await the write that abandons these delegations, and then cancel those that are unfinished.

        A cancellation is delayed until both are done, since nothing would finish the job later.
        """
        unfinished = [id for id in children if self.children[id].turn and not self.children[id].ended]

        async def both() -> None:
            if after:
                await after
            for id in unfinished:
                with suppress(SessionBusyError):  # it is still running, and will end itself
                    await self._cancel_child(id)

        await (finish(asyncio.create_task(both())) if unfinished else both())

    async def _cancel_child(self, id: str) -> None:
        """End a delegation that can no longer resume, so that it stops waiting and its calls get receipts."""
        child = await Session.open(self.store, id, receipt_key=self._key, parent=self)
        try:
            if not (child.state.ended or child.lacks_key):
                await child.end("cancelled")
        finally:
            await child.close()

    def prompts(self) -> Iterator[str]:
        """What the user has written. A delegate's prompt is a model's words, so it does not count."""
        for message in self.lineage[-1].state.messages:
            for part in message.parts:
                if type(part) is UserPromptPart and is_from_user(message):
                    yield from (item for item in part.items if isinstance(item, str))


def open_calls(state: SessionState) -> list[ToolCallPart]:
    """The calls of the latest response, if no message has brought their results yet."""
    last = state.messages[-1] if state.messages else None
    return last.tool_calls if isinstance(last, ModelResponse) else []


def check_may_use(session: Session, principal: Principal | None) -> None:
    """Refuse a session that is another tenant's, a delegate's, or a `Gate`'s with no agent."""
    check_tenant(session.state, principal)
    turn = session.state.turn
    # Run directly, a delegate would escape its caller's policy.
    if turn and turn.caller and not session.parent:
        raise UserError(
            f"Session {session.id!r} belongs to a handoff. Resume session {turn.caller!r} instead."
        )
    if turn and turn.standalone:
        raise UserError(
            f"Session {session.id!r} belongs to a Gate, and no agent can run in it. "
            "Answer its calls with sessions.answer, and then make them again."
        )
