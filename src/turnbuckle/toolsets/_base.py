"""Defines `AbstractToolset`, `FunctionToolset` and the `@x.tool` decorators."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import signature
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Self,
    TypeAlias,
    Unpack,
    overload,
)

from typing_extensions import ParamSpec, TypeVar

from turnbuckle._ported import TOOLSET_METHODS
from turnbuckle.exceptions import UserError
from turnbuckle.tools import Tool, ToolOptions
from turnbuckle.turn.run_context import AgentDepsT, DepsT, RunContext

if TYPE_CHECKING:
    from turnbuckle.toolsets._wrappers import Approves, Filter, Prepare

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)

WithContext: TypeAlias = Callable[Concatenate[RunContext[DepsT], P], R]


class AbstractToolset(ABC, Generic[AgentDepsT]):
    """A source of tools. It is entered once for each turn, and turns may overlap."""

    _granted_effects: tuple[str, ...] = ()
    """The effects that its tools have their own grants for. A plan shows these before tools are listed."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Refuse PydanticAI's methods that we never call, since an override might be a safety check.
        for name, advice in TOOLSET_METHODS.items():
            if callable(method := getattr(cls, name, None)) and "ctx" in signature(method).parameters:
                raise UserError(f"{cls.__name__}.{name} would never be called. {advice}")

    @abstractmethod
    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> Sequence[Tool]:
        """Return this step's tools. Return the same sequence object for as long as they are unchanged."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        return None

    def filtered(self, filter_func: Filter) -> AbstractToolset[AgentDepsT]:
        from turnbuckle.toolsets._wrappers import FilteredToolset

        return FilteredToolset(self, filter_func)

    def prepared(self, prepare_func: Prepare) -> AbstractToolset[AgentDepsT]:
        from turnbuckle.toolsets._wrappers import PreparedToolset

        return PreparedToolset(self, prepare_func)

    def prefixed(self, prefix: str) -> AbstractToolset[AgentDepsT]:
        from turnbuckle.toolsets._wrappers import PrefixedToolset

        return PrefixedToolset(self, prefix)

    def renamed(self, name_map: Mapping[str, str]) -> AbstractToolset[AgentDepsT]:
        from turnbuckle.toolsets._wrappers import RenamedToolset

        return RenamedToolset(self, name_map)

    def approval_required(
        self, approval_required_func: Approves | None = None
    ) -> AbstractToolset[AgentDepsT]:
        from turnbuckle.toolsets._wrappers import ApprovalRequiredToolset

        return ApprovalRequiredToolset(self, approval_required_func)

    def defer_loading(self, tool_names: Sequence[str] | None = None) -> AbstractToolset[AgentDepsT]:
        from turnbuckle.toolsets._wrappers import DeferredLoadingToolset

        return DeferredLoadingToolset(self, tool_names)

    def with_metadata(self, **metadata: Any) -> AbstractToolset[AgentDepsT]:
        from turnbuckle.toolsets._wrappers import SetMetadataToolset

        return SetMetadataToolset(self, metadata)


AgentToolset: TypeAlias = (
    AbstractToolset[AgentDepsT]
    | Callable[
        [RunContext[AgentDepsT]],
        AbstractToolset[AgentDepsT] | Awaitable[AbstractToolset[AgentDepsT] | None] | None,
    ]
)
"""A toolset, or a function that returns a toolset or None at each step."""


class _Options(ToolOptions, total=False):
    retries: int | None
    """What PydanticAI's decorators call `max_retries`."""


def _tool_of(function: Callable[..., Any], takes_ctx: bool | None, options: _Options) -> Tool:
    named: dict[str, Any] = {"max_retries" if key == "retries" else key: v for key, v in options.items()}
    return Tool(function, takes_ctx=takes_ctx, **named)


class ToolDecorators(ABC, Generic[DepsT]):
    """Adds `@x.tool` and `@x.tool_plain` to a class that has `add_tool`. Both return the function."""

    __slots__ = ()
    _defaults: _Options = {}

    @abstractmethod
    def add_tool(self, tool: Tool) -> None: ...

    @overload
    def tool(
        self, function: WithContext[DepsT, P, R], /, **options: Unpack[_Options]
    ) -> WithContext[DepsT, P, R]: ...
    @overload
    def tool(
        self, /, **options: Unpack[_Options]
    ) -> Callable[[WithContext[DepsT, P, R]], WithContext[DepsT, P, R]]: ...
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
        self.add_tool(Tool.of(_tool_of(function, takes_ctx, self._defaults | options)))
        return function


class FunctionToolset(AbstractToolset[AgentDepsT], ToolDecorators[AgentDepsT]):
    """Tools made from functions. A tool that is added during a turn is offered from the next step."""

    def __init__(
        self, tools: Iterable[Callable[..., Any]] = (), *, id: str | None = None, **options: Unpack[_Options]
    ) -> None:
        """`options` are the defaults for tools made from functions. A `Tool` object keeps its own options."""
        if "instructions" in options:
            raise UserError(f"A toolset has no instructions. {TOOLSET_METHODS['get_instructions']}")
        self._defaults = options
        self.id = id
        self.tools: dict[str, Tool] = {}
        self.on_change: list[Callable[[], None]] = []
        """Callbacks that run after each tool is added."""
        self._offered: tuple[Tool, ...] | None = None
        for each in tools:
            made = isinstance(each, Tool) or not options
            self.add_tool(Tool.of(each) if made else _tool_of(each, None, options))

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
        made = _tool_of(function, takes_ctx, self._defaults | options)
        self.add_tool(made)
        return made

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> Sequence[Tool]:
        if self._offered is None:
            self._offered = tuple(self.tools.values())
        return self._offered
