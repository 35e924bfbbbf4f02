"""Reads OpenAI Responses. An item's last event holds the whole item, which replaces its deltas."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import msgspec

from turnbuckle._text import new_id
from turnbuckle.llm._failures import from_payload
from turnbuckle.llm._reader import Reader, Shape, Slot, arguments, bare_name, decode, invalid, unknown_stop
from turnbuckle.messages import Emit, ModelResponse, TextPart, ThinkingPart, ToolCallPart
from turnbuckle.usage import RequestUsage

_DELTAS: dict[str, type[TextPart | ThinkingPart | ToolCallPart]] = {
    "response.output_text.delta": TextPart,
    "response.refusal.delta": TextPart,
    "response.reasoning_summary_text.delta": ThinkingPart,
    "response.reasoning_text.delta": ThinkingPart,
    "response.function_call_arguments.delta": ToolCallPart,
}


class _Content(Shape):
    text: str | None = None
    refusal: str | None = None
    annotations: list[Any] | None = None


class _Item(Shape):
    type: str = ""
    id: str | None = None
    status: str | None = None
    content: list[_Content] | None = None
    phase: str | None = None
    summary: list[_Content] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    # The rest belong to the provider's own tools.
    input: Any = None
    action: Any = None
    code: str | None = None
    outputs: Any = None
    result: str | None = None
    output_format: str | None = None
    server_label: str = ""
    output: Any = None
    error: Any = None


class _Details(Shape):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    reason: str | None = None


class _Usage(Shape):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    cost_in_usd_ticks: int | None = None  # xAI


class _Response(Shape):
    id: str | None = None
    model: str | None = None
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Details | None = None
    error: Any = None


class _Event(Shape):
    type: str = ""
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int = 0
    delta: Any = None
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


_RESPONSE = msgspec.json.Decoder(_Response, strict=False)
_EVENT = msgspec.json.Decoder(_Event, strict=False)
_NO_DETAILS = _Details()


class ResponsesReader(Reader):
    """Reads one response in the Responses format, and tracks which output items are open or finished."""

    def __init__(self, provider: str, model: str, emit: Emit | None) -> None:
        super().__init__(provider, model, emit)
        self._open: dict[int | str | None, Slot] = {}
        """The open items by position, or by id for servers that give no position."""
        self._finished: set[int | str | None] = set()
        self._thoughts: list[Slot] = []
        self._refused = False
        self._searches = 0

    def read_body(self, data: bytes) -> None:
        response = decode(_RESPONSE, data)
        self._finish(response)
        if response.output is None:
            raise invalid("a response with no `output`. Check the address")

    def read_event(self, data: bytes) -> None:
        event = decode(_EVENT, data)
        key = event.item_id if event.output_index is None else event.output_index
        if kind := _DELTAS.get(event.type):
            if event.delta and isinstance(event.delta, str):
                self._add(key, kind, event.delta)
        elif event.type == "response.reasoning_summary_part.added":
            if event.summary_index and key in self._open:
                self._add(key, ThinkingPart, "\n\n")
        elif event.item:
            key = event.item.id or event.item.call_id if key is None else key
            if event.type == "response.output_item.done":
                self._close(key, event.item)
            elif event.item.type == "function_call":
                self._open[key] = self._start_call(event.item)
        elif event.response and event.type in (
            "response.completed",
            "response.incomplete",
            "response.failed",
        ):
            self._finish(event.response, failed=event.type == "response.failed")
        elif event.error or event.type == "error":
            raise from_payload(event.error or {"code": event.code, "message": event.message})

    def _add(
        self, key: int | str | None, kind: type[TextPart | ThinkingPart | ToolCallPart], piece: str
    ) -> None:
        slot = self._open.get(key)
        if slot and type(slot.part) is kind:
            self.extend(slot, piece)
        elif not issubclass(kind, ToolCallPart):  # a call that was not announced comes whole at its end
            self._open[key] = self.start(kind(piece, provider_name=self.provider), piece)

    def _start_call(self, item: _Item) -> Slot:
        call_id = item.call_id or item.id or new_id("call")
        return self.start(
            ToolCallPart(item.name or "", None, call_id, id=item.id, provider_name=self.provider)
        )

    def _close(self, key: int | str | None, item: _Item) -> None:
        self._finished |= {key, item.id, item.call_id} - {None}
        slot = (
            self._open.pop(key, None) or self._open.pop(item.id, None) or self._open.pop(item.call_id, None)
        )
        if item.type == "reasoning":
            text = "\n\n".join([part.text or "" for part in item.summary or item.content or ()])
            slot = self._settle(slot, ThinkingPart, text)
            slot.update(id=item.id, signature=item.encrypted_content)
            self._thoughts.append(slot)
            return
        for thought in self._thoughts:
            thought.note(follower=item.id)
        self._thoughts = []
        if item.type == "message":
            content = item.content or []
            self._refused |= any(part.refusal for part in content)
            slot = self._settle(
                slot, TextPart, "".join([part.text or part.refusal or "" for part in content])
            )
            slot.update(id=item.id)
            if item.phase:
                slot.note(phase=item.phase)
            if notes := [note for part in content for note in part.annotations or ()]:
                slot.note(annotations=notes)
        elif item.type == "function_call":
            slot = slot if slot and type(slot.part) is ToolCallPart else self._start_call(item)
            slot.update(id=item.id, **({"tool_name": bare_name(item.name)} if item.name else {}))
            self._fill(slot, arguments(item.arguments))
            self.end(slot)
        elif item.type.endswith("_call"):
            self._read_native(item)

    def _settle(self, slot: Slot | None, kind: type[TextPart | ThinkingPart], text: str) -> Slot:
        if slot is None or type(slot.part) is not kind:
            return self.start(kind(text, provider_name=self.provider), text)
        self._fill(slot, text)
        return slot

    def _fill(self, slot: Slot, whole: str) -> None:
        so_far = "".join(slot.pieces)
        if len(whole) > len(so_far) and whole.startswith(so_far):
            self.extend(slot, whole[len(so_far) :])
        elif whole:
            slot.pieces = [whole]

    def _read_native(self, item: _Item) -> None:
        name, result = item.type.removesuffix("_call"), {"status": item.status}
        args: Any = item.action or item.arguments or item.input
        if name == "code_interpreter":
            name, args, result = "code_execution", {"code": item.code}, {**result, "outputs": item.outputs}
        elif name == "mcp":
            name, args = f"mcp_server:{item.server_label}", {"tool_name": item.name, "tool_args": args}
            result = {"tool_name": item.name, "output": item.output, "error": item.error}
        elif name == "custom_tool" and (item.name or "").startswith("x_"):  # xAI's searches of X
            name = "x_search"
        failed = item.status == "failed" or bool(item.error)
        # Opening a page, or finding words in one, is not billed as a search.
        if name == "web_search" and isinstance(item.action, dict) and item.action.get("type") == "search":
            self._searches += 1
        self.add_native_use(name, args, result, item.id or new_id(name), failed)
        if name == "image_generation" and item.result:
            self.add_file(item.result, f"image/{item.output_format or 'png'}")

    def _finish(self, response: _Response, failed: bool = False) -> None:
        if failed or response.error or response.status in ("failed", "cancelled"):
            raise from_payload(response.error or f"the response's status is {response.status!r}")
        if response.status in ("queued", "in_progress"):
            raise invalid("a response that is still running. Background mode is not supported")
        for index, item in enumerate(response.output or ()):
            if self._finished.isdisjoint((index, item.id, item.call_id)):
                self._close(index, item)
        self.response_id, self.model, self.done = response.id, response.model or self.model, True
        if response.status == "incomplete":
            reason = (response.incomplete_details or _NO_DETAILS).reason
            self.finish_reason = "content_filter" if reason == "content_filter" else "length"
            if reason not in (None, "content_filter", "max_output_tokens"):
                self.details["finish_reason"] = reason
        elif response.status and response.status != "completed":
            raise unknown_stop(response.status)
        if usage := response.usage:
            cache = usage.input_tokens_details or _NO_DETAILS
            ticks = usage.cost_in_usd_ticks
            self.usage = RequestUsage(
                input_tokens=usage.input_tokens or 0,
                output_tokens=usage.output_tokens or 0,
                cache_read_tokens=cache.cached_tokens or 0,
                cache_write_tokens=cache.cache_write_tokens or 0,
                output_reasoning_tokens=(usage.output_tokens_details or _NO_DETAILS).reasoning_tokens or 0,
                web_searches=self._searches,
                reported_cost=None if ticks is None else Decimal(ticks).scaleb(-10),
            )

    def response(self) -> ModelResponse:
        if self._refused:
            self.finish_reason = "content_filter"
        return super().response()
