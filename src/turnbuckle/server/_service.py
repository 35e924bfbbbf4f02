"""The turns that a server has under way: admitting them, keeping count, and letting them finish."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from inspect import isawaitable
from typing import Any
from weakref import WeakValueDictionary

from starlette.requests import Request

from turnbuckle import sessions
from turnbuckle._text import did_you_mean
from turnbuckle.agent import Agent
from turnbuckle.exceptions import AgentRunError, SessionBusyError, TurnbuckleError, TurnSuspended, UserError
from turnbuckle.server._events import Channels
from turnbuckle.server._reading import Reader
from turnbuckle.server._replies import Refused, Session, describe, log
from turnbuckle.server._turns import Job, Turns, receipt_key
from turnbuckle.turn.journal import Store
from turnbuckle.turn.pending import Answer, ToolApproved

Work = Callable[[Job], Coroutine[Any, Any, None]]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one server takes on. A request past a limit is refused at once, never queued."""

    body_bytes: int = 2**20
    turns: int = 256
    streams: int = 2048
    buffer_bytes: int = 2**20
    """Live events kept for each session, for streams that lag or reconnect."""
    grace_seconds: float = 30
    """How long running turns get to finish at shutdown."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            if not (value := getattr(self, name)) >= 0:
                raise UserError(f"The limit on {name} must be 0 or more, not {value}.")


@dataclass(frozen=True)
class TurnRequest:
    """What a `deps` function is given. When an answer carries a turn on, the caller is the approver."""

    agent: str
    session_id: str
    caller: str
    """The name of the token."""
    request: Request


class Service:
    def __init__(
        self,
        agents: Mapping[str, Agent[Any, Any]],
        store: Store,
        turns: Turns,
        limits: Limits,
        deps: Callable[[TurnRequest], Any] | None,
    ) -> None:
        self.agents, self.store, self.turns = agents, store, turns
        self.channels = Channels(store, limits.buffer_bytes)
        self.running: dict[str, asyncio.Task[None]] = {}
        self._limits, self._deps = limits, deps
        self._arrivals: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._streams = 0
        self._stopping = False

    async def show(self, session_id: str) -> Session:
        channel, reader = self.channels.find(session_id), Reader(self.store, session_id)
        running, error = (channel.running, channel.error) if channel else (False, None)
        if not await reader.read() and not (channel and (running or channel.accepted)):
            raise Refused(404, "no_session", f"There is no session {session_id!r}.")
        if reader.state.status == "open" and not running and await sessions.pending(self.store, session_id):
            await reader.read()  # it had crashed, and now asks what became of a call
        return reader.view(running=running, error=error)

    async def agent_for(self, session_id: str, named: str | None = None, *, new: bool = False) -> str:
        """The agent that is named, else the session's, else the only one."""
        if not new or await self.store.entries(session_id):
            session = await self.show(session_id)
            if session.caller:
                raise Refused(409, "handoff", f"This is a handoff's session. Use {session.caller!r} instead.")
            if session.status != "empty" and session.agent not in self.agents:
                if session.status == "running":
                    raise _busy(session_id)
                raise Refused(409, "other_agent", f"This session's agent, {session.agent!r}, is not served.")
            named = named or session.agent
        if named is None and len(self.agents) > 1:
            raise Refused(422, "invalid_request", f"Name an agent: {', '.join(self.agents)}.")
        if named is not None and named not in self.agents:
            raise Refused(404, "no_agent", f"No agent is named {named!r}. {did_you_mean(named, self.agents)}")
        return named or next(iter(self.agents))

    async def launch(self, asked: TurnRequest, work: Work, *, wait: bool) -> Session:
        """Do `work` in a task that outlives the request. Return once it is accepted or, with `wait`, done."""
        # One at a time until each is on record, so that two people can answer a call each at once.
        async with self._arrivals.setdefault(asked.session_id, asyncio.Lock()):
            task = await self._take_on(asked, work)
        if wait:
            await asyncio.wait([task])
        return await self.show(asked.session_id)

    async def _take_on(self, asked: TurnRequest, work: Work) -> asyncio.Task[None]:
        session_id = asked.session_id
        self._admit(session_id)
        deps = self._deps(asked) if self._deps else None
        if isawaitable(deps):
            deps = await deps
            self._admit(session_id)

        held = ExitStack()
        channel = held.enter_context(self.channels.use(session_id))
        job = Job(self.agents[asked.agent], session_id, deps, channel.publish)

        def ended(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            failure = describe(error) if error and job.accepted.is_set() else None
            if error and not isinstance(error, TurnbuckleError):
                log.error("The turn in session %r raised an error.", session_id, exc_info=error)
            elif failure:
                log.warning("The turn in session %r failed: %r", session_id, failure)
            del self.running[session_id]
            channel.end(failure, accepted=job.accepted.is_set() or not error)
            held.close()

        channel.begin()
        task = self.running[session_id] = asyncio.create_task(work(job))
        task.add_done_callback(ended)
        accepted = asyncio.create_task(job.accepted.wait())
        try:
            await asyncio.wait([task, accepted], return_when=asyncio.FIRST_COMPLETED)
        finally:
            accepted.cancel()
        if not job.accepted.is_set():
            if task.cancelled():
                raise Refused(409, "cancelled", "The turn was cancelled as it began.")
            if error := task.exception():
                raise refusal(error)
        return task

    async def answer(self, job: Job, answers: Mapping[str, Answer]) -> None:
        """Goes on only once nothing is unanswered, or the running turn would lock out the next answer.

        An answer that was acted on long ago carries nothing on, since that is for the scope `run`.
        """
        for call in (await sessions.read(self.store, job.session_id)).pending:
            answer = answers.get(call.id) or answers.get(call.tool_call_id)
            if call.expired and isinstance(answer, ToolApproved):
                raise UserError(f"It is too late to approve {call.tool_name}. Deny it, and the turn goes on.")
        await sessions.answer(self.store, job.session_id, answers)
        state = await sessions.read(self.store, job.session_id)
        if state.status == "open" and any(call.live_questions for call in state.calls.values()):
            if self.turns.local:  # otherwise not until Temporal has heard, or nothing might wake the turn
                job.accepted.set()
            await self.turns.resume(job)

    async def cancel(self, session_id: str) -> Session:
        if session_id not in self.running:
            await self.agent_for(session_id)  # refuses what is not this server's to cancel
        await self.turns.cancel(session_id)
        if task := self.running.get(session_id):
            task.cancel()
            await asyncio.wait([task])
        if (session := await self.show(session_id)).status not in ("open", "suspended"):
            return session
        key = receipt_key(self.agents.get(session.agent or ""))
        await sessions.cancel(self.store, session_id, receipt_key=key)
        return await self.show(session_id)

    def _admit(self, session_id: str) -> None:
        self.check_open()
        if session_id in self.running:
            raise _busy(session_id)
        if len(self.running) >= self._limits.turns:
            raise Refused(
                429, "too_many_turns", f"{len(self.running)} turns are running, which is the limit."
            )

    @contextmanager
    def streaming(self) -> Iterator[None]:
        if self._streams >= self._limits.streams:
            raise Refused(429, "too_many_streams", f"{self._streams} streams are open, which is the limit.")
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    def check_open(self) -> None:
        if self._stopping:
            raise Refused(503, "shutting_down", "The server is shutting down.")

    async def shutdown(self) -> None:
        self._stopping = True
        try:
            if self.running and self.turns.local:
                log.info("Waiting up to %g s for running turns.", self._limits.grace_seconds)
                await asyncio.wait(self.running.values(), timeout=self._limits.grace_seconds)
        finally:
            for task in self.running.values():
                task.cancel()
            if self.running:
                await asyncio.wait(self.running.values())
            self.channels.close()


def refusal(error: BaseException) -> Refused:
    """The reply to an error that kept a request from being taken on."""
    match error:
        case SessionBusyError():
            return _busy(error.session_id)
        case TurnSuspended():
            step = "Answer its pending calls" if error.pending else "Resume it"
            return Refused(409, "suspended", f"The session's last turn still waits. {step}, or cancel it.")
        case TurnbuckleError() if not isinstance(error, UserError | AgentRunError):  # the store, or Temporal
            return Refused(503, "unavailable", describe(error))
    return Refused(422, "refused", describe(error))


def _busy(session_id: str) -> Refused:
    return Refused(409, "busy", f"A turn is running in session {session_id!r}. Try again when it stops.")
