"""Describes and converts the types that need pydantic. It is imported only when a tool uses such a type."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints

import msgspec
import pydantic
import typing_extensions
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from turnbuckle.exceptions import UserError
from turnbuckle.schema.compose import tidy
from turnbuckle.schema.walk import Schema
from turnbuckle.tools._hints import local_names
from turnbuckle.tools._plain_types import is_typed_dict, typed_dict_fields
from turnbuckle.tools._reading import path_of, problem, retry
from turnbuckle.tools._respelling import Place, respelled

_CONSTRAINTS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length", "description")
_UNREADABLE = ("_type", "_parsing", "enum", "literal_error", "none_required")
"""The suffixes of pydantic's error types that mean that a value could not be parsed as its type."""


class _Generator(GenerateJsonSchema):
    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


def describe(tp: Any) -> tuple[Schema, Callable[[Any, str], Any]]:
    """Return the schema of `tp`, and a function that converts a value given the value and its path."""
    names: dict[str, Any] = {}
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(_translate(tp, names, {}))
        if not adapter.pydantic_complete:
            adapter.rebuild(_types_namespace=names)
        schema = adapter.json_schema(schema_generator=_Generator)
    except NameError as error:
        raise UserError(f"{_first_sentence(error)}. Define or import it at the top of its module.") from error
    except (pydantic.PydanticUserError, TypeError) as error:
        raise UserError(
            f"{tp!r} has no JSON Schema ({_first_sentence(error)}). "
            "Use JSON types, enums, dataclasses, TypedDicts or pydantic models."
        ) from error
    schema = tidy(schema)
    return schema, partial(_convert, adapter, schema)


def _first_sentence(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0]


def _convert(adapter: pydantic.TypeAdapter[Any], schema: Schema, value: Any, path: str) -> Any:
    try:
        try:
            return _validate(adapter, value)
        except pydantic.ValidationError as error:
            usual = respelled(value, schema, set(_unreadable(error, value)))
            if usual is value or _is_strict(adapter.core_schema):
                raise
        return _validate(adapter, usual)
    except pydantic.ValidationError as error:
        found = error.errors(include_url=False, include_input=False)
        raise retry([problem(path + path_of(each["loc"]), each["msg"]) for each in found]) from None


def _unreadable(error: pydantic.ValidationError, value: Any) -> Iterator[Place]:
    """Yield the places in `value` that pydantic could not parse, except those seen by a user's validator."""
    for each in error.errors(include_url=False):
        if each["type"] == "decimal_type":  # Its schema allows a number, but neither library takes `true`.
            continue
        found, place = value, []
        for step in each["loc"]:  # Some steps only name a union's member.
            if step in (
                found if isinstance(found, dict) else range(len(found) if type(found) is list else 0)
            ):
                found = found[step]
                place.append(step)
        if (
            each["type"].endswith(_UNREADABLE)
            and isinstance(found, str | int | float)
            and found == each["input"]
        ):
            yield tuple(place)


def _is_strict(node: Any) -> bool:
    """Whether the author of a type asked for strictness in any part of its core schema."""
    if not isinstance(node, dict):
        return isinstance(node, list | tuple) and any(map(_is_strict, node))
    if node.get("type") == "str":  # a string needs no coercion, and pydantic always marks a Path's as strict
        return False
    # Some types carry a strict variant, which is used only on request.
    return node.get("strict") is True or any(_is_strict(node[key]) for key in node if key != "strict_schema")


def _validate(adapter: pydantic.TypeAdapter[Any], value: Any) -> Any:
    try:
        # Only in JSON mode does a strict model take a string for a date, or a list for a tuple.
        validate = partial(adapter.validate_json, msgspec.json.encode(value))
    except (TypeError, UnicodeError):  # the value already holds Python objects
        validate = partial(adapter.validate_python, value)
    return validate()


def split_field(hint: Any, default: Any) -> tuple[Any, str | None, Callable[[], Any] | None]:
    """Split a parameter that uses `Field` into its type, its alias and its default factory."""
    if default is msgspec.NODEFAULT:
        info = FieldInfo.from_annotation(hint)
    else:
        info = FieldInfo.from_annotated_attribute(hint, default)
    rest = pydantic.Field(
        description=info.description,
        examples=info.examples,
        discriminator=info.discriminator,
        json_schema_extra=info.json_schema_extra,
    )
    make_default = partial(info.get_default, call_default_factory=True, validated_data={})
    tp = Annotated[(info.annotation, *info.metadata, rest)]  # type: ignore[name-defined]
    return tp, info.alias, None if info.is_required() else make_default


def _translate(tp: Any, names: dict[str, Any], twins: dict[type, Any]) -> Any:
    """Return `tp` in a form that pydantic accepts, and add the locals that its hints use to `names`."""
    origin: Any = get_origin(tp)
    if isinstance(tp, type):
        names |= local_names(tp)
        if is_typed_dict(tp) and sys.version_info < (3, 12) and type(tp).__module__ == "typing":
            return twins.get(tp) or _twin(tp, names, twins)
    if isinstance(tp, msgspec.Meta):
        return pydantic.Field(
            **{key: getattr(tp, key) for key in _CONSTRAINTS if getattr(tp, key) is not None}
        )
    if origin is Iterable:  # pydantic would check the items only as the tool consumed them
        tp, origin = list[get_args(tp) or Any], list  # type: ignore[misc]
    if origin is None or origin is Literal:
        return tp
    args = tuple(_translate(arg, names, twins) for arg in get_args(tp))
    if origin is Annotated:
        args = tuple(pydantic.Field(description=arg) if isinstance(arg, str) else arg for arg in args)
    return tp if args == get_args(tp) else (Union if origin is UnionType else origin)[args]


def _twin(tp: Any, names: dict[str, Any], twins: dict[type, Any]) -> Any:
    """Rebuild a TypedDict with typing_extensions, the only kind that pydantic accepts before Python 3.12."""
    make: Any = typing_extensions.TypedDict
    twin = twins[tp] = make(tp.__name__, {})
    twin.__doc__ = tp.__doc__
    hints = get_type_hints(tp, localns=names | {tp.__name__: tp}, include_extras=True)
    fields = list(typed_dict_fields(tp, hints))
    twin.__required_keys__ = frozenset(name for name, _, required in fields if required)
    twin.__annotations__ = {
        name: (Required if required else NotRequired)[_translate(hint, names, twins)]
        for name, hint, required in fields
    }
    if hasattr(tp, "__pydantic_config__"):
        twin.__pydantic_config__ = tp.__pydantic_config__
    return twin
