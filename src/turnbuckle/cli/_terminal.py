"""All of the command's output goes through here, so that no text can control the terminal.

Control characters are shown as escapes, even in a pipe, since a pipe often ends at a terminal. Rich is only
ever given `Text`, which it does not read as markup.
"""

from __future__ import annotations

import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TextIO

from turnbuckle._text import to_plain

STDIN = "<stdin>"
"""What commands are given for a lone "-", which Cyclopts would take for an option."""

_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Terminal controls, and the characters that reorder the text after them."""
_BLANK = frozenset("\u115f\u1160\u2800\u3164\uffa0")
"""Characters that Unicode calls printable, but that are invisible."""

_encode = json.JSONEncoder(ensure_ascii=False).encode


class OutputClosed(Exception):
    """Whoever read the output has stopped, as `head` does."""


def prose(text: str) -> str:
    """Escape control characters for reading. Line breaks, tabs and all scripts are kept."""
    return _ACTIVE.sub(lambda match: _escape(match[0]), text.replace("\r", ""))


def exact(text: str) -> str:
    """Escape text for an approver: one line, with every character visible and in its stored order."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(character if _is_visible(character) else _escape(character) for character in text)


def literal(value: Any) -> str:
    """Return a value as JSON, uncut and escaped by `exact`."""
    return exact(_encode(to_plain(value)))


def brief(text: str, limit: int = 160) -> str:
    return exact(text[:limit]) + ("..." if len(text) > limit else "")


def moment(when: datetime) -> str:
    return f"{when.astimezone():%Y-%m-%d %H:%M:%S}"


def _is_visible(character: str) -> bool:
    category = unicodedata.category(character)
    is_overlay = category in ("Mn", "Me")  # combining marks can cover other lines, or carry hidden data
    return character.isprintable() and not is_overlay and character not in _BLANK


def _escape(character: str) -> str:
    return json.dumps(character)[1:-1].replace("\x7f", "\\u007f")


def write(text: str, stream: TextIO | None = None) -> None:
    """Write to stdout, with no newline added."""
    _send(prose(text), stream or sys.stdout)


def write_json(value: Any, *, indent: int | None = 2) -> None:
    """Write a value as ASCII JSON, which is safe for a terminal and loses nothing."""
    write(json.dumps(to_plain(value), indent=indent) + "\n")


def write_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Write a table without cutting any cell. In a pipe, each row is one line."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False)
    widest = 0
    for row in rows:
        table.add_row(*(cells := [Text(exact(cell)) for cell in row]))
        widest = max(widest, cells[0].cell_len)
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    # The first column usually holds ids, which cannot be copied once they are folded.
    table.columns[0].no_wrap = widest <= console.width // 3
    with console.capture() as captured:
        console.print(table)
    _send("".join(line.rstrip() + "\n" for line in captured.get().splitlines()), sys.stdout)


def say(text: str, style: str | None = None, end: str = "\n") -> None:
    """Write to stderr. A closed stderr is ignored."""
    text = prose(text)
    if style and sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        console = Console(stderr=True)
        with console.capture() as captured:
            console.print(Text(text, style), soft_wrap=True, end="")
        text = captured.get()
    with suppress(OutputClosed):
        _send(text + end, sys.stderr)


def _send(text: str, stream: TextIO) -> None:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        raise OutputClosed from None
