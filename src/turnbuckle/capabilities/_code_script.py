"""Stepping one script through a Monty worker, and making the tool calls that it asks for.

This uses Monty's blocking interface, on a thread. The async one calls into Python from threads of its own,
which can abort a process that exits just after a script has ended.
"""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import pydantic_monty as monty

from turnbuckle._text import to_plain
from turnbuckle.messages import ToolReturnPart
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.run_context import RunContext

_ERRORS = {"denied": PermissionError, "interrupted": TimeoutError, "failed": RuntimeError}


class Script:
    """It can catch what the model would be told about a call, but no fault that would end the turn."""

    def __init__(self, ctx: RunContext[Any], tools: Mapping[str, ToolDefinition]) -> None:
        self._ctx = ctx
        self._tools = tools
        self._calls: dict[int, asyncio.Task[monty.ExternalSettledResult]] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="turnbuckle-code")
        self._worker: int | None = None

    async def run(self, code: str, limits: monty.ResourceLimits, on_print: Callable[[str], None]) -> Any:
        """The value of its last expression. Raises `MontyError` for a fault of the script's own."""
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
            return step.output
        finally:
            self._thread.submit(stack.close)
            self._thread.shutdown(wait=False)
            for call in self._calls.values():
                call.cancel()
            await asyncio.gather(*self._calls.values(), return_exceptions=True)

    async def _in_worker(self, function: Callable[[], monty.SyncSnapshot]) -> monty.SyncSnapshot:
        running = self._thread.submit(function)
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            if self._worker and running.running():  # it would compute on until its time limit
                with suppress(OSError):
                    os.kill(self._worker, signal.SIGTERM)
            raise

    async def _answer(
        self, step: monty.FunctionSnapshot | monty.NameLookupSnapshot | monty.FutureSnapshot
    ) -> Callable[[], monty.SyncSnapshot]:
        """How to go on from a step at which the script needs something of us."""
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
        elif step.function_name == "system.async_sleep":  # Monty has already charged it to the limit
            self._calls[step.call_id] = asyncio.create_task(_sleep(step.args[0]))
            return partial(step.resume, {"future": ...})
        elif not step.is_os_function and (tool := self._tools.get(step.function_name)):
            self._calls[step.call_id] = asyncio.create_task(self._call(tool, step.args, step.kwargs))
            return partial(step.resume, {"future": ...})
        return step.resume_auto

    async def _call(
        self, tool: ToolDefinition, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> monty.ExternalSettledResult:
        names = list(tool.parameters_json_schema.get("properties", ()))
        try:
            if len(positional) > len(names) or keywords.keys() & names[: len(positional)]:
                raise TypeError(f"It takes each of these once: {', '.join(names) or 'nothing'}.")
            args = to_plain(dict(zip(names, positional, strict=False)) | keywords)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            return {"exception": TypeError(f"{tool.name} cannot take these arguments. {error}")}
        result = await self._ctx.turn.call_tool(self._ctx, tool.name, args)
        if not isinstance(result, ToolReturnPart):
            return {"exception": ValueError(result.content)}
        if result.outcome != "success":
            return {"exception": _ERRORS[result.outcome](result.model_response_str())}
        return {"return_value": result.content}

    async def _finish_calls(self) -> None:
        """Stopping those that the script left running would leave their outcomes unknown."""
        if self._calls:
            await asyncio.wait(self._calls.values())
        self._raise_any_fault()

    def _raise_any_fault(self) -> None:
        for call in self._calls.values():
            if call.done():
                call.result()


async def _sleep(seconds: float) -> monty.ExternalSettledResult:
    await asyncio.sleep(seconds)
    return {"return_value": None}


def _stand_in(name: str) -> Callable[..., None]:
    """For a tool that is passed around before it is called. Monty reports the call under this name."""

    def function() -> None: ...

    function.__name__ = name
    return function
