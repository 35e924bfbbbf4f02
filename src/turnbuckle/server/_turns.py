"""Where turns run: in this process, or on Temporal's workers."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from turnbuckle.agent import Agent
from turnbuckle.exceptions import AgentRunError, SessionBusyError, StoreError, TurnSuspended
from turnbuckle.messages import Emit
from turnbuckle.runtime._builder import Prompt
from turnbuckle.server._reader import Reader
from turnbuckle.server._replies import Refused
from turnbuckle.turn.context import DeliveryChannels
from turnbuckle.turn.journal import TurnResumed, TurnStarted
from turnbuckle.turn.people import Principal

if TYPE_CHECKING:
    from turnbuckle.temporal import TemporalClient

_CANCEL_SECONDS = 30


@dataclass
class Job:
    """One run of a turn, from its start or a resume until it ends or has to wait."""

    agent: Agent[Any, Any]
    reader: Reader
    principal: Principal | None
    deps: Any
    emit: Emit
    turn_id: str | None = None
    """The id of the turn that it starts, if it starts one."""
    accepted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the request is stored. An earlier error refuses the request; a later one fails the turn."""

    @property
    def session_id(self) -> str:
        return self.reader.session_id


Admit = Callable[[], Awaitable[str]]
"""Returns a new turn's id, or raises to refuse the turn. It is called just before the turn starts."""


class AlreadyStarted(Exception):
    """Raised by an `Admit` function if another request has already started this turn."""


class Turns(Protocol):
    """Runs a server's turns. `start` and `resume` return when the turn has ended or has to wait."""

    local: bool
    """Whether turns stop when this process does."""

    async def start(self, job: Job, prompt: Prompt, admit: Admit) -> None: ...

    async def resume(self, job: Job) -> None: ...

    async def cancel(self, session_id: str) -> None:
        """Stop whatever would keep running after the session's job is cancelled."""


class InProcess:
    local = True

    async def start(self, job: Job, prompt: Prompt, admit: Admit) -> None:
        run = partial(job.agent.run, prompt, session_id=job.session_id, principal=job.principal, _admit=admit)
        with suppress(AlreadyStarted):
            await self._run(job, run)

    async def resume(self, job: Job) -> None:
        await self._run(job, partial(job.agent.resume, job.session_id))

    async def cancel(self, session_id: str) -> None:
        """Do nothing. The job is the turn, so cancelling it is enough."""

    async def _run(self, job: Job, run: Callable[..., Awaitable[object]]) -> None:
        store, before = job.agent.store, job.reader.position

        async def look() -> None:
            entries = await store.entries(job.session_id, start=before)
            started = [entry.turn_id for entry in entries if isinstance(entry, TurnStarted)]
            resumed = any(isinstance(entry, TurnResumed) for entry in entries)
            if job.turn_id in started if job.turn_id else resumed:
                job.accepted.set()

        async def watch() -> None:
            pause = 0.002
            while not job.accepted.is_set():
                await asyncio.sleep(pause := min(pause * 2, 0.5))
                with suppress(StoreError):  # the turn hits the same error, and reports it
                    await look()

        watching = asyncio.create_task(watch())
        try:
            await run(deps=job.deps, delivery=DeliveryChannels(callbacks=[job.emit], enable_streaming=True))
        # Any turn that began meanwhile belongs to another writer.
        except (SessionBusyError, AlreadyStarted, Refused):
            raise
        except Exception:
            await look()
            raise
        except asyncio.CancelledError:
            if not job.accepted.is_set():  # The turn may have started since the watcher last looked.
                with suppress(StoreError):
                    await look()
            raise
        finally:
            watching.cancel()


class OnTemporal:
    """Runs turns on Temporal's workers. Streams then carry only the journal, with no live events."""

    local = False

    def __init__(self, client: TemporalClient | str) -> None:
        from turnbuckle.temporal import TemporalClient

        self._client, self._connect = client, TemporalClient.connect

    async def start(self, job: Job, prompt: Prompt, admit: Admit) -> None:
        client = await self._connected()
        with suppress(AlreadyStarted):
            turn_id = await admit()
            if pending := job.reader.state.pending:
                raise TurnSuspended(job.session_id, pending)
            await client._submit(str(job.agent.name), prompt, job.session_id, turn_id, turn_id, job.principal)
            job.accepted.set()
            await self._wait(job)

    async def resume(self, job: Job) -> None:
        client = await self._connected()
        await client._resume(str(job.agent.name), job.session_id, job.accepted.set)
        await self._wait(job)

    async def cancel(self, session_id: str) -> None:
        try:
            async with asyncio.timeout(_CANCEL_SECONDS):
                await (await self._connected()).cancel(session_id)
        except TimeoutError:
            raise Refused(503, "unavailable", "No worker has confirmed the cancellation yet.") from None

    async def _wait(self, job: Job) -> None:
        outcome = await (await self._connected()).wait(job.session_id)
        if outcome.status == "failed":
            raise AgentRunError(outcome.error)

    async def _connected(self) -> TemporalClient:
        if isinstance(self._client, str):
            self._client = await self._connect(self._client)
        return self._client
