"""Writes OpenAI Responses requests. The provider stores nothing, so reasoning travels encrypted."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw

from turnbuckle._text import to_json
from turnbuckle.llm._encoding import Entries, Json, as_text, files_of, options, present, take
from turnbuckle.llm._openai import OpenAIWire
from turnbuckle.llm._responses_reader import ResponsesReader
from turnbuckle.llm._wire import NativeOptions
from turnbuckle.messages import (
    BinaryContent,
    DocumentUrl,
    Emit,
    ImageUrl,
    MessageList,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
    UserContent,
)
from turnbuckle.models import ModelRequestParameters
from turnbuckle.native_tools import (
    AbstractNativeTool,
    CodeExecutionTool,
    ImageGenerationTool,
    MCPServerTool,
    WebSearchTool,
    XSearchTool,
)

_NAMES = {
    name: name for name in ("temperature", "top_p", "parallel_tool_calls", "tool_choice", "service_tier")
}
_NAMES["max_tokens"] = "max_output_tokens"
_SHARED_TOOLS: NativeOptions = {CodeExecutionTool: (), MCPServerTool: MCPServerTool.__struct_fields__}
_OPENAI_TOOLS: NativeOptions = {
    **_SHARED_TOOLS,
    WebSearchTool: ("search_context_size", "user_location", "allowed_domains"),
    ImageGenerationTool: ("model", "background", "output_format", "quality", "size"),
}
_XAI_TOOLS: NativeOptions = {
    **_SHARED_TOOLS,
    WebSearchTool: ("allowed_domains", "blocked_domains"),
    XSearchTool: XSearchTool.__struct_fields__,
}


class ResponsesWire(OpenAIWire):
    """Writes Responses requests for one model."""

    format = "responses"
    id_pattern = re.compile(r"[A-Za-z0-9_-]{1,64}")
    history_field = "input"

    def __init__(self, provider: str, model: str, overrides: Mapping[str, Any]) -> None:
        super().__init__(provider, model, overrides)
        self.native_options = _XAI_TOOLS if provider == "xai" else _OPENAI_TOOLS

    def path(self, stream: bool) -> str:
        return "/responses"

    def reader(self, emit: Emit | None) -> ResponsesReader:
        return ResponsesReader(self.provider, self.model, emit)

    def fields(
        self, messages: MessageList, settings: Json, parameters: ModelRequestParameters, stream: bool
    ) -> Json:
        leading, fixed = parameters.derive(self._fixed)
        fields = {**fixed, "input": Entries(self.transcript(messages).entries, leading)}
        if self.allows(self.profile["encrypted_reasoning"], settings):
            fields["include"] = ["reasoning.encrypted_content", *fields["include"]]
        if "tools" in fields and self.default_tool_choice(settings, parameters) == "required":
            fields["tool_choice"] = "required"
        if effort := self.take_effort(settings):
            summarized = self.profile["reasoning_summaries"] and effort != "none"
            fields["reasoning"] = present(effort=effort, summary="auto" if summarized else None)
        fields |= take(settings, _NAMES)
        if stream:
            fields["stream"] = True
        return fields

    def _fixed(self, parameters: ModelRequestParameters) -> tuple[list[bytes], Json]:
        fields: Json = {"model": self.model, "store": False, "include": []}
        leading = []
        if parameters.instructions and self.profile["instructions_as_message"]:
            leading.append(to_json({"role": "developer", "content": parameters.instructions}))
        elif parameters.instructions:
            fields["instructions"] = parameters.instructions
        tools = [self._native(tool) for tool in parameters.native_tools]
        # In this format `strict` is on by default, and the provider would then rewrite the schema.
        tools += [{"type": "function", "strict": False, **self.function(tool)} for tool in parameters.tools]
        if tools:
            fields["tools"] = Raw(to_json(tools))
        if any(isinstance(tool, CodeExecutionTool) for tool in parameters.native_tools):
            fields["include"].append("code_interpreter_call.outputs")
        if parameters.output_mode == "native" and parameters.output_object:
            output = {"type": "json_schema", **self.output_format(parameters.output_object)}
            fields["text"] = {"format": Raw(to_json(output))}
        return leading, fields

    def _native(self, tool: AbstractNativeTool) -> Json:
        xai = self.provider == "xai"
        if isinstance(tool, WebSearchTool):
            filters = present(allowed_domains=tool.allowed_domains, excluded_domains=tool.blocked_domains)
            place = tool.user_location and {"type": "approximate", **tool.user_location}
            tuning = {} if xai else present(search_context_size=tool.search_context_size, user_location=place)
            return present(type="web_search", filters=filters or None, **tuning)
        if isinstance(tool, CodeExecutionTool):
            return present(type="code_interpreter", container=None if xai else {"type": "auto"})
        if isinstance(tool, MCPServerTool):
            return present(
                type="mcp",
                server_label=tool.id,
                server_url=tool.url,
                server_description=tool.description,
                authorization=tool.authorization_token,
                headers=tool.headers,
                allowed_tools=tool.allowed_tools,
                require_approval=None if xai else "never",  # the gate decided before the request was made
            )
        return {"type": tool.kind, **options(tool, self.native_options[type(tool)])}

    def encode_system(self, text: str) -> list[Json]:
        return [{"role": "system", "content": text}]

    def encode_prompt(self, items: Sequence[UserContent]) -> list[Json]:
        plain = len(items) == 1 and isinstance(items[0], str)
        return [{"role": "user", "content": items[0] if plain else [self.content(item) for item in items]}]

    def encode_content(self, item: UserContent) -> Json | None:
        if isinstance(item, str):
            return {"type": "input_text", "text": item}
        if isinstance(item, ImageUrl) or (isinstance(item, BinaryContent) and item.is_image):
            source = item.url if isinstance(item, ImageUrl) else item.data_uri
            return {"type": "input_image", "image_url": source, "detail": "auto"}
        if isinstance(item, DocumentUrl):
            return {"type": "input_file", "file_url": item.url}
        if isinstance(item, BinaryContent) and re.match(
            r"application/(pdf|msword|rtf|vnd\.)", item.media_type
        ):
            import mimetypes

            name = item.identifier or f"document{mimetypes.guess_extension(item.media_type) or ''}"
            return {"type": "input_file", "filename": name, "file_data": item.data_uri}
        return None

    def encode_result(self, part: ToolResultPart) -> tuple[Json, Sequence[UserContent]]:
        call_id, output = self.wire_id(part.tool_call_id), part.model_response_str()
        return {"type": "function_call_output", "call_id": call_id, "output": output}, files_of(part)

    def encode_response(self, response: ModelResponse) -> list[Json]:
        """Encode a response.

        Reasoning is sent back only before the item that followed it, which keeps its id.
        """
        items: list[Json] = []
        waiting: list[ThinkingPart] = []
        reasons = self.profile["encrypted_reasoning"] != "never"
        for part in response.parts:
            if type(part) is ThinkingPart:
                if reasons and part.id and part.signature and part.provider_name == self.provider:
                    waiting.append(part)
                continue
            thoughts = [
                thought for thought in waiting if self.own(thought).get("follower", part.id) == part.id
            ]
            waiting = []
            if not isinstance(part, TextPart | ToolCallPart):
                thoughts = []
            if item := self._item(part, part.id if thoughts else None):
                items += [*map(self._reasoning, thoughts), item]
        return items

    def _reasoning(self, part: ThinkingPart) -> Json:
        summary = [{"type": "summary_text", "text": part.content}] if part.content else []
        return {"type": "reasoning", "id": part.id, "summary": summary, "encrypted_content": part.signature}

    def _item(self, part: ModelResponsePart, item_id: str | None) -> Json | None:
        if isinstance(part, ToolCallPart):
            call_id, args = self.wire_id(part.tool_call_id), part.args_as_json_str()
            name = self.wire_name(part.tool_name)
            return present(type="function_call", id=item_id, call_id=call_id, name=name, arguments=args)
        if not (text := as_text(part)).strip():
            return None
        message = present(type="message", role="assistant", content=text, phase=self.own(part).get("phase"))
        if item_id:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            message |= {"id": item_id, "status": "completed", "content": content}
        return message
