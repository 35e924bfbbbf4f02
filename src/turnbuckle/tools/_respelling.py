"""Coerces a scalar that is not written as its schema says, such as "1e3" for an integer.

msgspec and pydantic each accept spellings that the other rejects, and a parameter's type decides which
library converts it. So when a value is rejected, each scalar in it that either library can parse is rewritten
in its usual form, and the value is converted again. A value that is valid as sent never gets here. That way
plain types do not import pydantic, and the digests of stored calls do not change.
"""

from __future__ import annotations

import math
from collections.abc import Container
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cache
from types import NoneType
from typing import Any, TypeAlias
from uuid import UUID

import msgspec

from turnbuckle._text import to_json, to_plain
from turnbuckle.schema.resolve import alternatives
from turnbuckle.schema.walk import Schema

Place: TypeAlias = tuple[str | int, ...]

_TYPES = {"integer": int, "number": float, "boolean": bool, "null": NoneType}
_FORMATS = {"date-time": datetime, "date": date, "time": time, "duration": timedelta, "uuid": UUID}


def respelled(value: Any, root: Schema, refused: Container[Place] | None = None) -> Any:
    """A copy of `value` with its scalars in their usual spelling, or `value` itself if none has changed.

    `refused` holds the places of the scalars to change. By default, they are those that are not of a JSON
    type that their schema names.
    """
    changed = False

    def visit(item: Any, schemas: list[Any], place: Place) -> Any:
        nonlocal changed
        if isinstance(item, dict):
            objects = alternatives(schemas, root, "object")
            return {key: visit(item[key], _of_property(objects, key), (*place, key)) for key in item}
        if isinstance(item, list):
            arrays = alternatives(schemas, root, "array")
            return [visit(each, _of_item(arrays, index), (*place, index)) for index, each in enumerate(item)]
        if not isinstance(item, str | int | float):
            return item
        options = alternatives(schemas, root)
        if any(_takes(option, item) for option in options) if refused is None else place not in refused:
            return item
        # `alternatives` lists a union's members from the last to the first.
        usual = _usual(item, [kind for option in reversed(options) for kind in _kinds(option)])
        changed |= (type(usual), usual) != (type(item), item)
        return usual

    copy = visit(value, [root], ())
    return copy if changed else value


def _of_property(objects: list[Schema], key: str) -> list[Any]:
    named = [each["properties"][key] for each in objects if key in each.get("properties", ())]
    return named or [each.get("additionalProperties", True) for each in objects]


def _of_item(arrays: list[Schema], index: int) -> list[Any]:
    return [
        each["prefixItems"][index] if index < len(each.get("prefixItems", ())) else each.get("items", True)
        for each in arrays
    ]


def _members(option: Schema) -> list[Any]:
    return [option["const"]] if "const" in option else list(option.get("enum", ()))


def _kinds(option: Schema) -> list[type]:
    """The types, other than text, that a scalar may be read as."""
    if members := _members(option):
        return [kind for kind in _TYPES.values() if kind in map(type, members)]
    kind = _FORMATS.get(option.get("format", "")) or _TYPES.get(str(option.get("type")))
    return [kind] if kind else []


def _takes(option: Schema, scalar: Any) -> bool:
    if members := _members(option):
        return any(type(member) is type(scalar) and member == scalar for member in members)
    if isinstance(scalar, str) and option.get("type") == "string":
        return option.get("format") not in _FORMATS
    kinds = _kinds(option)
    return "type" not in option or type(scalar) in kinds or (type(scalar) is int and float in kinds)


def _usual(scalar: Any, kinds: list[type]) -> Any:
    for read in (_by_msgspec, _by_pydantic):
        for kind in kinds:
            with suppress(msgspec.ValidationError, ValueError, OverflowError):
                found = read(scalar, kind)
                if not isinstance(found, float) or math.isfinite(found):
                    return to_plain(found)
    return scalar


def _by_msgspec(scalar: Any, kind: type) -> Any:
    return msgspec.convert(scalar, kind, strict=False)


def _by_pydantic(scalar: Any, kind: type) -> Any:
    return _adapter(kind).validate_json(to_json(scalar))


@cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
