"""One principal's conversation with one agent, and what a request may do to it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import aclosing, suppress
from typing import Any

from starlette.requests import Request

from turnbuckle.agent._talk import can_go_on
from turnbuckle.exceptions import SessionBusyError, UserError
from turnbuckle.gate._reviews import check_answerer
from turnbuckle.host._queue import Letter, letters_in, queue_of
from turnbuckle.runtime._builder import Prompt
from turnbuckle.server import _commands as commands
from turnbuckle.server._callers import Caller
from turnbuckle.server._chat import ids, items
from turnbuckle.server._chat.follower import Follower
from turnbuckle.server._chat.items import Batches, Item, Posted
from turnbuckle.server._chat.narrator import Narrator
from turnbuckle.server._chat.sender import Sender
from turnbuckle.server._reader import Reader
from turnbuckle.server._replies import Refused, no_session
from turnbuckle.server._service import Service
from turnbuckle.store import ListStore
from turnbuckle.turn.envelope import envelope_of, queued_id
from turnbuckle.turn.journal import Answered, Asked
from turnbuckle.turn.pending import Answer, PendingCall, ToolApproved, ToolDenied
from turnbuckle.turn.session import SessionState


class Thread:
    """A thread as one request sees it. It keeps no state of its own: the stored session has it all.

    A message is identified by its id, so sending it again has no further effect.
    """

    def __init__(
        self, service: Service, caller: Caller, request: Request, agent: str, thread_id: str
    ) -> None:
        self.service, self.caller, self._request = service, caller, request
        self._name, self.agent = agent, service.agents[agent]
        self.queue = queue_of(service.store)
        self.session_id = ids.session_id_for(caller.principal, agent, thread_id)

    async def read(self) -> Reader:
        reader = await self.service.read(self.caller, self.session_id, new=True)
        if reader.state.turn and not self.caller.principal.is_same_person(reader.state.owner):
            raise no_session(self.session_id)
        return reader

    async def letters(self) -> list[Letter]:
        return letters_in(await self.queue.queued(self.session_id))

    async def take(self, posted: Posted, *, rewinds: bool) -> Batches:
        """Store the request's message and answers, and return what its client is to be shown."""
        reader = await self.read()
        message_id = posted.message_id and await self._stored_id(reader, posted.message_id)
        is_new = bool(message_id) and not await self._knows(reader, str(message_id))
        if posted.is_edit and not is_new:
            raise Refused(409, "no_edits", "A message that was sent cannot be edited. Send a new one.")
        answers = _answers_meant(posted, reader.state)
        questions = [self._question(reader, question_id) for question_id in answers]
        if message_id and is_new:
            sender = Sender(self, message_id, posted.content, answered=questions)
            if answers:
                # Queue it first, so that the model reads it with the calls' results.
                await sender.enqueue(reader)
                await self._record(reader, answers)
            return await sender.send()
        if answers:
            is_late = not any(question in reader.state.pending for question in questions)
            position, opening = await self._shown_until(reader, answers), self._opening(reader, answers)
            await self._record(reader, answers)
            if not (rewinds and is_late):
                return self._after_answers(str(reader.turn_id), opening, position)
        elif message_id:
            is_latest = self.turn_of(reader, message_id) == reader.turn_id
            if is_latest and reader.state.status in ("failed", "cancelled"):
                with suppress(SessionBusyError):
                    await self.carry_on()  # The gate knows which of its calls have run, so none runs again.
            if not rewinds:
                return await Sender(self, message_id, posted.content).send()
        return self.reconnect(rewinds=rewinds)

    async def reconnect(self, *, rewinds: bool) -> Batches:
        """Yield the latest turn from its start, and keep following it through any wait for staff."""
        reader, narrator = await self.read(), Narrator(self.agent)
        turn_id = self.service.starting(self.session_id) or reader.turn_id
        if rewinds:
            yield [items.Rewind()]
        if turn_id is None:
            yield [items.CaughtUp(), items.End("completed")]
            return
        if rewinds:
            earlier = (await reader.entries(0))[: reader.turns.get(turn_id)]
            yield [item for entry in earlier for item in narrator.entry(entry)]
        async with aclosing(Follower(self, turn_id, narrator, hold=True).batches()) as batches:
            async for batch in batches:
                yield batch

    async def history(self) -> list[Item]:
        reader, narrator = await self.read(), Narrator(self.agent)
        told = [item for entry in await reader.entries(0) for item in narrator.entry(entry)]
        pending = reader.state.pending
        told += narrator.offers([question for question in pending if self.may_answer(question)])
        if others := [question for question in pending if not self.may_answer(question)]:
            told.append(items.Waiting(f"{reader.turn_id}-waiting", others))
        return [*told, *narrator.letters(await self.letters())]

    def may_answer(self, question: PendingCall) -> bool:
        """Whether the chat may offer this question. Repeats are not offered, since it cannot warn of them."""
        if "approve" not in self.caller.scopes or question.kind != "approval" or question.repeats:
            return False
        try:
            check_answerer(question, ToolApproved(principal=self.caller.principal))
        except UserError:
            return False
        return True

    async def has_stalled(self, reader: Reader) -> bool:
        """Whether the turn could continue but nobody is running it, as after a crash, answer or expiry."""
        state, store = reader.state, self.service.store
        if not (state.status == "open" or can_go_on(state)) or self.session_id in self.service.running:
            return False
        if not self.service.turns.local or "run" not in self.caller.scopes:  # Temporal resumes its own turns.
            return False
        position = reader.position
        if isinstance(store, ListStore) and await store.in_use([self.session_id]):
            return False
        await reader.read()  # Its writer may have finished a moment ago.
        return reader.position == position

    async def start(self, prompt: Prompt, turn_id: str) -> None:
        where: dict[str, Any] = {"agent": self._name, "session_id": self.session_id, "turn_id": turn_id}
        await commands.start(self.service, self.caller, self._request, prompt, **where)

    async def deps(self, reader: Reader) -> Any:
        return await self.service.deps_for(
            commands.turn_request(self.caller, self._request, reader, self._name)
        )

    def has_taken(self, reader: Reader, message_id: str) -> bool:
        """Whether the message is in the transcript, or is starting its turn."""
        return self._starts_turn(reader, message_id) or message_id in reader.state.messages.derive(queued_id)

    def turn_of(self, reader: Reader, message_id: str) -> str | None:
        """Return the turn that answers the message.

        None means that it was answered while a call waited, or was delivered ahead of a later prompt.
        """
        if self._starts_turn(reader, message_id):
            return message_id
        for message in reversed(reader.state.messages):
            if (envelope := envelope_of(message)) and envelope.id == message_id:
                return None if envelope.is_aside else message.run_id
        return None

    def _starts_turn(self, reader: Reader, message_id: str) -> bool:
        return message_id in reader.turns or message_id == self.service.starting(self.session_id)

    async def carry_on(self) -> None:
        await commands.resume(self.service, self.caller, self._request, self.session_id)

    def check_may_stream(self) -> None:
        if self.caller.expired:
            raise Refused(401, "unauthorized", "The sign-in has expired. Sign in again, and reconnect.")
        if self.service.channels.closed:
            raise Refused(503, "shutting_down", "The server is shutting down. Reconnect in a moment.")

    async def _after_answers(self, turn_id: str, opening: list[Item], position: int) -> Batches:
        yield opening
        follower = Follower(self, turn_id, Narrator(self.agent), quiet_until=position)
        async with aclosing(follower.batches()) as batches:
            async for batch in batches:
                yield batch

    async def _stored_id(self, reader: Reader, message_id: str) -> str:
        """Return a message's stored id. One that came by another route is already shown under that id."""
        is_stored = ids.shown_id(message_id) == message_id and await self._knows(reader, message_id)
        return message_id if is_stored else ids.stored_id(self.session_id, message_id)

    async def _knows(self, reader: Reader, message_id: str) -> bool:
        is_queued = any(letter.envelope.id == message_id for letter in await self.letters())
        await reader.read()  # It may just have moved from the queue to the journal.
        return is_queued or self.has_taken(reader, message_id)

    def _question(self, reader: Reader, question_id: str) -> PendingCall:
        question = reader.state.questions.get(question_id)
        if question is None:
            raise Refused(422, "refused", f"Nothing in this thread waits on {question_id!r:.80}.")
        if not self.may_answer(question):
            raise Refused(403, "not_allowed", f"{self.caller.name!r} may not answer this call here.")
        return question

    async def _record(self, reader: Reader, answers: Mapping[str, Answer]) -> None:
        if in_time := {id: answer for id, answer in answers.items() if not _has_lapsed(id, reader.state)}:
            await commands.answer(self.service, self.caller, self._request, self.session_id, in_time)

    async def _shown_until(self, reader: Reader, answers: Mapping[str, Answer]) -> int:
        """Return the journal position before which a client that gives these answers has everything."""
        start, position = reader.turns[str(reader.turn_id)], reader.position
        closed = set(answers) - set(reader.state.answers) - {question.id for question in reader.state.pending}
        for index, entry in enumerate(await reader.entries(start), start):
            if isinstance(entry, Answered) and entry.question_id in answers:
                position = min(position, index)
            elif isinstance(entry, Asked) and any(question.id in closed for question in entry.questions):
                position = min(position, index + 1)
        return position

    def _opening(self, reader: Reader, answers: Mapping[str, Answer]) -> list[Item]:
        """Return the items that the answers cause at once. A waiting notice is cleared, and may return."""
        state, narrator = reader.state, Narrator(self.agent)
        told: list[Item] = []
        if not all(self.may_answer(each) for call in state.calls.values() for each in call.live_questions):
            told.append(items.Waiting(f"{reader.turn_id}-waiting", ()))
        for id, answer in answers.items():
            told += narrator.answered(state.questions[id], ToolDenied() if _has_lapsed(id, state) else answer)
        return told


def _answers_meant(posted: Posted, state: SessionState) -> Mapping[str, Answer]:
    """Return the answers to act on, leaving out stale ones.

    The AI SDK posts an answer again with every request until it has the call's result. So an answer to a
    question that no longer waits counts only if the request has nothing else in it.
    """
    waiting = {question.id for question in state.pending}
    given = {**dict.fromkeys(posted.dismissed, ToolDenied()), **posted.answers}
    if (current := {id: answer for id, answer in given.items() if id in waiting}) or posted.message_id:
        return current
    return {id: answer for id, answer in posted.answers.items() if id in state.questions} or posted.answers


def _has_lapsed(question_id: str, state: SessionState) -> bool:
    """Whether the question expired or its turn ended, unanswered. The chat then shows how its call ended."""
    is_open = any(each.id == question_id and not each.expired for each in state.pending)
    return not is_open and question_id not in state.answers
