"""Writes Gemini `generateContent` requests."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from msgspec import Raw

from turnbuckle._text import to_json
from turnbuckle.exceptions import UserError
from turnbuckle.llm._encoding import (
    Entries,
    Json,
    as_text,
    files_of,
    is_failure,
    nearest,
    present,
    system_prompts,
    take,
)
from turnbuckle.llm._gemini_reader import GeminiReader
from turnbuckle.llm._schema import converted
from turnbuckle.llm._wire import Wire
from turnbuckle.messages import (
    BinaryContent,
    Emit,
    FilePart,
    MessageList,
    ModelResponse,
    ModelResponsePart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
    UserContent,
)
from turnbuckle.models import ModelRequestParameters
from turnbuckle.native_tools import CodeExecutionTool, ImageGenerationTool, WebFetchTool, WebSearchTool
from turnbuckle.schema.dialects import as_object, for_gemini
from turnbuckle.turn.definitions import ToolDefinition

_NAMES = {
    "max_tokens": "maxOutputTokens",
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "stop_sequences": "stopSequences",
}
_BUDGETS = {"minimal": 512, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576}
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_NATIVE = {"web_search": "googleSearch", "web_fetch": "urlContext", "code_execution": "codeExecution"}
# What Google documents for a call that Gemini did not make, and so did not sign.
_UNSIGNED = "skip_thought_signature_validator"


class GeminiWire(Wire):
    """Writes `generateContent` requests for one Gemini model."""

    format = "gemini"
    results_stand_alone = True
    history_field = "contents"

    def __init__(self, provider: str, model: str, overrides: Mapping[str, Any]) -> None:
        super().__init__(provider, model, overrides)
        self._resource = quote(model if model.startswith(("models/", "tunedModels/")) else f"models/{model}")
        if re.search("image|banana", model):
            self.native_options = {WebSearchTool: (), ImageGenerationTool: ("aspect_ratio", "size")}
        else:
            self.native_options = {WebSearchTool: (), WebFetchTool: (), CodeExecutionTool: ()}

    def path(self, stream: bool) -> str:
        return f"/v1beta/{self._resource}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}"

    def reader(self, emit: Emit | None) -> GeminiReader:
        return GeminiReader(self.provider, self.model, emit)

    def headers(self, key: str, parameters: ModelRequestParameters) -> dict[str, str]:
        return {"content-type": "application/json", **({"x-goog-api-key": key} if key else {})}

    def wrap(self, from_model: bool, blocks: bytes) -> bytes:
        return b'{"role":"%b","parts":[%b]}' % (b"model" if from_model else b"user", blocks)

    def fields(
        self, messages: MessageList, settings: Json, parameters: ModelRequestParameters, stream: bool
    ) -> Json:
        tools, config = parameters.derive(self._fixed)
        tool_config = self._take_tool_config(settings, parameters) if parameters.tools else None
        config = config | take(settings, _NAMES) | present(thinkingConfig=self._take_thinking(settings))
        system = [{"text": text} for text in system_prompts(messages, parameters)]
        return present(
            contents=Entries(self.transcript(messages).entries),
            systemInstruction={"parts": system} if system else None,
            tools=tools,
            toolConfig=tool_config,
            generationConfig=config or None,
            serviceTier=settings.pop("service_tier", None),
        )

    def _take_thinking(self, settings: Json) -> Json | None:
        profile, thinking = self.profile, settings.get("thinking")
        style, efforts = profile["thinking"], profile["efforts"]
        if thinking is False and (style == "none" or profile["thinking_off"]):
            del settings["thinking"]
            return None if style == "none" else {"thinkingBudget": 0}
        if thinking is None or style == "none" or not efforts:
            return None
        if thinking is False:  # this is the nearest to off, and the setting is still reported as unsupported
            return {"thinkingLevel": efforts[0].upper()} if style == "effort" else None
        del settings["thinking"]
        if style == "budget":
            return {"includeThoughts": True, "thinkingBudget": _BUDGETS.get(thinking, -1)}
        level = None if thinking is True else nearest(thinking, efforts).upper()
        return present(includeThoughts=True, thinkingLevel=level)

    def _take_tool_config(self, settings: Json, parameters: ModelRequestParameters) -> Json | None:
        if settings.get("parallel_tool_calls"):  # Gemini's parallel calls cannot be turned off
            del settings["parallel_tool_calls"]
        mode = _MODES.get(settings.get("tool_choice") or self.default_tool_choice(settings, parameters))
        if mode:
            settings.pop("tool_choice", None)
        mixed = any(tool.kind in _NATIVE for tool in parameters.native_tools)
        if mode == "AUTO":
            mode = "VALIDATED" if mixed or parameters.derive(_has_strict_tool) else None
        config = present(
            functionCallingConfig=mode and {"mode": mode}, includeServerSideToolInvocations=mixed or None
        )
        return config or None

    def _fixed(self, parameters: ModelRequestParameters) -> tuple[Raw | None, Json]:
        config: Json = {}
        tools: list[Json] = []
        for tool in parameters.native_tools:
            if isinstance(tool, ImageGenerationTool):
                config["responseModalities"] = ["TEXT", "IMAGE"]
                config["imageConfig"] = present(aspectRatio=tool.aspect_ratio, imageSize=tool.size)
            else:
                tools.append({_NATIVE[tool.kind]: {}})
        if parameters.output_mode == "native" and (output := parameters.output_object):
            schema = converted(for_gemini, output.json_schema, output.name, self.model)
            config |= {"responseMimeType": "application/json", "responseJsonSchema": Raw(to_json(schema))}
        if parameters.tools:
            if not self.profile["mixed_tools"] and (tools or "responseJsonSchema" in config):
                other = "its own tools" if tools else "native structured output"
                raise UserError(
                    f"{self.model} cannot mix function tools with {other}. Gemini 3 and later can."
                )
            tools.append({"functionDeclarations": [self._function(tool) for tool in parameters.tools]})
        return Raw(to_json(tools)) if tools else None, config

    def _function(self, tool: ToolDefinition) -> Json:
        schema = as_object(converted(for_gemini, tool.parameters_json_schema, tool.name, self.model))
        return {"name": tool.name, "description": tool.description or "", "parametersJsonSchema": schema}

    def encode_content(self, item: UserContent) -> Json | None:
        if isinstance(item, str):
            return {"text": item}
        if not isinstance(item, BinaryContent):
            return {"fileData": present(fileUri=item.url, mimeType=item.guess_media_type())}
        if item.media_type.startswith(("image/", "audio/", "video/", "application/pdf")):
            return {"inlineData": {"mimeType": item.media_type, "data": item.base64}}
        return None

    def encode_result(self, part: ToolResultPart) -> tuple[Json, Sequence[UserContent]]:
        # As text, since Gemini takes a "$ref" anywhere in a structured result for a link to a file.
        response = {"error" if is_failure(part) else "output": part.model_response_str()}
        result = {"name": self.wire_name(part.tool_name or ""), "response": response}
        return {"functionResponse": self._id(part.tool_call_id) | result}, files_of(part)

    def _id(self, call_id: str) -> Json:
        """Vertex AI has refused ids as an unknown field. It pairs calls with results by their order."""
        return {} if self.provider == "vertex" else {"id": self.wire_id(call_id)}

    def encode_response(self, response: ModelResponse) -> list[Json]:
        parts = []
        for part in response.parts:
            signature = self.own(part).get("thought_signature")
            if encoded := self._part(part, signed=bool(signature)):
                parts.append(encoded | present(thoughtSignature=signature))
        # Of parallel calls only the first is signed.
        next((part for part in parts if "functionCall" in part), {}).setdefault("thoughtSignature", _UNSIGNED)
        return [] if all(part.get("thought") for part in parts) else parts

    def _part(self, part: ModelResponsePart, signed: bool) -> Json | None:
        if isinstance(part, ToolCallPart):
            call = {
                **self._id(part.tool_call_id),
                "name": self.wire_name(part.tool_name),
                "args": part.args_as_dict(),
            }
            return {"functionCall": call}
        if isinstance(part, ThinkingPart):
            return {"text": part.content, "thought": True} if signed else None
        if isinstance(part, FilePart) and part.provider_name == self.provider:
            return {"inlineData": {"mimeType": part.content.media_type, "data": part.content.base64}}
        if original := self.own(part).get("part"):
            return dict(original)
        text = as_text(part)
        return {"text": text} if text.strip() or signed else None


def _has_strict_tool(parameters: ModelRequestParameters) -> bool:
    return any(tool.strict for tool in parameters.tools)
