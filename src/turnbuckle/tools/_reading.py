"""Parses the arguments that a model wrote, before their types are checked.

Small mistakes are accepted when their meaning is certain, such as an object sent as a JSON string, or null
for an optional value. Broken JSON is never repaired, because a repaired call looks complete and is not.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from turnbuckle.exceptions import ModelRetry
from turnbuckle.schema.resolve import alternatives
from turnbuckle.schema.walk import Schema

MAX_DEPTH = 100
TOO_DEEP = f"The JSON is nested more than {MAX_DEPTH} levels deep. Send a flatter value."
_NOT_FINITE = "Send a finite number, not NaN or Infinity."
_MOST_PROBLEMS = 8

_NUMBER_LIKE = re.compile(r"[\s\d_.+\-aefinsty]+", re.IGNORECASE)
_CONTAINER = re.compile(r'\s*[\[{"]')


def shorten(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def problem(path: str, message: str) -> str:
    """One line that tells the model what is wrong, and where."""
    return f"{shorten(path.lstrip('.'), 100)}: {shorten(message)}" if path else shorten(message)


def retry(problems: Sequence[str]) -> ModelRetry:
    lines = list(problems[:_MOST_PROBLEMS])
    if len(problems) > _MOST_PROBLEMS:
        lines.append(f"... and {len(problems) - _MOST_PROBLEMS} more.")
    return ModelRetry("\n".join(lines))


def path_of(steps: Iterable[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)


def parse_json(text: str | bytes, path: str = "") -> Any:
    try:
        return msgspec.json.decode(text)
    except RecursionError:
        raise ModelRetry(TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        advice = "It may have been cut off. Send one complete JSON value, with no NaN or Infinity."
        raise ModelRetry(problem(path, f"Invalid JSON ({error}). {advice}")) from None


class Reader:
    """Copies a value, and corrects small mistakes when the schema allows only one meaning."""

    def __init__(self, root: Schema, *, coerce_scalars: bool) -> None:
        self._root = root
        self._coerce_scalars = coerce_scalars
        self._top = self._options([root])
        self._top_objects = self._options(self._top, "object")

    def read(self, value: Any) -> Any:
        if isinstance(value, dict):  # as a tool's arguments are
            return self._read_object(value, self._top_objects, "", 0)
        return self._read(value, self._top, "", 0)

    def _read(self, value: Any, schemas: list[Any], path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ModelRetry(TOO_DEEP)
        if isinstance(value, str):
            return self._read_text(value, schemas, path, depth)
        if isinstance(value, int):
            if value.bit_length() > 1023 and self._options(schemas, "number"):  # too large for a float
                raise ModelRetry(problem(path, _NOT_FINITE))
            return value
        if isinstance(value, float) and not math.isfinite(value):
            raise ModelRetry(problem(path, _NOT_FINITE))
        if isinstance(value, list):
            arrays = self._options(schemas, "array")
            items = [each.get("items", True) for each in arrays]
            items += [item for each in arrays for item in each.get("prefixItems", ())]
            return [self._read(item, items, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
        if isinstance(value, dict | Mapping):
            return self._read_object(value, self._options(schemas, "object"), path, depth)
        return value

    def _read_object(self, value: Mapping[Any, Any], objects: list[Schema], path: str, depth: int) -> Any:
        copy = {}
        for key, item in value.items():
            schemas = [each["properties"][key] for each in objects if key in each.get("properties", ())]
            if not schemas:
                schemas = [each.get("additionalProperties", True) for each in objects]
            elif item is None and not self._options(schemas, "null") and not _is_required(key, objects):
                continue  # in strict mode, a model can omit a property only by sending null
            copy[key] = self._read(item, schemas, f"{path}.{key}", depth + 1)
        return copy

    def _read_text(self, text: str, schemas: list[Any], path: str, depth: int) -> Any:
        if _NUMBER_LIKE.fullmatch(text) and _spells_non_finite(text):
            numeric = self._options(schemas, "number")
            strings = self._options(schemas, "string")
            if (numeric and not strings) or any(each.get("format") == "decimal" for each in strings):
                raise ModelRetry(problem(path, _NOT_FINITE))
        is_container = _CONTAINER.match(text)
        if not (is_container or self._coerce_scalars) or self._options(schemas, "string"):
            return text
        if is_container and (self._options(schemas, "object") or self._options(schemas, "array")):
            return self._read(parse_json(text, path), schemas, path, depth + 1)
        if self._coerce_scalars and not is_container and self._options(schemas):
            try:
                return parse_json(text)
            except ModelRetry:
                return text  # the validator says what was expected
        return text

    def _options(self, schemas: list[Any], kind: str | None = None) -> list[Schema]:
        return alternatives(schemas, self._root, kind)


def _is_required(key: str, objects: list[Schema]) -> bool:
    return any(key in each.get("properties", ()) and key in each.get("required", ()) for each in objects)


def _spells_non_finite(text: str) -> bool:
    """Whether lax conversion would turn `text` into NaN or infinity. NaN would slip past `amount > limit`."""
    try:
        number = Decimal(text)
    except ArithmeticError:
        return False
    return not number.is_finite() or math.isinf(number)
