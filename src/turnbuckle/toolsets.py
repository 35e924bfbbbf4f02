"""Groups of tools, which may change from one step to the next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Generic, Self, TypeAlias, TypeVar, Unpack, overload

from turnbuckle.exceptions import UserError
from turnbuckle.tools import Tool, ToolOptions
from turnbuckle.turn.run_context import AgentDepsT, RunContext

__all__ = ["AbstractToolset", "AgentToolset", "FunctionToolset"]

F = TypeVar("F", bound=Callable[..., Any])


class AbstractToolset(ABC, Generic[AgentDepsT]):
    """A source of tools. It is entered once for each turn, and turns may overlap."""

    _granted_effects: tuple[str, ...] = ()
    """Those that its tools bring a grant for, so that a plan can say so before the tools are listed."""

    @abstractmethod
    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> Sequence[Tool]:
        """The tools for this step. Return the same sequence object for as long as they are unchanged."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        return None


AgentToolset: TypeAlias = (
    AbstractToolset[AgentDepsT]
    | Callable[
        [RunContext[AgentDepsT]],
        AbstractToolset[AgentDepsT] | Awaitable[AbstractToolset[AgentDepsT] | None] | None,
    ]
)
"""A toolset, or a function that gives one or None at each step."""


class _Options(ToolOptions, total=False):
    retries: int | None
    """What PydanticAI's decorators call `max_retries`."""


def _tool_of(function: Callable[..., Any], takes_ctx: bool | None, options: _Options) -> Tool:
    named: dict[str, Any] = {"max_retries" if key == "retries" else key: v for key, v in options.items()}
    return Tool(function, takes_ctx=takes_ctx, **named)


class ToolDecorators(ABC):
    """Gives `@x.tool` and `@x.tool_plain` to a class that has `add_tool`. Both return the function."""

    __slots__ = ()

    @abstractmethod
    def add_tool(self, tool: Tool) -> None: ...

    @overload
    def tool(self, function: F, /, **options: Unpack[_Options]) -> F: ...
    @overload
    def tool(self, /, **options: Unpack[_Options]) -> Callable[[F], F]: ...
    def tool(self, function: Any = None, /, **options: Unpack[_Options]) -> Any:
        """Add a function whose first parameter is the `RunContext`."""
        register = partial(self._register_function, True, options)
        return register if function is None else register(function)

    @overload
    def tool_plain(self, function: F, /, **options: Unpack[_Options]) -> F: ...
    @overload
    def tool_plain(self, /, **options: Unpack[_Options]) -> Callable[[F], F]: ...
    def tool_plain(self, function: Any = None, /, **options: Unpack[_Options]) -> Any:
        """Add a function that takes no `RunContext`."""
        register = partial(self._register_function, False, options)
        return register if function is None else register(function)

    def _register_function(self, takes_ctx: bool, options: _Options, function: F) -> F:
        self.add_tool(Tool.of(_tool_of(function, takes_ctx, options)))
        return function


class FunctionToolset(AbstractToolset[AgentDepsT], ToolDecorators):
    """Tools made from functions. One that is added during a turn is offered from the next step."""

    def __init__(self, tools: Iterable[Callable[..., Any]] = (), *, id: str | None = None) -> None:
        self.id = id
        self.tools: dict[str, Tool] = {}
        self.on_change: list[Callable[[], None]] = []
        """Called after each addition."""
        self._offered: tuple[Tool, ...] | None = None
        for each in tools:
            self.add_tool(Tool.of(each))

    def add_tool(self, tool: Tool) -> None:
        tool = Tool.of(tool)
        if tool.name in self.tools:
            raise UserError(f"There are two tools named {tool.name!r}. Give one of them another name=.")
        self.tools[tool.name] = tool
        self._offered = None
        for listener in self.on_change:
            listener()

    def add_function(
        self, function: Callable[..., Any], takes_ctx: bool | None = None, **options: Unpack[_Options]
    ) -> Tool:
        made = _tool_of(function, takes_ctx, options)
        self.add_tool(made)
        return made

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> Sequence[Tool]:
        if self._offered is None:
            self._offered = tuple(self.tools.values())
        return self._offered
