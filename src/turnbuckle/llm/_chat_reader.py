"""Reads Chat Completions responses, in every dialect whose meaning is clear."""

from __future__ import annotations

import warnings
from decimal import Decimal
from itertools import pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from turnbuckle._text import new_id
from turnbuckle.exceptions import TurnbuckleWarning
from turnbuckle.llm._failures import from_payload, stopped
from turnbuckle.llm._reader import (
    USUAL_STOPS,
    Reader,
    Shape,
    Slot,
    arguments,
    bare_name,
    decode,
    invalid,
    is_json,
)
from turnbuckle.llm._think_tags import ThinkTags
from turnbuckle.messages import Emit, ModelResponse, TextPart, ThinkingPart, ToolCallPart
from turnbuckle.usage import RequestUsage

_FAILED = ("error", "abort", "network_error", "insufficient_system_resource")


class _Function(Shape):
    name: str | None = None
    arguments: Any = None


class _Call(Shape):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: dict[str, Any] | None = None


class _Block(Shape):
    text: str | None = None
    thinking: str | list[_Block] | None = None


class _Address(Shape):
    url: str = ""


class _Image(Shape):
    image_url: _Address


class _Message(Shape):
    content: str | list[_Block] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None
    refusal: str | None = None
    annotations: list[dict[str, Any]] | None = None
    images: list[_Image] | None = None


class _Choice(Shape):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    error: Any = None


class _Details(Shape):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Shape):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    num_cached_tokens: int | None = None  # Mistral
    cached_tokens: int | None = None  # Moonshot and Together
    cost: Any = None


class _Groq(Shape):
    usage: _Usage | None = None


class _Chunk(Shape):
    id: str | int | None = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    error: Any = None
    message: Any = None
    code: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk, strict=False)
_NO_DETAILS, _NO_FUNCTION = _Details(), _Function()


class _OpenCall:
    """A call becomes a part once it has a name, which some servers send after its id or arguments."""

    __slots__ = ("id", "name", "pieces", "slot", "stand_in")

    def __init__(self) -> None:
        self.id = self.name = self.stand_in = ""
        self.pieces: list[str] = []
        self.slot: Slot | None = None

    @property
    def complete(self) -> bool:
        pieces = self.pieces
        return bool(pieces) and pieces[-1].rstrip().endswith("}") and is_json("".join(pieces))


class ChatReader(Reader):
    """Reads one Chat Completions response, and assembles its tool calls from their deltas."""

    def __init__(self, provider: str, model: str, emit: Emit | None, think_tags: str) -> None:
        super().__init__(provider, model, emit)
        self._tags = None if think_tags == "off" else ThinkTags(self.write, think_tags == "unopened")
        self._calls: list[_OpenCall] = []
        self._by_index: dict[int, _OpenCall] = {}
        self._by_id: dict[str, _OpenCall] = {}
        self._reasoning_details: list[list[dict[str, Any]]] = []
        self._citations: list[dict[str, Any]] = []
        self._refused = False

    def read_body(self, data: bytes) -> None:
        chunk = decode(_CHUNK, data)
        self._read(chunk)
        if chunk.choices is None:
            raise invalid("a response with no `choices`. Check the address")

    def read_event(self, data: bytes) -> None:
        if data[:1] == b"{" or data not in (b"null", b"ping", b"keep-alive"):
            self._read(decode(_CHUNK, data))

    def _read(self, chunk: _Chunk) -> None:
        if chunk.error or (chunk.message and not chunk.choices):
            raise from_payload(chunk.error or {"message": chunk.message, "code": chunk.code})
        if self.response_id is None and chunk.id:
            self.response_id, self.model = str(chunk.id), chunk.model or self.model
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.usage):
            self._count(usage)
        if chunk.choices:
            choice = chunk.choices[0]
            if choice.error:
                raise from_payload(choice.error)
            if choice.message and not self.slots:  # after deltas, a whole message only repeats them
                self._read_message(choice.message, whole=choice.delta is None)
            elif choice.delta:
                self._read_message(choice.delta, whole=False)
            if choice.finish_reason:
                self._read_finish(choice.finish_reason.lower())

    def _read_finish(self, reason: str) -> None:
        if reason in _FAILED or "malformed" in reason:
            raise stopped(reason)
        self.finish_reason = USUAL_STOPS.get(reason, "stop")
        if reason not in USUAL_STOPS:
            # Compatible servers invent their own finish reasons, so keep the answer and record the reason.
            self.details["finish_reason"] = reason
            message = f"{self.model!r:.80} stopped for an unknown reason, {reason!r:.80}. Check its answer."
            warnings.warn(message, TurnbuckleWarning, stacklevel=2)

    def _read_message(self, message: _Message, whole: bool) -> None:
        if thought := message.reasoning_content or message.reasoning:  # some servers fill in both
            slot = self.write(ThinkingPart, thought)
            if len(slot.pieces) == 1:
                slot.note(field="reasoning_content" if message.reasoning_content else "reasoning")
                if self._tags:
                    self._tags.unopened = False
        if message.reasoning_details:
            self._read_reasoning_details(message.reasoning_details)
        if content := message.content:
            if not isinstance(content, str):
                self._read_blocks(content, TextPart)
            elif self._tags is None:
                self.write(TextPart, content)
            elif self._tags.feed(content):
                self._tags = None
        if message.tool_calls:
            for call in message.tool_calls:
                self._read_call(call, whole)
        elif message.function_call:
            self._read_call(_Call(function=message.function_call), whole)
        if message.refusal:
            self._refused = True
            self.write(TextPart, message.refusal)
        if message.annotations:
            self._citations += [
                note["url_citation"] for note in message.annotations if "url_citation" in note
            ]
        for image in message.images or ():
            head, found, data = image.image_url.url.partition(";base64,")
            if found:
                self.add_file(data, head.removeprefix("data:"))

    def _read_blocks(self, blocks: str | list[_Block], kind: type[TextPart | ThinkingPart]) -> None:
        for block in [_Block(blocks)] if isinstance(blocks, str) else blocks:
            if block.thinking:
                self._read_blocks(block.thinking, ThinkingPart)
            elif block.text:
                self.write(kind, block.text)

    def _read_reasoning_details(self, details: list[dict[str, Any]]) -> None:
        """Join the fragments of OpenRouter's signed reasoning blocks, which it accepts back only whole."""
        runs = self._reasoning_details
        for detail in details:
            last = runs[-1][-1] if runs else {"data": True}
            same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
            if same and not last.get("data") and not last.get("signature"):
                runs[-1].append(detail)
            else:
                runs.append([detail])

    def _read_call(self, delta: _Call, whole: bool) -> None:
        function = delta.function or _NO_FUNCTION
        call_id = "" if delta.id is None else str(delta.id)
        name, piece = function.name or "", arguments(function.arguments)
        call = None if whole else self._continued(delta.index, call_id, name, piece)
        if call is None:
            call = _OpenCall()
            self._calls.append(call)
        if delta.index is not None:
            self._by_index[delta.index] = call
        if call_id and not call.id:
            call.id, self._by_id[call_id] = call_id, call
        if name and name != call.name:
            call.name = name if name.startswith(call.name) else call.name + name
        if piece and call.slot:
            self.extend(call.slot, piece)
        elif piece:
            call.pieces.append(piece)
        if call.slot is None and call.name:
            first = "".join(call.pieces)
            call.stand_in = call.id or new_id("call")
            part = ToolCallPart(call.name, first, call.stand_in, provider_name=self.provider)
            call.slot = self.start(part, first)
            call.pieces = call.slot.pieces
        if delta.extra_content and call.slot:
            call.slot.note(extra_content=delta.extra_content)

    def _continued(self, index: int | None, call_id: str, name: str, piece: str) -> _OpenCall | None:
        """Return the call that a delta continues, or None if it starts a new one.

        Neither index nor id is reliable.
        """
        last = self._calls[-1] if self._calls else None
        call = last if index is None else self._by_index.get(index)
        if call is None:  # a new index starts a call, unless the server raises it with every fragment
            bare = last and piece and not name and call_id in ("", last.id)
            return last if last and bare and not last.complete else None
        if call_id and call.id and call_id != call.id:
            if call_id not in self._by_id:  # ignore an id that changes in mid-call and comes with no name
                return None if name or call.complete else call
            call = self._by_id[call_id]
        if not name or not call.name:
            return call
        if name != call.name:  # with no arguments on either side, this is the rest of the name
            return None if call.pieces or piece[:1] == "{" else call
        if piece[:1] != "{" or not call.complete:
            return call
        sent_again = call_id and (piece == "{}" or "".join(call.pieces) in (piece, "{}"))
        return call if sent_again else None

    def _count(self, usage: _Usage) -> None:
        prompt, completion = usage.prompt_tokens or 0, usage.completion_tokens or 0
        cost = usage.cost if self.provider == "openrouter" else None
        if not prompt and not completion and cost is None:
            return
        cache = usage.prompt_tokens_details or _NO_DETAILS
        cached = usage.prompt_cache_hit_tokens or usage.num_cached_tokens or usage.cached_tokens
        self.usage = RequestUsage(
            input_tokens=prompt,
            # Gemini and xAI leave reasoning out of the completion's count, but not out of the total.
            output_tokens=max(completion, (usage.total_tokens or 0) - prompt),
            cache_read_tokens=cache.cached_tokens or cached or 0,
            cache_write_tokens=cache.cache_write_tokens or 0,
            output_reasoning_tokens=(usage.completion_tokens_details or _NO_DETAILS).reasoning_tokens or 0,
            reported_cost=Decimal(str(cost)) if type(cost) in (int, float) else None,
        )

    def response(self) -> ModelResponse:
        if self._tags:
            self._tags.flush()
        for call in self._calls:
            if call.slot:
                call.pieces[:] = [_unwrapped(call.pieces)]
                call.slot.update(tool_name=bare_name(call.name), tool_call_id=call.id or call.stand_in)
            elif "".join(call.pieces).strip():
                raise invalid("a tool call with no name")
        if self._reasoning_details:
            thoughts = (slot for slot in self.slots if type(slot.part) is ThinkingPart)
            slot = next(thoughts, None) or self.write(ThinkingPart, "")
            slot.note(reasoning_details=[_joined(run) for run in self._reasoning_details])
        if self._citations:
            self.add_native_use("web_search", None, self._citations, new_id("search"))
        if self._refused:
            self.finish_reason = "content_filter"
        response = super().response()
        is_unknown = "finish_reason" in self.details and self.finish_reason == "stop"
        return replace(response, finish_reason=None) if is_unknown else response


def _unwrapped(pieces: list[str]) -> str:
    """Join a call's argument pieces, without the extras that some servers add.

    Broken JSON is never completed.
    """
    text = "".join(pieces)
    if len(pieces) > 1 and not is_json(text):
        head, tail = "".join(pieces[:-1]), "".join(pieces[1:])
        if pieces[0] == "{}":  # a placeholder before the arguments
            return tail
        if pieces[-1] == "{}" and is_json(head):  # or after them
            return head
        if pieces[-1] == head and is_json(head):  # the whole sent again
            return head
        if len(pieces) > 2 and all(b.startswith(a) for a, b in pairwise(pieces)):  # each holds all so far
            return pieces[-1]
    if text.startswith('"{') and is_json(text):  # encoded twice
        return decode(msgspec.json.Decoder(str), text.encode())
    return "" if text == "null" else text


def _joined(fragments: list[dict[str, Any]]) -> dict[str, Any]:
    joined = {key: value for fragment in fragments for key, value in fragment.items() if value is not None}
    for key in ("text", "summary"):
        if key in joined:
            joined[key] = "".join(str(fragment.get(key) or "") for fragment in fragments)
    return joined
