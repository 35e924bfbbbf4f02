"""Renders a model's Markdown for a terminal, with no hidden text and no control characters."""

from __future__ import annotations

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import Markdown
from rich.segment import Segment

from turnbuckle.cli._terminal import prose

# Rich would drop HTML, link definitions and an image's address. Without their rules they stay as text.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["strikethrough", "table"])
    .disable(["image", "reference", "entity"])
)


class SafeMarkdown(Markdown):
    """Markdown in which a link shows its address. With `last_lines`, only the end is shown."""

    def __init__(self, text: str, last_lines: int | None = None) -> None:
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)
        self.parsed = _PARSER.parse(prose(text))
        self._last_lines = last_lines

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        items = super().__rich_console__(console, options)
        rendered = (
            s for item in items for s in ([item] if isinstance(item, Segment) else console.render(item))
        )
        # Parsing decodes escapes in a link's address, so the text is made safe again afterwards.
        lines = list(Segment.split_lines(Segment(prose(each.text), each.style) for each in rendered))
        while lines and not any(each.text.strip() for each in lines[0]):
            del lines[0]
        for line in lines[-(self._last_lines or 0) :]:
            yield from line
            yield Segment.line()


def split_finished(text: str) -> tuple[str, str]:
    """Split streamed Markdown into the blocks that no later text can change, and the rest."""
    *lines, unfinished = text.split("\n")
    tokens = _PARSER.parse("\n".join(lines).replace("\r", ""))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    at = starts[-1] if starts else 0
    return "\n".join(lines[:at]), "\n".join([*lines[at:], unfinished])
