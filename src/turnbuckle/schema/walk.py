"""Finds the schemas inside a schema."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]

COMBINATORS = ("anyOf", "oneOf", "allOf")

# Only these keywords hold schemas. The others hold data, in which "title" or "$ref" means nothing.
_BY_NAME = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)
_IN_PLACE = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
    | {*COMBINATORS, "not", "if", "then", "else"}
)
_HOLDERS = _BY_NAME | _IN_PLACE


def map_children(schema: Schema, change: Callable[[Schema], Schema], under: Set[str] = _HOLDERS) -> Schema:
    """A copy of `schema` with `change` applied to each schema directly inside it, except booleans."""

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        return change(node) if isinstance(node, dict) else node

    changed = dict(schema)
    for keyword in filter(under.__contains__, schema):
        if keyword in _BY_NAME:
            changed[keyword] = {name: visit(child) for name, child in schema[keyword].items()}
        else:
            changed[keyword] = visit(schema[keyword])
    return changed


def rewrite(schema: Schema, change: Callable[[Schema], Schema], under: Set[str] = _HOLDERS) -> Schema:
    """Apply `change` from the leaves up, following the keywords in `under`. It is given a copy."""
    return change(map_children(schema, lambda child: rewrite(child, change, under), under))


def walk(schema: Schema) -> Iterator[Schema]:
    """`schema` and every schema inside it. References are not followed."""
    waiting = [schema]

    def note(child: Schema) -> Schema:
        waiting.append(child)
        return child

    while waiting:
        node = waiting.pop()
        yield node
        map_children(node, note)


def references(schema: Schema) -> Iterator[str]:
    return (node["$ref"] for node in walk(schema) if "$ref" in node)


def as_dict(schema: Schema | bool) -> Schema:
    """The schemas `true` and `false`, written as the objects that mean the same."""
    if isinstance(schema, bool):
        return {} if schema else {"not": {}}
    return schema
