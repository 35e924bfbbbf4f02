"""Reads Anthropic Messages. Each content block becomes one part, so that it can go back unchanged."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec.structs import asdict

from turnbuckle._text import new_id
from turnbuckle.llm._failures import from_payload
from turnbuckle.llm._reader import (
    USUAL_STOPS,
    Reader,
    Shape,
    Slot,
    arguments,
    convert,
    decode,
    invalid,
    unknown_stop,
)
from turnbuckle.messages import (
    Emit,
    FinishReason,
    NativeToolCallPart,
    NativeToolReturnPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)
from turnbuckle.usage import RequestUsage

_FINISH: dict[str, FinishReason] = {**USUAL_STOPS, "pause_turn": "paused"}
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_OFF_SCHEMA = "Your response did not match its schema, so it was discarded and none of its calls ran."


class _Block(Shape):
    type: str = ""
    text: str = ""
    citations: list[Any] | None = None
    thinking: str = ""
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str = ""
    input: Any = None
    server_name: str | None = None
    tool_use_id: str = ""
    content: Any = None
    is_error: bool | None = None


class _OutputDetails(Shape):
    thinking_tokens: int | None = None


class _ServerTools(Shape):
    web_search_requests: int | None = None


class _Usage(Shape):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None
    server_tool_use: _ServerTools | None = None


class _Message(Shape):
    id: str | None = None
    model: str | None = None
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Delta(Shape):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: Any = None
    stop_reason: str | None = None


class _Event(Shape):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: dict[str, Any] | None = None
    message: _Message | None = None
    usage: _Usage | None = None
    error: Any = None


_MESSAGE = msgspec.json.Decoder(_Message, strict=False)
_EVENT = msgspec.json.Decoder(_Event, strict=False)


class AnthropicReader(Reader):
    """Reads one Anthropic response, and tracks its content blocks by index."""

    def __init__(self, provider: str, model: str, emit: Emit | None) -> None:
        super().__init__(provider, model, emit)
        self._blocks: dict[int, Slot | None] = {}
        self._native_names: dict[str, str] = {}
        self._counts: dict[str, Any] = {}

    def read_body(self, data: bytes) -> None:
        message = decode(_MESSAGE, data)
        self._read_message(message)
        if message.content is None:
            raise invalid("a message with no `content`. Check the address")
        last = self.slots[-1] if self.slots else None
        if self.finish_reason == "length" and last and isinstance(last.part, ToolCallPart):
            # The model was cut off, and the server closed its unfinished object. Reopen it, so that it does
            # not look complete.
            last.update(args=arguments(last.part.args).removesuffix("}"))

    def read_event(self, data: bytes) -> None:
        event = decode(_EVENT, data)
        if event.type == "content_block_delta" and event.delta:
            self._read_delta(event.index, event.delta)
        elif event.content_block is not None:
            self._blocks[event.index] = self._start_block(event.content_block)
        elif event.type == "content_block_stop":
            if slot := self._blocks.get(event.index):
                self.end(slot)
        elif event.error or event.type == "error":
            raise from_payload(event.error)
        elif event.message:
            self._read_message(event.message)
        elif event.type == "message_delta":
            self._read_message(_Message(stop_reason=(event.delta or _Delta()).stop_reason, usage=event.usage))
        elif event.type == "message_stop":
            self.done = True

    def _read_message(self, message: _Message) -> None:
        if message.error:
            raise from_payload(message.error)
        self.response_id, self.model = message.id or self.response_id, message.model or self.model
        for block in message.content or ():
            self._start_block(block)
        if message.usage:
            self._count(message.usage)
        if message.stop_reason == "schema_enforcement_failed":
            self.note_mistake(_OFF_SCHEMA)
        elif message.stop_reason in _FINISH:
            self.finish_reason = _FINISH[message.stop_reason]
            self.blames_request = message.stop_reason == "refusal"
        elif message.stop_reason:
            raise unknown_stop(message.stop_reason)

    def _count(self, latest: _Usage) -> None:
        """Merge in the latest token counts.

        They are running totals that an event may omit, and may fall to 0.
        """
        counts = {name: count for name, count in asdict(latest).items() if count is not None}
        if latest.output_tokens and not any(counts.get(name) for name in _INPUT_COUNTS):
            # A prompt cannot have zero tokens, so these zeros come from a gateway that does not know the
            # counts.
            counts = {name: count for name, count in counts.items() if name not in _INPUT_COUNTS}
        self._counts |= counts
        usage = _Usage(**self._counts)
        read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
        self.usage = RequestUsage(
            input_tokens=(usage.input_tokens or 0) + read + written,
            output_tokens=usage.output_tokens or 0,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_reasoning_tokens=(usage.output_tokens_details or _OutputDetails()).thinking_tokens or 0,
            web_searches=(usage.server_tool_use or _ServerTools()).web_search_requests or 0,
        )

    def _read_delta(self, index: int, delta: _Delta) -> None:
        slot = self._blocks.get(index)
        if slot is None:
            if index not in self._blocks:
                raise invalid("a delta for a block that never began")
        elif piece := delta.text or delta.thinking or delta.partial_json:
            if type(slot.part) is not NativeToolReturnPart:
                self.extend(slot, piece)
        elif delta.signature and isinstance(slot.part, ThinkingPart):
            slot.update(signature=delta.signature)
        elif delta.citation:
            slot.note(citations=[*(slot.part.provider_details or {}).get("citations", ()), delta.citation])

    def _start_block(self, raw: dict[str, Any]) -> Slot | None:
        block, provider = convert(raw, _Block), self.provider
        details: dict[str, Any] | None
        if block.type == "text":
            details = {"citations": block.citations} if block.citations else None
            return self.start(
                TextPart(block.text, provider_name=provider, provider_details=details), block.text
            )
        if block.type in ("thinking", "redacted_thinking"):
            signature, details = block.signature or block.data, {"redacted": True} if block.data else None
            thought = ThinkingPart(
                block.thinking, signature, provider_name=provider, provider_details=details
            )
            return self.start(thought, block.thinking)
        call_id, args = block.id or new_id("call"), arguments(block.input or None) or None
        if block.type == "tool_use":
            return self.start(ToolCallPart(block.name, args, call_id, provider_name=provider))
        details = {"block": {key: value for key, value in raw.items() if value is not None}}
        if block.type in ("server_tool_use", "mcp_tool_use"):
            name = "code_execution" if block.name.endswith("code_execution") else block.name
            name = self._native_names[call_id] = (
                f"mcp_server:{block.server_name}" if block.server_name else name
            )
            return self.start(
                NativeToolCallPart(name, args, call_id, provider_name=provider, provider_details=details)
            )
        if block.type.endswith("_tool_result"):
            name = self._native_names.get(block.tool_use_id, block.type.removesuffix("_tool_result"))
            failed = block.is_error or (isinstance(block.content, dict) and "error_code" in block.content)
            result = NativeToolReturnPart(
                name,
                block.content,
                block.tool_use_id,
                "failed" if failed else "success",
                provider_name=provider,
                provider_details=details,
            )
            return self.start(result)
        return None
