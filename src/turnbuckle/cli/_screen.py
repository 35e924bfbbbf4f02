"""Shows a chat's turn on a terminal: Markdown as it streams, each tool's result, and a spinner."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from turnbuckle import messages
from turnbuckle.cli._diff import diff_of, style_of
from turnbuckle.cli._display import Display
from turnbuckle.cli._keyboard import typing_kept
from turnbuckle.cli._markdown import SafeMarkdown, split_finished
from turnbuckle.cli._terminal import brief, prose

_RESULT_LINES = 2
"""How many of a long result's first lines are shown, and as many of its last."""
_DIFF_LINES = 40
"""The most lines to show of an edit that needs no approval. A question shows its whole diff."""


class Screen(Display):
    """A display that prints finished blocks once, and redraws only the last block and the spinner."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(file=self._stdout, highlight=False)
        self._spinner = Spinner("dots", Text("Ctrl-C stops the turn", "dim"), style="dim")
        self._live: Live | None = None
        self._running = ExitStack()
        self._unfinished = ""
        self._unasked: dict[str, messages.ToolCallPart] = {}
        """The calls that the gate has not decided yet."""

    def begin(self) -> None:
        if self._live is None:
            self._running.enter_context(typing_kept())
            live = Live(console=self._console, get_renderable=self._frame, transient=True)
            self._live = self._running.enter_context(live)

    def pause(self) -> None:
        self._running.close()
        self._live = None

    def end_line(self) -> None:
        self._print_unfinished()
        self.pause()

    def activity(self, event: messages.AgentStreamEvent) -> None:
        match event:
            case messages.FunctionToolResultEvent(result):
                self._show_result(result)
            case messages.FunctionToolCallEvent(call):
                self._unasked[call.tool_call_id] = call
                super().activity(event)
            case messages.GateDecisionEvent(tool_call_id=id, verdict=verdict, effects=effects):
                if (
                    (decided := self._unasked.pop(id, None))
                    and verdict == "allow"
                    and "file.write" in effects
                ):
                    self._show_edit(decided)
            case _:
                super().activity(event)

    def _show_result(self, result: messages.ToolResultPart) -> None:
        outcome = result.outcome if isinstance(result, messages.ToolReturnPart) else "retry"
        lines = result.model_response_str().strip().replace("\r", "").expandtabs(4).split("\n")
        if (left_out := len(lines) - 2 * _RESULT_LINES) > 1:
            lines[_RESULT_LINES:-_RESULT_LINES] = [f"({left_out:,} more lines)"]
        self._print_unfinished()
        label = result.tool_name if outcome == "success" else f"{result.tool_name} ({outcome})"
        self._print_line(f"< {label}: {lines[0]}", "dim" if outcome == "success" else "yellow")
        for line in lines[1:]:
            self._print_line(f"    {line}", "dim")

    def _show_edit(self, call: messages.ToolCallPart) -> None:
        lines = diff.lines if (diff := diff_of(call.tool_name, call.args_as_dict())) else []
        for line in lines[:_DIFF_LINES]:
            self._print_line(f"    {line}", style_of(line))
        if len(lines) > _DIFF_LINES:
            self._print_line(f"    ({len(lines) - _DIFF_LINES:,} more lines)", "dim")

    def _print_answer(self, output: Any, text: str) -> None:
        if isinstance(output, str):
            self._print_markdown(text)
        else:
            self._console.print(Text(prose(text)), soft_wrap=True)

    def _stream(self, piece: str) -> None:
        self._unfinished += piece
        if "\n" in piece:
            finished, self._unfinished = split_finished(self._unfinished)
            self._print_markdown(finished)

    def _note(self, line: str, style: str) -> None:
        self._print_unfinished()
        self._print_line(line, style)

    def _end_response(self) -> None:
        self._print_unfinished()

    def _print_unfinished(self) -> None:
        text, self._unfinished, self.said = self._unfinished, "", ""
        self._print_markdown(text)

    def _print_markdown(self, text: str) -> None:
        if text.strip():
            if self._live:
                self._live.refresh()  # Otherwise the finished text would be drawn again.
            self._console.print(SafeMarkdown(text))
            self._console.line()

    def _print_line(self, line: str, style: str) -> None:
        self._console.print(Text(brief(line, 1000)), style=style, no_wrap=True, overflow="ellipsis")

    def _frame(self) -> RenderableType:
        """Return the part to redraw. It must fit the screen, since scrolled lines cannot be erased."""
        return Group(SafeMarkdown(self._unfinished, max(self._console.height - 3, 1)), self._spinner)
