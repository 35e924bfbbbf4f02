"""Streams a turn's events and output.

The turn runs as a task, as it does for `run`, and is only read here.
"""

from __future__ import annotations

import asyncio
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from datetime import UTC, datetime
from typing import Any, Generic, Self, TypeVar

import msgspec

from turnbuckle._sync import PrivateLoop, run_sync
from turnbuckle.exceptions import TurnSuspended, UserError
from turnbuckle.host._output import Output
from turnbuckle.messages import (
    AgentStreamEvent,
    Emit,
    MessageList,
    PartDeltaEvent,
    PartStartEvent,
    StreamResetEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
)
from turnbuckle.turn.nodes import FinalResult
from turnbuckle.turn.result import AgentRunResult, AgentRunResultEvent, OutputT
from turnbuckle.usage import RunUsage

__all__ = ["AgentEventStream", "AgentStream", "FinalResult", "StreamedRunResult", "StreamedRunResultSync"]

T = TypeVar("T")
Start = Callable[[Emit], Coroutine[Any, Any, AgentRunResult[Any]]]


class _Listener:
    """Holds a turn's events until they are read. Leaving its `async with` cancels an unfinished turn."""

    def __init__(self, start: Start) -> None:
        self._start = start
        self._events: deque[AgentStreamEvent] = deque()
        self._arrived = asyncio.Event()
        self._task: asyncio.Task[AgentRunResult[Any]] | None = None

    def _hear(self, event: AgentStreamEvent) -> None:
        if not self._events:
            self._arrived.set()
        self._events.append(event)

    @property
    def _turn(self) -> asyncio.Task[AgentRunResult[Any]]:
        if self._task is None:
            self._task = asyncio.create_task(self._start(self._hear))
            self._task.add_done_callback(lambda _: self._arrived.set())
        return self._task

    async def _more(self) -> bool:
        """Wait for events.

        Return False once the turn has ended and all were read, or raise the turn's error.
        """
        while not self._events:
            if self._turn.done():
                self._turn.result()
                return False
            self._arrived.clear()
            await self._arrived.wait()
        return True

    async def __aenter__(self) -> Self:
        try:
            await self._more()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)


class AgentEventStream(_Listener, Generic[OutputT]):
    """Every event of a turn, then an `AgentRunResultEvent`. Iterate it directly, or inside `async with`."""

    async def __aiter__(self) -> AsyncIterator[AgentStreamEvent | AgentRunResultEvent[OutputT]]:
        events = self._events
        try:
            while await self._more():
                while events:
                    yield events.popleft()
            yield AgentRunResultEvent(self._turn.result())
        finally:
            await self.aclose()


class _Reader(_Listener, Generic[OutputT]):
    """Reads text and partial outputs from the events."""

    def __init__(self, start: Start, output: Callable[[], Output]) -> None:
        super().__init__(start)
        self._output = output
        self.timestamp = datetime.now(UTC)
        """When the stream began."""

    async def stream_text(
        self, *, delta: bool = False, debounce_by: float | None = None
    ) -> AsyncIterator[str]:
        """Yield the model's text: each new piece if `delta` is set, and otherwise the response so far.

        If a response fails half way and is retried, text that was already yielded is not repeated. A delta
        cannot be taken back, so a retry that says something else starts on a new line.
        """
        events, shown, due = self._events, "", 0.0
        said: list[str] = []
        unsent: list[str] = []
        while await self._more():
            while events:
                event = events.popleft()
                if type(event) is PartDeltaEvent and type(event.delta) is TextPartDelta:
                    text = event.delta.content_delta
                elif type(event) is PartStartEvent:
                    said = said if event.index else []
                    text = event.part.content if type(event.part) is TextPart else ""
                else:
                    if type(event) is StreamResetEvent:
                        shown, said = "".join(said) + shown, []
                    continue
                said.append(text)
                if shown and delta and text:
                    text, shown = _beyond(shown, text, said)
                if not text:
                    continue
                if debounce_by is None:
                    yield text if delta else "".join(said)
                    continue
                unsent.append(text)
                if (now := time.monotonic()) >= due:
                    yield "".join(unsent if delta else said)
                    unsent, due = [], now + debounce_by
        if unsent:
            yield "".join(unsent if delta else said)

    async def stream_output(self, *, debounce_by: float | None = None) -> AsyncIterator[OutputT]:
        """Yield the partial output whenever it is valid for its type."""
        output = self._output()
        latest: Any = msgspec.UNSET
        values: AsyncIterator[Any] = (
            self.stream_text(debounce_by=debounce_by)
            if output.mode == "text"
            else self._partial(output, debounce_by)
        )
        async for value in values:
            if value is not msgspec.UNSET and value != latest:
                yield (latest := value)

    async def _partial(self, output: Output, debounce_by: float | None) -> AsyncIterator[Any]:
        names, events = {tool.name for tool in output.tools}, self._events
        index, pieces, due = -1, [], 0.0
        while await self._more():
            match events.popleft():
                case PartStartEvent(at, TextPart(text)) if not names:
                    index, pieces = at, [text]
                case PartStartEvent(at, ToolCallPart(name, args) as call) if name in names:
                    index, pieces = at, [call.args_as_json_str() if isinstance(args, dict) else args or ""]
                case PartDeltaEvent(at, TextPartDelta(text) | ToolCallPartDelta(text)) if at == index:
                    pieces.append(text)
                case PartStartEvent(0) | StreamResetEvent():
                    index, pieces = -1, []
                case _:
                    continue
            if pieces and time.monotonic() >= due:
                due = time.monotonic() + (debounce_by or 0)
                yield output.parse_partial("".join(pieces))


class AgentStream(_Reader[OutputT]):
    """The events of one node of `Agent.iter`. Leaving its `async with` waits for the node to end."""

    async def __aiter__(self) -> AsyncIterator[AgentStreamEvent]:
        while await self._more():
            yield self._events.popleft()

    async def __aexit__(self, *exc_info: object) -> None:
        await (self.aclose() if any(exc_info) else self._turn)


class StreamedRunResult(_Reader[OutputT], Generic[OutputT]):
    """A turn under way. Once it has ended, this also has the attributes of its `AgentRunResult`."""

    def __init__(self, start: Start, output: Callable[[], Output], usage: RunUsage) -> None:
        super().__init__(start, output)
        self.usage = usage

    async def stream_output(self, *, debounce_by: float | None = None) -> AsyncIterator[OutputT]:
        """Yield the partial output whenever it is valid for its type, and finally the complete output."""
        latest: Any = msgspec.UNSET
        async for latest in super().stream_output(debounce_by=debounce_by):
            yield latest
        if (final := await self.get_output()) != latest:
            yield final

    async def get_output(self) -> OutputT:
        """Wait for the turn's output. Raises `TurnSuspended` if it has to wait for an answer."""
        if self._turn.cancelled():  # awaiting it would look as if the caller had been cancelled
            raise UserError("The turn was cancelled. Await get_output() before leaving the `async with`.")
        result: AgentRunResult[OutputT] = await self._turn
        if result.status == "suspended":
            raise TurnSuspended(result.session_id or "", result.pending)
        return result.output

    @property
    def is_complete(self) -> bool:
        return self._turn.done()

    @property
    def result(self) -> AgentRunResult[OutputT]:
        if not self._turn.done() or self._turn.cancelled():
            raise UserError("The turn has not ended. Read its stream to the end, or await get_output().")
        return self._turn.result()

    def all_messages(self, *, output_tool_return_content: str | None = None) -> MessageList:
        return self.result.all_messages(output_tool_return_content=output_tool_return_content)

    def new_messages(self, *, output_tool_return_content: str | None = None) -> MessageList:
        return self.result.new_messages(output_tool_return_content=output_tool_return_content)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(AgentRunResult, name):
            raise AttributeError(name)
        return getattr(self.result, name)


class StreamedRunResultSync(Generic[OutputT]):
    """The sync version of `StreamedRunResult`, with the same attributes. The turn advances as you read it.

    Leaving its `with` block, or dropping it, cancels an unfinished turn.
    """

    def __init__(self, stream: StreamedRunResult[OutputT]) -> None:
        self._stream = stream
        self._loop = PrivateLoop.borrow()
        self._dropped = weakref.finalize(self, self._loop.give_back_after, stream.aclose)
        self._run(stream.__aenter__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._dropped.detach():
            try:
                self._loop.run(self._stream.aclose())
            finally:
                self._loop.give_back()

    def stream_text(self, *, delta: bool = False, debounce_by: float | None = None) -> Iterator[str]:
        return self._each(self._stream.stream_text(delta=delta, debounce_by=debounce_by))

    def stream_output(self, *, debounce_by: float | None = None) -> Iterator[OutputT]:
        return self._each(self._stream.stream_output(debounce_by=debounce_by))

    def get_output(self) -> OutputT:
        return self._run(self._stream.get_output)

    def _each(self, values: AsyncIterator[T]) -> Iterator[T]:
        async def following() -> T | msgspec.UnsetType:
            return await anext(values, msgspec.UNSET)

        while (value := self._run(following)) is not msgspec.UNSET:
            yield value

    def _run(self, step: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if not self._dropped.alive:  # The turn has ended, so any loop can read what it left.
            return run_sync(step())
        try:
            return self._loop.run(step(), pause=True)
        except BaseException:
            self.close()
            raise

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stream, name)


def _beyond(shown: str, text: str, said: list[str]) -> tuple[str, str]:
    """Return the part of a retry's `text` to yield, and the part of `shown` that it has not reached."""
    if shown.startswith(text):
        return "", shown[len(text) :]
    if text.startswith(shown):
        return text[len(shown) :], ""
    return "\n" + "".join(said), ""
