"""Finds personal data and secrets in text and values, and replaces each with a label.

The built-in patterns run in linear time: repeats are bounded, or possessive and tried once for each word.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from turnbuckle._text import did_you_mean, to_json, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.llm._encoding import readable
from turnbuckle.messages import Media, ToolReturn
from turnbuckle.policy import redact_text
from turnbuckle.policy._redact import REDACTED

Kind: TypeAlias = Literal["secrets", "pii", "email", "iban", "card", "ssn", "phone", "ip"]


class _Shape(NamedTuple):
    pattern: str
    is_valid: Callable[[str], bool] = bool


def _passes_luhn(text: str) -> bool:
    digits = [int(char) for char in reversed(text) if char.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _passes_mod_97(text: str) -> bool:
    code = text.replace(" ", "")
    return int("".join(str(int(char, 36)) for char in code[4:] + code[:4])) % 97 == 1


_LETTER = r"A-Za-z\u00c0-\u052f"  # letters of scripts that put spaces between words
_OCTET = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
_SHAPES = {
    "email": _Shape(
        rf"(?<![{_LETTER}\d_.%+-])[{_LETTER}\d_.%+-]++@(?:[{_LETTER}\d-]{{1,63}}+\.){{1,8}}[{_LETTER}]{{2,63}}"
    ),
    "iban": _Shape(
        r"\b[A-Z]{2}\d\d(?:[A-Z\d]{11,30}|(?: [A-Z\d]{4}){2,7}(?: (?=[A-Z]{0,2}\d)[A-Z\d]{1,3})?)\b",
        _passes_mod_97,
    ),
    "card": _Shape(
        r"(?<!\w)(?<!\d\.)[2-6]\d{3}(?:\d{9,15}|(?:[ -]\d{4}){3}|[ -]\d{6}[ -]\d{4,5})(?!\w)", _passes_luhn
    ),
    "ssn": _Shape(r"(?<![\w-])(?!000|666)\d{3}-(?!00)\d\d-(?!0000)\d{4}(?![\w-])"),
    "phone": _Shape(
        r"(?<![\w+])(?:\+[1-9](?:[ .()-]{0,2}\d){7,14}|(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4})(?!\d)"
    ),
    "ip": _Shape(rf"(?<![\w.])(?:{_OCTET}\.){{3}}{_OCTET}(?!\w|\.\d)"),
}


def compile_patterns(option: str, patterns: str | Sequence[str]) -> list[re.Pattern[str]]:
    compiled = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            compiled.append(re.compile(pattern))
        except (re.error, TypeError) as error:
            raise UserError(
                f"{option} has {pattern!r}, which is not a regular expression: {error}."
            ) from None
        if compiled[-1].search(""):
            raise UserError(f"{option} has {pattern!r}, which matches even empty text.")
    return compiled


class Mask:
    """Masks the chosen kinds of data and the user's patterns. It keeps no state between calls."""

    def __init__(self, kinds: Sequence[str], patterns: Sequence[re.Pattern[str]]) -> None:
        for kind in kinds:
            if kind not in (known := ("secrets", "pii", *_SHAPES)):
                raise UserError(f"Guardrails cannot mask {kind!r}. {did_you_mean(kind, known)}")
        self._secrets = "secrets" in kinds
        self._steps: list[Callable[[str], str]] = [partial(p.sub, REDACTED) for p in patterns]
        self._steps += [_without_secrets] * self._secrets
        self._steps += [
            partial(_labelled, f"[{name}]", re.compile(shape.pattern, re.ASCII), shape.is_valid)
            for name, shape in _SHAPES.items()
            if name in kinds or "pii" in kinds
        ]
        self.is_local = not patterns
        """Whether a short lookahead shows where any match ends. That is unknown for a user's pattern."""

    def __bool__(self) -> bool:
        return bool(self._steps)

    def plain(self, text: str) -> str:
        for step in self._steps:
            text = step(text)
        return text

    def text(self, text: str) -> str:
        """Mask a text. JSON is masked value by value, so that it stays valid and escapes hide nothing."""
        if may_be_json(text):
            with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
                value = msgspec.json.decode(text)
                return text if (masked := self._json(value)) == value else to_json(masked).decode()
        return self.plain(text)

    def content(self, value: Any) -> Any:
        """Mask a prompt or a tool's result. Return the same object if it holds nothing to mask."""
        if isinstance(value, str):
            return value if (masked := self.text(value)) == value else masked
        if isinstance(value, ToolReturn):
            fields = {name: self.content(getattr(value, name)) for name in value.__struct_fields__}
            return replace(value, **fields)
        if isinstance(value, Media):
            (read,) = readable([value])
            return masked if isinstance(read, str) and (masked := self.text(read)) != read else value
        if isinstance(value, list | tuple):
            items = [self.content(item) for item in value]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        plain = to_plain(value)
        return value if (changed := self._json(plain)) == plain else changed

    def _json(self, value: Any, name: str = "") -> Any:
        if isinstance(value, list):
            return [self._json(item, name) for item in value]
        if isinstance(value, dict):
            masked: dict[str, Any] = {}
            for key, item in value.items():
                shown = self.plain(key)
                while shown in masked:  # keep keys distinct, since two addresses both become "[email]"
                    shown += "'"
                masked[shown] = self._json(item, key)
            return masked
        if value is None or isinstance(value, bool):
            return value
        if self._secrets and name and redact_text(f"{name}=x").endswith(REDACTED):
            return REDACTED
        return value if (text := self.text(str(value))) == str(value) else text


def may_be_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _without_secrets(text: str) -> str:
    # "-u name:password" is masked only in text that mentions curl, and an earlier chunk may have done so.
    return redact_text(f"curl\n{text}").removeprefix("curl\n")


def _labelled(label: str, pattern: re.Pattern[str], is_valid: Callable[[str], bool], text: str) -> str:
    pieces: list[str] = []
    copied = position = 0
    while match := pattern.search(text, position):
        position = match.start() + 1  # a valid match may begin inside an invalid one
        if is_valid(match[0]):
            pieces += text[copied : match.start()], label
            copied = position = match.end()
    return "".join([*pieces, text[copied:]])
