"""The effects of each CLI's own tools. A policy's `tools:` overrides these; an unknown tool asks."""

from turnbuckle.policy import ToolTerms

BOOKKEEPING = ToolTerms([])
"""For tools that change only the CLI's own state. A subagent's calls reach the hook separately."""

_SHELL = ToolTerms("shell.execute", target="command")
_READ = ToolTerms("file.read", target="file_path")
_WRITE = ToolTerms("file.write", target="file_path")
_NETWORK = ToolTerms("network.access")


def _each(names: str, terms: ToolTerms, *, namespace: str = "") -> dict[str, ToolTerms]:
    """Codex joins a tool's namespace to its name, with nothing between them."""
    return {namespace + name: terms for name in names.split()}


CLAUDE_CODE = {
    "Bash": _SHELL,
    "Read": _READ,
    **_each("Glob Grep", ToolTerms("file.read", target="path")),
    **_each("Write Edit", _WRITE),
    "NotebookEdit": ToolTerms("file.write", target="notebook_path"),
    "WebFetch": ToolTerms("network.access", target="url"),
    "WebSearch": _NETWORK,
    **_each("ListMcpResourcesTool ReadMcpResourceTool", ToolTerms("mcp.call")),
    **_each("Agent ListAgents Skill ToolSearch AskUserQuestion EnterPlanMode ExitPlanMode", BOOKKEEPING),
    **_each("TodoWrite TaskCreate TaskGet TaskList TaskUpdate TaskOutput TaskStop", BOOKKEEPING),
    **_each("ReportFindings StructuredOutput", BOOKKEEPING),
}

CODEX = {
    "Bash": _SHELL,
    "apply_patch": ToolTerms("file.write"),
    "view_image": ToolTerms("file.read", target="path"),
    **_each("list_mcp_resources list_mcp_resource_templates read_mcp_resource", ToolTerms("mcp.call")),
    **_each("update_plan request_user_input tool_search get_goal create_goal update_goal", BOOKKEEPING),
    **_each("spawn_agent send_input wait_agent resume_agent close_agent list_agent_models", BOOKKEEPING),
    **_each("request_user_input_async send_message_to_user_async", BOOKKEEPING),
    **_each("send_input wait_agent resume_agent close_agent", BOOKKEEPING, namespace="multi_agent_v1"),
    **_each("spawn_agent wait_agent list_agents interrupt_agent", BOOKKEEPING, namespace="collaboration"),
    **_each("send_message followup_task", BOOKKEEPING, namespace="collaboration"),
    **_each("sleep curr_time", BOOKKEEPING, namespace="clock"),
}

GEMINI_CLI = {
    "run_shell_command": _SHELL,
    "read_file": _READ,
    "read_many_files": ToolTerms("file.read", target="include"),
    **_each("list_directory glob grep_search", ToolTerms("file.read", target="dir_path")),
    **_each("write_file replace", _WRITE),
    **_each("web_fetch google_web_search", _NETWORK),
    **_each("list_mcp_resources read_mcp_resource", ToolTerms("mcp.call")),
    **_each("write_todos update_topic ask_user enter_plan_mode exit_plan_mode complete_task", BOOKKEEPING),
    **_each("invoke_agent activate_skill get_internal_docs", BOOKKEEPING),
    **_each("list_background_processes read_background_output", BOOKKEEPING),
    **_each("tracker_create_task tracker_get_task tracker_list_tasks tracker_update_task", BOOKKEEPING),
    **_each("tracker_add_dependency tracker_visualize", BOOKKEEPING),
}
