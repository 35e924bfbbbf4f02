"""Separates reasoning that a model wrote as `<think>...</think>` from its answer, however it is split."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from turnbuckle.messages import TextPart, ThinkingPart

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Splits streamed text into reasoning and answer.

    Only a tag at the very start counts, so an answer that mentions the tag is left alone.
    """

    def __init__(self, write: Callable[[type[TextPart | ThinkingPart], str], object], unopened: bool) -> None:
        self.unopened = unopened
        self._write = write
        self._state: Literal["before", "inside", "after"] = "before"
        self._blank: list[str] = []
        self._held = ""

    def feed(self, piece: str) -> bool:
        """Process the next piece. Return True once the rest is plain text, which need not be fed here."""
        text, self._held = self._held + piece, ""
        if self._state == "before":
            start = text.lstrip()
            self._blank.append(text[: len(text) - len(start)])
            if start.startswith(_OPEN):
                text = start[len(_OPEN) :]
            elif _OPEN.startswith(start):
                self._held = start
                return False
            elif not self.unopened:
                self._write(TextPart, "".join(self._blank) + start)
                return True
            self._state = "inside"
        if self._state == "inside":
            thought, closed, text = text.partition(_CLOSE)
            if not closed and (cut := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[cut:]):
                thought, self._held = thought[:cut], thought[cut:]
            if thought:
                self._write(ThinkingPart, thought)
            if closed:
                self._state = "after"
        if text := text.lstrip():
            self._write(TextPart, text)
        return bool(text)

    def flush(self) -> None:
        if self._held:
            self._write(ThinkingPart if self._state == "inside" else TextPart, self._held)
            self._held = ""
