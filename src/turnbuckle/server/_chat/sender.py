"""Sends one of the user's messages and streams its answer, whatever state the thread's turn is in."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from turnbuckle.agent._talk import can_go_on, reply_beside
from turnbuckle.exceptions import GuardrailBlocked, SessionBusyError, TurnSuspended
from turnbuckle.host._aside import Aside
from turnbuckle.host._queue import Letter, addressed, check_sender
from turnbuckle.messages import Emit, ModelResponse, UserContent
from turnbuckle.result import AgentEventStream
from turnbuckle.server._chat import ids, items
from turnbuckle.server._chat.follower import Follower
from turnbuckle.server._chat.items import Batches, Item
from turnbuckle.server._chat.narrator import Narrator
from turnbuckle.server._reader import Reader
from turnbuckle.turn.context import DeliveryChannels
from turnbuckle.turn.envelope import Envelope, queued_id, refusal_key
from turnbuckle.turn.pending import PendingCall
from turnbuckle.turn.result import AgentRunResultEvent
from turnbuckle.turn.session import REPLY

if TYPE_CHECKING:
    from turnbuckle.server._chat.thread import Thread

_PAUSE_SECONDS = 0.1


class Sender:
    """Sends one message. If the thread already has it, its stored answer is streamed instead."""

    def __init__(
        self,
        thread: Thread,
        message_id: str,
        content: Sequence[UserContent],
        *,
        answered: Sequence[PendingCall] = (),
    ) -> None:
        self._thread, self._id = thread, message_id
        self._prompt = content[0] if len(content) == 1 and isinstance(content[0], str) else content
        self._is_answered = False
        self._answered_calls = {question.tool_call_id for question in answered}
        """The calls that the same request answers. Their results are streamed too."""

    async def enqueue(self, reader: Reader) -> None:
        thread, principal = self._thread, self._thread.caller.principal
        check_sender(reader.state, principal)
        message = addressed(self._prompt, Envelope(self._id))
        await thread.queue.enqueue(thread.session_id, message, principal=principal)

    async def send(self) -> Batches:
        return self._answer(await self._place())

    async def _answer(self, turn_id: str | None) -> Batches:
        while True:
            async with aclosing(self._in_turn(turn_id) if turn_id else self._in_passing()) as batches:
                async for batch in batches:
                    yield batch
            if self._is_answered:
                return
            await asyncio.sleep(_PAUSE_SECONDS)  # The turn stopped without reading the message, so try again.
            turn_id = await self._place()

    async def _place(self) -> str | None:
        """Start a turn with the message, or queue it for the running turn, and return that turn's id.

        None means that no turn will answer it, as when it arrives while a call waits.
        """
        thread, service = self._thread, self._thread.service
        while True:
            thread.check_may_stream()
            letter, reader = self._among(await thread.letters()), await thread.read()
            state = reader.state
            if reason := state.builtin_values.get(refusal_key(self._id)):
                raise GuardrailBlocked("input", reason)
            if thread.has_taken(reader, self._id):
                return thread.turn_of(reader, self._id)
            is_moving = thread.session_id in service.running or can_go_on(state)
            if (letter and letter.envelope.reply) or (state.pending and not is_moving):
                return None
            if state.turn and not state.ended:
                if letter is None:
                    await self.enqueue(reader)
                return reader.turn_id
            try:
                await thread.start(self._prompt, self._id)
            except SessionBusyError:  # Another turn is about to start, or has only just ended.
                await asyncio.sleep(_PAUSE_SECONDS)
            else:
                return self._id

    def _among(self, letters: Sequence[Letter]) -> Letter | None:
        return next((letter for letter in letters if letter.envelope.id == self._id), None)

    async def _in_turn(self, turn_id: str) -> Batches:
        """Yield the part of the turn that answers this message. Later messages have their own requests."""
        opening = items.Begin(items.answer_id(ids.shown_id(self._id)))
        async with aclosing(
            Follower(self._thread, turn_id, Narrator(self._thread.agent)).batches()
        ) as batches:
            async for batch in batches:
                mine: list[Item] = []
                for item in batch:
                    if self._is_answered and isinstance(item, items.Begin) and item.answers_user:
                        yield [*mine, items.End("completed")]
                        return
                    is_final = isinstance(item, items.End) and (turn_id == self._id or item.code == "stopped")
                    self._is_answered |= item == opening or is_final
                    is_awaited = isinstance(item, items.Result) and item.call_id in self._answered_calls
                    if self._is_answered or is_awaited:
                        mine.append(item)
                yield mine

    async def _in_passing(self) -> Batches:
        """Yield the stored reply that the message got while a call waited, or else make one."""
        thread, narrator = self._thread, Narrator(self._thread.agent)
        letters, reader = await thread.letters(), await thread.read()
        state, letter = reader.state, self._among(letters)
        known = (
            letter.exchange if letter else [each for each in state.messages if queued_id(each) == self._id]
        )
        if not (known or state.pending):
            return
        self._is_answered = True
        yield [narrator.begin(self._id)]
        if known:
            reply = known[-1]
            yield list(narrator.conclude(reply.text if isinstance(reply, ModelResponse) else None))
        else:
            async with aclosing(await self._reply(reader, letters)) as events:
                async for event in events:
                    is_last = isinstance(event, AgentRunResultEvent)
                    yield list(narrator.conclude(event.result.output) if is_last else narrator.event(event))
        offers = [items.Offer(question) for question in state.pending if thread.may_answer(question)]
        yield [*offers, items.End("waiting" if state.pending else "completed")]

    async def _reply(self, reader: Reader, letters: Sequence[Letter]) -> Any:
        thread, state = self._thread, reader.state
        if REPLY in state.calls:  # The runtime needs a person to paste each prompt into a model.
            raise TurnSuspended(thread.session_id, state.pending)
        check_sender(state, thread.caller.principal)
        aside = Aside.beside(thread.service.store, thread.session_id, state, letters)
        deps = await thread.deps(reader)

        def start(emit: Emit) -> Any:
            options = {"deps": deps, "delivery": DeliveryChannels(callbacks=[emit], enable_streaming=True)}
            return reply_beside(aside, thread.agent._snapshot(), self._prompt, options, self._id)

        return aiter(AgentEventStream[Any](start))
