"""A tool's schema, reworded so that what it says survives a CLI's handling of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from turnbuckle._text import to_json
from turnbuckle.llm._schema import keeping
from turnbuckle.runtime.clis._process import Json
from turnbuckle.turn.definitions import ToolDefinition

_NAMED = ("properties", "$defs", "definitions")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_CODEX_KEEPS = {*_NAMED, "anyOf", "oneOf", "allOf", "items", "additionalProperties"}
_CODEX_KEEPS |= {"type", "description", "enum", "const", "required", "$ref"}
_CODEX_LARGEST = 4500
"""Past 5,000 bytes in its own spelling, it drops a schema's descriptions and then its deeper levels."""


def for_mcp(tool: ToolDefinition) -> Json:
    """An MCP client may drop a server's whole list over one property whose schema is `true`."""
    return {**_rewritten(tool.parameters_json_schema, lambda node: node), "type": "object"}


def for_codex(tool: ToolDefinition) -> tuple[str, Json]:
    """The description and the schema. What Codex would drop from the schema is said in words."""
    description, original = tool.description or "", tool.parameters_json_schema
    nodes: list[Json] = []

    def noted(node: Json) -> Json:
        nodes.append(_noted(node))
        return nodes[-1]

    schema = _rewritten(original, noted)
    untyped = any(node.keys() == {"description"} for node in nodes)  # it empties such a schema
    if untyped or len(to_json(schema)) > _CODEX_LARGEST:
        description += f"\n\nThe full JSON Schema of its arguments:\n{to_json(original).decode()}"
    return description.lstrip(), schema


def _noted(node: Json) -> Json:
    rules = {key: value for key, value in node.items() if (key, value) != ("default", None)}
    if "array" in node.get("type", ()) and not isinstance(node.get("items"), dict):
        rules["items"] = {}  # or it would ask for strings
    return keeping(rules, _CODEX_KEEPS, formats=())


def _rewritten(schema: Any, rewrite: Callable[[Json], Json]) -> Json:
    """Apply `rewrite` from the leaves up, with `true` and `false` spelled as objects."""
    if isinstance(schema, bool):
        return rewrite({} if schema else {"not": {}})
    node = dict(schema)
    for key, value in schema.items():
        if key in _NAMED:
            node[key] = {name: _rewritten(inner, rewrite) for name, inner in value.items()}
        elif key in _LISTED:
            node[key] = [_rewritten(inner, rewrite) for inner in value]
        elif key in ("items", "additionalProperties") and isinstance(value, dict):
            node[key] = _rewritten(value, rewrite)
    return rewrite(node)
