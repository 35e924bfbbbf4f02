"""Converts a file's values to the types that the code declares.

A value is first tried as written. Only if that fits no type is it coerced: `"30"` to a number, `yes` to true,
a single item to a list. Errors quote the file, never a variable's value.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any, ClassVar, get_args, get_origin

from turnbuckle._documents import hints
from turnbuckle._documents.file import MAX_DEPTH
from turnbuckle._documents.hints import Kind, Parameters
from turnbuckle._documents.place import Place
from turnbuckle._text import did_you_mean

_LIST = (list, tuple, set, frozenset)
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)

_WANTED: dict[Kind, str] = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "text": "text",
    "path": "a path",
    "moment": "a date such as 2030-01-31 or 2030-01-31T09:00:00Z",
    "duration": "a number of seconds",
    "list": "a list",
    "mapping": "a mapping",
    "record": "a mapping",
    "capability": "a capability",
    "agent": "a spec, its path or 'file.py:name'",
    "reference": "'file.py:name'",
}
_PREFERRED: tuple[tuple[Any, tuple[Kind, ...]], ...] = (
    (bool, ("bool", "choice")),
    (int, ("int", "float", "choice")),
    (float, ("float", "int")),
    (str, ("choice", "path", "text", "bool", "int", "float", "capability", "agent")),
    (Mapping, ("agent", "record", "mapping", "capability")),
    (_LIST, ("list",)),
)


class Reader:
    """Converts values, with a method for each kind of hint. A subclass adds kinds that load files or code."""

    classes: ClassVar[tuple[tuple[Any, Kind], ...]] = ()

    def read(self, value: Any, hint: Any, place: Place) -> Any:
        if len(place.keys) > MAX_DEPTH:
            raise Place(place.origin).error(f"A spec may be nested at most {MAX_DEPTH} deep.")
        preferred = next((kinds for cls, kinds in _PREFERRED if isinstance(value, cls)), ())
        if isinstance(value, str) and place.expand(value).strip().lower() in _BOOLEANS.keys() - {"0", "1"}:
            preferred = ("bool", *preferred)  # where both text and a boolean would do, `no` is the boolean
        rank = {kind: preferred.index(kind) for kind in preferred}
        options = [(hints.kind(option, self.classes), option) for option in hints.options(hint)]
        for kind, option in sorted(options, key=lambda pair: rank.get(pair[0], len(preferred))):
            if kind in ("any", "none") or value is not None:
                with suppress(NotThis):
                    return getattr(self, f"_{kind}")(value, option, place)
        raise place.error(_expected(value, options))

    def keywords(self, given: Mapping[Any, Any], takes: Parameters, place: Place) -> dict[str, Any]:
        if takes.others is None:
            refuse_unknown(given, list(takes.hints), place)
        if missing := sorted(takes.required - given.keys()):
            raise place.error(f"The key {missing[0]!r} is missing.")
        return {k: self.read(v, takes.hints.get(k, takes.others), place / k) for k, v in given.items()}

    def _any(self, value: Any, hint: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return {key: self.read(item, Any, place / key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.read(item, Any, place / index) for index, item in enumerate(value)]
        return place.expand(value) if isinstance(value, str) else value

    def _none(self, value: Any, hint: Any, place: Place) -> None:
        if value is not None:
            raise NotThis

    def _text(self, value: Any, hint: Any, place: Place) -> str:
        if not isinstance(value, str | int | float):
            raise NotThis
        return place.expand(value) if isinstance(value, str) else place.spelling(value)

    def _bool(self, value: Any, hint: Any, place: Place) -> bool:
        if (word := self._text(value, str, place).strip().lower()) not in _BOOLEANS:
            raise NotThis
        return _BOOLEANS[word]

    def _float(self, value: Any, hint: Any, place: Place) -> float:
        text = self._text(value, str, place).strip()
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
            raise NotThis
        return float(text)

    def _int(self, value: Any, hint: Any, place: Place) -> int:
        number, text = self._float(value, float, place), self._text(value, str, place).strip()
        if not number.is_integer() or re.fullmatch(r"\d+\.000", text):  # 1.000 is a thousand in many places
            raise NotThis
        return int(text) if text.lstrip("+-").isdigit() else int(number)

    def _duration(self, value: Any, hint: Any, place: Place) -> timedelta:
        return value if isinstance(value, timedelta) else timedelta(seconds=self._float(value, float, place))

    def _moment(self, value: Any, hint: Any, place: Place) -> date:
        if isinstance(value, date):
            return value
        text = self._text(value, str, place).strip()
        try:
            return (datetime if hint is datetime else date).fromisoformat(text)
        except ValueError:
            raise NotThis from None

    def _choice(self, value: Any, hint: Any, place: Place) -> Any:
        word = _folded(self._text(getattr(value, "value", value), str, place))
        for choice, meaning in hints.choices(hint).items():
            if word == _folded(str(choice)) or _BOOLEANS.get(word, word) is choice:
                return meaning
        raise NotThis

    def _list(self, value: Any, hint: Any, place: Place) -> Any:
        member = hints.member(hint)
        if isinstance(value, _LIST):
            items = [self.read(item, member, place / index) for index, item in enumerate(value)]
        elif isinstance(value, Mapping):
            raise NotThis
        else:
            items = [self.read(value, member, place)]
        container = get_origin(hint) or hint
        return container(items) if container in (tuple, set, frozenset) else items

    def _mapping(self, value: Any, hint: Any, place: Place) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise NotThis
        keys, member = next(iter(get_args(hint)), Any), hints.member(hint)
        return {
            key if keys in (str, Any) else self.read(key, keys, place): self.read(item, member, place / key)
            for key, item in value.items()
        }

    def _record(self, value: Any, hint: Any, place: Place) -> Any:
        if not isinstance(value, Mapping):
            raise NotThis
        keywords = self.keywords(value, hints.parameters(hint), place)
        with place.blamed():
            return hint(**keywords)


class NotThis(Exception):
    """The value is not of the kind that was tried. In a union, the next kind may still take it."""


def refuse_unknown(given: Mapping[Any, Any], known: Sequence[str], place: Place) -> None:
    for key in given:
        if key not in known:
            is_split = str(key).endswith(".py")  # YAML reads `tools.py: refund` as a key and its value
            hint = (
                f"Write {key}:name, with no space after the colon." if is_split else did_you_mean(key, known)
            )
            raise (place / str(key)).error(f"Unknown key. {hint}")


def without_notes(data: Mapping[Any, Any]) -> dict[Any, Any]:
    """Keys that start with "x-" are the author's own, for notes and for anchors to refer to."""
    return {key: value for key, value in data.items() if key != "$schema" and str(key)[:2] != "x-"}


def _folded(word: str) -> str:
    return re.sub("[- ]", "_", word.strip().lower())


def _expected(value: Any, options: Sequence[tuple[Kind, Any]]) -> str:
    words = [str(word) for kind, option in options if kind == "choice" for word in hints.choices(option)]
    wanted = [_WANTED[kind] for kind, _ in options if kind in _WANTED]
    if words:
        wanted.append(f"one of {', '.join(words)}")
    if isinstance(value, (Mapping, *_LIST)):
        found = "a mapping" if isinstance(value, Mapping) else "a list"
    else:
        found = "a blank" if value is None else f"{value!r:.80}"
    message = f"Expected {' or '.join(dict.fromkeys(wanted))}, not {found}."
    if words and (nearest := did_you_mean(value, words)).endswith("?"):
        return f"{message} {nearest}"
    if isinstance(value, Mapping) and "text" in wanted:
        return f"{message} Put quotes around text that has ': ' in it."
    return message
