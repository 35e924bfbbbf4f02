"""The base of Turnbuckle's frozen data."""

from __future__ import annotations

import dataclasses
from typing import Any

import msgspec


class _DataclassFields:
    """Describes a struct to the `dataclasses` module, on first use."""

    def __init__(self) -> None:
        self._known: dict[type, dict[str, dataclasses.Field[Any]]] = {}

    def __get__(self, instance: object, owner: type[msgspec.Struct]) -> dict[str, dataclasses.Field[Any]]:
        if owner not in self._known:
            twin = dataclasses.make_dataclass(owner.__name__, owner.__struct_fields__)
            self._known[owner] = {field.name: field for field in dataclasses.fields(twin)}
        return self._known[owner]


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A frozen struct that `dataclasses.replace` accepts.

    Structs are much cheaper than dataclasses to define, build and decode, but people edit frozen data with
    `dataclasses.replace`, so records support it.
    """

    __dataclass_fields__ = _DataclassFields()


class Editable(msgspec.Struct):
    """Like `Record`, for the few things whose fields a hook may assign."""

    __dataclass_fields__ = _DataclassFields()
