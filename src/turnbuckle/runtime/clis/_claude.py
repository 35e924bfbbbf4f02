"""Claude Code, over stream-json and its control requests."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from turnbuckle._exit_status import command_exited
from turnbuckle._text import new_id, to_json
from turnbuckle.exceptions import UserError
from turnbuckle.messages import FinishReason, SystemPromptPart, ToolCallPart, ToolResultPart
from turnbuckle.runtime.clis._claude_history import files_seen, session_file, split_history
from turnbuckle.runtime.clis._conversation import (
    BuiltinEnded,
    Conversation,
    Event,
    Finished,
    Invocation,
    Launch,
    PermissionAsked,
    Refused,
    Retried,
    Said,
    is_failure,
    unallowed,
    unbridged,
)
from turnbuckle.runtime.clis._mcp import LONGEST_RESULT, SERVER, ToolServer
from turnbuckle.runtime.clis._process import Broken, Json
from turnbuckle.runtime.clis._runtime import CliRuntime
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.protocols import BuiltinTool
from turnbuckle.usage import RequestUsage

_PREFIX = f"mcp__{SERVER}__"
_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
_BUILTINS = {"Read": "file.read", "Write": "file.write", "Edit": "file.write", "Bash": "shell.execute"}
_FINISH: dict[str, FinishReason] = {"max_tokens": "length", "refusal": "content_filter"}
_PARAMETER = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_LONGEST_FAILURE = 10_000
_WEEK = 7 * 24 * 3600
_FLAGS = (
    *("--print", "--verbose", "--input-format=stream-json", "--output-format=stream-json"),
    *("--include-partial-messages", "--no-session-persistence", "--disable-slash-commands"),
    *("--setting-sources=", "--strict-mcp-config"),
    *("--permission-mode=manual", "--permission-prompt-tool=stdio"),
)
_SETTINGS = {
    "permissions": {"ask": ["*"]},
    "crossSessionInbound": "refuse",
    "attribution": {"commit": "", "pr": ""},
}
_SWITCHES = (
    "DISABLE_AUTOUPDATER",
    "DISABLE_TELEMETRY",
    "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR",
    "CLAUDE_CODE_DISABLE_ATTACHMENTS",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY",
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS",
    "CLAUDE_CODE_DISABLE_CLAUDE_MDS",
    "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK",
)


class ClaudeConversation(Conversation):
    """One launch of Claude Code, which reaches the host's tools as MCP messages inside control requests."""

    tested_version = "2.1.358"

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._server = ToolServer(launch.tools)
        self._builtins = _BUILTINS if launch.builtin_tools else {}
        self._allowed: set[str] = set()
        self._unsaid: deque[Json] = deque()
        self._arguments: dict[str, list[str]] = {}
        """The pieces of each call in the response under way, as its model wrote them."""
        self._usage: Json = {}
        self._stop_reason = ""
        self._checked = False
        self._logged_out = False

    async def prepare(self) -> Invocation:
        launch, settings = self.launch, self.launch.settings
        servers = {SERVER: {"type": "sdk", "name": SERVER}} if launch.tools else {}
        args = [
            *_FLAGS,
            f"--tools={','.join(self._builtins)}",
            f"--settings={to_json(_SETTINGS).decode()}",
            f"--mcp-config={to_json({'mcpServers': servers}).decode()}",
        ]
        if launch.model:
            args.append(f"--model={launch.model}")
        finished, rest = split_history(launch.messages, lambda n: _PREFIX + n if n in launch.tools else n)
        self._unsaid.extend(rest)
        if finished:
            (history := launch.scratch / "history.jsonl").write_bytes(session_file(finished))
            args.append(f"--resume={history}")
        (before_commands := launch.scratch / "shell.sh").write_text(f"unset {' '.join(_KEYS)}\n")
        env = dict.fromkeys(_SWITCHES, "1") | {
            "CLAUDE_CODE_MAX_MCP_DESCRIPTION_LENGTH": "1000000",
            "CLAUDE_CODE_MAX_RETRIES": str(launch.max_retries),
            "CLAUDE_CODE_TMPDIR": str(launch.scratch),
            "CLAUDE_ENV_FILE": str(before_commands),
            "ENABLE_TOOL_SEARCH": "false",
            "MAX_MCP_OUTPUT_TOKENS": "1000000",
        }
        if "max_tokens" in settings:
            env["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(settings["max_tokens"])
        if isinstance(thinking := settings.get("thinking"), str):
            args.append(f"--effort={'low' if thinking == 'minimal' else thinking}")
        elif thinking is False:
            env["MAX_THINKING_TOKENS"] = "0"
        return Invocation(args, env)

    def begin(self) -> None:
        launch = self.launch
        points = ("PreToolUse", "PostToolUse", "PostToolUseFailure") if self._builtins else ("PreToolUse",)
        hooks = {point: [{"hookCallbackIds": [point], "timeout": _WEEK}] for point in points}
        system = [p.content for m in launch.messages for p in m.parts if isinstance(p, SystemPromptPart)]
        request: Json = {"subtype": "initialize", "hooks": hooks}
        if launch.builtin_prompt:
            request["appendSystemPrompt"] = "\n\n".join([launch.instructions, *system])
        else:
            request["systemPrompt"] = [launch.instructions, *system]
        self.process.send({"type": "control_request", "request_id": "initialize", "request": request})
        # Claude Code edits only files that it has read, and a restart makes it forget which those are.
        for path, seen_at in files_seen(launch.messages if self._builtins else ()).items():
            seed = {"subtype": "seed_read_state", "path": launch.absolute(path), "mtime": seen_at}
            self.process.send({"type": "control_request", "request_id": new_id("seed"), "request": seed})
        self._say()

    def can_carry(self, result: ToolResultPart) -> bool:
        """Claude Code truncates a long failure, and moves a huge result to a file in the user's home."""
        limit = _LONGEST_FAILURE if is_failure(result) else LONGEST_RESULT
        text = result.model_response_str().encode("utf-16-le", "replace")  # as JavaScript counts
        return len(text) // 2 < limit - 1000  # leave room for the text that Claude Code adds

    def _say(self) -> None:
        """Send the next user message. All but the last are history, which a `result` acknowledges."""
        message = self._unsaid.popleft()
        # Without client_composed, "@path" would inline a file and "/name" would run a command.
        flags = {"client_composed": True, "shouldQuery": not self._unsaid}
        self.process.send({"type": "user", "message": message, **flags})

    def read(self, message: Json) -> Iterator[Event]:
        match message.get("type"), message.get("subtype"):
            case "control_request", _:
                yield from self._control(message["request_id"], message["request"])
            case "control_response", _ if message["response"]["subtype"] == "error":
                raise Broken(f"refused to start: {message['response'].get('error')}")
            case "system", "init" if not self._checked:
                self._check(message)
            case "system", "api_retry":
                yield Retried()
            case "stream_event", _:
                yield from self._stream(message["event"])
            case "assistant", _ if message.get("error"):
                self._logged_out = message["error"] == "authentication_failed"
            case "assistant", _:
                yield from self._blocks(message["message"]["content"])
            case "result", _ if self._unsaid and not message.get("is_error"):
                self.process.send({"type": "assistant", "message": self._unsaid.popleft()})
                self._say()
            case "result", _:
                yield self._result(message)

    def _check(self, init: Json) -> None:
        self.note_version(init.get("claude_code_version"))
        offered = set(init["tools"])
        if extra := offered - {_PREFIX + name for name in self.launch.tools} - self._builtins.keys():
            raise unallowed(extra)
        if missing := [name for name in self.launch.tools if _PREFIX + name not in offered]:
            raise unbridged(missing)
        self._checked, self.model = True, init.get("model")

    def _stream(self, event: Json) -> Iterator[Event]:
        match event["type"]:
            case "message_start":
                if self.responding:
                    yield Retried()
                self.responding, self._usage = True, event["message"].get("usage") or {}
                self._arguments = {}
            case "content_block_start" if event["content_block"]["type"] == "tool_use":
                self._arguments[event["content_block"]["id"]] = []
            case "content_block_delta" if event["delta"]["type"] == "input_json_delta" and self._arguments:
                next(reversed(self._arguments.values())).append(event["delta"]["partial_json"])
            case "content_block_delta" if event["delta"]["type"] == "text_delta":
                yield Said(event["delta"]["text"])
            case "content_block_delta" if event["delta"]["type"] == "thinking_delta":
                yield Said(event["delta"]["thinking"], thinking=True)
            case "message_delta":
                counts = event.get("usage") or {}
                self._usage |= {name: count for name, count in counts.items() if count is not None}
                self._stop_reason = event["delta"].get("stop_reason")
            case "message_stop":
                yield self.end_response(_usage(self._usage), _FINISH.get(self._stop_reason))

    def _blocks(self, blocks: list[Json]) -> Iterator[Event]:
        for block in blocks:
            if block["type"] == "tool_use" and (name := self._bridged(block["name"])):
                self.calls.append(ToolCallPart(name, self._as_written(block), block["id"]))
            elif block["type"] == "text" and not self._usage:  # the response was not streamed
                yield Said(block["text"])

    def _as_written(self, call: Json) -> Any:
        """Return the arguments as the model wrote them.

        Claude Code's copy rounds large integers and may parse strings.
        """
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode("".join(self._arguments.get(call["id"], ())), type=dict)
        return call["input"]

    def _bridged(self, name: str) -> str | None:
        own = name.removeprefix(_PREFIX)
        return own if own != name and own in self.launch.tools else None

    def _result(self, result: Json) -> Finished:
        if result.get("is_error"):  # its subtype says "success" even then
            detail = result.get("result") or " ".join(result.get("errors") or ()) or result["subtype"]
            raise Refused(result.get("api_error_status") or (401 if self._logged_out else None), detail)
        if not self._checked:
            raise Broken("answered without listing its tools. Use the tested version.")
        return Finished(_usage(result.get("usage") or {}))

    def _control(self, id: str, request: Json) -> Iterator[Event]:
        def send(**response: Any) -> None:
            self.process.send({"type": "control_response", "response": {"request_id": id, **response}})

        def reply(body: Json) -> None:
            send(subtype="success", response=body)

        match request.get("subtype"):
            case "mcp_message":
                yield from self._server.read(request["message"], lambda body: reply({"mcp_response": body}))
            case "hook_callback" if request["callback_id"] == "PreToolUse":
                # By default, Claude Code reads inside its folder without asking.
                reply({"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "ask"}})
            case "hook_callback" if (ended := request["input"])["tool_name"] in self._builtins:
                failed = request["callback_id"] == "PostToolUseFailure"
                text = ended["error"] if failed else _text_of(ended["tool_response"])
                if ended["tool_use_id"] in self._allowed:
                    cut_short = failed and not command_exited(text)
                    yield BuiltinEnded(ended["tool_use_id"], text, failed, lambda: reply({}), cut_short)
                elif failed:
                    reply({})
                else:
                    raise unallowed([ended["tool_name"]])
            case "hook_callback":
                reply({})
            case "can_use_tool":
                yield from self._permission(request, reply)
            case unknown:
                send(subtype="error", error="The host does not allow this.")
                self.note_refusal(unknown)

    def _permission(self, request: Json, reply: Callable[[Json], None]) -> Iterator[PermissionAsked]:
        name, args = request["tool_name"], request["input"]

        def allow(final: Json) -> None:
            self._allowed.add(request["tool_use_id"])
            reply({"behavior": "allow", "updatedInput": final})

        def deny(reason: str) -> None:
            reply({"behavior": "deny", "message": reason})

        def target(final: Json) -> str:
            return str(final["command"]) if name == "Bash" else self.launch.absolute(final["file_path"])

        if self._bridged(name):
            reply({"behavior": "allow", "updatedInput": args})  # the gate decides when the call arrives
        elif name in self._builtins:
            args.pop("description", None)  # a caption, which a model words anew each time
            # One of the switches has Bash go back to the workspace after each command.
            effects, folder = (self._builtins[name],), self.launch.workspace
            tool = BuiltinTool(name, effects, target, takes_edits=True, holds_result=True, folder=folder)
            yield PermissionAsked(ToolCallPart(name, args, request["tool_use_id"]), tool, allow, deny)
        else:
            deny("This tool is not available.")
            self.note_refusal(name)


def _usage(counts: Json) -> RequestUsage:
    read, written = (counts.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation"))
    return RequestUsage(
        input_tokens=(counts.get("input_tokens") or 0) + read + written,
        output_tokens=counts.get("output_tokens") or 0,
        cache_read_tokens=read,
        cache_write_tokens=written,
    )


def _text_of(response: Any) -> str:
    match response:
        case {"stdout": str(out), "stderr": str(err)}:
            return "\n".join(filter(None, (out, err)))
        case {"file": {"content": str(content)}}:
            return content
        case {"filePath": str(path)}:
            return f"Wrote {path}."
        case {"type": str(kind)}:
            return f"Read the file ({kind})."
    return to_json(response).decode()


class ClaudeCode(CliRuntime):
    id = "claude-code"
    conversation = ClaudeConversation
    program = "claude"
    package = "@anthropic-ai/claude-code"
    provider = "anthropic"
    variables = (*_KEYS, "ANTHROPIC_BASE_URL", "CLAUDE_CONFIG_DIR")
    settings = frozenset({"timeout", "max_retries", "max_tokens", "thinking"})
    login_advice = "Set ANTHROPIC_API_KEY to a valid key, or unset it and run `claude auth login`."
    stays_off = "search, web, notebook, subagent and background tools"

    def check_tools(self, tools: Sequence[ToolDefinition]) -> None:
        for tool in tools:
            for parameter in tool.parameters_json_schema.get("properties", ()):
                if not _PARAMETER.fullmatch(parameter):
                    raise UserError(
                        "Claude Code takes parameter names of up to 64 ASCII letters, digits, underscores, "
                        f"dots or hyphens. Rename {parameter!r:.80} in the tool {tool.name!r}."
                    )
