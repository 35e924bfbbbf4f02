"""Showing a turn as it runs: its text on stdout, and its tools on stderr."""

from __future__ import annotations

import json
import sys
from typing import Any

from turnbuckle import messages
from turnbuckle._text import to_plain
from turnbuckle.cli._terminal import OutputClosed, brief, literal, say, write


def call_line(call: messages.ToolCallPart | messages.NativeToolCallPart) -> str:
    arguments = ", ".join(f"{name}={literal(value)}" for name, value in call.args_as_dict().items())
    return f"{call.tool_name}({arguments})"


def result_line(result: messages.ToolResultPart) -> str:
    if isinstance(result, messages.RetryPromptPart):
        return f"{result.tool_name} (retry): {result.content}"
    outcome = "" if result.outcome == "success" else f" ({result.outcome})"
    return f"{result.tool_name}{outcome}: {result.model_response_str()}"


class Display:
    def __init__(self) -> None:
        self._stdout = sys.stdout  # while a turn runs, sys.stdout is stderr
        self._closed = False
        self._shown = ""
        """The text since the last thing that was not text."""

    def text(self, event: messages.AgentStreamEvent) -> None:
        match event:
            case messages.PartStartEvent(part=messages.TextPart(content=piece)):
                self._add(piece)
            case messages.PartDeltaEvent(delta=messages.TextPartDelta(piece)):
                self._add(piece)

    def activity(self, event: messages.AgentStreamEvent) -> None:
        match event:
            case messages.FunctionToolCallEvent(call):
                self._note(f"> {call_line(call)}", "cyan")
            case messages.PartEndEvent(part=messages.NativeToolCallPart() as native):
                self._note(f"> {call_line(native)}", "cyan")
            case messages.FunctionToolResultEvent(result):
                self._note(f"< {result_line(result)}", "dim")
            case messages.StreamResetEvent(reason):
                self._note(f"Starting the answer again: {reason}", "yellow")

    def answer(self, output: Any) -> None:
        """Print the output, unless it is what was just streamed."""
        text = (
            output if isinstance(output, str) else json.dumps(to_plain(output), indent=2, ensure_ascii=False)
        )
        streamed = self._shown.strip()
        self.end_line()
        if self._closed:
            raise OutputClosed
        if not streamed or streamed != text.strip():
            write(text if text.endswith("\n") else f"{text}\n", self._stdout)

    def end_line(self) -> None:
        if self._shown and not self._shown.endswith("\n"):
            self._add("\n")
        self._shown = ""

    def _add(self, piece: str) -> None:
        self._shown += piece
        try:
            write(piece, self._stdout)
        except OutputClosed:  # a reader that leaves must not cut a turn off between its effects
            self._closed = True

    def _note(self, line: str, style: str) -> None:
        self.end_line()
        say(brief(line), style)
