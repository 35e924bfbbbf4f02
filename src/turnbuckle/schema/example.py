"""Makes a small value that fits a JSON Schema. The same schema and seed give the same value."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from datetime import date, timedelta
from fractions import Fraction
from string import ascii_letters
from typing import Any
from uuid import UUID

from turnbuckle._text import to_plain
from turnbuckle.schema.patterns import searcher
from turnbuckle.schema.resolve import merge, resolve_or_any


def _day(seed: int) -> str:
    return str(date(2024, 1, 1) + timedelta(seed % 100_000))


_FORMATS: dict[str, Callable[[int], str]] = {
    "date": _day,
    "date-time": lambda seed: f"{_day(seed)}T00:00:00Z",
    "time": lambda seed: f"{seed % 24:02}:00:00Z",
    "duration": lambda seed: f"PT{abs(seed)}S",
    "decimal": str,
    "uuid": lambda seed: str(UUID(int=seed % 2**48, version=4)),
    "uuid4": lambda seed: str(UUID(int=seed % 2**48, version=4)),
    "email": lambda seed: f"user{seed}@example.com",
    "uri": lambda seed: f"https://example.com/{seed}",
    "ipv4": lambda seed: f"192.0.2.{seed % 256}",
    "ipv6": lambda seed: f"2001:db8::{seed % 65536:x}",
}
# One atom of a regular expression, and how often it must occur.
_ATOM = re.compile(r"(\[(?:\\.|[^\]])+\]|\\[pP]\{[^}]*\}|\\.|[^\\])(?:([*?])|\+|\{(\d*),?\d*\})?\??")
_GROUP = re.compile(r"(?<!\\)\((?:\?:)?([^()|]*)[^()]*\)([*?]?)")
_ALPHABET = ascii_letters + "".join(map(chr, range(32, 127)))


class _Endless(Exception):
    """Raised when a branch recurses into a definition that is still being filled in."""


def example(schema: dict[str, Any], seed: int = 0) -> Any:
    """Return a value that fits `schema` with only its required properties, or None if none is finite."""
    try:
        return to_plain(_make(schema, schema, seed, frozenset()))
    except _Endless:
        return None


def _make(schema: Any, root: dict[str, Any], seed: int, open_refs: frozenset[str]) -> Any:
    def make(inner: Any, offset: int = 0) -> Any:
        return _make(inner, root, seed + offset, open_refs)

    if not isinstance(schema, dict):
        schema = {}
    if "const" in schema:
        return schema["const"]
    if choices := schema.get("enum") or schema.get("examples"):
        return choices[seed % len(choices)]
    if ref := schema.get("$ref"):
        if ref in open_refs:
            raise _Endless
        return _make(_merge(schema, "$ref", resolve_or_any(ref, root)), root, seed, open_refs | {ref})
    if members := schema.get("allOf"):
        return make(_merge(schema | {"allOf": members[1:]}, "", _followed(members[0], root)))
    for keyword in ("anyOf", "oneOf", "type"):
        if isinstance(members := schema.get(keyword), list):
            for offset in range(len(members)):
                member = members[(seed + offset) % len(members)]
                try:
                    return make(_merge(schema, keyword, {"type": member} if keyword == "type" else member))
                except _Endless:
                    continue
            raise _Endless

    match schema.get("type", "object" if "properties" in schema else "string"):
        case "object":
            return _object(schema, make)
        case "array":
            return _array(schema, make)
        case "integer" | "number" as kind:
            return _number(schema, seed, whole=kind == "integer")
        case "boolean":
            return bool(seed % 2)
        case "null":
            return None
    return _string(schema, seed)


def _followed(schema: Any, root: dict[str, Any]) -> Any:
    has_ref = isinstance(schema, dict) and "$ref" in schema
    return _merge(schema, "$ref", resolve_or_any(schema["$ref"], root)) if has_ref else schema


def _merge(schema: dict[str, Any], spent: str, other: Any) -> dict[str, Any]:
    """`schema` without the keyword `spent`, and with what `other` demands."""
    rest = {key: value for key, value in schema.items() if key != spent}
    return merge(rest, other) if isinstance(other, dict) else rest


def _object(schema: dict[str, Any], make: Callable[..., Any]) -> dict[str, Any]:
    properties, others = schema.get("properties", {}), schema.get("additionalProperties")
    required = schema.get("required", ())
    value = {
        name: make(properties.get(name, others)) for name in (*properties, *required) if name in required
    }
    spare = (name for name in properties if name not in required)
    for count in range(schema.get("minProperties", 0) - len(value)):
        name = next(spare, None) or make(schema.get("propertyNames"), count)
        value[name] = make(properties.get(name, others))
    return value


def _array(schema: dict[str, Any], make: Callable[..., Any]) -> list[Any]:
    value = [make(item) for item in schema.get("prefixItems", ())]
    least = schema.get("minItems", 0)
    for count in range(len(value), min(max(least, 1), schema.get("maxItems", least + 1))):
        try:
            value.append(make(schema.get("items"), count if schema.get("uniqueItems") else 0))
        except _Endless:
            if least:
                raise
    return value


def _number(schema: dict[str, Any], seed: int, *, whole: bool) -> int | float:
    def bound(key: str) -> Fraction | None:
        return Fraction(str(schema[key])) if type(schema.get(key)) in (int, float) else None

    step = bound("multipleOf") or Fraction(1)
    step = Fraction(step.numerator) if whole else step
    sides = [bound(key) for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")]
    ge, gt, le, lt = (None if side is None else side / step for side in sides)
    lows = ([] if ge is None else [math.ceil(ge)]) + ([] if gt is None else [math.floor(gt) + 1])
    highs = ([] if le is None else [math.floor(le)]) + ([] if lt is None else [math.ceil(lt) - 1])
    if lows and highs and max(lows) > min(highs):  # no whole step lies between the bounds
        given = [side for side in sides if side is not None]
        return float((min(given) + max(given)) / 2)
    if lows:
        count = max(lows) + (seed % (min(highs) - max(lows) + 1) if highs else abs(seed))
    else:
        count = min([seed, *(high - abs(seed) for high in highs)])
    return int(count * step) if whole else float(count * step)


def _string(schema: dict[str, Any], seed: int) -> str:
    if make := _FORMATS.get(schema.get("format", "")):
        return make(seed)
    if schema.get("contentEncoding") == "base64":
        return "YQ=="
    text = _matching(schema["pattern"], seed) if "pattern" in schema else ascii_letters[seed % 52]
    return text.ljust(schema.get("minLength", 0), text[-1:] or "a")[: schema.get("maxLength")]


def _matching(pattern: str, seed: int) -> str:
    """Text that fits a simple pattern: classes, counts, groups and alternatives, with no lookaround."""
    changed = 1
    while changed:
        pattern, changed = _GROUP.subn(lambda group: "" if group[2] else group[1], pattern)
    text = ""
    for atom, optional, count in _ATOM.findall(pattern.split("|")[0].removeprefix("^").removesuffix("$")):
        try:
            fits = list(filter(searcher(atom), _ALPHABET)) or [atom]
        except ValueError:
            continue
        text += "" if optional else fits[seed % len(fits)] * int(count or 1)
    return text
