"""Running the function of a tool that the gate has admitted, within its time limit."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from inspect import isawaitable
from typing import Any

from turnbuckle._threads import submit
from turnbuckle.exceptions import OutcomeUnknown, UserError
from turnbuckle.tools import Tool
from turnbuckle.turn.run_context import RunContext

RecordLate = Callable[[bool], Coroutine[Any, Any, None]]
"""Notes whether a sync tool succeeded, when it ends after its caller has stopped waiting."""

_recording: set[asyncio.Task[None]] = set()


async def execute(
    tool: Tool,
    ctx: RunContext[Any],
    args: dict[str, Any],
    record_late: RecordLate,
    executor: Executor | None = None,
) -> Any:
    """The tool's result. Raises `OutcomeUnknown` if its `timeout` passes first."""
    running = tool.invoke(ctx, args) if tool.is_async else _in_thread(tool, ctx, args, record_late, executor)
    if tool.timeout is None:
        return await running
    deadline = asyncio.timeout(tool.timeout)
    try:
        async with deadline:
            return await running
    except Exception:  # a tool that is being stopped may raise anything
        if deadline.expired():
            raise OutcomeUnknown(f"It timed out. No result came within {tool.timeout:g} s.") from None
        raise


async def _in_thread(
    tool: Tool, ctx: RunContext[Any], args: dict[str, Any], record_late: RecordLate, executor: Executor | None
) -> Any:
    """Run a sync tool in a thread.

    A thread cannot be stopped, so an abandoned one reports its outcome late.
    """
    running = submit(partial(tool.invoke, ctx, args), executor)

    def ended(future: Future[Any]) -> None:
        if future.cancelled():
            return
        recording = record_late(future.exception() is None)
        try:
            task = asyncio.get_running_loop().create_task(recording)
        except RuntimeError:  # on the tool's own thread, perhaps long after the turn's loop has closed
            asyncio.run(recording)
        else:
            _recording.add(task)
            task.add_done_callback(_recording.discard)

    try:
        result = await asyncio.wrap_future(running)
    except asyncio.CancelledError:
        running.add_done_callback(ended)
        raise
    return await result if isawaitable(result) else result


def refuse_if_lazy(tool: Tool, value: Any) -> None:
    """Refuse a lazy result.

    Its receipt would say "passed" before the work was done, and the model would get a repr.
    """
    if isinstance(value, (Iterator, AsyncIterator)):
        raise UserError(f"The tool {tool.name!r} returned a lazy {type(value).__name__}. Return a list.")
