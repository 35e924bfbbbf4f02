"""Names that other libraries have and Turnbuckle lacks, each with what to write instead.

docs/porting.md lists every one, which a test checks.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NoReturn

from turnbuckle._text import did_you_mean


def _table(groups: Mapping[str, str]) -> dict[str, str]:
    return {name: advice for names, advice in groups.items() for name in names.split()}


AGENT_PARAMETERS = _table(
    {
        "role goal backstory": "Use instructions=.",
        "history_processors": "Use capabilities=[ProcessHistory(...)].",
        "instrument": "Use capabilities=[Instrumentation()].",
        "output_retries": "Use retries={'output': n}.",
        "builtin_tools native_tools": "Use capabilities=[NativeTool(...)].",
        "mcp_servers": "Use capabilities=[MCP(...)].",
        "prepare_tools prepare_output_tools": "Use the capability PrepareTools or PrepareOutputTools.",
        "event_stream_handler": "Pass it to the run, or use capabilities=[ProcessEventStream(...)].",
        "defer_model_check": "Leave it out: a model is first checked when it is used.",
        "end_strategy": "Leave it out: calls that come with the final answer always run.",
        "metadata": "Pass turn_metadata= to the run.",
        "tool_timeout": "Give each tool a timeout=.",
        "max_concurrency max_tool_concurrency": "Hold an asyncio.Semaphore in a wrap hook.",
        "validation_context": "Check the value in an output validator or a tool's args_validator.",
    }
)
SPEC_KEYS = {
    "instrument": "List Instrumentation under capabilities.",
    "system_prompt": "Use instructions.",
    **{name: AGENT_PARAMETERS[name] for name in ("end_strategy", "tool_timeout", "metadata")},
}
RUN_KEYWORDS = _table(
    {
        "deferred_tool_results": "Use agent.resume(result.session_id, answers).",
        "conversation conversation_id": "Use session_id=.",
        "user_id": "Use principal=Principal(id).",
        "metadata": "Use turn_metadata=.",
        "run_id": "Leave it out, and read result.run_id. To name a conversation, use session_id=.",
        "infer_name": "Leave it out, and give the agent a name=.",
        "timeout cancellation_token": "Use asyncio.timeout, or cancel the task.",
        "builtin_tools native_tools": "Use capabilities=[NativeTool(...)].",
        "workspace": "Use the capabilities FileSystem and Shell.",
        "compact": "Use the capability Compaction.",
    }
)
TOOL_OPTIONS = _table(
    {
        "docstring_format require_parameter_descriptions": "Leave it out: the docstring's style is detected.",
        "schema_generator function_schema": "Use Tool.from_schema.",
        "include_return_schema": "Describe the result in the docstring.",
    }
)
TOOLSET_METHODS = _table(
    {
        "call_tool": "Only the gate runs a tool, so use a wrap_tool_execute hook.",
        "for_run for_run_step": "Pass a function of ctx that returns the toolset.",
        "get_instructions": "Use Capability(instructions=..., toolsets=[...]).",
    }
)
CAPABILITY_METHODS = _table(
    {
        "for_agent": "Override for_run.",
        "get_wrapper_model": "Override wrap_model_request.",
        "get_wrapper_toolset": "Override prepare_tools and wrap_tool_execute.",
        "prepare_model_request": "Override before_model_request.",
        "process_history": "Override before_model_request, or use ProcessHistory.",
        "resolve_model_id": "Override get_model.",
        "get_default_conversation_id get_default_run_id": "Pass session_id= to the run.",
    }
)
AGENT_SETTINGS = {
    "system_prompt": "Assign to agent.instructions.",
    **{
        name: AGENT_PARAMETERS[name]
        for name in ("instrument", "end_strategy", "history_processors", "event_stream_handler")
    },
}
"""Attributes that a PydanticAI program may assign, and that nothing here reads."""
AGENT_ATTRIBUTES = _table(
    {
        "to_cli to_cli_sync": "Use the command `turnbuckle chat file.py:agent`.",
        "to_web": "Use the command `turnbuckle serve file.py:agent`.",
        "instrument_all": "Give each agent capabilities=[Instrumentation()].",
        "run_mcp_servers": "Use `async with agent`.",
        "parallel_tool_call_execution_mode": "Give each tool sequential=True.",
        "using_thread_executor": "Use capabilities=[ThreadExecutor(...)].",
        "on_event": "Use `@hooks.on.event`, with capabilities=[hooks].",
        "root_capability": "Use agent.capabilities, which is a list.",
    }
)
CONTEXT_ATTRIBUTES = _table(
    {
        "agent": "Use ctx.agent_name, or put the agent in deps.",
        "conversation_id": "Use ctx.session_id.",
        "user_id": "Use ctx.principal.",
        "retries": "Use ctx.retry, which counts this tool's retries.",
        "metadata validation_context usage_limits": "Put it in deps.",
        "model_settings": "Read request_context.model_settings in a before_model_request hook.",
        "tool_manager": "Use ctx.tools and ctx.turn.call_tool.",
        "root_capability": "Use ctx.capabilities.",
    }
)
IMPORTS = _table(
    {
        "ToolCallEvent ToolResultEvent": "Use FunctionToolCallEvent and FunctionToolResultEvent.",
        "ToolsetTool": "Return Tool objects from get_tools.",
        "DynamicToolset": "Pass the function itself as a toolset.",
        "ExternalToolset": "Use Tool.from_schema with a function that raises CallDeferred.",
        "IncludeReturnSchemasToolset IncludeToolReturnSchemas": "Describe the result in the docstring.",
        "CachePoint": "Leave it out: prompts are marked for caching by default.",
        "InstrumentationSettings": "Pass the settings to Instrumentation.",
        "UseThreadExecutor": "Use ThreadExecutor.",
        "BinaryImage BinaryAudio": "Use BinaryContent.",
        "FallbackExceptionGroup": "Catch ModelAPIError.",
        "ModelSelectionContext": "Use RunContext.",
        "HistoryProcessor": "Use ProcessHistory.",
        "ModelFallback": "Use FallbackModel as the model.",
        "RetryOnModelErrors": "Use model_settings={'max_retries': n}.",
        "RaiseContentFilterError": "Leave it out: a withheld answer always raises ContentFilterError.",
        "ResolveModelId ModelFromCredentials": "Use SelectModel with a function that returns an LLM.",
        "NativeCompaction CompactionThreshold": "Use Compaction.",
        "LocalWorkspace": "Use FileSystem and Shell.",
        "Embedder ImageGenerator": "Use the provider's own library.",
    }
)


def advice_on(name: str, table: Mapping[str, str], known: Iterable[str]) -> str:
    return table.get(name) or did_you_mean(name, known)


class _Lacking:
    """A descriptor for an attribute that Turnbuckle lacks. Reading it raises an error with advice."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, *_: object) -> NoReturn:
        raise AttributeError(self._message)


def explain_attributes(cls: type, table: Mapping[str, str]) -> None:
    """Make reading these attributes raise an error with advice. An instance may still set its own."""
    for name, advice in table.items():
        setattr(cls, name, _Lacking(f"{cls.__name__} has no attribute {name!r}. {advice}"))
