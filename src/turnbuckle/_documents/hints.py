"""Classifies type hints, both for reading a file's values and for writing the file's JSON Schema."""

from __future__ import annotations

import inspect
import os
import sys
from collections import abc
from dataclasses import dataclass, is_dataclass
from datetime import date, timedelta
from enum import Enum
from pathlib import PurePath
from types import NoneType, SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    Required,
    TypeAlias,
    TypeVar,
    Union,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
from typing_extensions import is_typeddict

Kind: TypeAlias = Literal[
    "any", "none", "bool", "int", "float", "text", "path", "choice", "moment", "duration",
    "list", "mapping", "record", "capability", "agent", "reference",
]  # fmt: skip

_BY_CLASS: tuple[tuple[Any, Kind], ...] = (
    (NoneType, "none"),
    (Enum, "choice"),
    (bool, "bool"),
    (int, "int"),
    (float, "float"),
    (str, "text"),
    (PurePath | os.PathLike, "path"),
    (date, "moment"),
    (timedelta, "duration"),
    (abc.Mapping, "mapping"),
    (msgspec.Struct, "record"),
)
_LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.Set, abc.Collection, abc.Iterable)


@dataclass(frozen=True)
class Parameters:
    """What a constructor, a function or a TypedDict takes."""

    hints: dict[str, Any]
    required: frozenset[str]
    others: Any = None
    """The hint of the `**keywords` parameter, if there is one."""


def options(hint: Any) -> list[Any]:
    """The members of a union, or the hint alone, without wrappers that say nothing about the value."""
    if get_origin(hint) in (Union, UnionType):
        return [option for member in get_args(hint) for option in options(member)]
    if get_origin(hint) in (Annotated, Required):
        return options(get_args(hint)[0])
    return options(hint.__value__) if hasattr(hint, "__value__") else [hint]


def kind(hint: Any, classes: abc.Iterable[tuple[Any, Kind]] = ()) -> Kind:
    """Classify a hint. `classes` adds the kinds of classes that are particular to one sort of file."""
    origin = get_origin(hint) or hint
    if origin is Literal:
        return "choice"
    if hint in (Any, object) or isinstance(hint, TypeVar) or not isinstance(origin, type):
        return "any"
    if is_typeddict(origin):
        return "record"
    if origin in _LISTS:
        return "list"
    by_class = (found for cls, found in (*classes, *_BY_CLASS) if issubclass(origin, cls))
    return next(
        by_class, "record" if is_dataclass(origin) or hasattr(origin, "model_fields") else "reference"
    )


def choices(hint: Any) -> dict[Any, Any]:
    """Each value that a file may hold, with what it stands for."""
    if get_origin(hint) is Literal:
        return {value: value for value in get_args(hint)}
    return {member.value: member for member in hint}


def member(hint: Any) -> Any:
    """The hint of a list's items or a mapping's values."""
    given = [argument for argument in get_args(hint) if argument is not ...]
    if get_origin(hint) is tuple and len(set(given)) > 1:
        return Any
    return given[-1] if given else Any


def parameters(maker: Any) -> Parameters:
    maker = get_origin(maker) or maker
    if is_typeddict(maker):
        hints = get_type_hints(maker, include_extras=True)
        marked = {name for name, hint in hints.items() if get_origin(hint) is Required}
        return Parameters(hints, maker.__required_keys__ | marked)
    hints, required, others = {}, set(), None
    for name, parameter in inspect.signature(maker).parameters.items():
        hint = _evaluate(parameter.annotation, maker)
        if parameter.kind is parameter.VAR_KEYWORD:
            if get_origin(hint) is Unpack:
                hints |= parameters(get_args(hint)[0]).hints
            else:
                others = hint
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            hints[name] = hint
            if parameter.default is parameter.empty:
                required.add(name)
    return Parameters(hints, frozenset(required), others)


def _evaluate(annotation: Any, maker: Any) -> Any:
    """A hint that names something imported only for type checkers counts as `Any`."""
    if annotation is inspect.Parameter.empty:
        return Any
    scope: dict[str, Any] = {}
    for owner in reversed(maker.__mro__) if isinstance(maker, type) else [maker]:
        scope |= getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        return get_type_hints(SimpleNamespace(__annotations__={"hint": annotation}), scope)["hint"]
    except (NameError, TypeError, AttributeError):
        return Any
