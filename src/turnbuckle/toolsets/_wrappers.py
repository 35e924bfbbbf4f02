"""Toolsets that wrap other toolsets. They filter and edit tools, and never run one."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any, Self, TypeAlias

from turnbuckle._threads import call_off_loop, in_thread
from turnbuckle.exceptions import UserError
from turnbuckle.tools import Tool
from turnbuckle.toolsets._base import AbstractToolset
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.run_context import AgentDepsT, RunContext

Filter: TypeAlias = Callable[[RunContext[Any], ToolDefinition], bool | Awaitable[bool]]
Prepare: TypeAlias = Callable[
    [RunContext[Any], list[ToolDefinition]],
    Sequence[ToolDefinition] | Awaitable[Sequence[ToolDefinition] | None] | None,
]
Approves: TypeAlias = Callable[[RunContext[Any], ToolDefinition, dict[str, Any]], bool | Awaitable[bool]]


class CombinedToolset(AbstractToolset[AgentDepsT]):
    """The tools of several toolsets, in order."""

    def __init__(self, toolsets: Sequence[AbstractToolset[AgentDepsT]]) -> None:
        self.toolsets = list(toolsets)
        self._granted_effects = tuple(effect for each in self.toolsets for effect in each._granted_effects)
        self._last: tuple[list[Sequence[Tool]], Sequence[Tool]] = [], ()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as entered:
            for toolset in self.toolsets:
                await entered.enter_async_context(toolset)
            entered.pop_all()
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        async with AsyncExitStack() as leaving:
            for toolset in self.toolsets:
                leaving.push_async_callback(toolset.__aexit__, *exc_info)

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> Sequence[Tool]:
        lists = [await toolset.get_tools(ctx) for toolset in self.toolsets]
        before, tools = self._last
        if len(before) != len(lists) or not all(map(operator.is_, before, lists)):
            tools = tuple(tool for each in lists for tool in each)
            self._last = lists, tools
        return tools


class WrapperToolset(AbstractToolset[AgentDepsT]):
    """Behaves as `wrapped` does. Override `get_tools` to change what is offered."""

    def __init__(self, wrapped: AbstractToolset[AgentDepsT]) -> None:
        self.wrapped = wrapped
        self._granted_effects = wrapped._granted_effects

    async def __aenter__(self) -> Self:
        await self.wrapped.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.wrapped.__aexit__(*exc_info)

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> Sequence[Tool]:
        return await self.wrapped.get_tools(ctx)


class FilteredToolset(WrapperToolset[AgentDepsT]):
    """Offers the tools for which `filter_func(ctx, tool_def)` is true at that step. No other can run."""

    def __init__(self, wrapped: AbstractToolset[AgentDepsT], filter_func: Filter) -> None:
        super().__init__(wrapped)
        self.filter_func = filter_func

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> Sequence[Tool]:
        tools = await super().get_tools(ctx)
        judged = (self.filter_func(ctx, tool.definition) for tool in tools)
        # A sync filter checks all the tools in a single call to a thread.
        verdicts: Iterable[Any] = (
            judged if iscoroutinefunction(self.filter_func) else await in_thread(list, judged)
        )
        return [
            tool
            for tool, verdict in zip(tools, verdicts, strict=True)
            if (await verdict if isawaitable(verdict) else verdict)
        ]


class PreparedToolset(WrapperToolset[AgentDepsT]):
    """`prepare_func(ctx, tool_defs)` returns the definitions to offer at that step, edited or not."""

    def __init__(self, wrapped: AbstractToolset[AgentDepsT], prepare_func: Prepare) -> None:
        super().__init__(wrapped)
        self.prepare_func = prepare_func

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> Sequence[Tool]:
        tools = {tool.name: tool for tool in await super().get_tools(ctx)}
        prepared = await call_off_loop(self.prepare_func, ctx, [tool.definition for tool in tools.values()])
        for definition in prepared or ():
            if definition.name not in tools:
                raise UserError(
                    f"Preparing tools may edit or drop them, but {definition.name!r} was added or renamed. "
                    "Use toolset.renamed(...) to rename one."
                )
        return [tools[definition.name]._copy(definition=definition) for definition in prepared or ()]


class _EditedToolset(WrapperToolset[AgentDepsT]):
    """Applies the same edit at every step, so the result is cached until the wrapped list changes."""

    _last: tuple[Sequence[Tool], Sequence[Tool]] = (), ()

    @abstractmethod
    def _edited(self, tool: Tool) -> Tool: ...

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> Sequence[Tool]:
        tools = await super().get_tools(ctx)
        before, edited = self._last
        if tools is not before:
            edited = tuple(map(self._edited, tools))
            self._last = tools, edited
        return edited


class PrefixedToolset(_EditedToolset[AgentDepsT]):
    """Offers each tool as `<prefix>_<name>`."""

    def __init__(self, wrapped: AbstractToolset[AgentDepsT], prefix: str) -> None:
        super().__init__(wrapped)
        self.prefix = prefix

    def _edited(self, tool: Tool) -> Tool:
        return tool.replace(name=f"{self.prefix}_{tool.name}")


class RenamedToolset(_EditedToolset[AgentDepsT]):
    """Renames tools. `name_map` maps each new name to the original name. Other tools keep their names."""

    def __init__(self, wrapped: AbstractToolset[AgentDepsT], name_map: Mapping[str, str]) -> None:
        super().__init__(wrapped)
        self._new_names = {old: new for new, old in name_map.items()}
        if len(self._new_names) < len(name_map):
            raise UserError("name_map gives one tool two new names. Keep one of them.")

    def _edited(self, tool: Tool) -> Tool:
        return tool.replace(name=self._new_names.get(tool.name, tool.name))


class ApprovalRequiredToolset(_EditedToolset[AgentDepsT]):
    """Requires approval for every call, or where `approval_required_func(ctx, tool_def, args)` is true."""

    def __init__(
        self, wrapped: AbstractToolset[AgentDepsT], approval_required_func: Approves | None = None
    ) -> None:
        super().__init__(wrapped)
        self._asks = approval_required_func

    def _edited(self, tool: Tool) -> Tool:
        if self._asks is None:
            return tool.replace(requires_approval=True)
        return tool.replace(asks_when=(*tool.asks_when, partial(_asks_about, self._asks, tool.definition)))


async def _asks_about(
    asks: Approves, definition: ToolDefinition, ctx: RunContext[Any], args: dict[str, Any]
) -> bool:
    return bool(await call_off_loop(asks, ctx, definition, dict(args)))


class DeferredLoadingToolset(_EditedToolset[AgentDepsT]):
    """Hides every tool, or those in `tool_names`, until the model finds it by searching."""

    def __init__(self, wrapped: AbstractToolset[AgentDepsT], tool_names: Sequence[str] | None = None) -> None:
        super().__init__(wrapped)
        self._names = [tool_names] if isinstance(tool_names, str) else tool_names

    def _edited(self, tool: Tool) -> Tool:
        return tool.replace(defer_loading=True) if self._names is None or tool.name in self._names else tool


class SetMetadataToolset(_EditedToolset[AgentDepsT]):
    """Merges `metadata` into each tool's metadata, for filters and hooks to read."""

    def __init__(self, wrapped: AbstractToolset[AgentDepsT], metadata: Mapping[str, Any]) -> None:
        super().__init__(wrapped)
        self._metadata = metadata

    def _edited(self, tool: Tool) -> Tool:
        return tool.replace(metadata={**(tool.definition.metadata or {}), **self._metadata})
