"""Writes Chat Completions requests, for OpenAI and the servers that imitate it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw

from turnbuckle._text import to_json
from turnbuckle.llm._chat_reader import ChatReader
from turnbuckle.llm._encoding import Entries, Json, as_text, files_of, present, take
from turnbuckle.llm._openai import OpenAIWire
from turnbuckle.llm._wire import PORTABLE_ID
from turnbuckle.messages import (
    BinaryContent,
    DocumentUrl,
    Emit,
    ImageUrl,
    MessageList,
    ModelResponse,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
    UserContent,
    VideoUrl,
)
from turnbuckle.models import ModelRequestParameters
from turnbuckle.native_tools import WebSearchTool

_ID_PATTERNS = {
    "portable": PORTABLE_ID,
    "mistral": re.compile("[A-Za-z0-9]{9}"),
    "verbatim": re.compile(".+"),
}
_AUDIO = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
_SAMPLING = ("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty", "logit_bias")
_SAME_NAME = (*_SAMPLING, "parallel_tool_calls", "tool_choice", "service_tier")
_NOT_TAKEN_BY = {
    # Ollama accepts these and ignores them, which would hide that they have no effect.
    "ollama": ("top_k", "logit_bias", "parallel_tool_calls", "tool_choice", "service_tier"),
    "groq": ("top_k", "logit_bias"),
    "mistral": ("top_k", "logit_bias"),
    "cerebras": ("top_k",),
}


class ChatWire(OpenAIWire):
    """Writes Chat Completions requests for one model, in its server's `ChatDialect`."""

    format = "chat"

    def __init__(self, provider: str, model: str, overrides: Mapping[str, Any]) -> None:
        super().__init__(provider, model, overrides)
        name, dialect = model.lower(), overrides
        ids = "mistral" if re.search("stral|mixtral|pixtral", name) else "portable"
        self.id_pattern = _ID_PATTERNS[dialect.get("call_ids", "verbatim" if "kimi" in name else ids)]
        self._echo = dialect.get("echo_reasoning", "as_received")
        self._think_tags = dialect.get("think_tags", "off" if self.by_openai else "leading")
        self._no_content = None if dialect.get("null_content", provider not in ("lmstudio", "ollama")) else ""
        self._stream_usage = dialect.get("stream_usage", True)
        limit = dialect.get("max_tokens_field", "max_completion_tokens" if self.by_openai else "max_tokens")
        refused = ("top_k",) if self.by_openai else _NOT_TAKEN_BY.get(provider, ())
        self._names = {name: name for name in _SAME_NAME if name not in refused}
        self._names |= {"max_tokens": limit, "stop_sequences": "stop"}
        if provider == "mistral":
            self._names["seed"] = "random_seed"
        if provider == "openrouter":
            self.native_options = {WebSearchTool: ()}
        elif self.by_openai and "-search-" in name:
            self.native_options = {WebSearchTool: ("search_context_size", "user_location")}

    def path(self, stream: bool) -> str:
        return "/chat/completions"

    def reader(self, emit: Emit | None) -> ChatReader:
        return ChatReader(self.provider, self.model, emit, self._think_tags)

    def fields(
        self, messages: MessageList, settings: Json, parameters: ModelRequestParameters, stream: bool
    ) -> Json:
        system, fixed = parameters.derive(self._fixed)
        fields = {**fixed, "messages": Entries(self.transcript(messages).entries, leading=system)}
        if parameters.tools and self.default_tool_choice(settings, parameters) == "required":
            fields["tool_choice"] = "required"
        if settings:
            effort = self.take_effort(settings)
            if effort and self.provider == "openrouter":
                fields["reasoning"] = {"effort": effort}
            elif effort:
                fields["reasoning_effort"] = effort
            fields |= take(settings, self._names)
        if (
            self.provider == "openrouter"
            and self.model.startswith("anthropic/")
            and settings.get("cache", True)
        ):
            fields["cache_control"] = {"type": "ephemeral"}
        if stream:
            fields["stream"] = True
            if self._stream_usage:
                fields["stream_options"] = {"include_usage": True}
        return fields

    def _fixed(self, parameters: ModelRequestParameters) -> tuple[list[bytes], Json]:
        fields: Json = {"model": self.model}
        if parameters.tools:
            tools = [{"type": "function", "function": self.function(tool)} for tool in parameters.tools]
            fields["tools"] = Raw(to_json(tools))
        if parameters.output_mode == "native" and parameters.output_object:
            schema = self.output_format(parameters.output_object)
            fields["response_format"] = Raw(to_json({"type": "json_schema", "json_schema": schema}))
        for tool in parameters.native_tools:
            if self.provider == "openrouter":
                fields["plugins"] = [{"id": "web"}]
            elif isinstance(tool, WebSearchTool):
                where = tool.user_location
                place = {"type": "approximate", "approximate": where} if where else None
                fields["web_search_options"] = present(
                    search_context_size=tool.search_context_size, user_location=place
                )
        text = parameters.instructions
        return [to_json(*self.encode_system(text))] if text else [], fields

    def encode_system(self, text: str) -> list[Json]:
        return [{"role": "system", "content": text}]

    def encode_prompt(self, items: Sequence[UserContent]) -> list[Json]:
        texts = [item for item in items if isinstance(item, str)]
        # Many chat templates take nothing but a string.
        content = "\n\n".join(texts) if len(texts) == len(items) else [self.content(item) for item in items]
        return [{"role": "user", "content": content}]

    def encode_content(self, item: UserContent) -> Json | None:
        if isinstance(item, str):
            return {"type": "text", "text": item}
        source = item.data_uri if isinstance(item, BinaryContent) else item.url
        media_type = item.media_type if isinstance(item, BinaryContent) else ""
        if isinstance(item, ImageUrl) or media_type.startswith("image/"):
            return {"type": "image_url", "image_url": {"url": source}}
        if isinstance(item, BinaryContent) and media_type in _AUDIO:
            return {"type": "input_audio", "input_audio": {"data": item.base64, "format": _AUDIO[media_type]}}
        if media_type == "application/pdf" or (
            isinstance(item, DocumentUrl) and self.provider == "openrouter"
        ):
            name = getattr(item, "identifier", None) or "document.pdf"
            return {"type": "file", "file": {"filename": name, "file_data": source}}
        if (isinstance(item, VideoUrl) or media_type.startswith("video/")) and not self.by_openai:
            return {"type": "video_url", "video_url": {"url": source}}
        return None

    def encode_result(self, part: ToolResultPart) -> tuple[Json, Sequence[UserContent]]:
        call_id = self.wire_id(part.tool_call_id)
        return {"role": "tool", "tool_call_id": call_id, "content": part.model_response_str()}, files_of(part)

    def encode_response(self, response: ModelResponse) -> list[Json]:
        text = "".join(map(as_text, response.parts))
        calls = [self._call(part) for part in response.tool_calls]
        if not calls and not text.strip():
            return []
        message: Json = {"role": "assistant", "content": text if text.strip() else self._no_content}
        if calls:
            message["tool_calls"] = calls
        if self._echo.startswith("reasoning"):
            # A server that requires this field requires it on other models' turns too.
            message[self._echo] = ""
        for part in response.parts:
            if type(part) is not ThinkingPart or self._echo == "never":
                continue
            state = self.own(part)
            if "reasoning_details" in state:
                message["reasoning_details"] = state["reasoning_details"]
            elif "field" in state:
                field = state["field"] if self._echo == "as_received" else self._echo
                message[field] = message.get(field, "") + part.content
        return [message]

    def _call(self, part: ToolCallPart) -> Json:
        function = {"name": self.wire_name(part.tool_name), "arguments": part.args_as_json_str()}
        call: Json = {"id": self.wire_id(part.tool_call_id), "type": "function", "function": function}
        if extra := self.own(part).get("extra_content"):
            call["extra_content"] = extra
        elif self.model.startswith("gemini-"):
            call["extra_content"] = {"google": {"thought_signature": "skip_thought_signature_validator"}}
        return call
