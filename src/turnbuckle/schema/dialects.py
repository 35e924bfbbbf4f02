"""JSON Schema, in the subset that each provider takes.

Arguments are validated against the original, so a conversion may loosen a schema. It never rules out a valid
value: an unsupported constraint moves into the description, and an unsupported structure raises
`Unconvertible`.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import Any

import msgspec

from turnbuckle._text import to_json, to_plain
from turnbuckle.schema.compose import definition_name
from turnbuckle.schema.resolve import DEFS, Unresolvable, is_recursive, merge, parts, reachable, resolve
from turnbuckle.schema.walk import Schema, walk

_STRUCTURE = {"type", "description", "enum", "anyOf", "$ref", "items", "properties", "required"}
_STRUCTURE |= {"additionalProperties"}
_BOUNDS = {"minimum", "maximum", "minItems", "maxItems"}
_OPENAI = _STRUCTURE | _BOUNDS | {"pattern", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"}
_GEMINI = _STRUCTURE | _BOUNDS | {"prefixItems"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_NOISE = {"title", "discriminator", "definitions"}


class Unconvertible(Exception):
    """Says what in a schema the provider cannot take."""


def as_object(schema: Schema) -> Schema:
    """A tool's schema with an object spelled out at its root, which every provider demands."""
    root = dict(schema)
    if "$ref" in root:
        root = {**resolve(root.pop("$ref"), schema), **root}
    return {"type": "object", "properties": {}, **root}


def for_openai_strict(schema: Schema) -> Schema:
    """Convert a schema for OpenAI's strict mode.

    Every object is closed, and optional properties become nullable and required.
    """

    def rewrite(node: Schema) -> Schema:
        node = _closed(keep_only(node, _OPENAI))
        for name, inner in node.get("properties", {}).items():
            if name not in node.get("required", ()) and not _takes_null(inner):
                described = {key: inner.pop(key) for key in ("description",) if key in inner}
                node["properties"][name] = {"anyOf": [inner, {"type": "null"}], **described}
        return {**node, "required": list(node["properties"])} if "properties" in node else node

    result = _converted(schema, rewrite)
    if result.get("type") != "object" or "anyOf" in result:
        raise Unconvertible("strict mode needs one object at the root")
    return result


def for_anthropic_strict(schema: Schema) -> Schema:
    result = _converted(schema, lambda node: _closed(keep_only(node, _STRUCTURE)))
    if any(is_recursive(DEFS + name, result) for name in result.get("$defs", ())):
        raise Unconvertible("strict mode has no recursive types. Use a tool without strict=True")
    return result


def for_gemini(schema: Schema) -> Schema:
    def rewrite(node: Schema) -> Schema:
        if node.get("additionalProperties") is False:
            del node["additionalProperties"]
        if any(
            isinstance(value, bool) or not isinstance(value, str | int | float)
            for value in node.get("enum", ())
        ):
            node = keep_only(node, _GEMINI - {"enum"})
        node = keep_only(node, _GEMINI)
        if isinstance(kinds := node.get("type"), list):
            rest = {key: node.pop(key) for key in list(node) if key != "description"}
            node["anyOf"] = [{"type": kind} if kind == "null" else {**rest, "type": kind} for kind in kinds]
        return node

    result = _converted(schema, rewrite)
    for name, definition in result.get("$defs", {}).items():
        for node in walk(definition):
            if "required" in node:  # Gemini allows a cycle only through a property that may be left out.
                inner = node.get("properties", {})
                node["required"] = [
                    key
                    for key in node["required"]
                    if DEFS + name not in reachable(inner.get(key, {}), result)
                ]
    return result


def drop_nulls(text: str, schema: Schema) -> str:
    """JSON `text` without the nulls that stand for optional properties which cannot be null."""

    def clean(value: Any, nodes: list[Any]) -> Any:
        options = list(parts(nodes, schema))
        if isinstance(value, list):
            return [clean(item, [option.get("items") for option in options]) for item in value]
        if not isinstance(value, dict):
            return value
        kept = {}
        for name, item in value.items():
            owners = [option for option in options if name in option.get("properties", ())]
            inner = [owner["properties"][name] for owner in owners]
            optional = any(name not in owner.get("required", ()) for owner in owners)
            nullable = any(map(_takes_null, parts(inner, schema)))
            if item is not None or nullable or not optional:
                kept[name] = clean(item, inner)
        return kept

    try:
        return to_json(clean(msgspec.json.decode(text), [schema])).decode() if "null" in text else text
    except (ValueError, RecursionError):  # Validation will tell the model what is wrong.
        return text


def _converted(schema: Schema, rewrite: Callable[[Schema], Schema]) -> Schema:
    """Apply `rewrite` from the leaves up, with unions as `anyOf` and every reference leading into `$defs`."""
    root = to_plain(schema)
    names: dict[str, str] = {}
    definitions: Schema = {}

    def visit(source: Any) -> Schema:
        node = dict(source) if isinstance(source, dict) else {}
        for member in node.pop("allOf", ()):
            node = merge(resolve(member["$ref"], root) if "$ref" in member else member, node)
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if "type" not in node and (kind := _implied_type(node)):
            node["type"] = kind
        if isinstance(node.get("items"), list):
            node["prefixItems"] = node.pop("items")
        if "properties" in node:
            node["properties"] = {name: visit(inner) for name, inner in node["properties"].items()}
        for key in ("anyOf", "prefixItems"):
            if key in node:
                node[key] = [visit(inner) for inner in node[key]]
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = visit(node[key])
        if ref := node.pop("$ref", None):
            link = {"$ref": DEFS + define(ref)}
            node = {**node, "anyOf": [link]} if node else link  # a reference may have no siblings
        return rewrite(node)

    def define(ref: str) -> str:
        if ref not in names:
            names[ref] = name = definition_name(ref, names.values())
            definitions[name] = visit(resolve(ref, root))
        return names[ref]

    try:
        result = visit(as_object(root) if "$ref" in root or root.get("type") == "object" else root)
    except Unresolvable as error:
        raise Unconvertible(error) from None
    except (RecursionError, TypeError, AttributeError):
        raise Unconvertible("it is not valid JSON Schema, or is nested too deeply") from None
    return {**result, "$defs": definitions} if definitions else result


def _implied_type(node: Schema) -> str | None:
    kinds = {type(value) for value in node.get("enum", ())}
    if len(kinds) == 1:
        return {str: "string", int: "integer", float: "number", bool: "boolean"}.get(kinds.pop())
    return "object" if "properties" in node else None


def keep_only(node: Schema, keywords: Set[str], formats: tuple[str, ...] = _FORMATS) -> Schema:
    """`node` with only these keywords and formats. Its other rules are written into its description."""
    kept = {k: v for k, v in node.items() if k in keywords or (k == "format" and v in formats)}
    notes = [
        f"{key}: {to_json(value).decode()}"
        for key, value in node.items()
        if key not in kept and key not in _NOISE and not key.startswith("$")
    ]
    if notes:
        kept["description"] = f"{kept.get('description', '')} ({', '.join(notes)})".lstrip()
    return kept


def _closed(node: Schema) -> Schema:
    kinds = node.get("type", ())
    is_open = node.get("additionalProperties", "properties" not in node) is not False
    if "object" in kinds and is_open:
        raise Unconvertible("strict mode has no dict with open keys. Use a tool without strict=True")
    if node.keys().isdisjoint(("type", "anyOf", "$ref", "enum")) or (
        "array" in kinds and not node.get("items")
    ):
        raise Unconvertible("strict mode needs one type for each value. Use a tool without strict=True")
    return {"properties": {}, **node, "additionalProperties": False} if "object" in kinds else node


def _takes_null(node: Schema) -> bool:
    if "enum" in node:
        return None in node["enum"]
    return "null" in node.get("type", ()) or any(map(_takes_null, node.get("anyOf", ())))
