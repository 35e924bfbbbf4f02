"""Takes secrets out of values and text, by the names that they go under and the shapes that they have.

Every pattern runs in linear time: repeats are bounded or possessive, and one that has read far cannot fail.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping, Set
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import msgspec

from turnbuckle._text import to_plain

REDACTED = "[redacted]"
MAX_TEXT = 1000
MAX_ITEMS = 100
MAX_DEPTH = 12
MAX_TOTAL = 32_000
_SHORT_TEXT = 100
"""How much of each string is kept once `MAX_TOTAL` is used up, so that one huge argument hides no other."""
_LOOKAHEAD = 256
"""How far past a cut to read, to recognise a secret that lies across it."""

_SECRET_NAME = (
    r"pass(?:word|wd|phrase|code)|secret(?!ar)|credential|authorization|cookie|card[_ -]?number"
    r"|(?:api|access|private|signing|encryption|master|account|subscription|license|receipt)[_ -]?key"
    r"|(?:access|refresh|auth|api)[_ -]?tokens|token(?![a-z]|[_ -](?:count|limit|usage|type|budget))"
    r"|(?<![a-z])(?:auth|pass|pwd|pin|otp|jwt|bearer|cvv|cvc|ssn|dsn)(?![a-z_-])"
)
_VALUE = (
    r"""(?:"(?P<double>(?:\\.|[^"\\])++)|'(?P<single>[^']++)|\\"(?P<escaped>[^"\\]++)"""
    r"""|(?:(?:bearer|basic|token) )?(?P<bare>[^\s"'&;]++))"""
)
# Each rule is (clues, pattern): the pattern is tried only on text that has a clue, and its last group is
# the secret. These read the text in lower case.
_RULES = (
    ((":", "="), rf"""(?:{_SECRET_NAME})[\w-]{{0,32}}+\\?["']?[ \t]{{0,8}}(?:=>|[:=])[ \t]{{0,8}}{_VALUE}"""),
    (("--",), rf"--(?:[a-z]{{1,16}}-){{0,3}}(?:{_SECRET_NAME})(?:-key)? {{1,8}}(?!-){_VALUE}"),
    (("cookie:", "authorization:"), r"""(?:cookie|authorization): ?+([^\r\n"']++)"""),
    (("bearer ",), r"bearer {1,8}+(?![a-z]{1,15}+(?![\w~+/=-]))([\w.~+/=-]++)"),
    (("://",), r'://([^\s/?#"\\]{1,255}(?=@)|[^\s/?#"\\]{256,}+)'),
    (("@",), r'://([\w.-]{0,64}+:(?!\d*+[/?#])[^\s@"\\]{1,128}+)@'),  # a password with / ? or # unescaped
    (("=",), r"""[?&](?:key|sig|code|(?:x-amz-|x-goog-)?signature)=([^\s"'&#]++)"""),
    (("curl",), r"""(?: -u| --user)[ =]["']?[^\s:]{1,64}+:([^\s"']++)"""),
    (("hooks",), r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]++)"),
    (("-----begin",), r"(?s)(-----begin [a-z0-9 ]{1,40}+-----.*?(?:-----end [a-z0-9 ]{1,40}+-----|\Z))"),
)
_VENDOR_KEY = (
    r"(?<![A-Za-z0-9])(?:(?:sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|xai-"
    r"|gsk_|hf_|npm_|pypi-|AIza|ya29\.)[\w-]{16,}+|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{16,}+(?:\.[\w-]*+){0,4})"
)
_is_short_word = re.compile(r"[\w.-]{0,18}", re.ASCII).fullmatch
"""Most ids are such words, and no pattern above matches one."""


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    for match in _compiled(_VENDOR_KEY).finditer(text):
        yield match.span()
    lower = text.replace("\u0130", "i").lower()  # the one letter whose lower case is longer
    for clues, pattern in _RULES:
        for clue in clues:
            if clue in lower:
                yield from (match.span(match.lastindex or 0) for match in _compiled(pattern).finditer(lower))
                break


def redact_text(text: str, *, limit: int | None = None) -> str:
    """`text` without what looks like a secret. Past `limit` characters it is cut, and the rest not read."""
    end = len(text) if limit is None else min(limit, len(text))
    if end == len(text) and _is_short_word(text):
        return text
    pieces: list[str] = []
    position = 0
    for start, stop in sorted(_secret_spans(text[: end + _LOOKAHEAD])):
        if start >= end:
            break
        if start >= position:
            pieces += text[position:start], REDACTED
        position = max(position, stop)
    pieces.append(text[position:end])
    if end < len(text):
        pieces.append(f"[cut: {len(text) - end} more characters]")
    clean = "".join(pieces)
    return clean if clean.isascii() else clean.encode("utf-8", "replace").decode()  # JSON has no surrogates


def redact(value: Any) -> Any:
    """A copy of `value` in JSON types, without secrets, and cut to a bounded size. Each cut is marked."""
    return _Copier().copy(value, MAX_DEPTH)


@lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    return _compiled(_SECRET_NAME).search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()) is not None


def _labels_secret(value: object) -> bool:
    """Whether a value, such as "--password" or "X-Api-Key", announces that its neighbour is a secret."""
    return (
        isinstance(value, str)
        and len(value) <= _SHORT_TEXT
        and value.replace("-", "").replace("_", "").isalnum()
        and redact_text(value) == value
        and is_secret_name(value)
    )


class _Copier:
    """Makes one redacted copy of a value, and tracks how much of the size limit is left."""

    def __init__(self) -> None:
        self._room = MAX_TOTAL

    def copy(self, value: Any, depth: int) -> Any:
        self._room -= 16
        kind = type(value)
        if kind is str:
            text = redact_text(value, limit=MAX_TEXT if self._room > 0 else _SHORT_TEXT)
            self._room -= min(len(value), MAX_TEXT)
            return text
        if value is None or kind is bool:
            return value
        if kind is int:
            bits = value.bit_length()
            return value if bits <= 64 else str(value) if bits < 1000 else f"[cut: a number of {bits} bits]"
        if kind is float:
            return value if math.isfinite(value) else str(value)
        if depth == 0 or self._room <= 0:
            return "[cut]"
        if kind is dict or isinstance(value, Mapping):
            return self._mapping(value, depth - 1)
        if isinstance(value, list | tuple | Set):
            return self._list(value, depth - 1)
        if isinstance(value, bytes | bytearray | memoryview):
            return f"[{len(value)} bytes]"
        return self.copy(_opened(value), depth - 1)

    def _mapping(self, mapping: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        labelled = "value" in mapping and _labels_secret(mapping.get("name") or mapping.get("key"))
        copy: dict[str, Any] = {}
        for key, value in islice(mapping.items(), MAX_ITEMS):
            name = key if type(key) is str else str(self.copy(key, 1))
            secret = is_secret_name(name[:_SHORT_TEXT]) or (labelled and name == "value")
            if not _is_short_word(name):
                name = redact_text(name, limit=_SHORT_TEXT)
            self._room -= len(name)
            while name in copy:
                name += "'"
            copy[name] = REDACTED if secret and value is not None else self.copy(value, depth)
        if len(mapping) > MAX_ITEMS:
            copy["[cut]"] = f"{len(mapping) - MAX_ITEMS} more keys"
        return copy

    def _list(self, values: Collection[Any], depth: int) -> list[Any]:
        copy: list[Any] = []
        secret = False
        for value in islice(values, MAX_ITEMS):
            copy.append(REDACTED if secret else self.copy(value, depth))
            is_flag = isinstance(value, str) and value.startswith("-")
            secret = (is_flag or len(values) == 2) and _labels_secret(value)
        if len(values) > MAX_ITEMS:
            copy.append(f"[cut: {len(values) - MAX_ITEMS} more items]")
        return copy


def _opened(value: Any) -> Any:
    """Convert one level of an object to plain data, so that its field names and size can be checked."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_fields"):  # pydantic, without importing it
        return dict(value)
    try:
        return to_plain(value)
    except Exception:  # a call must get its receipt even if an argument cannot be shown
        return f"[{type(value).__name__}]"
