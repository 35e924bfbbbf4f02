"""Follows references within one schema. Nothing is ever fetched."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from turnbuckle.schema.walk import COMBINATORS, Schema, as_dict, references, walk

DEFS = "#/$defs/"


class Unresolvable(Exception):
    """Raised for a reference that does not lead to a part of the same schema."""

    def __init__(self, ref: str) -> None:
        super().__init__(f"its reference {ref!r} does not lead to a part of the same schema")


def resolve(ref: str, root: Schema) -> Schema:
    """The part of `root` that `ref` names, by JSON Pointer or by `$anchor`. Raises `Unresolvable`."""
    address, _, fragment = ref.partition("#")
    anchor, *steps = unquote(fragment).split("/")
    node: Any = root if address in ("", root.get("$id")) else None
    if anchor and node:
        node = next((each for each in walk(root) if each.get("$anchor") == anchor), None)
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, ValueError, TypeError):
        node = None
    if not isinstance(node, dict | bool):
        raise Unresolvable(ref)
    return as_dict(node)


def resolve_or_any(ref: str, root: Schema) -> Schema:
    """Like `resolve`, but a reference that leads nowhere allows any value."""
    with suppress(Unresolvable):
        return resolve(ref, root)
    return {}


def reachable(start: Schema, root: Schema) -> set[str]:
    """Every reference that is met by following those in `start`, and those in their targets."""
    found: set[str] = set()
    waiting = [start]
    while waiting:
        new = set(references(waiting.pop())) - found
        found |= new
        waiting += [resolve_or_any(ref, root) for ref in new]
    return found


def is_recursive(ref: str, root: Schema) -> bool:
    return ref in reachable(resolve(ref, root), root)


def merge(base: Schema, other: Schema) -> Schema:
    """One schema with the properties and requirements of both. For any other keyword, `other` wins."""
    merged = base | other
    if "properties" in merged:
        merged["properties"] = base.get("properties", {}) | other.get("properties", {})
    if "properties" in merged or "required" in merged:
        merged["required"] = list(dict.fromkeys([*base.get("required", ()), *other.get("required", ())]))
    if "allOf" in merged:
        merged["allOf"] = [*base.get("allOf", ()), *other.get("allOf", ())]
    return merged


def parts(schemas: Iterable[Any], root: Schema) -> Iterator[Schema]:
    """`schemas`, and all that they refer to or combine: every schema that describes the same value."""
    followed: set[str] = set()
    waiting = list(schemas)
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            if (ref := node.get("$ref")) and ref not in followed:
                followed.add(ref)
                waiting.append(resolve_or_any(ref, root))
            waiting += [member for keyword in COMBINATORS for member in node.get(keyword, ())]


def alternatives(schemas: Iterable[Any], root: Schema, kind: str | None = None) -> list[Schema]:
    """The choices behind the references and unions in `schemas` that allow the JSON type `kind`."""
    found: list[Schema] = []
    followed: set[str] = set()
    waiting = list(schemas)
    while waiting:
        node = waiting.pop()
        if node is False:
            continue
        if not isinstance(node, dict):
            node = {}
        types = node.get("type")
        if kind and types and kind != types and not (isinstance(types, list) and kind in types):
            continue
        if ref := node.get("$ref"):
            if ref not in followed:
                followed.add(ref)
                waiting.append(resolve_or_any(ref, root))
        elif not types and (members := node.get("anyOf") or node.get("oneOf")):
            waiting += members
        else:
            found.append(node)
    return found
