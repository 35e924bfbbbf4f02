"""What a model is offered at one step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import msgspec

from turnbuckle._record import Record
from turnbuckle.native_tools import AbstractNativeTool

T = TypeVar("T")


class ToolDefinition(Record, frozen=True):
    """A tool as the model sees it. Editing one never loosens what the gate requires of the tool."""

    name: str
    parameters_json_schema: dict[str, Any] = msgspec.field(
        default_factory=lambda: {"type": "object", "properties": {}}
    )
    description: str | None = None
    strict: bool | None = None
    """True demands the provider's strict schema mode and False forbids it. None leaves it to the provider."""
    sequential: bool = False
    kind: Literal["function", "output", "unapproved"] = "function"
    metadata: dict[str, Any] | None = None
    defer_loading: bool = False
    capability_id: str | None = None


class OutputObjectDefinition(Record, frozen=True):
    json_schema: dict[str, Any]
    name: str = "final_result"
    description: str | None = None
    strict: bool | None = None


class ModelRequestParameters(Record, frozen=True, kw_only=True, dict=True):
    """Everything in a request but the messages and settings.

    The host reuses one instance while nothing in it changes, so `derive` encodes tools once per agent.
    """

    instructions: str | None = None
    function_tools: Sequence[ToolDefinition] = ()
    native_tools: Sequence[AbstractNativeTool] = ()
    output_mode: Literal["text", "tool", "native", "prompted"] = "text"
    output_tools: Sequence[ToolDefinition] = ()
    output_object: OutputObjectDefinition | None = None
    """The schema of the text. The provider enforces it only when `output_mode` is "native"."""
    allow_text_output: bool = True

    @property
    def tools(self) -> tuple[ToolDefinition, ...]:
        """All tools on offer.

        Output tools come first, so that a function tool loaded later is added at the end.
        """
        return (*self.output_tools, *self.function_tools) if self.output_tools else tuple(self.function_tools)

    def derive(self, function: Callable[[ModelRequestParameters], T]) -> T:
        """Return `function(self)`, cached. The function must be pure, long-lived and hashable."""
        memo: dict[Any, T] = self.__dict__
        if function not in memo:
            memo[function] = function(self)
        return memo[function]
