"""Codex, over its app server."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from turnbuckle._cache import cache_dir
from turnbuckle.exceptions import UserError
from turnbuckle.messages import (
    ModelMessage,
    RetryPromptPart,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    ToolReturnPart,
    UserPromptPart,
)
from turnbuckle.runtime.clis._conversation import (
    BuiltinEnded,
    Called,
    Event,
    Finished,
    Invocation,
    Launch,
    PermissionAsked,
    Refused,
    Retried,
    Said,
    images_in,
    is_failure,
    share_login,
    unallowed,
)
from turnbuckle.runtime.clis._process import Broken, Json
from turnbuckle.runtime.clis._rpc import RpcConversation
from turnbuckle.runtime.clis._runtime import CliRuntime
from turnbuckle.schema.cli_dialects import for_codex
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.protocols import BuiltinTool
from turnbuckle.usage import RequestUsage

_FEATURES_OFF = (
    *("apps", "browser_use", "computer_use", "goals", "hooks", "image_generation", "memories"),
    *("model_catalog_lookup", "plugins", "shell_snapshot", "sleep_tool", "tool_suggest", "view_image"),
    *("skill_mcp_dependency_install", "unbounded_connection_retries"),
    "unified_exec_tty",  # with a terminal, one approved shell would accept further input without approval
)
_CONFIG: Json = {
    **{f"features.{feature}": False for feature in _FEATURES_OFF},
    "agents.enabled": False,
    "allow_login_shell": False,
    "analytics.enabled": False,
    "check_for_update_on_startup": False,
    "feedback.enabled": False,
    "include_permissions_instructions": False,
    "project_doc_max_bytes": 0,
    "shell_environment_policy.exclude": ["OPENAI_API_KEY"],
    "skills.bundled.enabled": False,
    "skills.include_instructions": False,
    "tool_output_token_limit": 1_000_000,
    "tools.experimental_request_user_input.enabled": False,
    "web_search": "disabled",
}
_RESOURCE_HELPERS = ("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource")
"""These tools find nothing, since Codex is given no MCP server."""
_TAKEN_NAMES = {
    *("apply_patch", "exec_command", "shell_command", "write_stdin", "exec", "wait"),
    *("clock__curr_time", "send_message_to_user_async", *_RESOURCE_HELPERS),
}
"""The tool names that Codex may still offer, or reserves.

It would silently drop a host tool with such a name.
"""
_INERT_ITEMS = frozenset(
    ("userMessage", "agentMessage", "reasoning", "plan", "dynamicToolCall", "contextCompaction")
)
_GATED_ITEMS = ("commandExecution", "fileChange")
_SYSTEM_SHELL = re.compile(r"(/usr)?/bin/(ba|z|da)?sh")
_STATUS = {"unauthorized": 401, "usageLimitExceeded": 429, "rateLimitExceeded": 429, "serverOverloaded": 503}

_SHELL = BuiltinTool(
    "exec_command",
    ("shell.execute",),
    lambda args: f"cd {shlex.quote(args['workdir'])} && {args['cmd']}" if "workdir" in args else args["cmd"],
)
_PATCH = BuiltinTool(
    "apply_patch",
    ("file.write",),
    lambda args: [path for c in args["changes"] for path in (c["path"], c["kind"].get("move_path")) if path],
    holds_result=True,
)


class CodexConversation(RpcConversation):
    """One launch of Codex's app server."""

    tested_version = "0.177.3"
    stalls_on_questions = True

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._changes: dict[str, list[Json]] = {}
        self._asked: set[str] = set()
        self._streamed: set[str] = set()
        self._running = False
        """Whether the turn has started. Until then, the raw items that Codex reports are only the history."""

    async def prepare(self) -> Invocation:
        """Codex gets a folder of its own, since the user's may hold rules and servers that skip approval."""
        launch = self.launch
        (home := launch.scratch / "codex").mkdir()
        provider: Json = {
            "name": "OpenAI",
            "request_max_retries": launch.max_retries,
            "stream_max_retries": 0,
        }
        if address := launch.env.get("OPENAI_BASE_URL"):
            provider |= {"name": "custom", "base_url": address}
        if launch.env.get("OPENAI_API_KEY"):
            provider["env_key"] = "OPENAI_API_KEY"
        else:
            provider["requires_openai_auth"] = True
            share_login(Path(launch.env.get("CODEX_HOME") or launch.home / ".codex"), home, "auth.json")
        config = _CONFIG | {
            "features.shell_tool": launch.builtin_tools,
            "include_environment_context": launch.builtin_tools,
            f"projects.{_toml(launch.workspace)}.trust_level": "untrusted",
            "model_provider": "turnbuckle",
            **{f"model_providers.turnbuckle.{key}": value for key, value in provider.items()},
        }
        text = "".join(f"{key} = {_toml(value)}\n" for key, value in config.items())
        (home / "config.toml").write_text(text, encoding="utf-8")
        env = {"CODEX_HOME": str(home)}
        with suppress(
            OSError
        ):  # creating Codex's databases anew would take about as long as the rest of its start
            (databases := cache_dir() / "codex").mkdir(mode=0o700, parents=True, exist_ok=True)
            env["CODEX_SQLITE_HOME"] = str(databases.absolute())
        return Invocation(["app-server"], env)

    def begin(self) -> None:
        client = {"name": "turnbuckle", "version": "1"}
        self.request(
            "initialize", {"clientInfo": client, "capabilities": {"experimentalApi": True}}, self._open
        )

    def _open(self, server: Json) -> None:
        version = re.match(r"[^/]*/(\S+)", server.get("userAgent", ""))
        self.note_version(version[1] if version else None)
        self.process.send({"method": "initialized"})
        launch = self.launch
        thread: Json = {
            "model": launch.model,
            "cwd": launch.workspace,
            "dynamicTools": [_listing(tool) for tool in launch.tools.values()],
            "ephemeral": True,
            "experimentalRawEvents": True,
            "approvalPolicy": "untrusted",
            "approvalsReviewer": "user",
            "sandbox": "read-only",
        }
        added = [launch.instructions] if launch.builtin_prompt else []
        if not launch.builtin_prompt:
            thread["baseInstructions"] = launch.instructions
        if launch.builtin_tools:
            # With a sandbox, Codex would run an allowed command inside it, and then again outside if that
            # failed.
            thread["sandbox"] = "danger-full-access"
            added.append("Run one command at a time, never several in parallel.")
        else:
            thread["environments"] = []  # apply_patch stays listed, and has nowhere to run
        if added:
            thread["developerInstructions"] = "\n\n".join(added)
        self.request("thread/start", thread, self._start)

    def _start(self, started: Json) -> None:
        if (started.get("approvalPolicy"), started.get("approvalsReviewer")) != ("untrusted", "user"):
            raise Broken("would not send its approvals to the host. Check its managed settings.")
        self.model, thread = started.get("model"), {"threadId": started["thread"]["id"]}
        # The prompt goes in as history too, because Codex looks for $skill mentions in a turn's input.
        items = [item for each in self.launch.messages.derive(_items) for item in each]
        turn: Json = {**thread, "input": []}
        if (thinking := self.launch.settings.get("thinking", True)) is not True:
            turn["effort"] = thinking or "none"
        self.request(
            "thread/inject_items", {**thread, "items": items}, lambda _: self.request("turn/start", turn)
        )

    def notified(self, method: str, params: Json) -> Iterator[Event]:
        item: Any = params.get("item")
        match method:
            case "turn/started":
                self._running = True
            case "item/agentMessage/delta":
                self._streamed.add(params["itemId"])
                yield Said(params["delta"])
            case "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta":
                yield Said(params["delta"], thinking=True)
            case "rawResponseItem/completed" if item["type"] in ("function_call", "custom_tool_call"):
                self.responding = self._running
                if self._running and item["type"] == "function_call" and item["name"] in self.launch.tools:
                    self.calls.append(ToolCallPart(item["name"], item["arguments"], item["call_id"]))
            case "rawResponse/completed":
                yield self.end_response(_usage(params.get("usage") or {}))
            case "item/started" if item["type"] == "fileChange":
                self._changes[item["id"]] = item["changes"]
            case "item/started" if item["type"] not in (*_INERT_ITEMS, *_GATED_ITEMS):
                if (name := item.get("tool") or item["type"]) not in _RESOURCE_HELPERS:
                    raise unallowed([name])
            case "item/completed" if item["type"] == "agentMessage" and item["id"] not in self._streamed:
                yield Said(item["text"])
            case "item/completed" if item["type"] in _GATED_ITEMS:
                if item["id"] in self._asked:
                    text = item.get("aggregatedOutput") or f"The call has {item['status']}."
                    yield BuiltinEnded(item["id"], text, item["status"] != "completed")
                elif item["status"] == "completed":
                    raise unallowed([item["type"]])
            case "mcpServer/startupStatus/updated":
                raise unallowed([f"the MCP server {params['name']}"])
            case "error" if params.get("willRetry"):
                yield Retried()
            case "turn/completed" if params["turn"]["status"] == "completed":
                yield Finished()
            case "turn/completed":
                raise _refusal(params["turn"].get("error") or {"message": params["turn"]["status"]})

    def requested(self, method: str, params: Json, reply: Callable[[Json], None]) -> list[Event] | None:
        args: Json
        match method:
            case "item/tool/call":
                call = ToolCallPart(params["tool"], params["arguments"], params["callId"])
                return [Called(call, lambda result: reply(_result(result)))]
            case "item/commandExecution/requestApproval":
                tool = replace(_SHELL, folder=self.launch.workspace)
                args = {"cmd": _script(params.get("command") or "")}
                if params.get("cwd") not in (None, self.launch.workspace):
                    args["workdir"] = params["cwd"]
                known = args["cmd"] and params.get("kind", "command") == "command"
            case "item/fileChange/requestApproval":
                tool, args = _PATCH, {"changes": self._changes.pop(params["itemId"], [])}
                known = args["changes"] and not params.get("grantRoot")
            case _:
                return None
        id = params["itemId"]
        if not (known and self.launch.builtin_tools) or id in self._asked:
            reply({"decision": "decline"})
            self.note_refusal(method)
            return []
        self._asked.add(id)
        allow, deny = (lambda _: reply({"decision": "accept"})), (lambda _: reply({"decision": "decline"}))
        return [PermissionAsked(ToolCallPart(tool.name, args, id), tool, allow, deny)]


def _listing(tool: ToolDefinition) -> Json:
    description, schema = for_codex(tool.description, tool.parameters_json_schema)
    return {"type": "function", "name": tool.name, "description": description, "inputSchema": schema}


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _script(command: str) -> str:
    """What the model asked a system shell to run. Any other program stays part of the command."""
    try:
        shell, flag, script = shlex.split(command)
    except ValueError:
        return command
    is_system = _SYSTEM_SHELL.fullmatch(shell) or shell == os.environ.get("SHELL")
    return script if is_system and flag in ("-c", "-lc") else command


def _items(message: ModelMessage) -> list[Json]:
    """A message as Responses API items."""
    items: list[Json] = []
    for part in message.parts:
        images = [{"type": "input_image", "image_url": image.data_uri} for image in images_in(part)]
        match part:
            case SystemPromptPart():
                items.append(_message("developer", part.content))
            case UserPromptPart():
                items.append(_message("user", part.text, *images))
            case RetryPromptPart(tool_name=None):
                items.append(_message("user", part.model_response_str()))
            case TextPart():
                items.append(_message("assistant", part.content))
            case ToolCallPart():
                call = {"name": part.tool_name, "arguments": part.args_as_json_str()}
                items.append({"type": "function_call", "call_id": part.tool_call_id, **call})
            case ToolReturnPart() | RetryPromptPart():
                text = part.model_response_str()
                output = [{"type": "input_text", "text": text}, *images] if images else text
                items.append({"type": "function_call_output", "call_id": part.tool_call_id, "output": output})
    return items


def _message(role: str, text: str, *images: Json) -> Json:
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}, *images]}


def _result(result: ToolResultPart) -> Json:
    images = ({"type": "inputImage", "imageUrl": image.data_uri} for image in images_in(result))
    text = {"type": "inputText", "text": result.model_response_str()}
    return {"success": not is_failure(result), "contentItems": [text, *images]}


def _usage(counts: Json) -> RequestUsage:
    return RequestUsage(
        input_tokens=counts.get("inputTokens", 0),
        output_tokens=counts.get("outputTokens", 0),
        cache_read_tokens=counts.get("cachedInputTokens", 0),
        cache_write_tokens=counts.get("cacheWriteInputTokens", 0),
        output_reasoning_tokens=counts.get("reasoningOutputTokens", 0),
    )


def _refusal(error: Json) -> Refused:
    info = error.get("codexErrorInfo")
    if isinstance(info, dict):
        status = next((each.get("httpStatusCode") for each in info.values()), None)
    else:
        status = _STATUS.get(info or "")
    return Refused(status, error["message"])


class Codex(CliRuntime):
    id = "codex"
    conversation = CodexConversation
    program = "codex"
    package = "@openai/codex"
    provider = "openai"
    variables = ("OPENAI_API_KEY", "OPENAI_BASE_URL", "CODEX_HOME")
    settings = frozenset({"timeout", "max_retries", "thinking"})
    login_advice = "Set OPENAI_API_KEY to a valid key, or unset it and run `codex login`."
    stays_off = "view_image, input to a running command, web search, subagents and plugins"

    def check_tools(self, tools: Sequence[ToolDefinition]) -> None:
        """Refuse tools whose names clash as JavaScript functions, which is how some models get them."""
        spelled: dict[str, str] = {}
        for name in (tool.name for tool in tools):
            identifier = re.sub(r"-|^\d", "_", name)
            if identifier in _TAKEN_NAMES or name.partition("__")[0] == "mcp":
                raise UserError(f"Codex keeps the name {name!r} for a tool of its own. Rename the agent's.")
            if (other := spelled.setdefault(identifier, name)) != name:
                raise UserError(f"Codex may take the tools {other!r} and {name!r} for one. Rename either.")
