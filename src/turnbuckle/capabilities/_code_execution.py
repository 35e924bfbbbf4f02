"""Defines `CodeExecution`, which runs the model's Python in pydantic-monty. Only tools give it I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from keyword import iskeyword
from typing import Any

from turnbuckle._text import to_json
from turnbuckle.capabilities._bounded import MAX_OUTPUT, Excerpt, check_limits, check_lists, clip
from turnbuckle.capabilities._deferred import LOADER, SEARCHER
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import MissingExtraError, ToolFailed
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset, FunctionToolset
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


class CodeExecution(AbstractCapability[AgentDepsT]):
    """Adds the tool `run_code`, with its grant. If the code hits a limit, the tool's result says so.

    The code may call `allowed_tools`, which by default are all the tools on offer. Each call goes through the
    hooks and the gate. `timeout` does not count the time that those calls take.
    """

    description = "Run Python in a sandbox, to calculate or to combine tools."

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

        from turnbuckle.capabilities._code_script import Script

        if len(code) > MAX_CODE:
            raise ToolFailed(f"The code is longer than the limit of {MAX_CODE:,} characters.")
        # Leave out the tools that load and search. Their results must be in the transcript to take effect,
        # and calls made from code never get there.
        offered = (tool for tool in ctx.turn.tools if tool.name not in (ctx.tool_name, LOADER, SEARCHER))
        tools = [tool for tool in offered if self._allowed is None or tool.name in self._allowed]
        tools.sort(key=lambda tool: tool.name.isidentifier())  # `a_b` keeps its name if there is an `a-b`
        limits = monty.ResourceLimits(
            max_feed_duration_secs=self._timeout,
            max_total_sleep_secs=self._timeout,
            max_memory=self._max_memory_mb * 2**20,
        )
        output = Excerpt(self._max_output)
        script = Script(ctx, {_identifier(tool.name): tool for tool in tools})
        try:
            value = await script.run(code.encode("utf-8", "replace").decode(), limits, output.add)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise ToolFailed(_joined(output, clip(error.display(), self._max_output))) from None
        except monty.MontyError as error:
            problem = f"The sandbox stopped the code, probably at its time or memory limit. {error}"
            raise ToolFailed(_joined(output, problem)) from None
        shown = "" if value is None else clip(_text(value), self._max_output)
        return _joined(output, shown) or "[The code ran, printed nothing and gave no value.]"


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
