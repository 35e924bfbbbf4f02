"""Reads the values that rules name out of a call's arguments, and formats them for an approver.

A value reads the same as a Python object and as the JSON that the journal keeps of it.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from decimal import Decimal
from enum import Enum
from typing import Any, TypeAlias

import msgspec

from turnbuckle._text import to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.policy import _check
from turnbuckle.policy._redact import REDACTED, is_secret_name, redact_text
from turnbuckle.policy._shell import fragments, has_syntax, is_shell

Value: TypeAlias = Decimal | str | bool | dict[str, Any] | None
"""A finite or infinite number, text, a boolean, an object (whose fields are left out), or None if missing."""

MAX_DIGITS = 30
"""The most digits on each side of the point, in a rule's numbers and in an amount that a budget adds up."""
_MAX_QUOTED = 60
_DECIMAL = r"-?(0|[1-9][0-9]{0,99})(\.[0-9]{1,100})?([eE][-+]?[0-9]{1,3})?"


class Arguments:
    """One call's arguments and prompts. Each is read once, however many rules test it."""

    __slots__ = ("_args", "_effects", "_get_prompts", "_prompts", "_values")

    def __init__(
        self, args: Any, get_prompts: Callable[[], Iterable[str]] | None = None, effects: Iterable[str] = ()
    ) -> None:
        self._args = args
        self._effects = effects
        self._get_prompts = get_prompts
        self._prompts: list[str] | None = None
        self._values: dict[str, list[Value]] = {}

    def at(self, path: str) -> list[Value]:
        """The values at a dotted path: one for each item of every list on the way."""
        values = self._values.get(path)
        if values is None:
            plain = self._args.get(path) if type(self._args) is dict and "." not in path else None
            if type(plain) is int:  # these two are nearly all that rules test
                values = [Decimal(plain)]
            elif type(plain) is str:
                values = [plain]
            else:
                values = list(map(_leaf, follow(self._args, path.split("."))))
            self._values[path] = values
        return values

    def prompts(self) -> list[str] | None:
        if self._prompts is None and self._get_prompts:
            self._prompts = list(self._get_prompts())
        return self._prompts

    def commands_in(self, text: str) -> list[str]:
        """For a call that runs a shell, each piece of a text with shell syntax that might be a command."""
        return fragments(text) if has_syntax(text) and any(map(is_shell, self._effects)) else []


def follow(value: Any, steps: list[str]) -> Iterator[Any]:
    if type(value) not in (dict, str, int):
        if getattr(type(value), "__pydantic_root_model__", False):
            value = value.root
        if isinstance(value, list | tuple | Set):
            for item in value:
                yield from follow(item, steps)
            return
    if steps:
        yield from follow(_field(value, steps[0]), steps[1:])
    else:
        yield value


def _field(owner: Any, name: str) -> Any:
    """The field that has this name in JSON or, failing that, in Python. No other attribute is read."""
    if type(owner) is dict or isinstance(owner, Mapping):
        return owner.get(name)
    if isinstance(owner, msgspec.Struct):
        names = dict(zip(owner.__struct_fields__, owner.__struct_fields__, strict=True))
        names.update(zip(owner.__struct_encode_fields__, owner.__struct_fields__, strict=True))
    elif fields := getattr(type(owner), "__pydantic_fields__", None):
        names = {field: field for field in fields}
        names |= {alias: field for field, info in fields.items() for alias in _aliases(info)}
    elif dataclasses.is_dataclass(owner):
        names = {field.name: field.name for field in dataclasses.fields(owner)}
    else:
        names = {}
    if name in names:
        return getattr(owner, names[name], None)
    return (getattr(owner, "__pydantic_extra__", None) or {}).get(name)


def _aliases(info: Any) -> list[str]:
    choices = getattr(info.validation_alias, "choices", [info.validation_alias])
    return [alias for alias in (info.alias, *choices) if isinstance(alias, str)]


def _leaf(value: Any) -> Value:
    if value is None or type(value) in (str, bool):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Enum):
        return _leaf(value.value)
    if isinstance(value, int | Decimal):
        return Decimal(value)
    if isinstance(value, float):
        return Decimal(float.__repr__(value))  # 0.1 as it was written, not the binary fraction nearest to it
    if value is msgspec.UNSET:
        return None
    plain = to_plain(value)  # a date, a UUID or a path is its text
    return plain if isinstance(plain, str) else {}


def as_number(value: Value) -> Decimal | None:
    """The value as a finite number. JSON holds a `Decimal` as text, so a number's plain spelling counts."""
    if type(value) is Decimal:
        return value if value.is_finite() else None
    return Decimal(value) if isinstance(value, str) and re.fullmatch(_DECIMAL, value) else None


def is_in_range(number: Decimal) -> bool:
    if number.adjusted() >= MAX_DIGITS:
        return False
    return number.same_quantum(1) or int(number.as_tuple().exponent) >= -MAX_DIGITS


def check_number(what: str, written: object) -> Decimal:
    """Validate a number that someone wrote in a rule."""
    number = as_number(_leaf(written))
    if number is None:
        raise UserError(f"{what} must be a number such as 1000 or 49.99, not {written!r:.80}.")
    if not is_in_range(number):
        raise UserError(f"{what} may have at most {MAX_DIGITS} digits on each side of its point.")
    return number


def check_path(what: str, written: object) -> str:
    path = _check.text(what, written)
    if not all(step and step == step.strip() for step in path.split(".")) or re.search(r"[*\[\]]", path):
        raise UserError(
            f"{what} must be an argument's name or a dotted path such as 'lines.price', not {path!r:.80}. "
            "A path passes through lists by itself."
        )
    return path


def number_to_json(number: Decimal) -> int | float | str:
    """The simplest JSON that reads back as exactly this number."""
    if number == int(number):
        return int(number)
    return float(number) if Decimal(repr(float(number))) == number else f"{number:f}".rstrip("0")


def show(value: Value) -> str:
    """A value as a sentence quotes it: short, on one line and without secrets."""
    if isinstance(value, Decimal):
        return f"{value:,f}" if value.is_finite() and is_in_range(value) else f"{value:.6g}"
    if isinstance(value, str):
        return repr(redact_text(value, limit=_MAX_QUOTED))
    return str(value).lower()


def show_argument(path: str, value: Value) -> str:
    """Such as "amount 700"."""
    if value is None or isinstance(value, dict):
        return path
    return f"{path} {REDACTED if any(map(is_secret_name, path.split('.'))) else show(value)}"
