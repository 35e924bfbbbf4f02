"""`CodeExecution`: the model's Python, run in pydantic-monty, with the agent's tools as its only way out."""

from __future__ import annotations

import asyncio
import contextvars
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from importlib.util import find_spec
from keyword import iskeyword
from typing import Any

from turnbuckle._text import to_json, to_plain
from turnbuckle.capabilities._bounded import MAX_OUTPUT, Excerpt, check_limits, check_lists, clip
from turnbuckle.capabilities._deferred import LOADER
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import MissingExtraError, ToolFailed
from turnbuckle.messages import ToolResultPart, ToolReturnPart
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset, FunctionToolset
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.run_context import AgentDepsT, RunContext

MAX_CODE = 1_000_000

_ABOUT = (
    "Run Python in a sandbox, and get what it prints and the value of its last expression. It may use "
    "{timeout:g} s and {memory} MB, and keeps nothing between runs. It has no files, network or packages, "
    "no `yield` or `del`, and only common standard modules, such as json, re, math, datetime and asyncio."
)
_ABOUT_TOOLS = (
    " {which} are async functions in it: `await tool_name(argument=1)`, with `_` for each `-` in a name. "
    "A denied call raises PermissionError, and so does one that would wait for approval: make that directly."
)
_ERRORS = {"denied": PermissionError, "interrupted": TimeoutError, "failed": RuntimeError}


class CodeExecution(AbstractCapability[AgentDepsT]):
    """Adds the tool `run_code`, and brings its grant. A limit that is hit becomes the tool's result.

    The code may call `allowed_tools`, by default all that are on offer, each through the hooks and the
    gate. `timeout` does not count the time that those calls take.
    """

    def __init__(
        self,
        *,
        timeout: float = 10,
        max_memory_mb: int = 256,
        max_output: int = MAX_OUTPUT,
        allowed_tools: Sequence[str] | None = None,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        check_limits("CodeExecution", timeout=timeout, max_memory_mb=max_memory_mb, max_output=max_output)
        check_lists("CodeExecution", allowed_tools=allowed_tools)
        if find_spec("pydantic_monty") is None:
            raise MissingExtraError("CodeExecution", "code")
        self._timeout = timeout
        self._max_memory_mb = max_memory_mb
        self._max_output = max_output
        self._allowed = None if allowed_tools is None else tuple(allowed_tools)
        about = _ABOUT.format(timeout=timeout, memory=max_memory_mb)
        if self._allowed != ():
            which = f"The tools {', '.join(self._allowed)}" if self._allowed else "Your other tools"
            about += _ABOUT_TOOLS.format(which=which)
        tool = Tool(self._run_code, name="run_code", description=about, effects="code.run")
        self._tools: FunctionToolset[AgentDepsT] = FunctionToolset([tool.replace(brings_grant=True)])

    def get_toolset(self) -> AbstractToolset[AgentDepsT]:
        return self._tools

    def get_required_features(self) -> Iterable[RuntimeCapability]:
        return (RuntimeCapability.CODE_EXECUTION,)

    async def _run_code(self, ctx: RunContext[Any], code: str) -> str:
        import pydantic_monty as monty

        if len(code) > MAX_CODE:
            raise ToolFailed(f"The code is longer than the limit of {MAX_CODE:,} characters.")
        calls, output = _Calls(ctx), Excerpt(self._max_output)
        # A load is read back from the transcript, which calls from inside a tool never reach.
        offered = (tool for tool in ctx.turn.tools if tool.name not in (ctx.tool_name, LOADER))
        tools = [tool for tool in offered if self._allowed is None or tool.name in self._allowed]
        tools.sort(key=lambda tool: tool.name.isidentifier())  # `a_b` keeps its name if there is an `a-b`
        functions = {_identifier(tool.name): calls.function(tool) for tool in tools}
        try:
            value = await calls.serve(self._evaluate(code, functions, output))
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise ToolFailed(_joined(output, clip(error.display(), self._max_output))) from None
        except monty.MontyError as error:
            problem = f"The sandbox stopped the code, probably at its time or memory limit. {error}"
            raise ToolFailed(_joined(output, problem)) from None
        shown = "" if value is None else clip(_text(value), self._max_output)
        return _joined(output, shown) or "[The code ran, printed nothing and gave no value.]"

    async def _evaluate(self, code: str, functions: dict[str, Any], output: Excerpt) -> Any:
        from pydantic_monty import AsyncMonty, ResourceLimits

        limits = ResourceLimits(
            max_feed_duration_secs=self._timeout,
            max_total_sleep_secs=self._timeout,
            max_memory=self._max_memory_mb * 2**20,
        )
        async with AsyncMonty(max_processes=1) as pool, pool.checkout(limits=limits) as session:
            return await session.feed_run(
                code.encode("utf-8", "replace").decode(),
                external_lookup=functions,
                print_callback=lambda _, text: output.add(text),
            )


class _Calls:
    """The tool calls of one script. It can catch what the model would be told, but no fault of the host's."""

    def __init__(self, ctx: RunContext[Any]) -> None:
        self._ctx = ctx
        self._context = contextvars.copy_context()
        self._running: list[asyncio.Task[ToolResultPart]] = []
        self._fault: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._over = False

    def function(self, tool: ToolDefinition) -> Callable[..., Awaitable[Any]]:
        names = list(tool.parameters_json_schema.get("properties", ()))

        async def call(*positional: Any, **keywords: Any) -> Any:
            if len(positional) > len(names) or keywords.keys() & names[: len(positional)]:
                raise TypeError(f"{tool.name} takes each of these once: {', '.join(names) or 'nothing'}.")
            args = to_plain(dict(zip(names, positional, strict=False)) | keywords)
            if self._over or self._fault.done():
                raise RuntimeError("The script is over.")
            task = asyncio.create_task(self._call(tool.name, args), context=self._context.copy())
            self._running.append(task)
            result = await asyncio.shield(task)
            if not isinstance(result, ToolReturnPart):
                raise ValueError(result.content)
            if result.outcome != "success":
                raise _ERRORS[result.outcome](result.model_response_str())
            return result.content

        return call

    async def _call(self, name: str, args: dict[str, Any]) -> ToolResultPart:
        try:
            return await self._ctx.turn.call_tool(self._ctx, name, args)
        except Exception as error:
            if not self._fault.done():
                self._fault.set_result(error)
            return ToolReturnPart(name, "The turn has failed.", outcome="failed")

    async def serve(self, evaluation: Awaitable[Any]) -> Any:
        """The script's value. Calls that it left running finish first, so that their outcomes are known."""
        script = asyncio.ensure_future(evaluation)
        try:
            await asyncio.wait([script, self._fault], return_when=asyncio.FIRST_COMPLETED)
            self._over = True
            script.cancel()
            await asyncio.wait([script, *self._running])
        finally:
            self._over = True
            for task in (script, *self._running):
                task.cancel()
            await asyncio.gather(script, *self._running, return_exceptions=True)
        if self._fault.done():
            raise self._fault.result()
        return script.result()


def _identifier(name: str) -> str:
    name = re.sub(r"-|^(?=\d)", "_", name)
    return f"{name}_" if iskeyword(name) else name


def _text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else to_json(value).decode()
    except (TypeError, ValueError, OverflowError, RecursionError):
        return "[The value has no JSON form. Print it instead.]"


def _joined(printed: Excerpt, last: str) -> str:
    return "\n".join(filter(None, [str(printed).removesuffix("\n"), last]))
