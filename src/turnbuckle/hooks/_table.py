"""The 33 hook points: seven stages with four phases each, and five that stand alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from turnbuckle._record import Record
from turnbuckle.exceptions import (
    ModelRetry,
    Signal,
    SkipModelRequest,
    SkipToolExecution,
    SkipToolValidation,
)
from turnbuckle.messages import ModelResponse
from turnbuckle.messages._events import Event
from turnbuckle.models import ModelRequestContext
from turnbuckle.turn.nodes import AgentNode, NodeResult
from turnbuckle.turn.result import AgentRunResult


class Stage(Record, frozen=True):
    """A step that hooks can surround. A type of None means that any value will do, None included."""

    name: str
    given: tuple[str, ...]
    """Keywords that describe the step and never change."""
    value: str | None
    """The keyword of the step's input, which before hooks return and a wrap passes to its handler."""
    value_type: Any
    result: str
    """The keyword of the step's result, which after hooks return."""
    result_type: Any
    skip: tuple[type[Signal], str] | None = None
    """The signal that a hook raises to skip the step, and the attribute that holds its result."""
    failure: type[Signal] | None = None
    """The one signal that error hooks see, because it is how this step fails."""


_TOOL, _OUTPUT = ("call", "tool_def"), ("output_context",)

# fmt: off
STAGES = (
    Stage("run", (), None, None, "result", AgentRunResult),
    Stage("node_run", (), "node", AgentNode, "result", NodeResult),
    Stage("model_request", (), "request_context", ModelRequestContext, "response", ModelResponse,
          skip=(SkipModelRequest, "response")),
    Stage("tool_validate", _TOOL, "args", str | Mapping, "args", Mapping,
          skip=(SkipToolValidation, "validated_args"), failure=ModelRetry),
    Stage("tool_execute", _TOOL, "args", Mapping, "result", None, skip=(SkipToolExecution, "result")),
    Stage("output_validate", _OUTPUT, "output", str | Mapping, "output", None, failure=ModelRetry),
    Stage("output_process", _OUTPUT, "output", None, "output", None),
)
# fmt: on


class Point(Record, frozen=True):
    """One place where hooks fire."""

    name: str
    """The point's name on `Hooks.on`."""
    method: str
    """The point's method name on `AbstractCapability`."""
    phase: Literal["before", "after", "wrap", "error", "answer", "stream"]
    keywords: tuple[str, ...]
    """What a hook is given after `ctx`."""
    passes_on: str | None = None
    """The keyword argument that a hook's return value replaces for the next hook."""
    returns: Any = None
    stage: Stage | None = None
    positional: bool = False

    @property
    def signature(self) -> str:
        star = ["*"] if self.keywords and not self.positional else []
        return f"({', '.join(['ctx', *star, *self.keywords])})"


def _points_of(stage: Stage) -> tuple[Point, ...]:
    name, result, result_type = stage.name, stage.result, stage.result_type
    inputs = (*stage.given, stage.value) if stage.value else ()
    with_result = inputs if result in inputs else (*inputs, result)
    before, after, positional = f"before_{name}", f"after_{name}", name == "model_request"
    return (
        Point(before, before, "before", inputs, stage.value, stage.value_type, stage, positional),
        Point(after, after, "after", with_result, result, result_type, stage),
        Point(name, f"wrap_{name}", "wrap", (*inputs, "handler"), None, result_type, stage),
        Point(f"{name}_error", f"on_{name}_error", "error", (*inputs, "error"), None, result_type, stage),
    )


_ALONE = (
    *(
        Point(name, name, "before", ("tool_defs",), "tool_defs", list | tuple, positional=True)
        for name in ("prepare_tools", "prepare_output_tools")
    ),
    Point("deferred_tool_calls", "handle_deferred_tool_calls", "answer", ("requests",)),
    Point("run_event_stream", "wrap_run_event_stream", "stream", ("stream",)),
    Point("event", "on_event", "before", ("event",), "event", Event, positional=True),
)

POINTS = {point.name: point for point in (*(p for stage in STAGES for p in _points_of(stage)), *_ALONE)}
