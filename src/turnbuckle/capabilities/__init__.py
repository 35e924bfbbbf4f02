"""Defines capabilities: bundles of instructions, settings, tools and hooks that extend an agent.

`abstract.py` has the base class. Each built-in capability is imported when it is first used.
"""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports

if TYPE_CHECKING:
    from turnbuckle.agent._sub_agents import SubAgents
    from turnbuckle.capabilities._approvals import HandleDeferredToolCalls
    from turnbuckle.capabilities._capability import Capability
    from turnbuckle.capabilities._code_execution import CodeExecution
    from turnbuckle.capabilities._compaction import Compaction
    from turnbuckle.capabilities._guardrails import Guardrails
    from turnbuckle.capabilities._instrumentation import Instrumentation
    from turnbuckle.capabilities._mcp.capability import MCP
    from turnbuckle.capabilities._mcp.oauth import MCPOAuth
    from turnbuckle.capabilities._memory import Memory
    from turnbuckle.capabilities._ordering import CapabilityOrdering
    from turnbuckle.capabilities._prefix_tools import PrefixTools
    from turnbuckle.capabilities._prepare import PrepareOutputTools, PrepareTools, SetToolMetadata
    from turnbuckle.capabilities._process_event_stream import ProcessEventStream
    from turnbuckle.capabilities._process_history import ProcessHistory, ReinjectSystemPrompt
    from turnbuckle.capabilities._project_instructions import ProjectInstructions
    from turnbuckle.capabilities._simple import Caching, SelectModel, Toolset
    from turnbuckle.capabilities._skills import Skills
    from turnbuckle.capabilities._thinking import Thinking
    from turnbuckle.capabilities._thread_executor import ThreadExecutor
    from turnbuckle.capabilities._todo import Todo, TodoItem
    from turnbuckle.capabilities._tool_search import ToolSearch
    from turnbuckle.capabilities._web._borrowed import ImageGeneration, XSearch
    from turnbuckle.capabilities._web._fetch import WebFetch
    from turnbuckle.capabilities._web._search import WebSearch
    from turnbuckle.capabilities._workspace.file_system import FileSystem
    from turnbuckle.capabilities._workspace.shell import Shell
    from turnbuckle.capabilities.abstract import AbstractCapability
    from turnbuckle.capabilities.combined import CombinedCapability, DynamicCapability
    from turnbuckle.capabilities.hooks import Hooks
    from turnbuckle.capabilities.native_or_local import NativeOrLocalTool, NativeTool
    from turnbuckle.capabilities.wrapper import WrapperCapability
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
            "turnbuckle.agent._sub_agents": "SubAgents",
            "turnbuckle.capabilities._approvals": "HandleDeferredToolCalls",
            "turnbuckle.capabilities._capability": "Capability",
            "turnbuckle.capabilities._code_execution": "CodeExecution",
            "turnbuckle.capabilities._compaction": "Compaction",
            "turnbuckle.capabilities._simple": "Caching SelectModel Toolset",
            "turnbuckle.capabilities.combined": "CombinedCapability DynamicCapability",
            "turnbuckle.capabilities._guardrails": "Guardrails",
            "turnbuckle.capabilities.hooks": "Hooks",
            "turnbuckle.capabilities._instrumentation": "Instrumentation",
            "turnbuckle.capabilities._mcp.capability": "MCP",
            "turnbuckle.capabilities._mcp.oauth": "MCPOAuth",
            "turnbuckle.capabilities._memory": "Memory",
            "turnbuckle.capabilities.native_or_local": "NativeOrLocalTool NativeTool",
            "turnbuckle.capabilities._ordering": "CapabilityOrdering",
            "turnbuckle.capabilities._prefix_tools": "PrefixTools",
            "turnbuckle.capabilities._prepare": "PrepareOutputTools PrepareTools SetToolMetadata",
            "turnbuckle.capabilities._process_event_stream": "ProcessEventStream",
            "turnbuckle.capabilities._process_history": "ProcessHistory ReinjectSystemPrompt",
            "turnbuckle.capabilities._project_instructions": "ProjectInstructions",
            "turnbuckle.capabilities._skills": "Skills",
            "turnbuckle.capabilities._thinking": "Thinking",
            "turnbuckle.capabilities._thread_executor": "ThreadExecutor",
            "turnbuckle.capabilities._todo": "Todo TodoItem",
            "turnbuckle.capabilities._tool_search": "ToolSearch",
            "turnbuckle.capabilities._web._borrowed": "ImageGeneration XSearch",
            "turnbuckle.capabilities._web._fetch": "WebFetch",
            "turnbuckle.capabilities._web._search": "WebSearch",
            "turnbuckle.capabilities._workspace.file_system": "FileSystem",
            "turnbuckle.capabilities._workspace.shell": "Shell",
            "turnbuckle.capabilities.abstract": "AbstractCapability",
            "turnbuckle.capabilities.wrapper": "WrapperCapability",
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
    "MCP",
    "AbstractCapability",
    "AgentNode",
    "Caching",
    "Capability",
    "CapabilityOrdering",
    "CodeExecution",
    "CombinedCapability",
    "Compaction",
    "DynamicCapability",
    "FileSystem",
    "Guardrails",
    "HandleDeferredToolCalls",
    "HookTimeoutError",
    "Hooks",
    "ImageGeneration",
    "Instrumentation",
    "MCPOAuth",
    "Memory",
    "NativeOrLocalTool",
    "NativeTool",
    "NodeResult",
    "OutputContext",
    "PrefixTools",
    "PrepareOutputTools",
    "PrepareTools",
    "ProcessEventStream",
    "ProcessHistory",
    "ProjectInstructions",
    "RawOutput",
    "RawToolArgs",
    "ReinjectSystemPrompt",
    "SelectModel",
    "SetToolMetadata",
    "Shell",
    "Skills",
    "SubAgents",
    "Thinking",
    "ThreadExecutor",
    "Todo",
    "TodoItem",
    "ToolSearch",
    "Toolset",
    "ValidatedToolArgs",
    "WebFetch",
    "WebSearch",
    "WrapModelRequestHandler",
    "WrapNodeRunHandler",
    "WrapOutputProcessHandler",
    "WrapOutputValidateHandler",
    "WrapRunHandler",
    "WrapToolExecuteHandler",
    "WrapToolValidateHandler",
    "WrapperCapability",
    "XSearch",
]
