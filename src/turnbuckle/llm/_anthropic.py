"""Writes Anthropic Messages requests."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw

from turnbuckle._text import to_json
from turnbuckle.exceptions import UserError
from turnbuckle.llm._anthropic_reader import AnthropicReader
from turnbuckle.llm._encoding import (
    Entries,
    Json,
    as_text,
    files_of,
    is_failure,
    json_array,
    nearest,
    options,
    present,
    readable,
    system_prompts,
    take,
)
from turnbuckle.llm._providers import CLOUDS
from turnbuckle.llm._schema import converted
from turnbuckle.llm._wire import Wire, WireTurn
from turnbuckle.messages import (
    BinaryContent,
    DocumentUrl,
    Emit,
    ImageUrl,
    MessageList,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
    UserContent,
)
from turnbuckle.models import ModelRequestParameters
from turnbuckle.native_tools import (
    AbstractNativeTool,
    CodeExecutionTool,
    MCPServerTool,
    WebFetchTool,
    WebSearchTool,
)
from turnbuckle.schema.dialects import as_object, for_anthropic_strict
from turnbuckle.turn.definitions import ToolDefinition

_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576}
_ANSWER_TOKENS = 16384
_NAMES = {name: name for name in ("temperature", "top_k", "top_p", "stop_sequences", "service_tier")}
_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_CACHED = {"cache_control": {"type": "ephemeral"}}
_CACHED_END = b"," + to_json(_CACHED)[1:]
_DOMAINS = ("allowed_domains", "blocked_domains", "max_uses")


class AnthropicWire(Wire):
    format = "anthropic"
    id_pattern = re.compile(r"[A-Za-z0-9_-]+")
    native_options = {
        WebSearchTool: (*_DOMAINS, "user_location"),
        WebFetchTool: (*_DOMAINS, "max_content_tokens", "enable_citations"),
        CodeExecutionTool: (),
        MCPServerTool: ("id", "url", "authorization_token", "allowed_tools"),
    }

    def path(self, stream: bool) -> str:
        return "/v1/messages"

    def reader(self, emit: Emit | None) -> AnthropicReader:
        return AnthropicReader(self.provider, self.model, emit)

    def headers(self, key: str, parameters: ModelRequestParameters) -> dict[str, str]:
        headers = {"content-type": "application/json", "anthropic-version": "2023-06-01"}
        if key:
            headers["x-api-key"] = key
        has_servers = "mcp_servers" in self.fitted(parameters).derive(self._fixed)[1]
        betas = ["mcp-client-2025-11-20"] if has_servers else []
        if self.profile["drop_stale_thinking"]:
            betas.append("thinking-binding-controls-2026-08-01")
        if betas:
            headers["anthropic-beta"] = ",".join(betas)
        return headers

    def wrap(self, from_model: bool, blocks: bytes) -> bytes:
        return b'{"role":"%b","content":[%b]}' % (b"assistant" if from_model else b"user", blocks)

    def fields(
        self, messages: MessageList, settings: Json, parameters: ModelRequestParameters, stream: bool
    ) -> Json:
        tools, fixed = parameters.derive(self._fixed)
        # At most four breakpoints are allowed: the tools, the system prompt and the last two user turns.
        cache = settings.get("cache", True) and "cache_control" not in settings.get("extra_body", ())
        transcript = self.transcript(messages)
        entries = transcript.entries.copy()
        for index, turn in enumerate(transcript.latest, -len(transcript.latest)) if cache else ():
            if not turn.from_model:
                entries[index] = self._cached(turn)
        fields = {**fixed, "messages": Entries(entries)}
        if tools:
            fields["tools"] = json_array([*tools[:-1], tools[-1][:-1] + _CACHED_END] if cache else tools)
        if system := [{"type": "text", "text": text} for text in system_prompts(messages, parameters)]:
            fields["system"] = [*system[:-1], system[-1] | _CACHED] if cache else system
        if parameters.tools:
            self._add_tool_choice(fields, settings, parameters)
        drops_stale = self.profile["drop_stale_thinking"] and self.thinks(settings)
        self._add_thinking(fields, settings)
        if drops_stale:
            binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
            fields["thinking"] = fields.get("thinking", {"type": "adaptive"}) | binding
        fields |= take(settings, _NAMES)
        if stream:
            fields["stream"] = True
        return fields

    def _cached(self, turn: WireTurn) -> bytes:
        return turn.json[: -len(b"}]}")] + _CACHED_END + b"]}"

    def thinks(self, settings: Mapping[str, Any]) -> bool:
        limit = settings.get("max_tokens")
        has_no_room = self.profile["thinking"] == "budget" and limit and limit <= _BUDGETS["minimal"]
        return not has_no_room and super().thinks(settings)

    def _add_thinking(self, fields: Json, settings: Json) -> None:
        profile, thinking = self.profile, settings.get("thinking")
        can_think = thinking and profile["efforts"] and self.thinks(settings)
        limit = settings.pop("max_tokens", None)
        fields["max_tokens"] = limit or profile["default_max_tokens"]
        if thinking is False and (off := profile["thinking_off"]):
            fields["thinking"] = {"type": "disabled" if off is True else off}
        elif not can_think:
            return
        elif profile["thinking"] == "effort":
            fields["thinking"] = {"type": "adaptive", "display": "summarized"}
            if isinstance(thinking, str):
                effort = nearest(thinking, profile["efforts"])
                fields["output_config"] = {**fields.get("output_config", {}), "effort": effort}
        else:
            budget = _BUDGETS[thinking if isinstance(thinking, str) else "medium"]
            if not limit:
                fields["max_tokens"] = max(fields["max_tokens"], min(budget + _ANSWER_TOKENS, 32_000))
            elif budget >= limit:  # thinking counts against the limit, so leave room to answer
                budget = max(limit // 2, _BUDGETS["minimal"])
            fields["thinking"] = {"type": "enabled", "budget_tokens": budget}
        del settings["thinking"]

    def _add_tool_choice(self, fields: Json, settings: Json, parameters: ModelRequestParameters) -> None:
        wanted = settings.pop("tool_choice", None) or self.default_tool_choice(settings, parameters)
        choice: Json = {"type": "any" if wanted == "required" else wanted}
        if settings.pop("parallel_tool_calls", True) is False and wanted != "none":
            choice["disable_parallel_tool_use"] = True
        if choice != {"type": "auto"}:
            fields["tool_choice"] = choice

    def _fixed(self, parameters: ModelRequestParameters) -> tuple[list[bytes], Json]:
        fields: Json = {"model": self.model}
        tools = [*map(self._native, parameters.native_tools), *map(self._function, parameters.tools)]
        if servers := [tool for tool in parameters.native_tools if isinstance(tool, MCPServerTool)]:
            fields["mcp_servers"] = [
                present(
                    type="url", name=server.id, url=server.url, authorization_token=server.authorization_token
                )
                for server in servers
            ]
        if parameters.output_mode == "native" and (output := parameters.output_object):
            schema = self._strict(output.json_schema, output.name)
            fields["output_config"] = {"format": Raw(to_json({"type": "json_schema", "schema": schema}))}
        return [to_json(tool) for tool in tools], fields

    def _function(self, tool: ToolDefinition) -> Json:
        source, strict = tool.parameters_json_schema, tool.strict or None
        schema = (
            self._strict(source, tool.name) if strict else converted(as_object, source, tool.name, self.model)
        )
        return present(name=tool.name, description=tool.description, input_schema=schema, strict=strict)

    def _strict(self, schema: Json, name: str) -> Json:
        if not self.profile["strict_schemas"]:
            raise UserError(
                f"{self.model} cannot enforce the schema of {name!r}. Use a tool without strict=True."
            )
        return converted(for_anthropic_strict, schema, name, self.model)

    def _native(self, tool: AbstractNativeTool) -> Json:
        if isinstance(tool, WebSearchTool):
            place = tool.user_location and {"type": "approximate", **tool.user_location}
            return present(
                type="web_search_20250305", name=tool.kind, user_location=place, **options(tool, _DOMAINS)
            )
        if isinstance(tool, WebFetchTool):
            limits = options(tool, (*_DOMAINS, "max_content_tokens"))
            citations = {"enabled": tool.enable_citations}
            return {"type": "web_fetch_20250910", "name": tool.kind, "citations": citations, **limits}
        if isinstance(tool, MCPServerTool):
            toolset: Json = {"type": "mcp_toolset", "mcp_server_name": tool.id}
            if tool.allowed_tools is not None:
                toolset["default_config"] = {"enabled": False}
                toolset["configs"] = {name: {"enabled": True} for name in tool.allowed_tools}
            return toolset
        return {"type": "code_execution_20250825", "name": tool.kind}

    def encode_content(self, item: UserContent) -> Json | None:
        if isinstance(item, str):
            return {"type": "text", "text": item}
        if isinstance(item, ImageUrl | DocumentUrl):
            kind = "image" if isinstance(item, ImageUrl) else "document"
            return {"type": kind, "source": {"type": "url", "url": item.url}}
        if isinstance(item, BinaryContent) and item.media_type in (*_IMAGES, "application/pdf"):
            source = {"type": "base64", "media_type": item.media_type, "data": item.base64}
            return {"type": "image" if item.is_image else "document", "source": source}
        return None

    def encode_result(self, part: ToolResultPart) -> tuple[Json, Sequence[UserContent]]:
        text, files = part.model_response_str(), files_of(part)
        content = (
            self.encode_prompt(readable([text, *files])) if files else text if text.strip() else "(empty)"
        )
        block = {"type": "tool_result", "tool_use_id": self.wire_id(part.tool_call_id), "content": content}
        return {**block, "is_error": True} if is_failure(part) else block, ()

    def encode_response(self, response: ModelResponse) -> list[Json]:
        blocks = [block for part in response.parts if (block := self._block(part))]
        # The API refuses a message that ends in a thinking block.
        while blocks and "thinking" in blocks[-1]["type"]:
            blocks.pop()
        return blocks

    def _block(self, part: ModelResponsePart) -> Json | None:
        state = self.own(part)
        if isinstance(part, ToolCallPart):
            call_id, name = self.wire_id(part.tool_call_id), self.wire_name(part.tool_name)
            return {"type": "tool_use", "id": call_id, "name": name, "input": part.args_as_dict()}
        if isinstance(part, ThinkingPart) and part.signature and part.provider_name == self.provider:
            if part.id and self.provider in CLOUDS:  # only the Responses models of the same cloud give an id
                return None
            if state.get("redacted"):
                return {"type": "redacted_thinking", "data": part.signature}
            return {"type": "thinking", "thinking": part.content, "signature": part.signature}
        if block := state.get("block"):
            return (
                {**block, "input": part.args_as_dict()}
                if isinstance(part, NativeToolCallPart)
                else dict(block)
            )
        text = as_text(part)
        return present(type="text", text=text, citations=state.get("citations")) if text.strip() else None
