"""Shows a call that writes files as diffs. They come from its arguments: the server reads no file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from turnbuckle.turn.pending import PendingCall

LineKind: TypeAlias = Literal["added", "removed", "same", "gap"]
Line: TypeAlias = tuple[LineKind, str]

_REPLACEMENTS = (("old_text", "new_text"), ("old_string", "new_string"), ("oldText", "newText"))
_PATH_NAMES = ("path", "file_path")
_SIGNS: dict[str, LineKind] = {"+": "added", "-": "removed", " ": "same"}
_CONTEXT_LINES = 3
_MAX_COMPARED_LINES = 500
"""Matching takes more than linear time. Past this, the old text is shown as removed and the new as added."""


class Change(Struct):
    path: str
    note: str
    lines: list[Line]


def changes_of(call: PendingCall) -> tuple[list[Change], list[str]]:
    """Return the diffs, and the names of the arguments that they show in full."""
    if "file.write" not in call.effects:
        return [], []
    args = call.args
    named = [name for name in _PATH_NAMES if isinstance(args.get(name), str)][:1]
    path = args[named[0]] if named else ", ".join(call.targets)
    if names := _replacement_in(args):
        return [Change(path, "", _compare(*(args[name] for name in names)))], [*named, *names]
    match args:
        case {"edits": [_, *_] as edits} if all(_replacement_in(edit) for edit in edits):
            return [_one_of_several(path, edit) for edit in edits], [*named, "edits"]
        case {"content": str(content)}:
            return [_whole_file(path, content)], [*named, "content"]
        case {"paths": [str(only)], "new_text": [str(content)]}:
            return [Change(only, "New text", _lines("added", content))], ["paths", "new_text"]
        case {"changes": [_, *_] as changes}:
            patched = [change for each in changes if (change := _patched(each))]
            return (patched, ["changes"]) if len(patched) == len(changes) else ([], [])
        case {"command": str(patch)} if patch.startswith("*** Begin Patch\n"):
            return [Change(path, "", _patch_lines(patch))], ["command"]
    return [], []


def _replacement_in(args: object) -> tuple[str, str] | None:
    if not isinstance(args, dict):
        return None
    return next((pair for pair in _REPLACEMENTS if all(isinstance(args.get(n), str) for n in pair)), None)


def _one_of_several(path: str, edit: Mapping[str, Any]) -> Change:
    names = _replacement_in(edit) or ()
    options = ", ".join(f"{name}: {value!r}" for name, value in edit.items() if name not in names)
    return Change(path, options, _compare(*(edit[name] for name in names)))


def _whole_file(path: str, content: str) -> Change:
    return Change(path, "The whole file. Anything in it now is replaced.", _lines("added", content))


def _patched(change: object) -> Change | None:
    """One file of a Codex patch. For a file that is added or deleted, `diff` is simply its text."""
    match change:
        case {"path": str(path), "kind": {"type": "add"}, "diff": str(text)}:
            return _whole_file(path, text)
        case {"path": str(path), "kind": {"type": "delete"}, "diff": str(text)}:
            return Change(path, "The file is deleted.", _lines("removed", text))
        case {"path": str(path), "kind": {"type": "update", **rest}, "diff": str(text)}:
            moved = rest.get("move_path")
            return Change(path, f"Moved to {moved}" if moved else "", _patch_lines(text))
    return None


def _split(text: str) -> list[str]:
    """Split at line feeds only, so that a carriage return or any other separator stays visible."""
    return text.removesuffix("\n").split("\n") if text else []


def _lines(kind: LineKind, text: str) -> list[Line]:
    return [(kind, line) for line in _split(text)]


def _patch_lines(patch: str) -> list[Line]:
    return [(_SIGNS[line[0]], line[1:]) if line[:1] in _SIGNS else ("gap", line) for line in _split(patch)]


def _compare(old: str, new: str) -> list[Line]:
    before, after = _split(old), _split(new)
    if old and new and old.endswith("\n") != new.endswith("\n"):
        before, after = old.split("\n"), new.split("\n")
    if max(len(before), len(after)) > _MAX_COMPARED_LINES:
        return [*_lines("removed", old), *_lines("added", new)]
    lines: list[Line] = []
    for tag, start, end, new_start, new_end in SequenceMatcher(None, before, after).get_opcodes():
        if tag == "equal":
            lines += _shortened(before[start:end])
        else:
            lines += (("removed", line) for line in before[start:end])
            lines += (("added", line) for line in after[new_start:new_end])
    return lines


def _shortened(same: list[str]) -> Iterator[Line]:
    left_out = len(same) - 2 * _CONTEXT_LINES
    for index, line in enumerate(same):
        if left_out < 2 or not _CONTEXT_LINES <= index < _CONTEXT_LINES + left_out:
            yield "same", line
        elif index == _CONTEXT_LINES:
            yield "gap", f"{left_out} unchanged lines"
