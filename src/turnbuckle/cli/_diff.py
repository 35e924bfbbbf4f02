"""Shows the calls of known file tools as diffs. Other tools' arguments could mean anything."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from turnbuckle._decoding import unix_lines
from turnbuckle.capabilities._text_file import TextFile
from turnbuckle.cli._terminal import exact, literal

MAX_COMPARED = 200_000
"""The most characters to compare on each side, since comparing takes quadratic time at worst."""


class Diff(NamedTuple):
    lines: list[str]
    """Each is safe to print, and starts with "-", "+", " ", "@" or a backslash."""
    shows: tuple[str, ...]
    """The names of the arguments that the diff replaces in the display."""


def diff_of(tool: str, args: Mapping[str, Any], targets: Sequence[str] = ()) -> Diff | None:
    """Return what a call would change. If its target is known, compare with that file as it is now."""
    file = _current_text(targets[0]) if len(targets) == 1 else None
    match tool, args:
        case "edit_file", {"old_text": str(old), "new_text": str(new)}:
            return Diff(_edit(file, old, new, args.get("replace_all")), ("old_text", "new_text"))
        case "Edit", {"old_string": str(old), "new_string": str(new)}:
            return Diff(_edit(file, old, new, args.get("replace_all")), ("old_string", "new_string"))
        case "write_file" | "Write", {"content": str(content)}:
            return Diff(_rewrite(file, content), ("content",))
        # This is how ACP describes an edit.
        case "write_file" | "replace" | "edit", {"new_text": [str(content)]}:
            return Diff(_rewrite(file, content), ("new_text",))
        case "apply_patch", {"changes": list(changes)}:
            # Another tool may have this name and other arguments.
            with suppress(LookupError, TypeError, AttributeError):
                return Diff([line for change in changes for line in _patched(change)], ("changes",))
    return None


def style_of(line: str) -> str:
    return {"+": "green", "-": "red", "@": "cyan"}.get(line[0], "dim")


def _current_text(target: str) -> str | None:
    """Return the file's text: empty if it does not exist, and None if it cannot be compared."""
    path = Path(target)
    with suppress(OSError, ValueError):
        if path.is_absolute() and not path.exists():
            return ""
        if path.is_absolute() and path.is_file() and path.stat().st_size <= MAX_COMPARED:
            return file.text if (file := TextFile.decode(path.read_bytes())) else None
    return None


def _edit(file: str | None, old: str, new: str, everywhere: object) -> list[str]:
    count = file.count(old) if file and old else 0
    if file and (count == 1 or (count and everywhere)) and count * len(new) <= MAX_COMPARED:
        return _compare(file, file.replace(old, new))
    return [line for line in _compare(f"{old}\n", f"{new}\n", context=MAX_COMPARED) if line[0] != "@"]


def _rewrite(file: str | None, content: str) -> list[str]:
    if file is None:
        return ["@@ all that the file will hold @@", *_marked("+", content)]
    return _compare(file, unix_lines(content) if file else content)


def _patched(change: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines of one Codex change, which holds a new or deleted file's text, or else a diff."""
    kind = change["kind"]
    moved = f" to {literal(kind['move_path'])}" if kind.get("move_path") else ""
    yield f"@@ {exact(kind['type'])} {literal(change['path'])}{moved} @@"
    yield from _marked({"add": "+", "delete": "-"}.get(kind["type"], ""), change["diff"])


def _compare(before: str, after: str, context: int = 3) -> list[str]:
    if max(len(before), len(after)) > MAX_COMPARED:
        return [*_marked("-", before), *_marked("+", after)]
    lines = list(difflib.unified_diff(_lines(before), _lines(after), n=context))[2:]
    return [shown for line in lines for shown in _shown(line)] or ["@@ no change @@"]


def _marked(mark: str, text: str) -> list[str]:
    return [shown for line in _lines(text) for shown in _shown(mark + line)]


def _lines(text: str) -> list[str]:
    """Split at line feeds only. `splitlines` would hide a carriage return or a form feed."""
    *whole, rest = text.split("\n")
    return [f"{line}\n" for line in whole] + [rest] * bool(rest)


def _shown(line: str) -> Iterator[str]:
    yield "→   ".join(map(exact, line.removesuffix("\n").split("\t"))) or " "
    if not line.endswith("\n"):
        yield "\\ No newline at end of file"
