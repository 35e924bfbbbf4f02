"""Walks, tidies and nests JSON Schemas. Every function returns a copy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from turnbuckle._text import to_json

Schema: TypeAlias = dict[str, Any]

DEFS = "#/$defs/"
_LARGEST_REPEAT = 2000  # bytes; inlining every shared definition could grow a schema exponentially

# Keywords whose values hold schemas. The rest hold data, in which "title" or "$ref" means nothing.
_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_IN_PLACE = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
    | {"anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
)


def map_children(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """`schema` with `change` applied to each schema directly inside it."""

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        return change(node) if isinstance(node, dict) else node

    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME:
            changed[keyword] = {name: visit(child) for name, child in value.items()}
        elif keyword in _IN_PLACE:
            changed[keyword] = visit(value)
    return changed


def references(schema: Schema) -> Iterator[str]:
    """Every `$ref` in `schema`."""
    waiting = [schema]

    def note(child: Schema) -> Schema:
        waiting.append(child)
        return child

    while waiting:
        node = waiting.pop()
        if "$ref" in node:
            yield node["$ref"]
        map_children(node, note)


def tidy(schema: Schema) -> Schema:
    """A generated schema without titles, and with `$defs` only for recursive or large, shared types."""
    defs = {DEFS + name: body for name, body in schema.get("$defs", {}).items()}
    uses = Counter(references(schema))
    kept = {ref for ref in defs if _is_recursive(ref, defs)}
    done: dict[str, Schema] = {}

    def definition(ref: str) -> Schema:
        if ref not in done:
            done[ref] = visit(defs[ref])
            if uses[ref] > 1 and len(to_json(done[ref])) > _LARGEST_REPEAT:
                kept.add(ref)
        return done[ref]

    def inline(node: Schema) -> Schema:
        return definition(node["$ref"]) | {key: value for key, value in node.items() if key != "$ref"}

    def visit(node: Schema) -> Schema:
        node = map_children({k: v for k, v in node.items() if k not in ("title", "$defs")}, visit)
        if "oneOf" in node and "discriminator" in node:
            # The tags already exclude each other, and far more providers take anyOf.
            tag = node.pop("discriminator")["propertyName"]
            node["anyOf"] = [_requiring(member, tag) for member in node.pop("oneOf")]
        if (ref := node.get("$ref")) in defs and ref not in kept:
            inlined = inline(node)
            return node if ref in kept else inlined
        return node

    root = visit(schema)
    if root.get("$ref") in defs:  # providers want to see `type` at the top
        root = inline(root)
    if kept:
        root["$defs"] = {ref.removeprefix(DEFS): definition(ref) for ref in defs if ref in kept}
    return root


def _is_recursive(ref: str, defs: dict[str, Schema]) -> bool:
    seen: set[str] = set()
    waiting = [ref]
    while waiting:
        found = set(references(defs.get(waiting.pop(), {}))) - seen
        seen |= found
        waiting += found
    return ref in seen


def _requiring(member: Schema, tag: str) -> Schema:
    """A tag with a default is optional in its own model, yet a union cannot choose without it."""
    if "anyOf" in member:
        return member | {"anyOf": [_requiring(inner, tag) for inner in member["anyOf"]]}
    required = member.get("required", [])
    return member if tag in required else member | {"required": [tag, *required]}


def embed(schema: Schema, pointer: str, defs: dict[str, Schema]) -> Schema:
    """`schema` as it must read at `pointer` in a larger one, whose `defs` receive its definitions."""
    own: dict[str, Schema] = schema.get("$defs", {})
    clash = any(defs.get(name, body) != body for name, body in own.items())
    suffix = f"_{len(defs)}" if clash else ""

    def visit(node: Schema) -> Schema:
        node = map_children(node, visit)
        ref = node.get("$ref", "")
        if ref.startswith(DEFS):
            name, slash, rest = ref.removeprefix(DEFS).partition("/")
            node["$ref"] = f"{DEFS}{name}{suffix}{slash}{rest}"
        elif ref == "#" or ref.startswith("#/"):
            node["$ref"] = pointer + ref[1:]
        return node

    moved = visit({key: value for key, value in schema.items() if key not in ("$schema", "$id")})
    defs.update({name + suffix: body for name, body in moved.pop("$defs", {}).items()})
    return moved
