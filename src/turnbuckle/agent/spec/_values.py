"""Reading a spec's values as the types that their receivers declare.

A value is first read as what it is. Only where that fits nothing is it read as people mean it: `"30"` as
a number, `yes` as true, one item as a list of one. Errors quote the spec, never a variable's value.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any, get_args, get_origin

from turnbuckle._text import did_you_mean
from turnbuckle.agent.spec import _hints
from turnbuckle.agent.spec._capabilities import Catalogue, signature_of
from turnbuckle.agent.spec._file import MAX_DEPTH
from turnbuckle.agent.spec._hints import Kind, Parameters
from turnbuckle.agent.spec._place import Place
from turnbuckle.agent.spec._references import locate, resolve, split
from turnbuckle.capabilities._composite import as_capability
from turnbuckle.capabilities.abstract import AbstractCapability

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


@dataclass(frozen=True)
class Reader:
    catalogue: Catalogue
    load_agent: Callable[[Any, Place], Any]

    def read(self, value: Any, hint: Any, place: Place) -> Any:
        if len(place.keys) > MAX_DEPTH:
            raise Place(place.origin).error(f"A spec may be nested at most {MAX_DEPTH} deep.")
        preferred = next((kinds for cls, kinds in _PREFERRED if isinstance(value, cls)), ())
        if isinstance(value, str) and place.expand(value).strip().lower() in _BOOLEANS.keys() - {"0", "1"}:
            preferred = ("bool", *preferred)  # where both text and a boolean would do, `no` is the boolean
        rank = {kind: preferred.index(kind) for kind in preferred}
        options = [(_hints.kind(option), option) for option in _hints.options(hint)]
        for kind, option in sorted(options, key=lambda pair: rank.get(pair[0], len(preferred))):
            if kind in ("any", "none") or value is not None:
                with suppress(_NotThis):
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
            raise _NotThis

    def _text(self, value: Any, hint: Any, place: Place) -> str:
        if not isinstance(value, str | int | float):
            raise _NotThis
        return place.expand(value) if isinstance(value, str) else place.spelling(value)

    def _bool(self, value: Any, hint: Any, place: Place) -> bool:
        if (word := self._text(value, str, place).strip().lower()) not in _BOOLEANS:
            raise _NotThis
        return _BOOLEANS[word]

    def _float(self, value: Any, hint: Any, place: Place) -> float:
        text = self._text(value, str, place).strip()
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
            raise _NotThis
        return float(text)

    def _int(self, value: Any, hint: Any, place: Place) -> int:
        number, text = self._float(value, float, place), self._text(value, str, place).strip()
        if not number.is_integer() or re.fullmatch(r"\d+\.000", text):  # 1.000 is a thousand in many places
            raise _NotThis
        return int(text) if text.lstrip("+-").isdigit() else int(number)

    def _duration(self, value: Any, hint: Any, place: Place) -> timedelta:
        return value if isinstance(value, timedelta) else timedelta(seconds=self._float(value, float, place))

    def _path(self, value: Any, hint: Any, place: Place) -> Any:
        path = value if hasattr(value, "__fspath__") else self._text(value, str, place)
        if not path:
            raise _NotThis
        return locate(path, place.folder)

    def _moment(self, value: Any, hint: Any, place: Place) -> date:
        if isinstance(value, date):
            return value
        text = self._text(value, str, place).strip()
        try:
            return (datetime if hint is datetime else date).fromisoformat(text)
        except ValueError:
            raise _NotThis from None

    def _choice(self, value: Any, hint: Any, place: Place) -> Any:
        word = _folded(self._text(getattr(value, "value", value), str, place))
        for choice, meaning in _hints.choices(hint).items():
            if word == _folded(str(choice)) or _BOOLEANS.get(word, word) is choice:
                return meaning
        raise _NotThis

    def _list(self, value: Any, hint: Any, place: Place) -> Any:
        member = _hints.member(hint)
        if isinstance(value, _LIST):
            items = [self.read(item, member, place / index) for index, item in enumerate(value)]
        elif isinstance(value, Mapping):
            raise _NotThis
        else:
            items = [self.read(value, member, place)]
        container = get_origin(hint) or hint
        return container(items) if container in (tuple, set, frozenset) else items

    def _mapping(self, value: Any, hint: Any, place: Place) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise _NotThis
        keys, member = next(iter(get_args(hint)), Any), _hints.member(hint)
        return {
            key if keys in (str, Any) else self.read(key, keys, place): self.read(item, member, place / key)
            for key, item in value.items()
        }

    def _record(self, value: Any, hint: Any, place: Place) -> Any:
        if not isinstance(value, Mapping):
            if issubclass(get_origin(hint) or hint, dict):
                raise _NotThis
            return self._reference(value, hint, place)
        keywords = self.keywords(value, _hints.parameters(hint), place)
        with place.blamed():
            return hint(**keywords)

    def _reference(self, value: Any, hint: Any, place: Place) -> Any:
        """An object that no spec can spell: named as `file.py:name`, or given as it is from Python."""
        wanted = get_origin(hint) or hint
        found = value
        if isinstance(value, str):
            if not split(reference := place.expand(value))[1]:
                raise _NotThis
            with place.blamed():
                found = resolve(reference, place.folder)
        with suppress(TypeError):  # a protocol cannot be checked, so its receiver must
            if not isinstance(found, wanted):
                if found is value:
                    raise _NotThis
                name = "function" if wanted is Callable else wanted.__name__
                raise place.error(f"{value!r:.80} is a {type(found).__name__}, not a {name}.")
        return found

    def _agent(self, value: Any, hint: Any, place: Place) -> Any:
        if isinstance(value, get_origin(hint) or hint):
            return value
        is_handoff = isinstance(value, Mapping) and "agent" in value
        if is_handoff or not (isinstance(value, str | Mapping) or hasattr(value, "_place")):
            raise _NotThis
        return self.load_agent(value, place)

    def _capability(self, value: Any, hint: Any, place: Place) -> AbstractCapability[Any]:
        if isinstance(value, AbstractCapability):
            return value
        if callable(value) or (isinstance(value, str) and split(value)[1]):
            found = self._reference(value, object, place)
            with place.blamed():
                return as_capability(found)
        if isinstance(value, str):
            value = {value: None}
        if not isinstance(value, Mapping) or not value:
            raise _NotThis
        (name, given), *more = value.items()
        if more:
            raise (place / more[0][0]).error(
                f"An entry names one capability. Indent this under {name} if it is one of its options, "
                "or start a new entry with '- '."
            )
        with (place := place / name).blamed():
            cls = self.catalogue.find(name)
            takes, first = signature_of(cls)
            if given is None or isinstance(given, Mapping):
                return cls.from_spec(**self.keywords(given or {}, takes, place))
            if missing := sorted(takes.required - {first}):
                raise place.error(f"Give {name} its options by name, {missing[0]!r} among them.")
            if first is None:
                raise place.error(f"Give {name} its options by name: {', '.join(takes.hints)}.")
            return cls.from_spec(self.read(given, takes.hints.get(first, Any), place))


class _NotThis(Exception):
    """The value is not of the kind that was tried. In a union, the next kind may still take it."""


def refuse_unknown(given: Mapping[Any, Any], known: Sequence[str], place: Place) -> None:
    for key in given:
        if key not in known:
            is_split = str(key).endswith(".py")  # YAML reads `tools.py: refund` as a key and its value
            hint = (
                f"Write {key}:name, with no space after the colon." if is_split else did_you_mean(key, known)
            )
            raise (place / str(key)).error(f"Unknown key. {hint}")


def _folded(word: str) -> str:
    return re.sub("[- ]", "_", word.strip().lower())


def _expected(value: Any, options: Sequence[tuple[Kind, Any]]) -> str:
    words = [str(word) for kind, option in options if kind == "choice" for word in _hints.choices(option)]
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
