"""Shows a turn as it runs: its text on stdout, and its tool calls on stderr."""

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
    """Shows a turn as plain lines, which suit a pipe as well as a terminal."""

    def __init__(self) -> None:
        self._stdout = sys.stdout  # while a turn runs, sys.stdout is stderr
        self._closed = False
        self.said = ""
        """The text that was streamed since the last other output."""

    def begin(self) -> None:
        """Called when the turn starts, or continues after a question."""

    def pause(self) -> None:
        """Called when the turn stops running, so that nothing on the screen keeps moving."""

    def end_line(self) -> None:
        """Leave the terminal ready for something else to be written."""
        if self.said and not self.said.endswith("\n"):
            self._stream("\n")
        self.said = ""

    def text(self, event: messages.AgentStreamEvent) -> None:
        if isinstance(event, messages.PartStartEvent) and event.index == 0:
            self._end_response()  # No call need stand between two responses.
        match event:
            case (
                messages.PartStartEvent(part=messages.TextPart(content=piece))
                | messages.PartDeltaEvent(delta=messages.TextPartDelta(piece))
            ):
                self.said += piece
                self._stream(piece)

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

    def delegate(self, path: tuple[str, ...], event: messages.AgentStreamEvent) -> None:
        """Show a delegate's calls, but not its results or text, which the caller's guardrails may hide."""
        if isinstance(event, messages.FunctionToolCallEvent):
            self._note(f"  {' > '.join(path)} > {call_line(event.part)}", "dim cyan")

    def answer(self, output: Any) -> None:
        """Print the output, unless it is what was just streamed."""
        text = (
            output if isinstance(output, str) else json.dumps(to_plain(output), indent=2, ensure_ascii=False)
        )
        streamed = self.said.strip()
        self.end_line()
        if self._closed:
            raise OutputClosed
        if not streamed or streamed != text.strip():
            self._print_answer(output, text)

    def _end_response(self) -> None:
        self.end_line()

    def _print_answer(self, output: Any, text: str) -> None:
        write(text if text.endswith("\n") else f"{text}\n", self._stdout)

    def _stream(self, piece: str) -> None:
        try:
            write(piece, self._stdout)
        except OutputClosed:  # a closed pipe must not stop a turn between its tool calls
            self._closed = True

    def _note(self, line: str, style: str) -> None:
        self.end_line()
        say(brief(line), style)
