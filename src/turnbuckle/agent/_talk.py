"""Sends a prompt to a session whose turn may be running or waiting."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Coroutine
from typing import Any, cast

from msgspec.structs import replace

from turnbuckle._text import new_id
from turnbuckle.agent._turn import open_session, prepare, resume_in, start_in, start_turn
from turnbuckle.capabilities.abstract import as_instructions
from turnbuckle.exceptions import AgentRunError, GuardrailBlocked, SessionBusyError, TurnSuspended, UserError
from turnbuckle.host._aside import INSTRUCTIONS, Aside
from turnbuckle.host._compiled import CompiledAgent
from turnbuckle.host._queue import addressed, check_sender, letters_in, queue_of
from turnbuckle.host._run import result_of, run_turn
from turnbuckle.host._session import Session, check_may_use
from turnbuckle.messages import ModelRequest, TextPart
from turnbuckle.runtime._builder import Prompt, Snapshot
from turnbuckle.runtime._options import RunOptions
from turnbuckle.turn.envelope import Envelope, refusal_key
from turnbuckle.turn.result import AgentRunResult
from turnbuckle.turn.session import REPLY, SessionState
from turnbuckle.usage import RunUsage

_CHOICES = {"if_busy": ("raise", "queue"), "if_waiting": ("raise", "reply")}
_LONGEST_PAUSE = 0.25


def send(
    agent: Snapshot, prompt: Prompt | None, options: RunOptions, *, is_async: bool = True
) -> Coroutine[Any, Any, AgentRunResult[Any]]:
    """Start a turn. If the session already has one in progress, follow `if_busy` and `if_waiting`."""
    if "if_busy" not in options and "if_waiting" not in options:
        return start_turn(agent, prompt, options, is_async=is_async)
    for name, choices in _CHOICES.items():
        if (given := options.get(name)) not in (None, *choices):
            raise UserError(f"{name}= is {' or '.join(map(repr, choices))}, not {given!r:.80}.")
    if options.get("if_busy") != "queue" and options.get("if_waiting") != "reply":
        return start_turn(agent, prompt, options, is_async=is_async)
    if prompt is None or options.get("session_id") is None or options.get("message_history") is not None:
        raise UserError("if_busy= and if_waiting= need a prompt and a session_id, and no message_history.")
    return Sending(agent, prompt, options, new_id("turn"), is_async=is_async).run()


class Sending:
    """Sends one message to a session, and waits for the result.

    The message is queued at most once. If it starts a turn, that turn takes the message's id.
    """

    def __init__(
        self, agent: Snapshot, prompt: Prompt, options: RunOptions, message_id: str, *, is_async: bool = True
    ) -> None:
        self._agent, self._prompt, self._id, self._is_async = agent, prompt, message_id, is_async
        self._session_id, self._principal = str(options.get("session_id")), options.get("principal")
        self._queues, self._replies = options.get("if_busy") == "queue", options.get("if_waiting") == "reply"
        self._options: Any = {key: value for key, value in options.items() if key not in _CHOICES}
        self._message = addressed(prompt, Envelope(message_id))
        self._queue = queue_of(agent.store)
        self._is_queued = False

    async def run(self) -> AgentRunResult[Any]:
        session = await self._hold()
        try:
            check_may_use(session, self._principal)
            if result := await self._take_a_turn(session):
                return result
            waiting = result_of(session, None, RunUsage(), session.state.runtime)
            letters = letters_in(await session.queued())
            aside = Aside.beside(session.store, session.id, session.state, letters)
        finally:
            await session.close()
        reply = await reply_beside(
            aside, self._agent, self._prompt, self._options, self._id, is_async=self._is_async
        )
        if reply.status == "suspended":  # The runtime needs a person to paste each prompt into a model.
            raise TurnSuspended(self._session_id, waiting.pending)
        return replace(waiting, reply=reply.output, usage=reply.usage)

    async def _hold(self) -> Session:
        """Open the session for writing. While another writer has it, queue the message for that writer."""
        pause = 0.005
        while True:
            try:
                return await open_session(self._agent, self._session_id)
            except SessionBusyError:
                if not self._queues:
                    raise
            # A new session has no queue until its first turn has stored its start.
            if not self._is_queued and (entries := await self._agent.store.entries(self._session_id)):
                await self._enqueue(SessionState(entries))
            await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))

    async def _enqueue(self, state: SessionState) -> None:
        check_sender(state, self._principal)
        await self._queue.enqueue(self._session_id, self._message, principal=self._principal)
        self._is_queued = True

    async def _take_a_turn(self, session: Session) -> AgentRunResult[Any] | None:
        """Get the message answered by a turn. Return None if the turn waits and a side reply is needed."""
        if await self._was_read(session):
            return await self._outcome(session)
        if self._replies and can_go_on(session.state):
            if not self._is_queued:
                await self._enqueue(session.state)
            result = await self._resume(session)
            if await self._was_read(session):
                return result
        try:
            await session.close_previous_turn()
        except TurnSuspended:
            if self._replies and REPLY not in session.state.calls:
                check_sender(session.state, self._principal)
                return None
            if not self._is_queued:
                raise
            return result_of(session, None, RunUsage(), session.state.runtime)
        return await start_in(
            session, self._agent, self._prompt, self._options, is_async=self._is_async, turn_id=self._id
        )

    async def _was_read(self, session: Session) -> bool:
        """Whether a turn has read the queued message. Raises `GuardrailBlocked` if it was refused."""
        if not self._is_queued:
            return False
        if reason := session.state.builtin_values.get(refusal_key(self._id)):
            raise GuardrailBlocked("input", reason)
        return all(letter.envelope.id != self._id for letter in letters_in(await session.queued()))

    async def _outcome(self, session: Session) -> AgentRunResult[Any]:
        """Return the result of the turn that read the message. If its process died, resume that turn."""
        state = session.state
        if state.ended and state.ended.status != "completed":
            fate = f"failed. {state.ended.reason}" if state.ended.status == "failed" else "was cancelled."
            raise AgentRunError(f"The turn that read the message {fate}")
        if state.status == "suspended":
            return result_of(session, None, RunUsage(), state.runtime)
        return await self._resume(session)

    async def _resume(self, session: Session) -> AgentRunResult[Any]:
        return await resume_in(session, self._agent, None, self._options, is_async=self._is_async)


def can_go_on(state: SessionState) -> bool:
    """Whether a waiting turn can be resumed: all of its questions are answered, or one has expired."""
    return state.waiting and (not state.pending or any(call.expired for call in state.pending))


async def reply_beside(
    aside: Aside, agent: Snapshot, prompt: Prompt, options: Any, message_id: str, *, is_async: bool = True
) -> AgentRunResult[Any]:
    """Reply with text and no tools, and queue the exchange for the waiting turn to read when it resumes."""
    config = agent.compiled.config
    # The reply is text, and the output validators expect another type.
    if config.output_type is not str or options.get("output_type"):
        agent = replace(agent, compiled=CompiledAgent(replace(config, validators=(), output_type=str)))
    # Remove the grants, so that not even a hook can offer one of the provider's native tools.
    agent = replace(agent, policy=dataclasses.replace(agent.policy, grants=(), mode="enforce"))
    instructions = (*as_instructions(options.get("instructions")), INSTRUCTIONS)
    options = {**options, "tools": [], "output_type": None, "instructions": instructions}
    options["principal"] = aside.requester
    context = prepare(aside, agent, prompt, options, is_async, message_id)
    if context.runtime_metadata.get("builtin_tools"):
        metadata = {**context.runtime_metadata, "builtin_tools": False}
        context = dataclasses.replace(context, runtime_metadata=metadata)
    result = await run_turn(context, aside)
    # If a hook replied without calling the model, nothing is stored, as in any other turn.
    if result.status == "completed" and (said := result.new_messages()) and result.response:
        reply = replace(result.response, parts=(TextPart(str(result.output)),))
        envelope = Envelope(message_id, reply=reply, labels=aside.state.labels)
        exchange = replace(cast("ModelRequest", said[0]), metadata=envelope.metadata)
        await queue_of(agent.store).enqueue(aside.id, exchange, principal=aside.requester)
    return result
