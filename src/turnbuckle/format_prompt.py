"""Writing data into a prompt as XML, which models often follow better than JSON."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Literal
from uuid import UUID
from xml.etree import ElementTree as xml

from turnbuckle.exceptions import UserError

__all__ = ["format_as_xml"]

_NAME = re.compile(r"[^\W\d][\w.-]*")


def format_as_xml(
    obj: Any,
    root_tag: str | None = None,
    item_tag: str = "item",
    none_str: str = "null",
    indent: str | None = "  ",
    include_field_info: Literal["once"] | bool = False,
) -> str:
    """`obj` as XML, with its text and keys escaped.

    Args:
        obj: Scalars, mappings, iterables, dataclasses and pydantic models, nested in any way.
        root_tag: A tag around the whole.
        item_tag: The tag of an item in a list, unless the item's class names it. A key that cannot be a tag
            is written as `<item key="...">`.
        none_str: The text for None.
        indent: One level of indentation, or None to write one line.
        include_field_info: Give fields' titles and descriptions as attributes, always or only "once".
    """
    described: set[tuple[type, str]] = set()

    def element(tag: str, value: Any, attributes: dict[str, str]) -> xml.Element:
        made = xml.Element(tag, attributes)
        if (text := none_str if value is None else _text_of(value)) is not None:
            made.text = text
        else:
            made.extend(list(children(value)))
        return made

    def keyed(key: object, value: Any, attributes: dict[str, str]) -> xml.Element:
        if isinstance(key, str) and _NAME.fullmatch(key):
            return element(key, value, attributes)
        return element(item_tag, value, {"key": str(key), **attributes})

    def children(value: Any) -> Iterator[xml.Element]:
        if isinstance(value, Mapping):
            yield from (keyed(key, item, {}) for key, item in value.items())
        elif (fields := _fields_of(value)) is not None:
            # A model's own dump is written, because its serialisers may hide a secret.
            items = (
                value.model_dump() if hasattr(value, "model_dump") else {n: getattr(value, n) for n in fields}
            )
            for name, item in items.items():
                shown = include_field_info and (type(value), name) not in described
                if include_field_info == "once":
                    described.add((type(value), name))
                yield keyed(name, item, fields.get(name, {}) if shown else {})
        elif isinstance(value, Iterable):
            for item in value:
                name = type(item).__name__.partition("[")[0]
                yield element(item_tag if _fields_of(item) is None else name, item, {})
        else:
            raise UserError(f"format_as_xml cannot write a value of type {type(value).__name__}.")

    root = element(root_tag or item_tag, obj, {})
    written = [root] if root_tag or root.text is not None else list(root)
    if indent is not None:
        for each in written:
            xml.indent(each, indent)
    return ("" if indent is None else "\n").join(xml.tostring(each, "unicode") for each in written)


def _text_of(value: Any) -> str | None:
    if isinstance(value, Enum | int | float | Decimal | UUID | timedelta | str):
        return str(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    return value.isoformat() if isinstance(value, date | time) else None


def _fields_of(value: Any) -> dict[str, dict[str, str]] | None:
    """The title and description of each field, or None if `value` is not a dataclass or a model."""
    found: dict[str, Mapping[str, Any]]
    if hasattr(type(value), "model_fields"):
        found = {
            name: {"title": field.title, "description": field.description}
            for name, field in type(value).model_fields.items()
        }
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        found = {field.name: field.metadata for field in dataclasses.fields(value)}
    else:
        return None
    return {
        name: {key: str(about[key]) for key in ("title", "description") if about.get(key)}
        for name, about in found.items()
    }
