"""Reading a YAML or JSON file into plain values, with the line of each.

Both formats become one stream of YAML events, so they share the limits and the check for repeated keys.
The limits are applied as events arrive: a file that is past one is never read to its end.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from turnbuckle._decoding import decode_text
from turnbuckle._documents.place import Keys, Origin
from turnbuckle._text import did_you_mean
from turnbuckle.exceptions import SpecError, UserError

MAX_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 20_000
"""An alias counts as all the values that it stands for."""

_Event: TypeAlias = tuple[Any, int]
"""A parser event and its line number."""

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|(0|[1-9][0-9]{0,99})(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[^\s,:\[\]{}"]+')
_CURLY_QUOTED = re.compile("\u201c([^\u201c\u201d]*)\u201d|\u2018([^\u2018\u2019]*)\u2019")
_SLIPS = {
    re.compile(r"^ *\t", re.MULTILINE): "Indent with plain spaces, not tabs.",
    re.compile(r"(^ *|[:-])\u00a0", re.MULTILINE): "Replace its no-break spaces with plain spaces.",
    re.compile(r"^```", re.MULTILINE): "Remove the ``` lines that were copied with it.",
}
"""Common mistakes that a parser's own message does not explain, each with its fix."""


def read(given: str | os.PathLike[str], noun: str = "A spec") -> tuple[Any, Origin]:
    """Read a file as JSON if its name ends in `.json`, and otherwise as YAML. Errors call the file `noun`."""
    path = Path(os.path.normpath(Path(given).expanduser().absolute()))
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(unreadable(path, error)) from None
    if len(data) > MAX_BYTES:
        raise SpecError(f"{path}: {noun} may be at most {MAX_BYTES >> 20} MB. Keep long text elsewhere.")
    try:
        text = decode_text(data)
    except UserError as error:
        raise SpecError(f"{path}: {error}") from None
    parsed = _json_events(text, path, noun) if path.suffix.lower() == ".json" else _yaml_events(text, path)
    tree = _Tree(Origin(path), parsed, noun)
    return tree.document(), tree.origin


def unreadable(path: Path, error: OSError) -> str:
    alike = [
        file.name for file in path.parent.glob("*") if file.suffix and file.suffix[:2] == path.suffix[:2]
    ]
    hint = f" {did_you_mean(path.name, alike)}" if alike and isinstance(error, FileNotFoundError) else ""
    return f"Cannot read {path}: {error.strerror}.{hint}"


def _slip(text: str, line: int) -> str | None:
    """Return the fix for a common mistake on `line` or the line before, since a parser may notice it late."""
    nearby = "\n".join(text.split("\n")[max(line - 1, 0) : line + 1])
    return next((fix for pattern, fix in _SLIPS.items() if pattern.search(nearby)), None)


def _yaml_events(text: str, path: Path) -> Iterator[_Event]:
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            yield event, event.start_mark.line + 1
    except MarkedYAMLError as error:
        line = error.problem_mark.line
        problem = " ".join(filter(None, [error.context, error.problem]))
        usual = "Check the indentation, and put quotes around text that has ': ' or starts with a symbol."
        fix = _slip(text, line) or usual
        raise SpecError(f"{path}:{line + 1}: This is not valid YAML ({problem}). {fix}") from None
    except (YAMLError, AssertionError, ValueError) as error:  # the last two: odd directives and escapes
        line = text.count("\n", 0, getattr(error, "position", 0))
        problem = str(error).partition("\n")[0]
        raise SpecError(f"{path}:{line + 1}: This is not valid YAML ({problem}).") from None


def _json_events(text: str, path: Path, noun: str) -> Iterator[_Event]:
    try:
        json.loads(text or "null", parse_int=str)
    except json.JSONDecodeError as error:
        usual = "JSON needs straight double quotes, and has no comments or trailing commas."
        fix = _slip(text.replace("\t", " "), error.lineno - 1) or usual
        raise SpecError(f"{path}:{error.lineno}: This is not valid JSON ({error.msg}). {fix}") from None
    except RecursionError:
        raise SpecError(f"{path}: {noun} may be nested at most {MAX_DEPTH} deep.") from None
    brackets: dict[str, Any] = {
        "{": events.MappingStartEvent(None, None, True),
        "}": events.MappingEndEvent(),
        "[": events.SequenceStartEvent(None, None, True),
        "]": events.SequenceEndEvent(),
    }
    line = 1
    for token in (match[0] for match in _JSON_TOKEN.finditer(text)):
        if token == "\n":
            line += 1
        elif token.startswith('"'):
            yield events.ScalarEvent(None, None, None, json.loads(token), style='"'), line
        else:
            yield brackets.get(token) or events.ScalarEvent(None, None, None, token), line


class _Tree:
    """Builds plain values from parser events, noting the line of each and enforcing the size limits."""

    def __init__(self, origin: Origin, stream: Iterator[_Event], noun: str) -> None:
        self._noun = noun
        self.origin = origin
        self._stream = stream
        self._count = self._copied = 0
        self._anchors: dict[str, tuple[Any, Keys]] = {}

    def document(self) -> Any:
        found = None
        for event, line in self._stream:
            if isinstance(event, events.NodeEvent) and (value := self._value(event, line, ())) is not None:
                if found is not None:
                    raise self._error(line, "A second document starts here. Give it a file of its own.")
                found = value
        return found

    def _value(self, event: Any, line: int, keys: Keys) -> Any:
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, f"*{event.anchor} names no anchor that ends before it.")
            return self._copy(*self._anchors[event.anchor], keys, line)
        self._admit(keys, line)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._error(
                line, f"{self._noun} takes no YAML tags, but has {event.tag}. Remove or quote it."
            )
        if isinstance(event, events.ScalarEvent):
            value = self._scalar(event, keys)
        elif isinstance(event, events.SequenceStartEvent):
            value = [self._value(*item, (*keys, index)) for index, item in enumerate(self._members())]
        else:
            value = self._mapping(keys)
        if event.anchor:
            self._anchors[event.anchor] = value, keys
        return value

    def _members(self) -> Iterator[_Event]:
        while not isinstance((member := next(self._stream))[0], events.CollectionEndEvent):
            yield member

    def _scalar(self, event: Any, keys: Keys) -> Any:
        text = event.value
        if event.style or event.tag:  # escapes such as \ud83d\ude00 arrive as two halves
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        # Curly quotes would make a pasted `deny` rule match nothing.
        if quoted := _CURLY_QUOTED.fullmatch(text):
            return quoted[1] or quoted[2] or ""
        number = int if _INTEGER.fullmatch(text) else float if _FLOAT.fullmatch(text) else None
        value = number(text) if number else _WORDS.get(text.lower(), text)
        self.origin.spellings[keys] = value, text
        return value

    def _mapping(self, keys: Keys) -> dict[str, Any]:
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        merged: dict[str, Any] = {}
        for event, line in self._members():
            if not isinstance(event, events.ScalarEvent):
                raise self._error(line, "A key must be text. Put quotes around a value that starts with '{'.")
            if (key := event.value) in lines:
                raise self._error(line, f"The key {key!r:.80} is already on line {lines[key]}. Keep one.")
            lines[key] = self.origin.lines[(*keys, key)] = line
            value = self._value(*next(self._stream), (*keys, key))
            if key != "<<" or event.style:
                own[key] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise self._error(line, "'<<' merges a mapping, or a list of mappings.")
                merged = base | merged
        return merged | own

    def _copy(self, value: Any, source: Keys, keys: Keys, line: int) -> Any:
        self._admit(keys, line)
        if isinstance(value, dict):
            return {key: self._copy(item, (*source, key), (*keys, key), line) for key, item in value.items()}
        if isinstance(value, list):
            return [self._copy(item, (*source, at), (*keys, at), line) for at, item in enumerate(value)]
        self._copied += len(value) if isinstance(value, str) else 0
        if self._copied > MAX_BYTES:
            raise self._error(line, f"Aliases may stand for at most {MAX_BYTES >> 20} MB of text in all.")
        if source in self.origin.spellings:
            self.origin.spellings[keys] = self.origin.spellings[source]
        return value

    def _admit(self, keys: Keys, line: int) -> None:
        self._count += 1
        if self._count > MAX_VALUES:
            raise self._error(
                line, f"{self._noun} may hold at most {MAX_VALUES:,} values, with aliases expanded."
            )
        if len(keys) > MAX_DEPTH:
            raise self._error(line, f"{self._noun} may be nested at most {MAX_DEPTH} deep.")
        self.origin.lines.setdefault(keys, line)

    def _error(self, line: int, message: str) -> SpecError:
        return SpecError(f"{self.origin.file}:{line}: {message}")
