"""Masks a turn's events, so that listeners get the same text however the model's stream was split."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from turnbuckle.capabilities._guardrails.masks import Mask, may_be_json
from turnbuckle.messages import (
    AgentStreamEvent,
    FunctionToolCallEvent,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    StreamResetEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
)

LOOKAHEAD = 128
"""A built-in pattern that runs across a space is recognised within this many characters of it."""
_BATCH = 32
_BREAKS = " \n\t\u3002"


class TextMasker:
    """Masks streamed text, holding back the end in case a match continues in the next chunk.

    Text is released up to a space, and only if masking the two sides separately gives the same result as
    masking them together.
    """

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._held: list[str] = []
        self._size = 0
        self._due = LOOKAHEAD + _BATCH

    def feed(self, piece: str) -> str:
        self._held.append(piece)
        self._size += len(piece)
        if self._size < self._due or not self._mask.is_local:
            return ""
        text, plain = "".join(self._held), self._mask.plain
        cut = 1 + max(text.rfind(char, 0, len(text) - LOOKAHEAD) for char in _BREAKS)
        ready, rest = plain(text[:cut]), text[cut:]
        # JSON must be masked whole, so never cut it, or leave a remainder that looks like JSON.
        whole = may_be_json(text) or may_be_json(rest) or rest.isspace()
        if whole or not cut or ready + plain(rest) != plain(text):
            # Wait longer before each retry, so that the total time stays linear.
            self._due = self._size * 5 // 4
            return ""
        self._held, self._size, self._due = [rest], len(rest), len(rest) + _BATCH
        return ready

    def flush(self) -> str:
        return self._mask.text("".join(self._held))


class _OpenPart:
    """A text or reasoning part that is being streamed."""

    def __init__(self, part: TextPart | ThinkingPart, masker: TextMasker) -> None:
        self.part = part
        self.masker = masker
        self.shown: list[str] = []

    def deltas(self, index: int, text: str) -> Iterator[AgentStreamEvent]:
        if text:
            self.shown.append(text)
            yield PartDeltaEvent(
                index, (TextPartDelta if type(self.part) is TextPart else ThinkingPartDelta)(text)
            )

    def end(self, index: int) -> AgentStreamEvent:
        return PartEndEvent(index, replace(self.part, content="".join(self.shown)))


class EventMasker:
    """Masks one stream of events, with a `TextMasker` for each part that is still open."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._open: dict[int, _OpenPart] = {}
        self._ended: int | None = None
        """A part whose end event is delayed, since the next part may continue in the middle of a word."""

    def feed(self, event: AgentStreamEvent) -> Iterator[AgentStreamEvent]:
        carried = None
        if type(event) is StreamResetEvent:
            self._open, self._ended = {}, None
        elif type(event) is PartStartEvent and event.index == 0:
            yield from self.flush()
        elif self._ended is not None:
            index, self._ended = self._ended, None
            if type(event) is PartStartEvent and type(event.part) is type(self._open[index].part):
                carried = self._open[index].masker
                yield self._open.pop(index).end(index)
            else:
                yield from self._close(index)
        match event:
            case PartStartEvent(index, TextPart() | ThinkingPart() as part):
                words = self._open[index] = _OpenPart(part, carried or TextMasker(self._mask))
                yield PartStartEvent(index, replace(part, content=""))
                yield from words.deltas(index, words.masker.feed(part.content))
            case PartDeltaEvent(index, TextPartDelta(text) | ThinkingPartDelta(text)):
                if index not in self._open:
                    self._open[index] = _OpenPart(TextPart(""), TextMasker(self._mask))
                yield from self._open[index].deltas(index, self._open[index].masker.feed(text))
            case PartEndEvent(index, TextPart() | ThinkingPart() as part):
                if index in self._open:
                    self._open[index].part, self._ended = part, index
            # Its arguments are sent whole in its end event.
            case PartStartEvent(index, ToolCallPart() as call):
                yield PartStartEvent(index, replace(call, args=""))
            case PartDeltaEvent():
                pass
            case PartEndEvent(index, ToolCallPart() as call):
                call = self._call(call)
                yield PartDeltaEvent(index, ToolCallPartDelta(call.args_as_json_str(), call.tool_call_id))
                yield PartEndEvent(index, call)
            case PartStartEvent() | PartEndEvent():
                yield event
            case FunctionToolCallEvent(call):
                yield from self.flush()
                yield FunctionToolCallEvent(self._call(call))
            case _:
                yield from self.flush()
                yield event

    def flush(self) -> Iterator[AgentStreamEvent]:
        self._ended = None
        for index in list(self._open):
            yield from self._close(index)

    def _close(self, index: int) -> Iterator[AgentStreamEvent]:
        words = self._open.pop(index)
        yield from words.deltas(index, words.masker.flush())
        yield words.end(index)

    def _call(self, call: ToolCallPart) -> ToolCallPart:
        return replace(call, args=self._mask.content(call.args))
