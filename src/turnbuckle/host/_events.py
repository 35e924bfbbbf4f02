"""Getting a turn's events to its listeners, through the event hooks.

While a hook or validator could still reject or change a response, the response's events are held
back, so that nothing is shown that the turn then refuses.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from turnbuckle.hooks._compiler import Chains, in_capability
from turnbuckle.messages import AgentStreamEvent, Emit, ModelResponse, TextPart
from turnbuckle.models import emit_whole
from turnbuckle.turn.context import DeliveryChannels
from turnbuckle.turn.run_context import Observer, RunContext


class Events:
    """Sends one turn's events to its listeners in order. A response's are held until it passes checks."""

    def __init__(self, delivery: DeliveryChannels) -> None:
        self._delivery = delivery
        emitter = delivery.stream_emitter
        listeners = (emitter, *delivery.callbacks) if emitter else delivery.callbacks
        self._to_listeners: Any = listeners[0] if len(listeners) == 1 else partial(_tell_each, listeners)
        self.observers: tuple[Observer, ...] = ()
        self._pump: _Pump | None = None
        self._held: list[AgentStreamEvent] | None = None
        self._streamed: ModelResponse | None = None
        self.listening = bool(listeners or delivery.async_callbacks)
        self.streaming = self.listening and delivery.enable_streaming
        self.emit: Emit = cast("Emit", self._to_listeners)

    async def use(self, chains: Chains, context: Callable[[], RunContext[Any]]) -> None:
        """From now on, send events through these hooks."""
        hooked = bool(chains.event or chains.run_event_stream)
        if self._pump and self._pump.chains.stream_hooks == chains.stream_hooks:
            await self._pump.settle()
            self._pump.chains = chains  # no new pump, so that a stream hook sees the turn as one stream
        elif hooked or self._delivery.async_callbacks:
            await self.close()
            self._pump = _Pump(chains, context, self._to_listeners, self._delivery)
            self.emit, self.listening = self._pump.queue.put_nowait, True
        self.streaming = self.streaming or hooked

    def begin_response(self, *, hold: bool) -> Emit:
        """Return where to emit the next response's events. Held events of a rejected response are dropped."""
        self._streamed, self._held = None, [] if hold else None
        return self.emit if self._held is None else self._held.append

    def streamed(self, response: ModelResponse) -> None:
        """Record which response the emitted events belonged to."""
        self._streamed = response

    def recorded(self, response: ModelResponse) -> None:
        if self._held is None and self._streamed is None:
            emit_whole(response, self.emit)

    def release(self, response: ModelResponse, text: str | None = None) -> None:
        """Emit a held response that passed its checks, with `text` if a check changed its text."""
        held, self._held = self._held, None
        if held is None:
            return
        if text is not None and text != response.text:
            emit_whole(replace(response, parts=(TextPart(text),)), self.emit)
        elif self._streamed and _same_words(self._streamed, response):
            for event in held:
                self.emit(event)
        else:
            emit_whole(response, self.emit)

    async def settle(self) -> None:
        """Wait until the hooks have seen every event so far. Raises what one of them raised."""
        if self._pump:
            await self._pump.settle()

    async def close(self, *, abort: bool = False) -> None:
        pump, self._pump = self._pump, None
        if pump and abort:
            pump.task.cancel()
            await asyncio.gather(pump.task, return_exceptions=True)
        elif pump:
            pump.queue.put_nowait(None)
            await pump.task


def _tell_each(listeners: Sequence[Callable[[AgentStreamEvent], object]], event: AgentStreamEvent) -> None:
    for listener in listeners:
        listener(event)


def _same_words(one: ModelResponse, other: ModelResponse) -> bool:
    def words(response: ModelResponse) -> list[Any]:
        return [getattr(part, "content", None) or getattr(part, "args", None) for part in response.parts]

    return one is other or words(one) == words(other)


class _Pump:
    """A task that feeds events to hooks and async callbacks, since the emitting code cannot await."""

    def __init__(
        self,
        chains: Chains,
        context: Callable[[], RunContext[Any]],
        deliver: Emit,
        delivery: DeliveryChannels,
    ) -> None:
        self.queue: asyncio.Queue[AgentStreamEvent | None] = asyncio.Queue()
        self.chains = chains
        self._context = context
        self.task = asyncio.create_task(self._run(deliver, delivery))

    async def _source(self) -> AsyncIterator[AgentStreamEvent]:
        while (event := await self.queue.get()) is not None:
            each = self.chains.event
            yield await each(in_capability(self._context()), {"event": event}) if each else event
            self.queue.task_done()

    async def _run(self, deliver: Emit, delivery: DeliveryChannels) -> None:
        source, piped = self._source(), self.chains.run_event_stream
        stream: AsyncIterable[AgentStreamEvent] = source
        if piped:
            stream = await piped(in_capability(self._context()), {"stream": source})
        async for event in stream:
            deliver(event)
            for callback in delivery.async_callbacks:
                await callback(event)
        async for _ in source:  # a stream hook that stops early must not switch off the event hooks
            pass

    async def settle(self) -> None:
        drained = asyncio.ensure_future(self.queue.join())
        try:
            await asyncio.wait([drained, self.task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            drained.cancel()
        if self.task.done():
            await asyncio.wait([drained])  # otherwise this task would outlive the turn
            self.task.result()
