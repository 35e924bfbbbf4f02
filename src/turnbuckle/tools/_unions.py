"""Keeps the classes in a union of outputs from being mistaken for each other.

A class ignores keys that it does not have. Left alone, `Seat | Failed` would read a seat with an invalid row
as `Failed()`, and `Refund | Charge` with the same fields could never give a `Charge`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from types import UnionType
from typing import Any, Union, get_args, get_origin

from turnbuckle.tools._schema import TypeSchema, type_schema

_NOTES = ("title", "description", "examples", "default")


def members_of(tp: Any) -> Sequence[Any]:
    return get_args(tp) if get_origin(tp) in (Union, UnionType) else (tp,)


def has_twins(members: Sequence[Any]) -> bool:
    """Whether two of these classes have the same fields, so that no value can say which is meant."""
    shapes = [
        {
            name: {key: value for key, value in field.items() if key not in _NOTES}
            for name, field in fields.items()
        }
        for _, fields in _classes(members)
    ]
    return any(first == second for first, second in combinations(shapes, 2))


def union_schema(tp: Any) -> TypeSchema:
    """Like `type_schema`, but a class is passed over if another knows the same sent keys and more."""
    whole = type_schema(tp)
    members = members_of(tp)
    if len(members) < 2 or len(classes := _classes(members)) < 2:
        return whole

    def convert(value: Any, path: str) -> Any:
        sent = {key for key, item in value.items() if item is not None} if isinstance(value, dict) else set()
        known = [(member, sent & fields.keys()) for member, fields in classes]
        outdone = [member for member, keys in known if any(keys < others for _, others in known)]
        left = tuple(member for member in members if member not in outdone)
        return type_schema(Union[left]).convert(value, path)  # noqa: UP007

    return TypeSchema(whole.json_schema, convert)


def _classes(members: Sequence[Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Each member that has named fields, with their schemas."""
    schemas = ((member, type_schema(member).json_schema) for member in members)
    return [(member, schema["properties"]) for member, schema in schemas if "properties" in schema]
