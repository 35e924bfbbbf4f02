"""Records the spans and metrics. Only this module imports OpenTelemetry."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

from opentelemetry import metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from turnbuckle.capabilities._instrumentation import content
from turnbuckle.exceptions import ApprovalRequired, CallDeferred, ModelAPIError, UsageLimitExceeded
from turnbuckle.hooks._methods import WrapRunHandler, WrapToolExecuteHandler
from turnbuckle.messages import GateDecisionEvent, ModelResponse, ToolCallPart
from turnbuckle.models import ModelRequestContext
from turnbuckle.policy import redact_text
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.result import AgentRunResult
from turnbuckle.turn.run_context import RunContext
from turnbuckle.usage import RequestUsage, RunUsage

Attributes: TypeAlias = dict[str, Any]

_PROVIDERS = {
    "google": "gcp.gemini",
    "xai": "x_ai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
}
_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty")
_MAX_ERROR = 1000


@cache
def exporting_providers() -> tuple[Any, Any]:
    """Return the process's OTLP tracer and meter providers. They are shared, since each has a thread."""
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    tracers = TracerProvider()
    tracers.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return tracers, MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())])


class Telemetry:
    """The tracer and the metric instruments, shared by all runs of one `Instrumentation`."""

    def __init__(self, tracer_provider: Any, meter_provider: Any, include_content: bool) -> None:
        self.tracer = trace.get_tracer("turnbuckle", tracer_provider=tracer_provider)
        self.include_content = include_content
        meter = metrics.get_meter("turnbuckle", meter_provider=meter_provider)
        self.durations = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "How long runs, model requests and tool calls take.",
            explicit_bucket_boundaries_advisory=[0.01 * 2**power for power in range(14)],
        )
        self.tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "The input and output tokens of each model request.",
            explicit_bucket_boundaries_advisory=[4**power for power in range(14)],
        )
        self.decisions = meter.create_counter(
            "turnbuckle.gate.decisions", "{decision}", "The gate's decisions on tool calls."
        )

    @contextmanager
    def operation(
        self, subject: str | None, labels: Attributes, details: Attributes, *, began: int | None = None
    ) -> Iterator[Span]:
        """Open a span and record its duration. The final values of `labels` go on both."""
        name, began = labels["gen_ai.operation.name"], began or time.time_ns()
        with self.tracer.start_as_current_span(
            f"{name} {subject}" if subject else name,
            kind=SpanKind.CLIENT if name == "chat" else SpanKind.INTERNAL,
            attributes=_present(labels | details),
            start_time=began,
            record_exception=False,  # a traceback would expose source code and every chained error's message
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except (ApprovalRequired, CallDeferred):
                raise
            except (Exception, asyncio.CancelledError) as error:
                labels["error.type"] = type(error).__name__
                # Other errors' messages may quote any data that a tool, a hook or the model had.
                shown = self.include_content or isinstance(error, ModelAPIError | UsageLimitExceeded)
                span.set_status(
                    StatusCode.ERROR, redact_text(str(error), limit=_MAX_ERROR) if shown else None
                )
                raise
            finally:
                span.set_attributes(_present(labels))
                self.durations.record(max(time.time_ns() - began, 0) / 1e9, _present(labels))

    async def run(self, ctx: RunContext[Any], handler: WrapRunHandler) -> AgentRunResult[Any]:
        labels = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": _provider(ctx.model.provider if ctx.model else ctx.runtime),
            "gen_ai.request.model": ctx.model.model_name if ctx.model else None,
            "gen_ai.agent.name": ctx.agent_name,
            "turnbuckle.runtime": ctx.runtime,
        }
        details = {"gen_ai.conversation.id": ctx.session_id, "turnbuckle.turn.id": ctx.run_id}
        with self.operation(ctx.agent_name, labels, details) as span:
            ctx.turn.observe(watcher := _Watcher(self, ctx.session_id))
            try:
                result = await handler()
            finally:
                span.set_attributes(_usage(watcher.usage))
            labels["turnbuckle.turn.status"] = result.status
            if self.include_content and span.is_recording():
                # Use the stored prompt, since `ctx.prompt` has not been masked.
                span.set_attribute("gen_ai.input.messages", content.input_messages(result.new_messages()[:1]))
                if result.status == "completed":
                    span.set_attribute("gen_ai.output.messages", content.answer(result.output))
            return result

    async def tool(
        self, call: ToolCallPart, tool: ToolDefinition, args: dict[str, Any], handler: WrapToolExecuteHandler
    ) -> Any:
        labels = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool.name}
        details = {"gen_ai.tool.call.id": call.tool_call_id, "gen_ai.tool.type": "function"}
        with self.operation(tool.name, labels, details) as span:
            shown = self.include_content and span.is_recording()
            if shown:
                span.set_attribute("gen_ai.tool.call.arguments", content.value_text(args))
            result = await handler(args)
            if shown:
                span.set_attribute("gen_ai.tool.call.result", content.value_text(result))
            return result


class _Watcher:
    """The `Observer` of one run."""

    def __init__(self, telemetry: Telemetry, session_id: str | None) -> None:
        self._telemetry = telemetry
        self._details = {"gen_ai.conversation.id": session_id}
        self._began = time.time_ns()
        self.usage = RunUsage()
        """This agent's own usage. The turn's usage includes handoffs, which have their own spans."""

    async def requesting(
        self, request: ModelRequestContext, send: Callable[[], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        name, settings = request.model.model_name, request.model_settings
        labels = _chat(request.model.provider, name)
        details: Attributes = {f"gen_ai.request.{key}": settings.get(key) for key in _SETTINGS}
        details["gen_ai.request.stream"] = request.streaming or None
        with self._telemetry.operation(name, labels, details | self._details) as span:
            if self._telemetry.include_content and span.is_recording():
                span.set_attribute("gen_ai.input.messages", content.input_messages(request.messages))
                if text := request.model_request_parameters.instructions:
                    span.set_attribute(
                        "gen_ai.system_instructions", content.as_json([content.text_part(text)])
                    )
            response = await send()
            self._describe(span, labels, response)
            return response

    def recorded(self, ctx: RunContext[Any], response: ModelResponse) -> None:
        """Trace a response whose request we did not see. The span starts at the message that it answers."""
        began = max(self._began, int(ctx.messages[-1].timestamp.timestamp() * 1e9))
        labels = _chat(response.provider_name or ctx.runtime, response.model_name)
        with self._telemetry.operation(response.model_name, labels, self._details, began=began) as span:
            if self._telemetry.include_content and span.is_recording():
                span.set_attribute("gen_ai.input.messages", content.input_messages(ctx.messages))
            self._describe(span, labels, response)

    def _describe(self, span: Span, labels: Attributes, response: ModelResponse) -> None:
        usage, telemetry = response.usage, self._telemetry
        self.usage.add(usage)
        labels["gen_ai.response.model"] = response.model_name
        details = {
            "gen_ai.response.id": response.provider_response_id,
            "gen_ai.response.finish_reasons": [content.finish_reason(response)],
        }
        span.set_attributes(_present(details) | _usage(usage))
        if telemetry.include_content and span.is_recording():
            span.set_attribute("gen_ai.output.messages", content.output_messages(response))
        if usage.total_tokens:
            for kind, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
                telemetry.tokens.record(count, _present(labels) | {"gen_ai.token.type": kind})

    def decided(self, event: GateDecisionEvent) -> None:
        labels = {"gen_ai.tool.name": event.tool_name, "turnbuckle.gate.verdict": event.verdict}
        details: Attributes = {
            "gen_ai.tool.call.id": event.tool_call_id,
            "turnbuckle.gate.effects": event.effects,
        }
        if self._telemetry.include_content:  # the reason names the targets, which come from the arguments
            details["turnbuckle.gate.reason"] = content.value_text(event.reason)
        self._telemetry.tracer.start_span(
            f"gate_decision {event.tool_name}", attributes=labels | details
        ).end()
        self._telemetry.decisions.add(1, labels)


def _provider(name: str) -> str:
    return _PROVIDERS.get(name, name)


def _chat(provider: str, model: str | None) -> Attributes:
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _provider(provider),
        "gen_ai.request.model": model,
    }


def _usage(usage: RequestUsage | RunUsage) -> Attributes:
    counts = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read.input_tokens": usage.cache_read_tokens,
        "cache_creation.input_tokens": usage.cache_write_tokens,
        "reasoning.output_tokens": usage.output_reasoning_tokens,
    }
    return {f"gen_ai.usage.{name}": count for name, count in counts.items() if count}


def _present(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
