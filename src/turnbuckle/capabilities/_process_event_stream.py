"""Defines `ProcessEventStream`, which watches or changes a turn's events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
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
    """Passes a turn's events to `handler(ctx, events)`.

    An async function only watches the events, and an async generator transforms them. The turn waits for the
    handler at each step, and fails if it raises. A watcher may return early. It may also close `events` and
    keep working, and then the turn waits for it only when the turn ends.
    """

    handler: EventStreamHandler

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        onward: asyncio.Queue[AgentStreamEvent | None] = asyncio.Queue()

        async def copied() -> AsyncGenerator[AgentStreamEvent, None]:
            async for event in stream:
                if isawaitable(handling):
                    onward.put_nowait(event)
                    await onward.join()
                yield event

        async def listen(watcher: Awaitable[None]) -> None:
            await watcher
            await events.aclose()

        async def pass_on_the_rest() -> None:
            await events.closed.wait()
            async for _ in copied():
                pass

        events = _Closable(copied())
        handling = self.handler(ctx, events)
        if isinstance(handling, AsyncIterable):
            async for transformed in handling:
                yield transformed
            return
        if not isawaitable(handling):
            raise UserError("An event stream handler must be written with `async def`.")
        tasks = asyncio.create_task(listen(handling)), asyncio.create_task(pass_on_the_rest())
        watching = asyncio.gather(*tasks)
        watching.add_done_callback(lambda _: onward.put_nowait(None))
        try:
            while (event := await onward.get()) is not None:
                yield event
                onward.task_done()
            await watching
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(watching, *tasks, return_exceptions=True)


class _Closable(AsyncIterator[AgentStreamEvent]):
    """An event iterator that sets `closed` when its reader closes it, even before the first event."""

    def __init__(self, events: AsyncGenerator[AgentStreamEvent, None]) -> None:
        self._events = events
        self.closed = asyncio.Event()

    async def __anext__(self) -> AgentStreamEvent:
        return await anext(self._events)

    async def aclose(self) -> None:
        await self._events.aclose()
        self.closed.set()
