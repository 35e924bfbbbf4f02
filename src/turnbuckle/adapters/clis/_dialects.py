"""Describes each CLI's hook protocol: its events, its replies and its settings. This does no I/O."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from turnbuckle._exit_status import command_exited
from turnbuckle._text import did_you_mean
from turnbuckle.adapters.clis import _tools
from turnbuckle.exceptions import OutcomeUnknown, ToolFailed, UserError
from turnbuckle.gate._foreign import UNKNOWN, ForeignTool
from turnbuckle.gate._wire import MAX_MESSAGE, ToolError
from turnbuckle.policy import ToolTerms

Json = dict[str, Any]


class Event(msgspec.Struct):
    """The fields that we read from any CLI's hook event."""

    hook_event_name: str
    session_id: str
    cwd: str
    tool_name: str = ""
    tool_input: Json = {}
    tool_response: Any = None
    agent_id: str | None = None
    error: str | None = None
    is_interrupt: bool = False
    mcp_context: Json | None = None


class Dialect:
    """Claude Code's hook protocol. The other two CLIs' protocols are variations of it."""

    id = "claude-code"
    tools: ClassVar[Mapping[str, ToolTerms]] = _tools.CLAUDE_CODE
    before = "PreToolUse"
    after: ClassVar[tuple[str, ...]] = ("PostToolUse", "PostToolUseFailure")
    stop = "Stop"
    folder, file = ".claude", "settings.json"
    reads_parent_folders = False
    """Whether a session that starts in a subfolder gets the project's hooks."""
    timeout_units = 1
    """How many units of the CLI's timeout setting make one second."""
    blocking: ClassVar[Json] = {"onFailure": "block"}
    """The settings that make the CLI block a call if its hook fails to start or is killed."""
    advice = "Sessions that start from now on use it."

    def user_folder(self) -> str:
        return os.environ.get("CLAUDE_CONFIG_DIR") or f"~/{self.folder}"

    def tool(self, event: Event) -> ForeignTool:
        if mcp := re.fullmatch("mcp__(.+?)__(.+)", event.tool_name):
            return ForeignTool.of_mcp(mcp[1], mcp[2])
        tool = ForeignTool(event.tool_name, self.tools.get(event.tool_name, UNKNOWN), folder=event.cwd)
        searches_its_folder = tool.effects == ("file.read",) and not tool.targets(event.tool_input)
        return replace(tool, known_targets=(event.cwd,)) if searches_its_folder else tool

    def args(self, event: Event) -> Json:
        """Return the call's arguments, without a command's description, which a model rewords each time."""
        is_shell = self.tools.get(event.tool_name, UNKNOWN).effects == ("shell.execute",)
        return {
            key: value for key, value in event.tool_input.items() if not (is_shell and key == "description")
        }

    def failure(self, event: Event) -> Exception | None:
        """Return the exception that describes how a finished call failed, or None if it did not."""
        if event.is_interrupt:
            return OutcomeUnknown("It was interrupted.")
        if event.error is None or (event.tool_name == "Bash" and command_exited(event.error)):
            return None  # a command that ends with any status has run, and the model is told how
        return self._failure(event, event.error)

    def _failure(self, event: Event, message: str) -> Exception:
        """Classify a failure. Only the CLI's file and web tools are known to do nothing when they fail."""
        effects = self.tools.get(event.tool_name, UNKNOWN).effects
        is_clean = all(effect.startswith(("file.", "network.")) for effect in effects)
        return (ToolFailed if is_clean else ToolError)(message[:MAX_MESSAGE])

    def refusal(self, to_model: str, to_person: str) -> Json:
        decision = {"permissionDecision": "deny", "permissionDecisionReason": to_model}
        return {"systemMessage": to_person, "hookSpecificOutput": {"hookEventName": self.before, **decision}}


class _Codex(Dialect):
    id = "codex"
    tools = _tools.CODEX
    after = ("PostToolUse",)
    folder, file = ".codex", "hooks.json"
    reads_parent_folders = True
    blocking: ClassVar[Json] = {}
    advice = "Codex skips a new or changed hook until you trust it. Start Codex, and review it under /hooks."

    def user_folder(self) -> str:
        return os.environ.get("CODEX_HOME") or f"~/{self.folder}"

    def tool(self, event: Event) -> ForeignTool:
        if event.tool_name != "apply_patch":
            return super().tool(event)
        # Codex ignores whitespace around these lines, so strip it too, or a file could escape the rules.
        lines = map(str.strip, str(event.tool_input.get("command")).split("\n"))
        named = (
            re.fullmatch(r"(?s)\*\*\* (?:(?:Add|Update|Delete) File|Move to):\s*(.*)", each) for each in lines
        )
        return replace(super().tool(event), known_targets=tuple(found[1] for found in named if found))


class _Gemini(Dialect):
    id = "gemini-cli"
    tools = _tools.GEMINI_CLI
    before, after, stop = "BeforeTool", ("AfterTool",), "AfterAgent"
    folder, file = ".gemini", "settings.json"
    timeout_units = 1000
    blocking: ClassVar[Json] = {}
    advice = "Gemini CLI runs a project's hooks only if you trust its folder."

    def user_folder(self) -> str:
        return f"{os.environ.get('GEMINI_CLI_HOME') or '~'}/{self.folder}"

    def tool(self, event: Event) -> ForeignTool:
        if mcp := event.mcp_context:
            return ForeignTool.of_mcp(mcp["server_name"], mcp["tool_name"])
        tool, args = super().tool(event), event.tool_input
        if event.tool_name == "web_fetch":  # this tool takes its URLs from a sentence
            words = f"{args.get('url', '')} {args.get('prompt', '')}".split()
            return replace(tool, known_targets=tuple(word for word in words if "://" in word))
        if event.tool_name == "run_shell_command":
            return replace(tool, folder=os.path.join(event.cwd, args.get("dir_path") or ""))  # noqa: PTH118
        return tool

    def args(self, event: Event) -> Json:
        return {key: value for key, value in super().args(event).items() if key != "wait_for_previous"}

    def failure(self, event: Event) -> Exception | None:
        response = event.tool_response if isinstance(event.tool_response, dict) else {}
        if error := response.get("error"):
            return self._failure(event, str(error.get("message", "")))
        killed = r"\nSignal: \d+\n(.*PIDs: .*\n)?Process Group PGID|^(<\w+>\n)?Command was (\w+ )?cancelled"
        if event.tool_name == "run_shell_command" and re.search(killed, str(response.get("llmContent"))):
            return OutcomeUnknown("It was killed.")
        return None

    def refusal(self, to_model: str, to_person: str) -> Json:
        return {"decision": "deny", "reason": to_model, "systemMessage": to_person}


DIALECTS = {each.id: each for each in (Dialect(), _Codex(), _Gemini())}


def dialect_of(runtime: str) -> Dialect:
    if runtime not in DIALECTS:
        raise UserError(f"There is no hook for {runtime!r:.80}. {did_you_mean(runtime, DIALECTS)}")
    return DIALECTS[runtime]
