"""What every format's reader shares: telling a stream from a whole body, limits, and building parts."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from turnbuckle._text import to_json
from turnbuckle.exceptions import ModelConnectionError, ModelInvalidResponseError
from turnbuckle.llm._failures import Failure
from turnbuckle.llm._sse import EventStream
from turnbuckle.messages import (
    BinaryContent,
    Emit,
    FilePart,
    FinishReason,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    NativeToolReturnPart,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
)
from turnbuckle.models._answers import MISTAKE
from turnbuckle.usage import RequestUsage

T = TypeVar("T")

MAX_RESPONSE_BYTES = 256 * 2**20
MAX_EVENT_BYTES = 64 * 2**20
_NO_USAGE = RequestUsage()
_PROSE = (TextPart, ThinkingPart)
_BLANK = BOM_UTF8 + b" \t\r\n"

USUAL_STOPS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "eos_token", "end", "complete"), "stop"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call", "completed"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("content_filter", "content_filtered", "refusal", "safety"), "content_filter"),
    **dict.fromkeys(("sensitive", "recitation", "guardrail_intervened"), "content_filter"),
}
"""Gateways pass on the stop reasons of whatever is behind them, so formats share these."""


class Shape(msgspec.Struct, gc=False):
    """The base of what is decoded from the wire. Unknown fields are ignored."""


class Slot:
    """A part that is still arriving. `pieces` are its text, or its arguments."""

    __slots__ = ("ended", "index", "part", "pieces")

    def __init__(self, index: int, part: ModelResponsePart, first: str) -> None:
        self.index, self.part, self.ended = index, part, False
        self.pieces = [first] if first else []

    def update(self, **fields: Any) -> None:
        self.part = replace(self.part, **fields)

    def note(self, **details: Any) -> None:
        self.update(provider_details={**(self.part.provider_details or {}), **details})

    def whole(self) -> ModelResponsePart:
        part = self.part
        if not self.pieces:
            return part
        if isinstance(part, _PROSE):
            return replace(part, content="".join(self.pieces))
        return replace(part, args="".join(self.pieces))


class Reader(ABC):
    """Reads one response. It does no I/O: bytes go in, events and a `ModelResponse` come out."""

    def __init__(self, provider: str, model: str, emit: Emit | None) -> None:
        self.provider, self.model, self.emit = provider, model, emit
        self.slots: list[Slot] = []
        self.usage = _NO_USAGE
        self.response_id: str | None = None
        self.finish_reason: FinishReason | None = None
        self.details: dict[str, Any] = {}
        self.continuation: str | None = None
        """A token with which the same request gives the rest of this response."""
        self.blames_request = False
        """Whether the provider withheld its answer because of the request's content, and would again."""
        self._begin_body()

    def _begin_body(self) -> None:
        self.done = False
        """The server has said that nothing more will come."""
        self._events: EventStream | None = None
        self._body = bytearray()
        self._first = b""
        self._size = self._size_at_event = 0

    @abstractmethod
    def read_body(self, data: bytes) -> None:
        """Parse a response that was not streamed."""

    @abstractmethod
    def read_event(self, data: bytes) -> None:
        """Parse the data of one server-sent event."""

    def expect_continuation(self) -> None:
        self.continuation = self.finish_reason = None
        self._begin_body()

    def note_mistake(self, mistake: str) -> None:
        """The provider found the response invalid. The host tells the model why, and asks again."""
        self.finish_reason, self.details[MISTAKE] = "error", mistake

    @property
    def complete(self) -> bool:
        """Whether the answer is whole, even if the usage that follows it never comes."""
        return self.done or self.finish_reason is not None

    @property
    def started(self) -> bool:
        return bool(self.slots)

    def feed(self, data: bytes) -> bool:
        self._size += len(data)
        if self._size > MAX_RESPONSE_BYTES or self._size - self._size_at_event > MAX_EVENT_BYTES:
            raise invalid(
                f"more than {MAX_EVENT_BYTES >> 20} MB at once, or {MAX_RESPONSE_BYTES >> 20} in all"
            )
        if not data:
            self._end()
            return True
        if self._events is None:
            # Tell a stream from a whole body by its first byte, since servers ignore `stream` and mislabel
            # the body.
            self._first = self._first or data.lstrip(_BLANK)[:200]
            self._body += data
            if self._first[:1] in b"{[":
                return False
            self._events, data = EventStream(), bytes(self._body).removeprefix(BOM_UTF8)
        for event in self._events.feed(data):
            self._size_at_event = self._size
            if event == b"[DONE]":
                self.done = True
            else:
                self.read_event(event)
            if self.done:
                break
        return self.done

    def _end(self) -> None:
        if self._events is None and self._first:
            self.read_body(bytes(self._body).removeprefix(BOM_UTF8))
            return
        for event in self._events.feed(b"\n\n\n") if self._events else ():
            self._size_at_event = self._size
            if event == b"[DONE]":
                self.done = True
            elif is_json(event):  # anything else was cut off
                self.read_event(event)
        if self._first and not self._size_at_event and not self._first.startswith((b":", b"data", b"event")):
            raise invalid("neither JSON nor an event stream. Check the address")
        if not self.complete:
            raise Failure(ModelConnectionError, "ended its response before it was complete.")

    def response(self) -> ModelResponse:
        if self.finish_reason == "length" and self.slots:
            last = self.slots[-1]
            if isinstance(call := last.whole(), ToolCallPart) and not call.args:
                # The call was cut off before its arguments, and must not look like a call with none.
                last.pieces = ["{"]
        for slot in self.slots if self.emit else ():
            self.end(slot)
        parts = tuple(map(Slot.whole, self.slots))
        reason = self.finish_reason or "stop"
        if reason in ("content_filter", "error"):  # such a response's calls must not run
            parts = tuple([part for part in parts if type(part) is not ToolCallPart])
        if reason == "stop" and ToolCallPart in map(type, parts):
            reason = "tool_call"
        return ModelResponse(
            parts,
            self.usage,
            self.model,
            self.provider,
            self.response_id,
            self.details or None,
            reason,
        )

    def start(self, part: ModelResponsePart, first: str = "") -> Slot:
        """Begin a part, which ends the text or reasoning before it. `first` is the piece that it holds."""
        if self.slots and isinstance(self.slots[-1].part, _PROSE):
            self.end(self.slots[-1])
        if type(part) is ToolCallPart:
            part = replace(part, tool_name=bare_name(part.tool_name))
        slot = Slot(len(self.slots), part, first)
        self.slots.append(slot)
        if self.emit:
            self.emit(PartStartEvent(slot.index, part))
        return slot

    def extend(self, slot: Slot, piece: str) -> None:
        slot.pieces.append(piece)
        if self.emit:
            part = slot.part
            if type(part) is TextPart:
                self.emit(PartDeltaEvent(slot.index, TextPartDelta(piece)))
            elif type(part) is ThinkingPart:
                self.emit(PartDeltaEvent(slot.index, ThinkingPartDelta(piece)))
            elif isinstance(part, ToolCallPart | NativeToolCallPart):
                self.emit(PartDeltaEvent(slot.index, ToolCallPartDelta(piece, part.tool_call_id)))

    def end(self, slot: Slot) -> None:
        if self.emit and not slot.ended:
            self.emit(PartEndEvent(slot.index, slot.whole()))
        slot.ended = True

    def write(self, kind: type[TextPart | ThinkingPart], piece: str) -> Slot:
        """Continue the last part if it is of this kind, and otherwise start one."""
        if self.slots and type((slot := self.slots[-1]).part) is kind and not slot.ended:
            self.extend(slot, piece)
            return slot
        return self.start(kind(piece, provider_name=self.provider), piece)

    def add_native_use(self, name: str, args: Any, result: Any, call_id: str, failed: bool = False) -> None:
        """Record that the provider ran one of its own tools."""
        args = args if isinstance(args, dict) else arguments(args)
        self.start(NativeToolCallPart(name, args, call_id, provider_name=self.provider))
        self.start(
            NativeToolReturnPart(
                name, result, call_id, "failed" if failed else "success", provider_name=self.provider
            )
        )

    def add_file(self, base64: str, media_type: str) -> Slot:
        import binascii

        try:
            content = BinaryContent(
                binascii.a2b_base64(base64.replace("-", "+").replace("_", "/")), media_type
            )
        except ValueError:
            raise invalid("a file that is not base64") from None
        return self.start(FilePart(content, provider_name=self.provider))


def bare_name(name: str) -> str:
    """A tool's name without what chat templates leak into it, as in `functions.stock<|channel|>commentary`.

    No tool's own name has a dot, a colon or a bracket, so this never turns one tool into another.
    """
    if name.isidentifier():
        return name
    cut = re.split(r"<[|\uff5c]|\[ARGS\]", name, maxsplit=1)[0].strip()
    return re.sub(r"^(functions|default_api)[.:]", "", cut) or name


def unknown_stop(reason: str) -> Failure:
    return invalid(f"a stop reason that Turnbuckle does not know, {reason!r:.80}, so its answer is not used")


def invalid(what: str) -> Failure:
    return Failure(ModelInvalidResponseError, f"sent {what}.", retryable=False)


def is_json(text: str | bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError):
        pass
    try:  # The standard library forgives NaN, raw control characters and half a surrogate pair.
        return decoder.decode(to_json(json.loads(data.decode(errors="replace"), strict=False)))
    except (ValueError, RecursionError) as error:
        raise invalid(f"something that its wire format does not allow: {error}") from None


def convert(value: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape, strict=False)
    except (ValueError, RecursionError) as error:
        raise invalid(f"something that its wire format does not allow: {error}") from None


def arguments(value: Any) -> str:
    """A call's arguments as text, from a server that may have sent them as an object or null."""
    return value if isinstance(value, str) else "" if value is None else to_json(value).decode()
