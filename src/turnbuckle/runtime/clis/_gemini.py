"""Gemini CLI: ACP, with the configuration that turns its own tools off."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from turnbuckle.exceptions import UserError
from turnbuckle.runtime._quoting import quoted_prompt
from turnbuckle.runtime.clis._acp import ADDED_ARGUMENT, AcpConversation
from turnbuckle.runtime.clis._conversation import Conversation, Event, Invocation, Launch, share_login
from turnbuckle.runtime.clis._mcp import SERVER
from turnbuckle.runtime.clis._process import Json
from turnbuckle.runtime.clis._runtime import CliRuntime
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.protocols import BuiltinTool
from turnbuckle.usage import RequestUsage

_PREFIX = f"mcp_{SERVER}_"
_LONGEST_NAME = 63 - len(_PREFIX)
_BUILTINS = {
    "read_file": ("file.read",),
    "write_file": ("file.write",),
    "replace": ("file.read", "file.write"),
}
_LOGIN_FILES = ("oauth_creds.json", "google_accounts.json", "gemini-credentials.json", ".env")
_PROGRESS = ("agent_message_chunk", "agent_thought_chunk", "tool_call", "usage_update")
_RULE = '[[rule]]\ntoolName = "{}"\ndecision = "{}"\npriority = {}\n'


class GeminiConversation(AcpConversation):
    """One launch of Gemini CLI.

    It loads MCP servers only in a trusted folder, and obeys that folder's settings. So it always runs in an
    empty folder, and reaches the workspace as an extra directory.
    """

    tested_version = "0.72.0"
    patience = Conversation.patience

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.cwd = str(launch.scratch / "work")
        self._folder = launch.scratch / ".gemini"
        self._counted: set[str] = set()
        self._unlogged = False

    async def prepare(self) -> Invocation:
        launch = self.launch
        await super().prepare()
        decisions = {_PREFIX + name: "allow" for name in launch.tools}
        if launch.builtin_tools:
            decisions |= dict.fromkeys(_BUILTINS, "ask_user")
        # Gemini CLI ignores --admin-policy on a machine that has its own policies, but still reads this
        # folder.
        (policies := self._folder / "policies").mkdir(parents=True)
        rules = [_RULE.format("*", "deny", 800), *(_RULE.format(*rule, 900) for rule in decisions.items())]
        (policies / "host.toml").write_text("\n".join(rules))
        (self._folder / "settings.json").write_text(json.dumps(self._settings(self._log_in())))
        args = [
            "--acp",
            f"--admin-policy={policies}",
            f"--allowed-mcp-server-names={SERVER}",
            "--extensions=none",
        ]
        env = {
            "GEMINI_CLI_HOME": str(launch.scratch),
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            "GEMINI_CLI_NO_RELAUNCH": "true",
            "NO_BROWSER": "1",
        }
        if not launch.builtin_prompt:
            (system := self._folder / "system.md").write_text(self._instructions(), "utf-8", "replace")
            env["GEMINI_SYSTEM_MD"] = str(system)
        if key := launch.env.get("GEMINI_API_KEY") or launch.env.get("GOOGLE_API_KEY"):
            env["GEMINI_API_KEY"] = key
        return Invocation([*args, f"--model={launch.model}"] if launch.model else args, env, self.cwd)

    def _instructions(self) -> str:
        launch = self.launch
        workspace = f"\n\nThe workspace is {launch.workspace}. Give file tools absolute paths in it."
        return launch.instructions + workspace * launch.builtin_tools

    def _log_in(self) -> str:
        """Share the user's login unless there is a key, and say which kind of login it is."""
        env, kind = self.launch.env, None
        if not (env.get("GEMINI_API_KEY") or env.get("GOOGLE_API_KEY")):
            theirs = Path(env.get("GEMINI_CLI_HOME") or self.launch.home) / ".gemini"
            share_login(theirs, self._folder, *_LOGIN_FILES)
            with suppress(OSError):  # the file may have comments, so it is not read as JSON
                settings = (theirs / "settings.json").read_text(encoding="utf-8", errors="replace")
                kind = re.search(r'(?m)^[^/\n]*"selectedType"\s*:\s*"([\w-]+)"', settings)
        if not (dotenv := self._folder / ".env").exists():
            dotenv.touch()  # otherwise Gemini CLI would look for a .env file in every parent folder
        return kind[1] if kind else "gemini-api-key"

    def _settings(self, login: str) -> Json:
        launch = self.launch
        return {
            "security": {"auth": {"selectedType": login}},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {
                "enableAutoUpdate": False,
                "enableAutoUpdateNotification": False,
                "maxAttempts": launch.max_retries + 1,
            },
            "advanced": {"ignoreLocalEnv": True},
            "context": {
                "includeDirectories": [launch.workspace] if launch.builtin_tools else [],
                "includeDirectoryTree": False,
            },
            "hooksConfig": {"enabled": False},
            "skills": {"enabled": False},
            "model": {"disableLoopDetection": True},
            "tools": {
                # A built-in tool that is merely denied would hide the host's tool of the same name. This list
                # also allows the tools that it names, but the rules in `prepare` take precedence.
                "core": list(_BUILTINS) if launch.builtin_tools else [],
                "truncateToolOutputThreshold": 100_000_000,
                "disableLLMCorrection": True,
            },
        }

    def configure(self, session: Json) -> None:
        self.prompt(session)

    def prompt_text(self) -> str:
        text = quoted_prompt(self.launch.messages)
        if self.launch.builtin_prompt:  # In a GEMINI.md, each "@path" in them would pull in that file.
            return f"Follow these instructions:\n{self._instructions()}\n\n{text}"
        return f"The user says:\n{text}" if re.match(r"[\s\ufeff]*[/$]", text) else text

    def notified(self, method: str, params: Json) -> Iterator[Event]:
        """A usage_update follows each response, but its counts are logged only by the next update."""
        kind = params["update"]["sessionUpdate"] if method == "session/update" else None
        if self._unlogged and kind in _PROGRESS:
            self._unlogged = False
            yield self.end_response(self._logged_usage())
        self._unlogged = self._unlogged or kind == "usage_update"
        yield from super().notified(method, params)

    def finish(self, result: Json) -> Iterator[Event]:
        if self._unlogged:
            yield self.end_response(self._logged_usage())
        yield from super().finish(result)

    def _logged_usage(self) -> RequestUsage | None:
        """Read usage from the log.

        ACP reports it only when the prompt ends, which a suspension or typed output prevents.
        """
        with suppress(OSError, ValueError, LookupError, StopIteration):
            logs = self._folder.glob("tmp/*/chats/*.jsonl")
            lines = (line for log in logs for line in log.read_bytes().splitlines() if b'"tokens":{' in line)
            entry = next(e for e in map(json.loads, lines) if "tokens" in e and e["id"] not in self._counted)
            self._counted.add(entry["id"])
            counts, self.model = entry["tokens"], entry["model"]
            return RequestUsage(
                input_tokens=counts["input"],
                output_tokens=counts["output"] + counts["thoughts"],
                cache_read_tokens=counts["cached"],
                output_reasoning_tokens=counts["thoughts"],
            )
        return None

    def describe(self, call: Json) -> tuple[BuiltinTool, Json] | None:
        name, described = call["toolCallId"].partition("__")[0], super().describe(call)
        if described is None or name not in _BUILTINS:
            return None
        tool, args = described
        if any(Path(path).is_relative_to(self.launch.scratch) for path in args.get("paths", ())):
            return None  # a relative path, which would land in the empty folder and be lost
        return replace(tool, name=name, effects=_BUILTINS[name], holds_result=name == "write_file"), args


class GeminiCli(CliRuntime):
    id = "gemini-cli"
    conversation = GeminiConversation
    program = "gemini"
    package = "@google/gemini-cli"
    provider = "google"
    variables = (
        *("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL", "GEMINI_CLI_HOME"),
        *("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION", "GOOGLE_APPLICATION_CREDENTIALS"),
    )
    settings = frozenset({"timeout", "max_retries"})
    login_advice = "Set GEMINI_API_KEY to a valid key, or unset it and log in by running `gemini`."
    stays_off = "run_shell_command, which runs some commands unasked, and search, web and subagent tools"

    def check_tools(self, tools: Sequence[ToolDefinition]) -> None:
        for tool in tools:
            if len(tool.name) > _LONGEST_NAME:
                raise UserError(
                    f"Gemini CLI takes tool names of up to {_LONGEST_NAME} characters. Rename {tool.name!r}."
                )
            if tool.name == "ask_user":
                raise UserError("Over ACP, Gemini CLI hides every tool named 'ask_user'. Rename the agent's.")
            if ADDED_ARGUMENT in tool.parameters_json_schema.get("properties", ()):
                raise UserError(
                    f"Gemini CLI gives every tool its own parameter {ADDED_ARGUMENT!r}. "
                    f"Rename that of {tool.name!r}."
                )
