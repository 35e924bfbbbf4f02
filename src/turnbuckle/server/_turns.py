"""Where turns run: in this process, or on Temporal's workers."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from turnbuckle import sessions
from turnbuckle.agent import Agent
from turnbuckle.exceptions import SessionBusyError, StoreError
from turnbuckle.messages import Emit
from turnbuckle.policy import Policy
from turnbuckle.turn.context import DeliveryChannels
from turnbuckle.turn.journal import TurnResumed, TurnStarted
from turnbuckle.turn.pending import Answers


@dataclass
class Job:
    """One stretch of a turn, until it ends or has to wait."""

    agent: Agent[Any, Any]
    session_id: str
    deps: Any
    emit: Emit
    accepted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the request is on record. An error before that refuses it; a later one fails the turn."""


class Turns(Protocol):
    """Each of the first three methods returns when the turn has ended or has to wait."""

    local: bool
    """Whether turns stop when this process does."""

    async def start(self, job: Job, prompt: str) -> None: ...

    async def answer(self, job: Job, answers: Answers) -> None: ...

    async def resume(self, job: Job) -> None: ...

    async def cancel(self, agent: Agent[Any, Any], session_id: str) -> None:
        """End the session's turn, which no job of this server is at."""


def receipt_key(agent: Agent[Any, Any] | None) -> bytes | None:
    return ((agent and agent.policy) or Policy()).receipt_key


class InProcess:
    local = True

    async def start(self, job: Job, prompt: str) -> None:
        await self._run(job, partial(job.agent.run, prompt, session_id=job.session_id))

    async def answer(self, job: Job, answers: Answers) -> None:
        """Goes on only once nothing is unanswered, or the running turn would lock out the next answer."""
        if await sessions.answer(job.agent.store, job.session_id, answers):
            return
        if (await sessions.read(job.agent.store, job.session_id)).status == "open":
            job.accepted.set()
            await self.resume(job)

    async def resume(self, job: Job) -> None:
        await self._run(job, partial(job.agent.resume, job.session_id))

    async def cancel(self, agent: Agent[Any, Any], session_id: str) -> None:
        await sessions.cancel(agent.store, session_id, receipt_key=receipt_key(agent))

    async def _run(self, job: Job, run: Callable[..., Awaitable[object]]) -> None:
        store = job.agent.store
        before = len(await store.entries(job.session_id))

        async def look() -> None:
            entries = await store.entries(job.session_id, start=before)
            if any(isinstance(entry, TurnStarted | TurnResumed) for entry in entries):
                job.accepted.set()

        async def watch() -> None:
            pause = 0.002
            while not job.accepted.is_set():
                await asyncio.sleep(pause := min(pause * 2, 0.5))
                with suppress(StoreError):  # the turn meets the same fault, and reports it
                    await look()

        watching = asyncio.create_task(watch())
        try:
            await run(deps=job.deps, delivery=DeliveryChannels(callbacks=[job.emit], enable_streaming=True))
        except SessionBusyError:  # whatever began meanwhile was the other writer's
            raise
        except Exception:
            await look()
            raise
        finally:
            watching.cancel()
