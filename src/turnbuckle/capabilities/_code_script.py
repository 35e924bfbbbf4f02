"""Steps one script through a Monty worker, and makes the tool calls that it asks for.

This uses Monty's blocking interface, on a thread. The async interface calls into Python from its own threads,
which can abort a process that exits just after a script has ended.
"""

from __future__ import annotations

import asyncio
import os
import signal
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import pydantic_monty as monty

from turnbuckle._text import to_plain
from turnbuckle.capabilities._code_size import expanded_size
from turnbuckle.exceptions import ToolFailed, TurnbuckleWarning
from turnbuckle.messages import ToolReturnPart
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.run_context import RunContext

_ERRORS = {"denied": PermissionError, "interrupted": TimeoutError, "failed": RuntimeError}
_UNENCODABLE = (TypeError, ValueError, OverflowError, RecursionError)
_NO_JSON = "[The value has no JSON form. Print it instead.]"
_TOO_LARGE = "[The code ran, but its value is over the memory limit as JSON. Give a smaller value.]"
_ARGUMENTS_TOO_LARGE = (
    "{} was not called. As JSON, its arguments and those of this script's earlier calls are over the "
    "memory limit. Send less."
)
_FORKED = (
    "CodeExecution cannot run in this process, which was forked from one that had already run code. "
    "Fork before the first script runs, or start processes with multiprocessing's 'spawn' method."
)

_first_process: int | None = None
"""The process that started Monty's threads. A forked child lacks them, and would wait for ever."""


def _refuse_in_a_forked_child() -> None:
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        warnings.warn(_FORKED, TurnbuckleWarning, stacklevel=1)
        raise ToolFailed(_FORKED)


class Script:
    """One run of a script, and the tool calls that it has in progress.

    The script can catch the errors that the model would be told about. It cannot catch an error that would
    end the turn.
    """

    def __init__(self, ctx: RunContext[Any], tools: Mapping[str, ToolDefinition]) -> None:
        self._ctx = ctx
        self._tools = tools
        self._calls: dict[int, asyncio.Task[monty.ExternalSettledResult]] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="turnbuckle-code")
        self._worker: int | None = None
        self._room = 0
        """The bytes left of the memory limit. Tool arguments count against it, since the turn keeps them."""

    async def run(self, code: str, limits: monty.ResourceLimits, on_print: Callable[[str], None]) -> Any:
        """Return the value of the script's last expression, or a note if that is too large to serialise.

        Raises `MontyError` if the script itself fails.
        """
        _refuse_in_a_forked_child()
        self._room = memory = limits["max_memory"] or 0
        stack = ExitStack()

        def start() -> monty.SyncSnapshot:
            pool = stack.enter_context(monty.Monty(max_processes=1))
            session = stack.enter_context(pool.checkout(limits=limits))
            self._worker = session.worker_pid
            return session.feed_start(code, print_callback=lambda _, text: on_print(text))

        try:
            try:
                step = await self._in_worker(start)
                while not isinstance(step, monty.MontyComplete):
                    step = await self._in_worker(await self._answer(step))
            except Exception:
                await self._finish_calls()
                raise
            await self._finish_calls()
            value = step.output
            try:
                return value if await self._size_of(value) <= memory else _TOO_LARGE
            except _UNENCODABLE:
                return _NO_JSON
        finally:
            self._thread.submit(stack.close)
            self._thread.shutdown(wait=False)
            for call in self._calls.values():
                call.cancel()
            await asyncio.gather(*self._calls.values(), return_exceptions=True)

    async def _size_of(self, value: Any) -> int:
        return await asyncio.wrap_future(self._thread.submit(expanded_size, value))

    async def _in_worker(self, function: Callable[[], monty.SyncSnapshot]) -> monty.SyncSnapshot:
        running = self._thread.submit(function)
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            if self._worker and running.running():  # otherwise the worker would run until its time limit
                with suppress(OSError):
                    os.kill(self._worker, signal.SIGTERM)
            raise

    async def _answer(
        self, step: monty.FunctionSnapshot | monty.NameLookupSnapshot | monty.FutureSnapshot
    ) -> Callable[[], monty.SyncSnapshot]:
        """Handle the request at which the script paused, and return the function that resumes it."""
        self._raise_any_fault()
        if isinstance(step, monty.NameLookupSnapshot):
            if step.variable_name in self._tools:
                return partial(step.resume, value=_stand_in(step.variable_name))
        elif isinstance(step, monty.FutureSnapshot):
            awaited = {id: self._calls[id] for id in step.pending_call_ids if id in self._calls}
            if awaited:
                await asyncio.wait(awaited.values(), return_when=asyncio.FIRST_COMPLETED)
                return partial(
                    step.resume, {id: call.result() for id, call in awaited.items() if call.done()}
                )
        # Monty has already counted the sleep against the time limit.
        elif step.function_name == "system.async_sleep":
            self._calls[step.call_id] = asyncio.create_task(_sleep(step.args[0]))
            return partial(step.resume, {"future": ...})
        elif not step.is_os_function and (tool := self._tools.get(step.function_name)):
            self._calls[step.call_id] = await self._start_call(tool, step.args, step.kwargs)
            return partial(step.resume, {"future": ...})
        return step.resume_auto

    async def _start_call(
        self, tool: ToolDefinition, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> asyncio.Task[monty.ExternalSettledResult]:
        names = list(tool.parameters_json_schema.get("properties", ()))
        try:
            if len(positional) > len(names) or keywords.keys() & names[: len(positional)]:
                raise TypeError(f"It takes each of these once: {', '.join(names) or 'nothing'}.")
            given = dict(zip(names, positional, strict=False)) | keywords
            if (size := await self._size_of(given)) > self._room:
                return asyncio.create_task(_raise(MemoryError(_ARGUMENTS_TOO_LARGE.format(tool.name))))
            args = to_plain(given)
        except _UNENCODABLE as error:
            return asyncio.create_task(_raise(TypeError(f"{tool.name} cannot take these arguments. {error}")))
        self._raise_any_fault()  # Another call may have ended the turn while these were measured.
        self._room -= size
        return asyncio.create_task(self._call(tool, args))

    async def _call(self, tool: ToolDefinition, args: dict[str, Any]) -> monty.ExternalSettledResult:
        result = await self._ctx.turn.call_tool(self._ctx, tool.name, args)
        if not isinstance(result, ToolReturnPart):
            return {"exception": ValueError(result.content)}
        if result.outcome != "success":
            return {"exception": _ERRORS[result.outcome](result.model_response_str())}
        return {"return_value": result.content}

    async def _finish_calls(self) -> None:
        """Wait for the calls that the script left running. Cancelling would leave their outcomes unknown."""
        if self._calls:
            await asyncio.wait(self._calls.values())
        self._raise_any_fault()

    def _raise_any_fault(self) -> None:
        for call in self._calls.values():
            if call.done():
                call.result()


async def _raise(error: Exception) -> monty.ExternalSettledResult:
    return {"exception": error}


async def _sleep(seconds: float) -> monty.ExternalSettledResult:
    await asyncio.sleep(seconds)
    return {"return_value": None}


def _stand_in(name: str) -> Callable[..., None]:
    """Return a placeholder for a tool that the script uses as a value. Monty reports calls by its name."""

    def function() -> None: ...

    function.__name__ = name
    return function
