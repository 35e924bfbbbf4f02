"""Watching or changing a turn's events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, TypeAlias

from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.exceptions import UserError
from turnbuckle.messages import AgentStreamEvent
from turnbuckle.turn.run_context import AgentDepsT, RunContext

EventStreamHandler: TypeAlias = Callable[
    [RunContext[Any], AsyncIterable[AgentStreamEvent]], Awaitable[None] | AsyncIterable[AgentStreamEvent]
]


@dataclass(eq=False)
class ProcessEventStream(AbstractCapability[AgentDepsT]):
    """`handler(ctx, events)` is an async function that watches, or an async generator that transforms.

    Either way the turn waits for it at each step and fails if it raises. A watcher may return early.
    """

    handler: EventStreamHandler

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        onward: asyncio.Queue[AgentStreamEvent | None] = asyncio.Queue()

        async def copied() -> AsyncIterator[AgentStreamEvent]:
            async for event in stream:
                if isawaitable(handling):
                    onward.put_nowait(event)
                    await onward.join()
                yield event

        async def watch(watcher: Awaitable[None]) -> None:
            try:
                await watcher
                async for _ in copied():  # what it did not stay for
                    pass
            finally:
                onward.put_nowait(None)

        handling = self.handler(ctx, copied())
        if isinstance(handling, AsyncIterable):
            async for transformed in handling:
                yield transformed
            return
        if not isawaitable(handling):
            raise UserError("An event stream handler must be written with `async def`.")
        watching = asyncio.create_task(watch(handling))
        try:
            while (event := await onward.get()) is not None:
                yield event
                onward.task_done()
            await watching
        finally:
            watching.cancel()
            await asyncio.gather(watching, return_exceptions=True)
