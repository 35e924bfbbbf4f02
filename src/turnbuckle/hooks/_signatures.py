"""The types of `Hooks.on`, for editors and type checkers. Nothing imports this at run time."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Protocol, TypeAlias, TypeVar, overload

from turnbuckle.hooks._methods import (
    RawOutput,
    RawToolArgs,
    ValidatedToolArgs,
    WrapModelRequestHandler,
    WrapNodeRunHandler,
    WrapOutputProcessHandler,
    WrapOutputValidateHandler,
    WrapRunHandler,
    WrapToolExecuteHandler,
    WrapToolValidateHandler,
)
from turnbuckle.messages import AgentStreamEvent, ModelResponse, ToolCallPart
from turnbuckle.models import ModelRequestContext
from turnbuckle.output import OutputContext
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.nodes import AgentNode, NodeResult
from turnbuckle.turn.pending import Answers, DeferredToolRequests
from turnbuckle.turn.result import AgentRunResult
from turnbuckle.turn.run_context import RunContext

T = TypeVar("T")
F = TypeVar("F")
E = TypeVar("E")
MaybeAsync: TypeAlias = T | Awaitable[T]


class Registrar(Protocol[F]):
    @overload
    def __call__(self, function: F, /) -> F: ...
    @overload
    def __call__(self, *, timeout: float | None = None) -> Callable[[F], F]: ...


class ToolRegistrar(Protocol[F]):
    @overload
    def __call__(self, function: F, /) -> F: ...
    @overload
    def __call__(
        self, *, tools: Iterable[str] | None = None, timeout: float | None = None
    ) -> Callable[[F], F]: ...


class BeforeRunHook(Protocol):
    def __call__(self, ctx: RunContext[Any], /) -> MaybeAsync[None]: ...


class AfterRunHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, result: AgentRunResult[Any]
    ) -> MaybeAsync[AgentRunResult[Any]]: ...


class RunHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, handler: WrapRunHandler
    ) -> MaybeAsync[AgentRunResult[Any]]: ...


class RunErrorHook(Protocol):
    def __call__(self, ctx: RunContext[Any], /, *, error: Exception) -> MaybeAsync[AgentRunResult[Any]]: ...


class BeforeNodeRunHook(Protocol):
    def __call__(self, ctx: RunContext[Any], /, *, node: AgentNode) -> MaybeAsync[AgentNode]: ...


class AfterNodeRunHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, node: AgentNode, result: NodeResult
    ) -> MaybeAsync[NodeResult]: ...


class NodeRunHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, node: AgentNode, handler: WrapNodeRunHandler
    ) -> MaybeAsync[NodeResult]: ...


class NodeRunErrorHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, node: AgentNode, error: Exception
    ) -> MaybeAsync[NodeResult]: ...


class BeforeModelRequestHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], request_context: ModelRequestContext, /
    ) -> MaybeAsync[ModelRequestContext]: ...


class AfterModelRequestHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, request_context: ModelRequestContext, response: ModelResponse
    ) -> MaybeAsync[ModelResponse]: ...


class ModelRequestHook(Protocol):
    def __call__(
        self,
        ctx: RunContext[Any],
        /,
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> MaybeAsync[ModelResponse]: ...


class ModelRequestErrorHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, request_context: ModelRequestContext, error: Exception
    ) -> MaybeAsync[ModelResponse]: ...


class BeforeToolValidateHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, call: ToolCallPart, tool_def: ToolDefinition, args: RawToolArgs
    ) -> MaybeAsync[RawToolArgs]: ...


class AfterToolValidateHook(Protocol):
    def __call__(
        self,
        ctx: RunContext[Any],
        /,
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
    ) -> MaybeAsync[ValidatedToolArgs]: ...


class ToolValidateHook(Protocol):
    def __call__(
        self,
        ctx: RunContext[Any],
        /,
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: RawToolArgs,
        handler: WrapToolValidateHandler,
    ) -> MaybeAsync[ValidatedToolArgs]: ...


class ToolValidateErrorHook(Protocol):
    def __call__(
        self,
        ctx: RunContext[Any],
        /,
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: RawToolArgs,
        error: Exception,
    ) -> MaybeAsync[ValidatedToolArgs]: ...


class BeforeToolExecuteHook(Protocol):
    def __call__(
        self,
        ctx: RunContext[Any],
        /,
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
    ) -> MaybeAsync[ValidatedToolArgs]: ...


class AfterToolExecuteHook(Protocol):
    def __call__(
        self,
        ctx: RunContext[Any],
        /,
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        result: Any,
    ) -> Any: ...


class ToolExecuteHook(Protocol):
    def __call__(
        self,
        ctx: RunContext[Any],
        /,
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any: ...


class ToolExecuteErrorHook(Protocol):
    def __call__(
        self,
        ctx: RunContext[Any],
        /,
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        error: Exception,
    ) -> Any: ...


class BeforeOutputValidateHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, output_context: OutputContext, output: RawOutput
    ) -> MaybeAsync[RawOutput]: ...


class AfterOutputValidateHook(Protocol):
    def __call__(self, ctx: RunContext[Any], /, *, output_context: OutputContext, output: Any) -> Any: ...


class OutputValidateHook(Protocol):
    def __call__(
        self,
        ctx: RunContext[Any],
        /,
        *,
        output_context: OutputContext,
        output: RawOutput,
        handler: WrapOutputValidateHandler,
    ) -> Any: ...


class OutputValidateErrorHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, output_context: OutputContext, output: RawOutput, error: Exception
    ) -> Any: ...


class BeforeOutputProcessHook(Protocol):
    def __call__(self, ctx: RunContext[Any], /, *, output_context: OutputContext, output: Any) -> Any: ...


class AfterOutputProcessHook(Protocol):
    def __call__(self, ctx: RunContext[Any], /, *, output_context: OutputContext, output: Any) -> Any: ...


class OutputProcessHook(Protocol):
    def __call__(
        self,
        ctx: RunContext[Any],
        /,
        *,
        output_context: OutputContext,
        output: Any,
        handler: WrapOutputProcessHandler,
    ) -> Any: ...


class OutputProcessErrorHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, output_context: OutputContext, output: Any, error: Exception
    ) -> Any: ...


class PrepareToolsHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition], /
    ) -> MaybeAsync[list[ToolDefinition]]: ...


class PrepareOutputToolsHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition], /
    ) -> MaybeAsync[list[ToolDefinition]]: ...


class DeferredToolCallsHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, requests: DeferredToolRequests
    ) -> MaybeAsync[Answers | None]: ...


class RunEventStreamHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], /, *, stream: AsyncIterable[AgentStreamEvent]
    ) -> MaybeAsync[AsyncIterable[AgentStreamEvent]]: ...


class EventHook(Protocol):
    def __call__(
        self, ctx: RunContext[Any], event: AgentStreamEvent, /
    ) -> MaybeAsync[AgentStreamEvent | None]: ...


class EventRegistrar(Protocol):
    @overload
    def __call__(
        self, kind: type[E], /, *kinds: type[E], timeout: float | None = None
    ) -> Callable[[Callable[[RunContext[Any], E], T]], Callable[[RunContext[Any], E], T]]: ...
    @overload
    def __call__(self, function: EventHook, /) -> EventHook: ...
    @overload
    def __call__(self, *, timeout: float | None = None) -> Callable[[EventHook], EventHook]: ...


class On(Protocol):
    before_run: Registrar[BeforeRunHook]
    after_run: Registrar[AfterRunHook]
    run: Registrar[RunHook]
    run_error: Registrar[RunErrorHook]
    before_node_run: Registrar[BeforeNodeRunHook]
    after_node_run: Registrar[AfterNodeRunHook]
    node_run: Registrar[NodeRunHook]
    node_run_error: Registrar[NodeRunErrorHook]
    before_model_request: Registrar[BeforeModelRequestHook]
    after_model_request: Registrar[AfterModelRequestHook]
    model_request: Registrar[ModelRequestHook]
    model_request_error: Registrar[ModelRequestErrorHook]
    before_tool_validate: ToolRegistrar[BeforeToolValidateHook]
    after_tool_validate: ToolRegistrar[AfterToolValidateHook]
    tool_validate: ToolRegistrar[ToolValidateHook]
    tool_validate_error: ToolRegistrar[ToolValidateErrorHook]
    before_tool_execute: ToolRegistrar[BeforeToolExecuteHook]
    after_tool_execute: ToolRegistrar[AfterToolExecuteHook]
    tool_execute: ToolRegistrar[ToolExecuteHook]
    tool_execute_error: ToolRegistrar[ToolExecuteErrorHook]
    before_output_validate: Registrar[BeforeOutputValidateHook]
    after_output_validate: Registrar[AfterOutputValidateHook]
    output_validate: Registrar[OutputValidateHook]
    output_validate_error: Registrar[OutputValidateErrorHook]
    before_output_process: Registrar[BeforeOutputProcessHook]
    after_output_process: Registrar[AfterOutputProcessHook]
    output_process: Registrar[OutputProcessHook]
    output_process_error: Registrar[OutputProcessErrorHook]
    prepare_tools: Registrar[PrepareToolsHook]
    prepare_output_tools: Registrar[PrepareOutputToolsHook]
    deferred_tool_calls: Registrar[DeferredToolCallsHook]
    run_event_stream: Registrar[RunEventStreamHook]
    event: EventRegistrar
