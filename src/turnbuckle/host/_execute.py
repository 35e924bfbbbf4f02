"""Running a tool's function. Only the gate calls this."""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from inspect import isawaitable
from typing import Any

from turnbuckle.capabilities._thread_executor import current_executor
from turnbuckle.exceptions import UserError
from turnbuckle.messages import ToolReturn
from turnbuckle.tools import Tool
from turnbuckle.turn.run_context import RunContext

MAX_TOOL_THREADS = 256

PLAIN = frozenset((str, dict, list, int, float, bool, type(None)))
"""Types of result that cannot be lazy."""

_recording: set[asyncio.Task[None]] = set()


@cache
def _shared_threads(_pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_TOOL_THREADS, thread_name_prefix="turnbuckle-tool")


async def in_thread(
    tool: Tool,
    ctx: RunContext[Any],
    args: dict[str, Any],
    record_late: Callable[[bool], Coroutine[Any, Any, None]],
) -> Any:
    """Run a sync tool off the loop. A thread cannot be stopped, so one that is abandoned reports later."""
    executor = current_executor.get() or _shared_threads(os.getpid())
    running = executor.submit(contextvars.copy_context().run, _call, tool, ctx, args)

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


def _call(tool: Tool, ctx: RunContext[Any], args: dict[str, Any]) -> Any:
    try:
        return tool.invoke(ctx, args)
    except StopIteration as error:  # a future cannot carry this one, and would never finish
        raise RuntimeError(f"The tool {tool.name!r} raised StopIteration.") from error


def refuse_if_lazy(tool: Tool, result: Any) -> None:
    """The model would be sent its repr, and the receipt would pass work that was never done."""
    value = result.return_value if isinstance(result, ToolReturn) else result
    if isinstance(value, (Iterator, AsyncIterator)):
        raise UserError(f"The tool {tool.name!r} returned a lazy {type(value).__name__}. Return a list.")
