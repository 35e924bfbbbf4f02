"""Tracks a server's running turns: admits them, enforces limits, and lets them finish at shutdown."""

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
from turnbuckle._cancellation import SHUT_DOWN
from turnbuckle._text import did_you_mean
from turnbuckle.agent import Agent
from turnbuckle.exceptions import AgentRunError, SessionBusyError, TurnbuckleError, TurnSuspended, UserError
from turnbuckle.notify._crashes import CrashFinder
from turnbuckle.policy import Policy
from turnbuckle.server._callers import Caller
from turnbuckle.server._events import Channels
from turnbuckle.server._reader import Reader, Readers, shown_to
from turnbuckle.server._replies import Refused, Session, describe, log, no_session
from turnbuckle.server._screening import screens_output
from turnbuckle.server._turns import Job, Turns
from turnbuckle.store import Filter, ListStore
from turnbuckle.turn.journal import Store, TurnStarted
from turnbuckle.turn.people import Principal

Work = Callable[[Job], Coroutine[Any, Any, None]]

_LOOK_AGAIN_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class Limits:
    """One server's capacity. A request past a limit is refused at once, never queued."""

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
    """The argument of a `deps` function. When an answer resumes a turn, the caller is the approver."""

    agent: str
    session_id: str
    caller: str
    """The id of `principal`, which for a token is its name."""
    request: Request
    principal: Principal | None = None
    owner: Principal | None = None
    """Whose session it is. Use this, not the caller, to choose whose data the tools reach."""


class Service:
    """The state that all of a server's routes share.

    A session has at most one task in `running`. A request that may add one holds the session's `arrival`
    lock.
    """

    def __init__(
        self,
        agents: Mapping[str, Agent[Any, Any]],
        store: Store,
        turns: Turns,
        limits: Limits,
        deps: Callable[[TurnRequest], Any] | None,
        gate_policy: Policy | None = None,
    ) -> None:
        self.agents, self.store, self.turns = agents, store, turns
        self.gate_policy = gate_policy
        """The policy for calls that run elsewhere, if this server is their gate."""
        self.readers = Readers(store)
        self.channels = Channels(store, self.read, self.is_screened, limits.buffer_bytes)
        self.running: dict[str, asyncio.Task[None]] = {}
        self.crashes = CrashFinder(store, self._notice_crash_of) if isinstance(store, ListStore) else None
        self.limits, self._deps = limits, deps
        self._arrivals: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._streams = 0
        self._stopping = False

    async def read(self, caller: Caller, session_id: str, *, new: bool = False) -> Reader:
        """Read a session, or raise a 404 if the caller may not see it. `new` allows an unused id."""
        reader, channel = await self.readers.read(session_id), self.channels.find(session_id)
        if channel and not channel.running and (reader.erased or not channel.is_about(reader)):
            channel.clear()
        if reader.position:
            visible = caller.may_see(reader.state.owner)
        elif channel and (channel.running or channel.accepted):  # Its first turn is not stored yet.
            visible = caller.may_see(channel.owner) or (new and not channel.running)
        else:
            visible = new
        if not visible:
            raise no_session(session_id)
        return reader

    def is_screened(self, reader: Reader) -> bool:
        """Whether hooks may have hidden the model's words. An agent that is not served may have any hook."""
        return any(name not in self.agents or screens_output(self.agents[name]) for name in reader.agents)

    async def show(
        self, caller: Caller, session_id: str, *, turn_id: str | None = None, wait: bool = False
    ) -> Session:
        """Return the session now, or as `turn_id` left it. `wait` waits for that turn to end or suspend."""
        while True:
            # Read this before the journal, so that a turn is never reported as over too early.
            task = self.running.get(session_id)
            reader = await self.read(caller, session_id)
            if view := turn_id and await reader.earlier_view(turn_id):
                return shown_to(caller, view)
            if turn_id and turn_id == reader.turn_id and self.starting(session_id) not in (None, turn_id):
                return shown_to(caller, reader.view(running=False, error=None))
            if wait and task:
                await asyncio.wait([task])
            elif wait and await self._runs_elsewhere(reader):
                await asyncio.sleep(_LOOK_AGAIN_SECONDS)
            elif task or not await self.notice_crash(reader):
                channel = self.channels.find(session_id)
                error = channel.error if channel else None
                return shown_to(caller, reader.view(running=task is not None, error=error))

    async def _runs_elsewhere(self, reader: Reader) -> bool:
        if self._stopping or reader.standalone or reader.state.status != "open":
            return False
        position = reader.position
        if isinstance(self.store, ListStore) and await self.store.in_use([reader.session_id]):
            return True
        await reader.read()  # Its writer may have finished a moment ago.
        return reader.position != position

    async def notice_crash(self, reader: Reader) -> bool:
        """Ask about the calls that a dead process left running, and return whether that wrote anything.

        This is the only write that a read can cause. It is never tried while the session has a live writer.
        """
        session_id, position = reader.session_id, reader.position
        if not any(call.phase == "running" for call in reader.state.calls.values()):
            return False
        if isinstance(self.store, ListStore):
            listed = await self.store.list_sessions(Filter(session_id=session_id, attention="crashed"))
            if not listed.items:
                return False
        async with self.arrival(session_id):
            if session_id in self.running or not await sessions.pending(self.store, session_id):
                return False
        await reader.read()
        return reader.position != position

    async def _notice_crash_of(self, session_id: str) -> None:
        await self.notice_crash(await self.readers.read(session_id))

    def agent_for(self, reader: Reader, named: str | None = None) -> str:
        """The agent that is named, else the session's, else the only one."""
        if reader.erased:
            raise Refused(409, "erased", "This session was erased, and cannot go on. Start another.")
        if turn := reader.state.turn:
            if turn.caller:
                raise Refused(409, "handoff", f"This is a delegation's session. Use {turn.caller!r} instead.")
            if turn.standalone or turn.agent not in self.agents:
                raise Refused(409, "other_agent", f"This session's agent, {turn.agent!r}, is not served.")
            named = named or turn.agent
        elif reader.session_id in self.running:
            raise SessionBusyError(reader.session_id)
        if not self.agents:
            raise Refused(404, "no_agent", "This server is only a gate, and serves no agent.")
        if named is None and len(self.agents) > 1:
            raise Refused(422, "invalid_request", f"Name an agent: {', '.join(self.agents)}.")
        if named is not None and named not in self.agents:
            raise Refused(404, "no_agent", f"No agent is named {named!r}. {did_you_mean(named, self.agents)}")
        return named or next(iter(self.agents))

    @property
    def policies(self) -> dict[str, Policy]:
        own = {name: agent.policy or Policy() for name, agent in self.agents.items()}
        return own | {"(the gate)": self.gate_policy} if self.gate_policy else own

    def policy_of(self, agent: str | None, *, standalone: bool) -> Policy | None:
        """The policy that a session runs under, if this server knows it."""
        if standalone:
            return self.gate_policy
        return self.agents[agent].policy if agent and agent in self.agents else None

    def receipt_key(self, turn: TurnStarted | None) -> bytes | None:
        """The key of the policy that this turn runs under, or else the environment's."""
        policy = turn and self.policy_of(turn.agent, standalone=turn.standalone)
        return (policy or Policy()).receipt_key

    @property
    def receipt_keys(self) -> list[bytes | None]:
        """Every policy's receipt key, and the environment's. None is listed only if a policy has no key."""
        keys = [policy.receipt_key for policy in self.policies.values()]
        return list(dict.fromkeys([*keys, *filter(None, [Policy().receipt_key])]))

    def forget_idle(self) -> None:
        """Drop this process's cached session text, as after an erasure."""
        self.readers.clear()
        self.channels.forget_idle()

    def arrival(self, session_id: str) -> asyncio.Lock:
        """Return the session's lock. Hold it from reading the session until `launch` returns."""
        return self._arrivals.setdefault(session_id, asyncio.Lock())

    def starting(self, session_id: str) -> str | None:
        """Return the id of the new turn that the session's task is starting, whether or not it is stored."""
        channel = self.channels.find(session_id)
        return channel.turn_id if channel and channel.running else None

    async def launch(
        self, asked: TurnRequest, reader: Reader, work: Work, *, turn_id: str | None = None
    ) -> None:
        """Run `work` in a task that outlives the request, and return once the request is stored."""
        session_id = asked.session_id
        self._admit(session_id)
        deps = await self.deps_for(asked)
        self._admit(session_id)

        held = ExitStack()
        channel = held.enter_context(self.channels.use(session_id))
        job = Job(self.agents[asked.agent], reader, asked.principal, deps, channel.publish, turn_id)

        def ended(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            failure = describe(error) if error and job.accepted.is_set() else None
            if error and not isinstance(error, TurnbuckleError | Refused):
                log.error("The turn in session %r raised an error.", session_id, exc_info=error)
            elif failure:
                log.warning("The turn in session %r failed: %r", session_id, failure)
            del self.running[session_id]
            channel.end(failure, accepted=job.accepted.is_set() or not error)
            held.close()

        channel.begin(asked.owner, turn_id, reader.first_turn or turn_id, reader.position)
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
                raise error if isinstance(error, SessionBusyError | Refused) else refusal(error)

    async def deps_for(self, asked: TurnRequest) -> Any:
        deps = self._deps(asked) if self._deps else None
        return await deps if isawaitable(deps) else deps

    def _admit(self, session_id: str) -> None:
        self.check_open()
        if session_id in self.running:
            raise SessionBusyError(session_id)
        if len(self.running) >= self.limits.turns:
            raise Refused(
                429, "too_many_turns", f"{len(self.running)} turns are running, which is the limit."
            )

    @contextmanager
    def streaming(self) -> Iterator[None]:
        if self._streams >= self.limits.streams:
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
                log.info("Waiting up to %g s for running turns.", self.limits.grace_seconds)
                await asyncio.wait(self.running.values(), timeout=self.limits.grace_seconds)
        finally:
            for task in self.running.values():
                task.cancel(SHUT_DOWN)
            if self.running:
                await asyncio.wait(self.running.values())
            self.channels.close()


def refusal(error: BaseException) -> Refused:
    """Convert an error that stopped a request from being accepted into its reply."""
    match error:
        case SessionBusyError():
            message = f"A turn is running in session {error.session_id!r}. Try again when it stops."
            return Refused(409, "busy", message)
        case TurnSuspended():
            step = "Answer its pending calls" if error.pending else "Resume it"
            return Refused(409, "suspended", f"The session's last turn still waits. {step}, or cancel it.")
        case TurnbuckleError() if not isinstance(error, UserError | AgentRunError):  # the store, or Temporal
            return Refused(503, "unavailable", describe(error))
    return Refused(422, "refused", describe(error))
