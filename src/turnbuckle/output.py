"""Ways to say how an agent's output is asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from turnbuckle._record import Record
from turnbuckle.messages import ToolCallPart
from turnbuckle.turn.definitions import OutputObjectDefinition, ToolDefinition

__all__ = ["NativeOutput", "OutputContext", "PromptedOutput", "StructuredDict", "TextOutput", "ToolOutput"]


class _Marker(Record, frozen=True):
    output: Any
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ToolOutput(_Marker, frozen=True):
    """The model calls a tool whose arguments are the output. This is the default for any type but `str`."""


class NativeOutput(_Marker, frozen=True):
    """The provider's structured output mode makes the model's text match the schema."""


class PromptedOutput(_Marker, frozen=True):
    """The instructions ask for JSON, for models with neither tools nor structured output."""


class TextOutput(Record, frozen=True):
    """The output is the result of calling `output_function` on the model's text."""

    output_function: Callable[..., Any]


class StructuredDict(Record, frozen=True):
    """The output is plain JSON that matches a JSON Schema."""

    json_schema: dict[str, Any]
    name: str | None = None
    description: str | None = None


class OutputContext(Record, frozen=True):
    """What an output hook is told about the output that it sees."""

    mode: Literal["text", "tool", "native", "prompted"]
    output_type: Any
    object_def: OutputObjectDefinition | None = None
    has_function: bool = False
    tool_call: ToolCallPart | None = None
    tool_def: ToolDefinition | None = None
    allows_text: bool = False
