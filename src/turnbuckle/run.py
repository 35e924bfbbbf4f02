"""Runs a turn one node at a time. It is the usual turn, with a node hook that waits for the caller."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Generic, Self

from msgspec.structs import replace

from turnbuckle.capabilities._ordering import CapabilityOrdering
from turnbuckle.capabilities.abstract import AbstractCapability, Contribution
from turnbuckle.exceptions import UserError
from turnbuckle.hooks._methods import WrapNodeRunHandler
from turnbuckle.host._output import Output
from turnbuckle.messages import AgentStreamEvent, Emit, MessageList
from turnbuckle.result import AgentStream
from turnbuckle.turn.nodes import AgentNode, End, FinalResult, NodeResult
from turnbuckle.turn.result import AgentRunResult, AgentRunResultEvent, OutputT
from turnbuckle.turn.run_context import RunContext
from turnbuckle.usage import RunUsage

__all__ = ["AgentRun", "AgentRunResult", "AgentRunResultEvent"]


class Iter(AbstractCapability[Any]):
    """Pauses the turn before each node, until the caller says which node to run."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.waiting: tuple[AgentNode, asyncio.Future[NodeResult]] | None = None
        self.messages = MessageList()
        self.run_id: str | None = None
        self.latest: NodeResult | None = None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering("outermost")

    async def wrap_node_run(
        self, ctx: RunContext[Any], *, node: AgentNode, handler: WrapNodeRunHandler
    ) -> NodeResult:
        choice: asyncio.Future[NodeResult] = asyncio.Future()
        self.waiting, self.messages, self.run_id = (node, choice), ctx.messages, ctx.run_id
        self.changed.set()
        chosen = await choice
        self.latest = chosen if isinstance(chosen, End) else await handler(chosen)
        return self.latest

    def _contributions(self) -> list[Contribution]:
        return [replace(part, needed_to_resume=False) for part in super()._contributions()]


class AgentRun(Generic[OutputT]):
    """A turn that waits before each node. Iterate it, or call `next`, inside its `async with`.

    The last node is an `End`, by which time `result` is set. If the turn has to wait for an answer, the
    output of that `End` is None. Leaving the block before then cancels the turn.
    """

    def __init__(
        self,
        start: Callable[[Iter, Emit], Coroutine[Any, Any, AgentRunResult[OutputT]]],
        output: Callable[[], Output],
        usage: RunUsage,
    ) -> None:
        self.usage = usage
        self._start = start
        self._output = output
        self._hook = Iter()
        self._task: asyncio.Task[AgentRunResult[OutputT]] | None = None
        self._taken: NodeResult | None = None
        self._listener: Emit | None = None

    async def __aenter__(self) -> Self:
        if self._task:
            raise UserError("This turn has begun already. Call agent.iter again for another.")
        self._task = asyncio.create_task(self._start(self._hook, self._hear))
        self._task.add_done_callback(lambda _: self._hook.changed.set())
        try:
            await self._following()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._turn.cancel()
        await asyncio.gather(self._turn, return_exceptions=True)

    async def __aiter__(self) -> AsyncIterator[NodeResult]:
        node = self.next_node
        while not isinstance(node, End):
            yield node
            node = await self.next(node)
        yield node

    @property
    def next_node(self) -> NodeResult:
        if not self._turn.done():
            if self._hook.waiting is None:
                raise UserError("The turn is taking a step. Wait for next() to return.")
            return self._hook.waiting[0]
        if self._turn.cancelled():
            raise UserError("The turn was cancelled. Take its steps before leaving the `async with`.")
        output, latest = self._turn.result().output, self._hook.latest
        return End(replace(latest.data, output=output) if isinstance(latest, End) else FinalResult(output))

    async def next(self, node: NodeResult) -> NodeResult:
        """Run `node` and return the next node. Passing an `End` ends the turn with that output."""
        if node is not self._taken and not self._turn.done() and (waiting := self._hook.waiting):
            self._taken, self._hook.waiting = node, None
            self._hook.changed.clear()
            waiting[1].set_result(node)
        return await self._following()

    @property
    def ctx(self) -> Self:
        """The value to pass to `node.stream`."""
        return self

    def stream(self, node: AgentNode) -> AgentStream[OutputT]:
        async def start(listener: Emit) -> Any:
            self._listener = listener
            try:
                return await self.next(node)
            finally:
                self._listener = None

        return AgentStream(start, self._output)

    @property
    def result(self) -> AgentRunResult[OutputT] | None:
        turn = self._turn
        return turn.result() if turn.done() and not (turn.cancelled() or turn.exception()) else None

    def all_messages(self) -> MessageList:
        return self.result.messages if self.result else self._hook.messages

    def new_messages(self) -> MessageList:
        if self.result:
            return self.result.new_messages()
        messages = self._hook.messages
        return MessageList(message for message in messages if message.run_id == self._hook.run_id)

    @property
    def _turn(self) -> asyncio.Task[AgentRunResult[OutputT]]:
        if self._task is None:
            raise UserError("Write `async with agent.iter(...) as run`, and take the steps inside it.")
        return self._task

    async def _following(self) -> NodeResult:
        await self._hook.changed.wait()
        return self.next_node

    def _hear(self, event: AgentStreamEvent) -> None:
        if self._listener:
            self._listener(event)
