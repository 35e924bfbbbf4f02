"""Turns Python functions into tools that a model may call: builds their schemas and validates arguments."""

from turnbuckle.tools._tool import Tool, ToolOptions, tool
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.pending import (
    DeferredToolRequests,
    DeferredToolResults,
    ToolApproved,
    ToolDenied,
    ToolOutcome,
)
from turnbuckle.turn.run_context import AgentDepsT, RunContext

__all__ = [
    "AgentDepsT",
    "DeferredToolRequests",
    "DeferredToolResults",
    "RunContext",
    "Tool",
    "ToolApproved",
    "ToolDefinition",
    "ToolDenied",
    "ToolOptions",
    "ToolOutcome",
    "tool",
]
