"""A capability that needs no subclass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from msgspec.structs import replace

from turnbuckle.capabilities.abstract import (
    AbstractCapability,
    Contribution,
    Description,
    Instructions,
    as_instructions,
    as_toolsets,
)
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset, AgentToolset, FunctionToolset, ToolDecorators
from turnbuckle.turn.run_context import AgentDepsT

F = TypeVar("F", bound=Callable[..., Any])


class Capability(AbstractCapability[AgentDepsT], ToolDecorators[AgentDepsT]):
    """Instructions and tools that belong together."""

    def __init__(
        self,
        *,
        instructions: Instructions = None,
        tools: Iterable[Callable[..., Any]] = (),
        toolsets: Iterable[AgentToolset[AgentDepsT]] = (),
        id: str | None = None,
        description: Description = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        self._instructions = list(as_instructions(instructions))
        self._tools: FunctionToolset[AgentDepsT] = FunctionToolset(tools)
        self._toolsets = as_toolsets(toolsets)

    def add_tool(self, tool: Tool) -> None:
        self._tools.add_tool(tool)

    @overload
    def instructions(self, function: F, /) -> F: ...
    @overload
    def instructions(self, /) -> Callable[[F], F]: ...
    def instructions(self, function: Any = None, /) -> Any:
        """Add a function that returns instructions at each step."""
        if function is None:
            return self.instructions
        self._instructions.append(function)
        return function

    def get_instructions(self) -> Instructions:
        return self._instructions

    def get_toolset(self) -> AbstractToolset[AgentDepsT] | None:
        return self._tools

    def _contributions(self) -> list[Contribution]:
        (own,) = super()._contributions()
        return [replace(own, toolsets=own.toolsets + self._toolsets, growing=(self._instructions,))]
