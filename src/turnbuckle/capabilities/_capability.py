"""A capability that needs no subclass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from turnbuckle.capabilities.abstract import AbstractCapability, Contribution, Instructions, as_instructions
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset, FunctionToolset, ToolDecorators
from turnbuckle.turn.run_context import AgentDepsT

F = TypeVar("F", bound=Callable[..., Any])


class Capability(AbstractCapability[AgentDepsT], ToolDecorators):
    """Instructions and tools that belong together."""

    def __init__(
        self,
        *,
        instructions: Instructions = None,
        tools: Iterable[Callable[..., Any]] = (),
        toolsets: Iterable[AbstractToolset[AgentDepsT]] = (),
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        self._instructions = list(as_instructions(instructions))
        self._tools: FunctionToolset[AgentDepsT] = FunctionToolset(tools)
        self._toolsets = tuple(toolsets)

    def add_tool(self, tool: Tool) -> None:
        self._tools.add_tool(tool)

    def instructions(self, function: F) -> F:
        """Add instructions that are worked out at each step."""
        self._instructions.append(function)
        return function

    def get_instructions(self) -> Instructions:
        return self._instructions

    def get_toolset(self) -> AbstractToolset[AgentDepsT] | None:
        return self._tools

    def _contributions(self) -> list[Contribution]:
        (own,) = super()._contributions()
        return [replace(own, toolsets=own.toolsets + self._toolsets, growing=(self._instructions,))]
