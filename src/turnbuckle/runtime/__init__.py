"""Prepares a turn, chooses its runtime and model, and provides the runtimes that execute it."""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports

if TYPE_CHECKING:
    from turnbuckle.runtime._base import Runtime
    from turnbuckle.runtime._builder import (
        DefaultTurnContextBuilder,
        TurnContextBuilderProtocol,
        default_context_builder,
    )
    from turnbuckle.runtime._handoff import PromptHandoffRuntime
    from turnbuckle.runtime._hosted import hosted
    from turnbuckle.runtime._native import NativeRuntime
    from turnbuckle.runtime._prompt import compile_prompt
    from turnbuckle.runtime._registry import register_runtime, runtime_names
    from turnbuckle.runtime._text_backends import CliBackendProtocol
    from turnbuckle.runtime.resolve import (
        AgentRuntimeProtocol,
        DefaultRuntimeResolver,
        LLMRuntimeWrapper,
        RuntimeProtocol,
        RuntimeResolver,
        SessionContext,
        clear_runtime_cache,
        get_runtime_cache,
        resolve_runtime,
        set_global_resolver,
    )
    from turnbuckle.turn.context import (
        DeliveryChannels,
        ModelReference,
        PreparedTurnContext,
        RuntimeMode,
        SessionCorrelation,
        ToolSchema,
        TranscriptWindow,
    )
    from turnbuckle.turn.protocols import BuiltinTool, Host, RunBuiltin, Suspension, TurnRuntimeProtocol
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "turnbuckle.runtime._base": "Runtime",
            "turnbuckle.runtime._builder": "DefaultTurnContextBuilder TurnContextBuilderProtocol "
            "default_context_builder",
            "turnbuckle.runtime._handoff": "PromptHandoffRuntime",
            "turnbuckle.runtime._hosted": "hosted",
            "turnbuckle.runtime._native": "NativeRuntime",
            "turnbuckle.runtime._prompt": "compile_prompt",
            "turnbuckle.runtime._registry": "register_runtime runtime_names",
            "turnbuckle.runtime._text_backends": "CliBackendProtocol",
            "turnbuckle.runtime.resolve": "AgentRuntimeProtocol DefaultRuntimeResolver LLMRuntimeWrapper "
            "RuntimeProtocol RuntimeResolver SessionContext clear_runtime_cache "
            "get_runtime_cache resolve_runtime set_global_resolver",
            "turnbuckle.turn.context": "DeliveryChannels ModelReference PreparedTurnContext RuntimeMode "
            "SessionCorrelation ToolSchema TranscriptWindow",
            "turnbuckle.turn.protocols": "BuiltinTool Host RunBuiltin Suspension TurnRuntimeProtocol",
        },
    )

__all__ = [
    "AgentRuntimeProtocol",
    "BuiltinTool",
    "CliBackendProtocol",
    "DefaultRuntimeResolver",
    "DefaultTurnContextBuilder",
    "DeliveryChannels",
    "Host",
    "LLMRuntimeWrapper",
    "ModelReference",
    "NativeRuntime",
    "PreparedTurnContext",
    "PromptHandoffRuntime",
    "RunBuiltin",
    "Runtime",
    "RuntimeMode",
    "RuntimeProtocol",
    "RuntimeResolver",
    "SessionContext",
    "SessionCorrelation",
    "Suspension",
    "ToolSchema",
    "TranscriptWindow",
    "TurnContextBuilderProtocol",
    "TurnRuntimeProtocol",
    "clear_runtime_cache",
    "compile_prompt",
    "default_context_builder",
    "get_runtime_cache",
    "hosted",
    "register_runtime",
    "resolve_runtime",
    "runtime_names",
    "set_global_resolver",
]
