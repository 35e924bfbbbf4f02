"""A tool's schema, reworded so that what it says survives an agent CLI's handling of it."""

from __future__ import annotations

from turnbuckle._text import to_json
from turnbuckle.schema.dialects import keep_only
from turnbuckle.schema.walk import COMBINATORS, Schema, as_dict, rewrite, walk

_NAMED = ("properties", "$defs", "definitions")
_CODEX_NESTS = {*_NAMED, *COMBINATORS, "items", "additionalProperties"}
_CODEX_KEEPS = _CODEX_NESTS | {"type", "description", "enum", "const", "required", "$ref"}
_CODEX_LARGEST = 4500
"""When its form of a schema passes 5,000 bytes, Codex drops the descriptions and then the deeper levels."""


def for_mcp(schema: Schema) -> Schema:
    """Replace boolean property schemas. An MCP client may drop all of a server's tools over one `true`."""
    return rewrite(schema, _without_booleans) | {"type": "object"}


def for_codex(description: str | None, schema: Schema) -> tuple[str, Schema]:
    """Return the tool's description and schema for Codex. Rules that Codex would drop are stated in words."""
    description = description or ""
    reworded = rewrite(rewrite(schema, _without_booleans), _in_codex_keywords, _CODEX_NESTS)
    # Codex empties a schema that has nothing but a description.
    untyped = any(node.keys() == {"description"} for node in walk(reworded))
    if untyped or len(to_json(reworded)) > _CODEX_LARGEST:
        description += f"\n\nThe full JSON Schema of its arguments:\n{to_json(schema).decode()}"
    return description.lstrip(), reworded


def _in_codex_keywords(node: Schema) -> Schema:
    rules = {key: value for key, value in node.items() if (key, value) != ("default", None)}
    if "array" in node.get("type", ()) and not isinstance(node.get("items"), dict):
        rules["items"] = {}  # Codex would otherwise ask for strings.
    return keep_only(rules, _CODEX_KEEPS, formats=())


def _without_booleans(node: Schema) -> Schema:
    for keyword in node.keys() & _NAMED:
        node[keyword] = {name: as_dict(inner) for name, inner in node[keyword].items()}
    for keyword in node.keys() & {*COMBINATORS, "prefixItems"}:
        node[keyword] = [as_dict(inner) for inner in node[keyword]]
    return node
