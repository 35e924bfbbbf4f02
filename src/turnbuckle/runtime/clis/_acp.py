"""Any agent that speaks the Agent Client Protocol."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from turnbuckle.config import RuntimeCapabilityMatrix
from turnbuckle.messages import FinishReason, ToolCallPart
from turnbuckle.runtime._quoting import quoted_prompt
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
    unallowed,
    unbridged,
)
from turnbuckle.runtime.clis._mcp import SERVER, Bridge, ToolServer
from turnbuckle.runtime.clis._process import Broken, Json
from turnbuckle.runtime.clis._rpc import RpcConversation
from turnbuckle.runtime.clis._runtime import BRIDGED_FEATURES, CliRuntime
from turnbuckle.turn.protocols import BuiltinTool
from turnbuckle.usage import RequestUsage

_EFFECTS = {
    "read": "file.read",
    "edit": "file.write",
    "delete": "file.write",
    "move": "file.write",
    "execute": "shell.execute",
    "fetch": "network.access",
}
_SPELLINGS = ("mcp__{0}__{1}", "mcp_{0}_{1}", "mcp.{0}.{1}", "{0}_{1}", "{0}/{1}")
"""How agents title a call of an MCP server's tool. ACP has no field for its name."""
_FINISH: dict[str, FinishReason] = {"end_turn": "stop", "max_tokens": "length", "refusal": "content_filter"}
_AUTH_REQUIRED = -32000
_FROM_BRIDGE = "bridge"
ADDED_ARGUMENT = "wait_for_previous"
"""Gemini CLI adds this to every tool that it offers its model, and then passes it on."""


class AcpConversation(RpcConversation):
    """One launch of an ACP agent, which reaches the host's tools through an MCP bridge."""

    patience = 50.0  # MCP clients commonly give up after a minute

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.cwd = launch.workspace
        self._server = ToolServer(launch.tools)
        self._bridge = Bridge(lambda *request: self.process.inbox.put_nowait({_FROM_BRIDGE: request}))
        self._servers: list[Json] = []
        self._titles = {spelling.format(SERVER, name) for spelling in _SPELLINGS for name in launch.tools}
        self._id_prefixes = tuple(f"mcp_{SERVER}_{name}__" for name in launch.tools)  # Gemini CLI's way
        self._tool_calls: dict[str, Json] = {}
        self._allowed: set[str] = set()

    async def prepare(self) -> Invocation:
        if self.launch.tools:
            self._servers.append(await self._bridge.open())
        return Invocation()

    def close(self) -> None:
        self._bridge.close()

    def begin(self) -> None:
        self.request("initialize", {"protocolVersion": 1, "clientCapabilities": {}}, self._open)

    def _open(self, agent: Json) -> None:
        if agent.get("protocolVersion") != 1:
            raise Broken(f"speaks version {agent.get('protocolVersion')} of ACP, and Turnbuckle speaks 1.")
        self.note_version((agent.get("agentInfo") or {}).get("version"))
        self.request("session/new", {"cwd": self.cwd, "mcpServers": self._servers}, self.configure)

    def configure(self, session: Json) -> None:
        """Choose the model, then prompt."""
        model, about = self.launch.model, {"sessionId": session["sessionId"]}
        option = next((o for o in session.get("configOptions") or () if o.get("category") == "model"), None)
        if model is None:
            self.prompt(session)
        elif option:
            choice = {**about, "configId": option["id"], "value": model}
            self.request("session/set_config_option", choice, lambda _: self.prompt(session))
        else:
            self.request("session/set_model", {**about, "modelId": model}, lambda _: self.prompt(session))

    def prompt(self, session: Json) -> None:
        images = [image for each in self.launch.messages for part in each.parts for image in images_in(part)]
        blocks = [
            {"type": "text", "text": self.prompt_text()},
            *({"type": "image", "data": image.base64, "mimeType": image.media_type} for image in images),
        ]
        self.request("session/prompt", {"sessionId": session["sessionId"], "prompt": blocks}, self.finish)

    def prompt_text(self) -> str:
        """Return the prompt, with the instructions first.

        ACP has no system prompt, and "/name" is then no command.
        """
        return (
            f"Follow these instructions:\n{self.launch.instructions}\n\n{quoted_prompt(self.launch.messages)}"
        )

    def finish(self, result: Json) -> Iterator[Event]:
        self._check_bridge()
        if result["stopReason"] not in _FINISH:
            raise Broken(f"stopped before it had an answer ({result['stopReason']}).")
        counts = result.get("usage") or {}
        thoughts = counts.get("thoughtTokens") or 0
        total = RequestUsage(
            input_tokens=counts.get("inputTokens") or 0,
            output_tokens=(counts.get("outputTokens") or 0) + thoughts,
            cache_read_tokens=counts.get("cachedReadTokens") or 0,
            cache_write_tokens=counts.get("cachedWriteTokens") or 0,
            output_reasoning_tokens=thoughts,
        )
        yield Finished(total, _FINISH[result["stopReason"]])

    def _check_bridge(self) -> None:
        """Check that the agent connected to the bridge.

        Some connect only when prompted, so call this once the model responds.
        """
        if self.launch.tools and not self._server.listed:
            raise unbridged(self.launch.tools)

    def failure(self, method: str, error: Json) -> Exception:
        code = error.get("code", 0)
        if code == _AUTH_REQUIRED or 400 <= code < 600:
            return Refused(401 if code == _AUTH_REQUIRED else code, str(error.get("message")))
        return super().failure(method, error)

    def read(self, message: Json) -> Iterable[Event]:
        if isinstance(request := message.get(_FROM_BRIDGE), tuple):
            return map(self._as_declared, self._server.read(*request))
        return super().read(message)

    def _as_declared(self, called: Called) -> Called:
        tool, args = self.launch.tools.get(called.call.tool_name), called.call.args_as_dict()
        if tool is None or ADDED_ARGUMENT in tool.parameters_json_schema.get("properties", ()):
            return called
        own = {name: value for name, value in args.items() if name != ADDED_ARGUMENT}
        return called if own == args else replace(called, call=replace(called.call, args=own))

    def notified(self, method: str, params: Json) -> Iterator[Event]:
        update = params["update"] if method == "session/update" else {}
        match update.get("sessionUpdate"):
            case "agent_thought_chunk" if (update.get("_meta") or {}).get("retry"):
                yield Retried()
            case "agent_message_chunk" | "agent_thought_chunk" as kind:
                self._check_bridge()
                yield Said(update["content"].get("text", ""), thinking=kind == "agent_thought_chunk")
            case "tool_call" | "tool_call_update":
                yield from self._progress(self._merged(update))

    def _merged(self, update: Json) -> Json:
        self._check_bridge()
        call = self._tool_calls.setdefault(update["toolCallId"], {})
        call |= {key: value for key, value in update.items() if value is not None}
        return call

    def _is_bridged(self, call: Json) -> bool:
        named = call.get("title") in self._titles or call["toolCallId"].startswith(self._id_prefixes)
        return bool(named) and call.get("kind", "other") == "other"

    def _progress(self, call: Json) -> Iterator[BuiltinEnded]:
        id, status = call["toolCallId"], call.get("status")
        if id in self._allowed and status in ("completed", "failed"):
            self._allowed.remove(id)
            call["status"] = "reported"
            texts = [each["content"].get("text", "") for each in call.get("content", ()) if "content" in each]
            yield BuiltinEnded(id, "\n".join(texts) or f"The call has {status}.", status == "failed")
        elif status == "completed" and not self._is_bridged(call) and call.get("kind") != "think":
            raise unallowed([f"{call.get('title', id)!r:.80}, which ran without leave"])

    def requested(self, method: str, params: Json, reply: Callable[[Json], None]) -> list[Event] | None:
        if method != "session/request_permission":
            return None
        call = self._merged(params["toolCall"])
        id = call["toolCallId"]
        options = {each["kind"]: each["optionId"] for each in reversed(params["options"])}

        def choose(kind: str, _: object = None) -> None:
            option = options.get(kind)
            reply(
                {
                    "outcome": {"outcome": "selected", "optionId": option}
                    if option
                    else {"outcome": "cancelled"}
                }
            )

        def allow(_: Json) -> None:
            self._allowed.add(id)
            choose("allow_once")

        if self._is_bridged(call):
            choose("allow_once")  # the gate decides when the call arrives
            return []
        described = self.describe(call) if self.launch.builtin_tools and id not in self._allowed else None
        if described is None:
            choose("reject_once")
            self.warn(f"asked to use a tool that is off, {call.get('title')!r:.80}. It was denied.")
            return [self.end_response()]  # so that a model that keeps asking reaches the request limit
        tool, args = described
        return [
            PermissionAsked(ToolCallPart(tool.name, args, id), tool, allow, partial(choose, "reject_once"))
        ]

    def describe(self, call: Json) -> tuple[BuiltinTool, Json] | None:
        """Describe a built-in tool's call for the gate, or None if its effect or target is unstated."""
        kind, given = call.get("kind", ""), call.get("rawInput")
        args: Json = {"input": given} if given else {}
        if diffs := [each for each in call.get("content", ()) if each.get("type") == "diff"]:
            args["new_text"] = [diff["newText"] for diff in diffs]
        target: Any
        if kind in ("execute", "fetch"):
            key = "command" if kind == "execute" else "url"
            target = given.get(key) if isinstance(given, dict) and isinstance(given.get(key), str) else None
        else:
            places = (*call.get("locations", ()), *diffs)
            target = args["paths"] = sorted({self.launch.absolute(place["path"]) for place in places})
        if kind not in _EFFECTS or not target:
            return None
        effect = _EFFECTS[kind]
        return BuiltinTool(kind, (effect,), lambda _: target, holds_result=effect == "file.write"), args


class Acp(CliRuntime):
    id = "acp"
    conversation = AcpConversation
    login_advice = "Log in with the agent's own command, or pass its key in runtime.metadata.env."
    stays_off = "tools whose permission request states no effect or no target"

    def capabilities(self) -> RuntimeCapabilityMatrix:
        return BRIDGED_FEATURES
