"""Agents that act: the same tools, hooks, approvals and audit trail on every runtime."""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports

if TYPE_CHECKING:
    from turnbuckle._version import __version__
    from turnbuckle.agent import Agent, AgentSpec
    from turnbuckle.agent._capture import capture_run_messages
    from turnbuckle.agent._handoff import Handoff, handoff
    from turnbuckle.capabilities._capability import Capability
    from turnbuckle.config import (
        RuntimeCapability,
        RuntimeCapabilityMatrix,
        RuntimeConfig,
        validate_capabilities,
    )
    from turnbuckle.exceptions import (
        AgentRunError,
        ApprovalRequired,
        CallDeferred,
        CapabilityValidationError,
        ModelAPIError,
        ModelHTTPError,
        ModelRetry,
        SessionBusyError,
        SkipModelRequest,
        SkipToolExecution,
        SkipToolValidation,
        ToolFailed,
        TurnSuspended,
        UnexpectedModelBehavior,
        UsageLimitExceeded,
        UserError,
    )
    from turnbuckle.format_prompt import format_as_xml
    from turnbuckle.llm import LLM
    from turnbuckle.messages import (
        AgentStreamEvent,
        AudioUrl,
        BinaryContent,
        DocumentUrl,
        FilePart,
        FinalResultEvent,
        FunctionToolCallEvent,
        FunctionToolResultEvent,
        ImageUrl,
        ModelMessage,
        ModelMessagesTypeAdapter,
        ModelRequest,
        ModelRequestPart,
        ModelResponse,
        ModelResponsePart,
        NativeToolCallPart,
        NativeToolReturnPart,
        PartDeltaEvent,
        PartEndEvent,
        PartStartEvent,
        RetryPromptPart,
        SystemPromptPart,
        TextPart,
        TextPartDelta,
        ThinkingPart,
        ThinkingPartDelta,
        ToolCallPart,
        ToolCallPartDelta,
        ToolReturn,
        ToolReturnPart,
        UserContent,
        UserPromptPart,
        VideoUrl,
    )
    from turnbuckle.models import ModelRequestContext
    from turnbuckle.native_tools import (
        CodeExecutionTool,
        ImageGenerationTool,
        MCPServerTool,
        WebFetchTool,
        WebSearchTool,
        XSearchTool,
    )
    from turnbuckle.output import NativeOutput, PromptedOutput, StructuredDict, TextOutput, ToolOutput
    from turnbuckle.policy import Grant, Policy, Principal
    from turnbuckle.run import AgentRun
    from turnbuckle.settings import ModelSettings
    from turnbuckle.tools import (
        DeferredToolRequests,
        DeferredToolResults,
        RunContext,
        Tool,
        ToolApproved,
        ToolDefinition,
        ToolDenied,
        ToolOutcome,
        tool,
    )
    from turnbuckle.toolsets import (
        AbstractToolset,
        ApprovalRequiredToolset,
        CombinedToolset,
        DeferredLoadingToolset,
        FilteredToolset,
        FunctionToolset,
        PrefixedToolset,
        PreparedToolset,
        RenamedToolset,
        SetMetadataToolset,
        WrapperToolset,
    )
    from turnbuckle.turn.nodes import CallToolsNode, End, FinalResult, ModelRequestNode, UserPromptNode
    from turnbuckle.turn.pending import PendingCall
    from turnbuckle.turn.result import AgentRunResult, AgentRunResultEvent
    from turnbuckle.usage import RequestUsage, RunUsage, UsageLimits
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "turnbuckle._version": "__version__",
            "turnbuckle.agent": "Agent AgentSpec",
            "turnbuckle.agent._capture": "capture_run_messages",
            "turnbuckle.agent._handoff": "Handoff handoff",
            "turnbuckle.capabilities._capability": "Capability",
            "turnbuckle.config": "RuntimeCapability RuntimeCapabilityMatrix RuntimeConfig "
            "validate_capabilities",
            "turnbuckle.exceptions": "AgentRunError ApprovalRequired CallDeferred "
            "CapabilityValidationError ModelAPIError ModelHTTPError ModelRetry "
            "SessionBusyError SkipModelRequest SkipToolExecution "
            "SkipToolValidation ToolFailed TurnSuspended "
            "UnexpectedModelBehavior UsageLimitExceeded UserError",
            "turnbuckle.format_prompt": "format_as_xml",
            "turnbuckle.llm": "LLM",
            "turnbuckle.messages": "AgentStreamEvent AudioUrl BinaryContent DocumentUrl FilePart "
            "FinalResultEvent FunctionToolCallEvent FunctionToolResultEvent "
            "ImageUrl ModelMessage ModelMessagesTypeAdapter ModelRequest "
            "ModelRequestPart ModelResponse ModelResponsePart "
            "NativeToolCallPart NativeToolReturnPart PartDeltaEvent "
            "PartEndEvent PartStartEvent RetryPromptPart SystemPromptPart "
            "TextPart TextPartDelta ThinkingPart ThinkingPartDelta ToolCallPart "
            "ToolCallPartDelta ToolReturn ToolReturnPart UserContent "
            "UserPromptPart VideoUrl",
            "turnbuckle.models": "ModelRequestContext",
            "turnbuckle.native_tools": "CodeExecutionTool ImageGenerationTool MCPServerTool WebFetchTool "
            "WebSearchTool XSearchTool",
            "turnbuckle.output": "NativeOutput PromptedOutput StructuredDict TextOutput ToolOutput",
            "turnbuckle.policy": "Grant Policy Principal",
            "turnbuckle.run": "AgentRun",
            "turnbuckle.settings": "ModelSettings",
            "turnbuckle.tools": "DeferredToolRequests DeferredToolResults RunContext Tool "
            "ToolApproved ToolDefinition ToolDenied ToolOutcome tool",
            "turnbuckle.toolsets": "SetMetadataToolset WrapperToolset "
            "DeferredLoadingToolset PreparedToolset RenamedToolset "
            "ApprovalRequiredToolset CombinedToolset FilteredToolset PrefixedToolset "
            "AbstractToolset FunctionToolset",
            "turnbuckle.turn.nodes": "CallToolsNode End FinalResult ModelRequestNode UserPromptNode",
            "turnbuckle.turn.pending": "PendingCall",
            "turnbuckle.turn.result": "AgentRunResult AgentRunResultEvent",
            "turnbuckle.usage": "RequestUsage RunUsage UsageLimits",
        },
    )

__all__ = [
    "LLM",
    "AbstractToolset",
    "Agent",
    "AgentRun",
    "AgentRunError",
    "AgentRunResult",
    "AgentRunResultEvent",
    "AgentSpec",
    "AgentStreamEvent",
    "ApprovalRequired",
    "ApprovalRequiredToolset",
    "AudioUrl",
    "BinaryContent",
    "CallDeferred",
    "CallToolsNode",
    "Capability",
    "CapabilityValidationError",
    "CodeExecutionTool",
    "CombinedToolset",
    "DeferredLoadingToolset",
    "DeferredToolRequests",
    "DeferredToolResults",
    "DocumentUrl",
    "End",
    "FilePart",
    "FilteredToolset",
    "FinalResult",
    "FinalResultEvent",
    "FunctionToolCallEvent",
    "FunctionToolResultEvent",
    "FunctionToolset",
    "Grant",
    "Handoff",
    "ImageGenerationTool",
    "ImageUrl",
    "MCPServerTool",
    "ModelAPIError",
    "ModelHTTPError",
    "ModelMessage",
    "ModelMessagesTypeAdapter",
    "ModelRequest",
    "ModelRequestContext",
    "ModelRequestNode",
    "ModelRequestPart",
    "ModelResponse",
    "ModelResponsePart",
    "ModelRetry",
    "ModelSettings",
    "NativeOutput",
    "NativeToolCallPart",
    "NativeToolReturnPart",
    "PartDeltaEvent",
    "PartEndEvent",
    "PartStartEvent",
    "PendingCall",
    "Policy",
    "PrefixedToolset",
    "PreparedToolset",
    "Principal",
    "PromptedOutput",
    "RenamedToolset",
    "RequestUsage",
    "RetryPromptPart",
    "RunContext",
    "RunUsage",
    "RuntimeCapability",
    "RuntimeCapabilityMatrix",
    "RuntimeConfig",
    "SessionBusyError",
    "SetMetadataToolset",
    "SkipModelRequest",
    "SkipToolExecution",
    "SkipToolValidation",
    "StructuredDict",
    "SystemPromptPart",
    "TextOutput",
    "TextPart",
    "TextPartDelta",
    "ThinkingPart",
    "ThinkingPartDelta",
    "Tool",
    "ToolApproved",
    "ToolCallPart",
    "ToolCallPartDelta",
    "ToolDefinition",
    "ToolDenied",
    "ToolFailed",
    "ToolOutcome",
    "ToolOutput",
    "ToolReturn",
    "ToolReturnPart",
    "TurnSuspended",
    "UnexpectedModelBehavior",
    "UsageLimitExceeded",
    "UsageLimits",
    "UserContent",
    "UserError",
    "UserPromptNode",
    "UserPromptPart",
    "VideoUrl",
    "WebFetchTool",
    "WebSearchTool",
    "WrapperToolset",
    "XSearchTool",
    "__version__",
    "capture_run_messages",
    "format_as_xml",
    "handoff",
    "tool",
    "validate_capabilities",
]
