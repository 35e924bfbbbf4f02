"""Describes and converts the types that need no pydantic.

msgspec converts. The schema is written here, because msgspec's own sorts enums, leaves out their types and
the format of a datetime, and ignores constraints that it does not know.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections import abc
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NewType, NotRequired, Required, Union, get_args, get_origin
from typing import get_type_hints as hints_of
from uuid import UUID

import msgspec
from msgspec import NODEFAULT

from turnbuckle._text import to_plain
from turnbuckle.exceptions import ModelRetry
from turnbuckle.schema.compose import tidy
from turnbuckle.schema.resolve import DEFS
from turnbuckle.schema.walk import Schema
from turnbuckle.tools._reading import problem
from turnbuckle.tools._respelling import respelled

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_FORMATS = {
    datetime: "date-time",
    date: "date",
    time: "time",
    timedelta: "duration",
    UUID: "uuid",
    Decimal: "decimal",
    Path: "path",
    PurePath: "path",
}
_SETS = (set, frozenset, abc.Set, abc.MutableSet)
_ARRAYS = (list, tuple, abc.Sequence, abc.MutableSequence, abc.Collection, *_SETS)
_MAPS = (dict, abc.Mapping, abc.MutableMapping)
_KEYWORDS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
    "description": "description",
    "examples": "examples",
}


class NotPlain(Exception):
    """Raised for a type that msgspec cannot handle, so that pydantic is used instead."""


def describe(tp: Any) -> Schema:
    """The schema of `tp`. Raises `NotPlain` unless msgspec would enforce all that the type says."""
    writer = _Writer()
    try:
        schema = writer.write(tp)
        msgspec.json.Decoder(tp)
    except (NameError, TypeError) as error:
        # A string hint names a local, or msgspec does not support this union.
        raise NotPlain from error
    return tidy(schema | {"$defs": writer.defs})


def convert(tp: Any, schema: Schema, value: Any, path: str) -> Any:
    try:
        return _convert(tp, schema, value, path)
    except ModelRetry:
        if (usual := respelled(value, schema)) is value:
            raise
    return _convert(tp, schema, usual, path)


def _convert(tp: Any, schema: Schema, value: Any, path: str) -> Any:
    try:
        converted = msgspec.convert(value, tp, strict=False, str_keys=True, dec_hook=_to_path)
    except msgspec.ValidationError as error:
        message, _, inner = str(error).partition(" - at `$")
        inner = inner.removesuffix("`")
        if message.startswith("Invalid enum value") and (choices := _choices(schema, inner)):
            message += f". Choose from: {', '.join(map(repr, choices))}"
        raise ModelRetry(problem(path + inner, message)) from None
    if isinstance(value, (dict, list)):
        _spell_out_defaults(converted)
    return converted


def _spell_out_defaults(value: Any) -> None:
    """Set a dataclass's defaults on the instance. Otherwise msgspec omits them from what an approver sees."""
    members: Any = ()
    if isinstance(value, dict):
        members = value.values()
    elif isinstance(value, list | tuple | set | frozenset):
        members = value
    elif isinstance(value, msgspec.Struct):
        members = msgspec.structs.astuple(value)
    elif dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
        getattr(value, "__dict__", {}).update(fields)
        members = fields.values()
    for member in members:
        if not isinstance(member, str | int | float):
            _spell_out_defaults(member)


def _to_path(tp: Any, value: Any) -> Any:
    if not isinstance(value, str | PurePath):
        raise TypeError(f"Expected a path as `str`, got `{type(value).__name__}`")
    return tp(value)


def _choices(schema: Any, path: str) -> list[Any]:
    """The members of the enum that stands at `path`, if the schema leads straight there."""
    if not isinstance(schema, dict):
        return []
    if "anyOf" in schema:
        return [choice for member in schema["anyOf"] for choice in _choices(member, path)]
    if path.startswith("["):
        return _choices(schema.get("items") or schema.get("additionalProperties"), path.partition("]")[2])
    name = path[1:].split(".")[0].split("[")[0]
    if path:
        return _choices(schema.get("properties", {}).get(name), path[1 + len(name) :])
    return list(schema.get("enum", ()))


def with_default(schema: Schema, default: Any) -> Schema:
    """Return `schema` with the default added, if JSON can represent the default exactly."""
    try:
        msgspec.json.encode(default, enc_hook=_from_path)
    except (TypeError, ValueError):
        return schema
    shown = to_plain(default)
    return schema if shown is None and default is not None else schema | {"default": shown}


def _from_path(value: Any) -> str:
    if not isinstance(value, PurePath):
        raise TypeError
    return str(value)


def is_typed_dict(tp: Any) -> bool:
    return isinstance(tp, type) and issubclass(tp, dict) and hasattr(tp, "__required_keys__")


def typed_dict_fields(tp: Any, hints: dict[str, Any]) -> abc.Iterator[tuple[str, Any, bool]]:
    """Yield each field's name, type and whether it is required. `__required_keys__` misreads string hints."""
    for name, hint in hints.items():
        if (origin := get_origin(hint)) in (Required, NotRequired):
            yield name, get_args(hint)[0], origin is Required
        else:
            yield name, hint, name in tp.__required_keys__


class _Writer:
    """Builds the JSON Schema of a plain type, and collects its named types in `defs`."""

    def __init__(self) -> None:
        self.defs: dict[str, Schema] = {}
        self._names: dict[type, str] = {}

    def write(self, tp: Any) -> Schema:
        origin, args = get_origin(tp) or tp, get_args(tp)
        if tp is Any:
            return {}
        if isinstance(tp, NewType):
            return self.write(tp.__supertype__)
        if origin is Annotated:
            return _annotate(self.write(args[0]), args[1:])
        if origin is Literal:
            return _enum(args)
        if origin in (Union, UnionType):
            return {"anyOf": [self.write(member) for member in args]}
        if origin is tuple and args and args[-1] is not ...:
            items = [self.write(item) for item in args]
            return {"type": "array", "prefixItems": items, "minItems": len(args), "maxItems": len(args)}
        if origin in _ARRAYS:
            unique = {"uniqueItems": True} if origin in _SETS else {}
            return {"type": "array", "items": self.write(args[0] if args else Any), **unique}
        if origin in _MAPS:
            keys, values = (self.write(each) for each in args or (str, Any))
            schema: Schema = {"type": "object", "additionalProperties": values or True}
            if keys.get("type") == "integer":
                keys = {"enum": list(map(str, keys["enum"]))} if "enum" in keys else {"pattern": r"^-?\d+$"}
            return schema if keys in ({}, {"type": "string"}) else schema | {"propertyNames": keys}
        return self._write_class(NoneType if tp is None else tp)

    def _write_class(self, cls: Any) -> Schema:
        if not isinstance(cls, type) or _has_pydantic_parts(cls):
            raise NotPlain
        if cls in _JSON_TYPES:
            return {"type": _JSON_TYPES[cls]}
        if cls in _FORMATS:
            return {"type": "string", "format": _FORMATS[cls]}
        if cls is bytes:
            return {"type": "string", "contentEncoding": "base64"}
        if issubclass(cls, Enum) and not issubclass(cls, Flag):
            return _enum([member.value for member in cls]) | _description(cls)
        if cls not in self._names:
            name = cls.__name__ if cls.__name__ not in self.defs else f"{cls.__name__}_{len(self.defs)}"
            self._names[cls] = name
            self.defs[name] = {}
            self.defs[name] = self._write_object(cls) | _description(cls)
        return {"$ref": DEFS + self._names[cls]}

    def _write_object(self, cls: type) -> Schema:
        properties, required = {}, []
        for name, hint, is_required, default in _fields(cls):
            schema = self.write(hint)
            properties[name] = schema if default is NODEFAULT else with_default(schema, default)
            if is_required:
                required.append(name)
        return {"type": "object", "properties": properties, **({"required": required} if required else {})}


def _fields(cls: Any) -> abc.Iterator[tuple[str, Any, bool, Any]]:
    """Yield each field's name, its type, whether it is required, and its default."""
    if issubclass(cls, msgspec.Struct) and not cls.__struct_config__.array_like:
        config = cls.__struct_config__
        if config.tag_field:
            yield config.tag_field, Literal[config.tag], True, NODEFAULT
        for each in msgspec.structs.fields(cls):
            yield each.encode_name, each.type, each.required, each.default
    elif is_typed_dict(cls):
        for name, hint, required in typed_dict_fields(cls, hints_of(cls, include_extras=True)):
            yield name, hint, required, NODEFAULT
    elif dataclasses.is_dataclass(cls):
        hints = hints_of(cls, include_extras=True)
        for field in dataclasses.fields(cls):
            if not field.init or field.metadata or is_pydantic_field(field.default):
                raise NotPlain
            default = NODEFAULT if field.default is dataclasses.MISSING else field.default
            required = default is NODEFAULT and field.default_factory is dataclasses.MISSING
            yield field.name, hints[field.name], required, default
    else:
        raise NotPlain


def is_pydantic_field(value: Any) -> bool:
    return any(cls.__module__ == "pydantic.fields" for cls in type(value).__mro__)


def _has_pydantic_parts(cls: type) -> bool:
    marks = ("__get_pydantic_core_schema__", "__pydantic_config__", "__pydantic_fields__")
    return any(hasattr(cls, mark) for mark in marks) or any(
        type(value).__module__.startswith("pydantic") for base in cls.__mro__ for value in vars(base).values()
    )


def _enum(values: abc.Sequence[Any]) -> Schema:
    kinds = {type(value) for value in values}
    if not kinds <= {str, int, NoneType}:
        raise NotPlain
    return ({"type": _JSON_TYPES[kinds.pop()]} if len(kinds) == 1 else {}) | {"enum": list(values)}


def _description(cls: type) -> Schema:
    doc = cls.__doc__
    generated = not doc or doc.startswith(f"{cls.__name__}(")
    return {} if generated else {"description": inspect.cleandoc(doc or "")}


def _annotate(schema: Schema, notes: abc.Iterable[Any]) -> Schema:
    for note in notes:
        if isinstance(note, str):
            schema["description"] = note
            continue
        if not isinstance(note, msgspec.Meta):
            raise NotPlain
        unit = {"array": "Items", "object": "Properties"}.get(schema.get("type", ""), "Length")
        keywords = _KEYWORDS | {"min_length": f"min{unit}", "max_length": f"max{unit}"}
        schema |= {
            key: getattr(note, name) for name, key in keywords.items() if getattr(note, name) is not None
        }
        schema |= note.extra_json_schema or {}
    return schema
