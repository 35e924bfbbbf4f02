"""Capabilities: bundles of instructions, settings, tools and hooks. Each is imported when it is named."""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports

if TYPE_CHECKING:
    from turnbuckle.capabilities._approvals import HandleDeferredToolCalls
    from turnbuckle.capabilities._capability import Capability
    from turnbuckle.capabilities._composite import CombinedCapability, DynamicCapability, WrapperCapability
    from turnbuckle.capabilities._hooks import Hooks
    from turnbuckle.capabilities._thread_executor import ThreadExecutor
    from turnbuckle.capabilities.abstract import AbstractCapability
    from turnbuckle.exceptions import HookTimeoutError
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
    from turnbuckle.output import OutputContext
    from turnbuckle.turn.nodes import AgentNode, NodeResult
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "turnbuckle.capabilities._approvals": "HandleDeferredToolCalls",
            "turnbuckle.capabilities._capability": "Capability",
            "turnbuckle.capabilities._composite": "CombinedCapability DynamicCapability WrapperCapability",
            "turnbuckle.capabilities._hooks": "Hooks",
            "turnbuckle.capabilities._thread_executor": "ThreadExecutor",
            "turnbuckle.capabilities.abstract": "AbstractCapability",
            "turnbuckle.exceptions": "HookTimeoutError",
            "turnbuckle.hooks._methods": "RawOutput RawToolArgs ValidatedToolArgs WrapModelRequestHandler "
            "WrapNodeRunHandler WrapOutputProcessHandler "
            "WrapOutputValidateHandler WrapRunHandler WrapToolExecuteHandler "
            "WrapToolValidateHandler",
            "turnbuckle.output": "OutputContext",
            "turnbuckle.turn.nodes": "AgentNode NodeResult",
        },
    )

__all__ = [
    "AbstractCapability",
    "AgentNode",
    "Capability",
    "CombinedCapability",
    "DynamicCapability",
    "HandleDeferredToolCalls",
    "HookTimeoutError",
    "Hooks",
    "NodeResult",
    "OutputContext",
    "RawOutput",
    "RawToolArgs",
    "ThreadExecutor",
    "ValidatedToolArgs",
    "WrapModelRequestHandler",
    "WrapNodeRunHandler",
    "WrapOutputProcessHandler",
    "WrapOutputValidateHandler",
    "WrapRunHandler",
    "WrapToolExecuteHandler",
    "WrapToolValidateHandler",
    "WrapperCapability",
]
