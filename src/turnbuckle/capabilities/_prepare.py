"""Capabilities that edit or drop tool definitions at each step."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from msgspec.structs import replace

from turnbuckle.capabilities._calling import value_of
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.frozen import freeze
from turnbuckle.turn.run_context import AgentDepsT, RunContext

ToolsPrepareFunc: TypeAlias = Callable[
    [RunContext[Any], list[ToolDefinition]], list[ToolDefinition] | Awaitable[list[ToolDefinition]]
]
ToolChoice: TypeAlias = str | Sequence[str] | Mapping[str, Any]
"""'all', a name, several names, or metadata that a tool must have."""
ToolSelector: TypeAlias = ToolChoice | Callable[[RunContext[Any], ToolDefinition], bool | Awaitable[bool]]


def chooses(choice: ToolChoice, definition: ToolDefinition) -> bool:
    if isinstance(choice, str):
        return choice in ("all", definition.name)
    if isinstance(choice, Mapping):
        return choice.items() <= (definition.metadata or {}).items()
    return definition.name in choice


@dataclass(eq=False)
class PrepareTools(AbstractCapability[AgentDepsT]):
    """`prepare_func(ctx, tool_defs)` returns the function tools to offer. A dropped tool cannot run."""

    prepare_func: ToolsPrepareFunc

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def prepare_tools(
        self, ctx: RunContext[AgentDepsT], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        prepared: list[ToolDefinition] = await value_of(self.prepare_func, ctx, tool_defs)
        return prepared


@dataclass(eq=False)
class PrepareOutputTools(AbstractCapability[AgentDepsT]):
    """`prepare_func(ctx, tool_defs)` returns the output tools to offer."""

    prepare_func: ToolsPrepareFunc

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def prepare_output_tools(
        self, ctx: RunContext[AgentDepsT], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        prepared: list[ToolDefinition] = await value_of(self.prepare_func, ctx, tool_defs)
        return prepared


class SetToolMetadata(AbstractCapability[AgentDepsT]):
    """Merges its other keywords into the metadata of the chosen tools, for hooks to read."""

    def __init__(
        self,
        tools: ToolSelector = "all",
        *,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
        **metadata: Any,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        self.tools = tools
        self.metadata: dict[str, Any] = freeze(metadata)

    async def prepare_tools(
        self, ctx: RunContext[AgentDepsT], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        tools = self.tools
        return [
            replace(each, metadata=(each.metadata or {}) | self.metadata)
            if (await value_of(tools, ctx, each) if callable(tools) else chooses(tools, each))
            else each
            for each in tool_defs
        ]
