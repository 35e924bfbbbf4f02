"""`Instrumentation`: OpenTelemetry spans and metrics, by the GenAI semantic conventions."""

from __future__ import annotations

from typing import Any

from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.exceptions import MissingExtraError
from turnbuckle.hooks._methods import WrapRunHandler, WrapToolExecuteHandler
from turnbuckle.messages import ToolCallPart
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.result import AgentRunResult
from turnbuckle.turn.run_context import RunContext


class Instrumentation(AbstractCapability[Any]):
    """Traces runs, model requests, tool calls and gate decisions, on any runtime.

    The providers default to OpenTelemetry's global ones. With `otlp=True` it makes its own, which export over
    HTTP as the standard `OTEL_*` variables say. Message content is recorded only with `include_content`.
    """

    description = "Record traces and metrics."

    def __init__(
        self,
        *,
        include_content: bool = False,
        otlp: bool = False,
        tracer_provider: Any = None,
        meter_provider: Any = None,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        try:
            from turnbuckle.capabilities._instrumentation.tracing import Telemetry, exporting_providers

            tracers, meters = exporting_providers() if otlp else (None, None)
        except ImportError as error:
            raise MissingExtraError("Instrumentation", "otel") from error
        self._telemetry = Telemetry(tracer_provider or tracers, meter_provider or meters, include_content)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        return await self._telemetry.run(ctx, handler)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        return await self._telemetry.tool(call, tool_def, args, handler)
