"""Rewrites the valid JSON Schema that providers refuse even outside their strict modes.

One refused schema fails every request that offers the tool. Arguments are validated against the original,
so these rewrites may loosen a schema, and each rule that they remove is stated in a description. A schema
that needs none of them is returned as it is.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from turnbuckle._text import to_json
from turnbuckle.schema.compose import bundle
from turnbuckle.schema.dialects import keep_only
from turnbuckle.schema.patterns import is_portable
from turnbuckle.schema.resolve import Unresolvable, merge, resolve
from turnbuckle.schema.walk import COMBINATORS, Schema, as_dict, rewrite

_NOT_AT_THE_ROOT = (*COMBINATORS, "not", "enum", "const")
_MOST_EXPANSIONS = 1000  # Unions that share members could otherwise grow exponentially.
_LONGEST_NAME = 64
_ILLEGAL_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.-]+")


class PortableTool(NamedTuple):
    schema: Schema
    note: str
    """The constraints that were removed from the schema's root, as text for the tool's description."""
    names: dict[str, str]
    """For each renamed argument, the name under which it is offered."""


def portable(schema: Schema) -> Schema:
    """`schema` with `items` in every array, in today's keywords, and without patterns that are refused."""
    if rewrite(schema, _portable_node) == schema:
        return schema
    return rewrite(bundle(schema, schema), _portable_node)


def portable_tool(schema: Schema, *, ascii_names: bool) -> PortableTool:
    """A tool's schema as one portable object. `ascii_names` gives its arguments names that Claude takes."""
    expanded = _expand_root(schema)
    flat = _flatten(expanded)
    names = _legal_names(flat.get("properties", ())) if ascii_names else {}
    rules = {key: value for key, value in _outline(expanded, flat).items() if key in _NOT_AT_THE_ROOT}
    if not (rules or names):
        return PortableTool(portable(schema), "", {})
    flat = bundle({"type": "object", "properties": {}} | _rename(flat, names) | rules, schema)
    rules = {key: flat.pop(key) for key in rules}
    note = f"The arguments must also fit this JSON Schema: {to_json(rules).decode()}" if rules else ""
    return PortableTool(rewrite(flat, _portable_node), note, names)


def _portable_node(node: Schema) -> Schema:
    if isinstance(node.get("items"), list):  # a tuple, as drafts before 2020 write it
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:  # draft 4
            node[exclusive] = node.pop(bound)

    if "array" in node.get("type", ()) and not isinstance(node.get("items"), dict):
        fixed = node.get("prefixItems", ())
        if node.get("items") is False:
            node["maxItems"] = min(len(fixed), node.get("maxItems", len(fixed)))
        node["items"] = _combine("anyOf", fixed) if node.get("maxItems") == len(fixed) else {}

    refused = set()
    if not is_portable(node.get("pattern", "")):
        refused |= {"pattern"}
    if not all(map(is_portable, node.get("patternProperties", ()))):
        refused |= {"patternProperties", "additionalProperties"}
    return keep_only(node, node.keys() - refused) if refused else node


def _combine(keyword: str, schemas: Iterable[Any]) -> Schema:
    distinct = list({to_json(each): as_dict(each) for each in schemas}.values())
    return {keyword: distinct} if len(distinct) > 1 else next(iter(distinct), {})


def _expand_root(root: Schema) -> Schema:
    """`root` with the references that describe the arguments as a whole replaced by their targets."""
    expansions = count()

    def expand(node: Schema, open_refs: frozenset[str]) -> Schema:
        node = dict(node)
        while (ref := node.get("$ref")) and ref not in open_refs and next(expansions) < _MOST_EXPANSIONS:
            open_refs |= {ref}
            with suppress(Unresolvable):
                node = merge(resolve(ref, root), {key: node[key] for key in node if key != "$ref"})
        for keyword in node.keys() & COMBINATORS:
            node[keyword] = [expand(as_dict(member), open_refs) for member in node[keyword]]
        return node

    return expand(root, frozenset({"#"}))


def _flatten(node: Schema) -> Schema:
    """One object with the properties of all that `node` combines. It requires what every choice requires."""
    flat = {key: value for key, value in node.items() if key not in (*_NOT_AT_THE_ROOT, "$ref")}
    if members := [_flatten(member) for member in node.get("allOf", ())]:
        required = [name for member in members for name in member.get("required", ())]
        properties = _combine_properties("allOf", [*members, flat])
        flat = merge({"required": required}, flat | {"properties": properties})
    for keyword in ("anyOf", "oneOf"):
        objects = [member for member in node.get(keyword, ()) if "object" in member.get("type", "object")]
        if choices := [_flatten(member) for member in objects]:
            required = [
                name
                for name in choices[0].get("required", ())
                if all(name in choice.get("required", ()) for choice in choices)
            ]
            flat = merge({"properties": _combine_properties("anyOf", choices), "required": required}, flat)
    return flat


def _combine_properties(keyword: str, objects: list[Schema]) -> Schema:
    found: dict[str, list[Any]] = {}
    for each in objects:
        for name, inner in each.get("properties", {}).items():
            found.setdefault(name, []).append(inner)
    return {name: _combine(keyword, schemas) for name, schemas in found.items()}


def _outline(node: Schema, flat: Schema) -> Schema:
    """`node` without the schemas of properties that `flat` already gives in full."""
    outline = {key: value for key, value in node.items() if key not in ("title", "type")}
    if "properties" in node:
        outline["properties"] = {
            name: {} if inner == flat.get("properties", {}).get(name) else inner
            for name, inner in node["properties"].items()
        }
    for keyword in node.keys() & COMBINATORS:
        outline[keyword] = [_outline(member, flat) for member in node[keyword]]
    return outline


def _legal_names(names: Iterable[str]) -> dict[str, str]:
    taken, renamed = set(names), {}
    for name in names:
        if 0 < len(name) <= _LONGEST_NAME and not _ILLEGAL_IN_A_NAME.search(name):
            continue
        stem = _ILLEGAL_IN_A_NAME.sub("_", name).strip("_")[: _LONGEST_NAME - 8] or "argument"
        candidates = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
        renamed[name] = next(candidate for candidate in candidates if candidate not in taken)
        taken.add(renamed[name])
    return renamed


def _rename(schema: Schema, names: dict[str, str]) -> Schema:
    """Rename arguments.

    The model is also told the original names, which descriptions and errors still use.
    """
    properties = {}
    for name, inner in schema.get("properties", {}).items():
        if name in names:
            inner = as_dict(inner)
            description = f"{inner.get('description', '')} (This is the argument {name!r}.)"
            inner = inner | {"description": description.lstrip()}
        properties[names.get(name, name)] = inner
    required = [names.get(name, name) for name in schema.get("required", ())]
    return schema | {"properties": properties, "required": required}
