"""What the API says when it has no script: the least that lets a turn finish."""

import json
from typing import Any

from turnbuckle.testing._request import Request
from turnbuckle.testing._script import Call, Json, Reply

_FORMATTED = {
    "date": "2030-01-01",
    "date-time": "2030-01-01T00:00:00Z",
    "time": "00:00:00Z",
    "duration": "P1D",
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def improvise(request: Request) -> Reply:
    """Plain text, unless the request insists on a typed result. It never calls the agent's own tools."""
    if request.tool_required:
        for name, schema in request.tools.items():
            if name.startswith("final_result"):
                return Reply(calls=[Call(name, _example(schema or {}, schema))])
    if request.output_schema:
        return Reply(json.dumps(_example(request.output_schema, request.output_schema)))
    return Reply("This is a scripted answer.")


def _example(schema: Json, root: Json) -> Any:
    """The smallest value that fits, which is also what ends a recursive type. Patterns are not followed."""
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        return _example(target, root)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return schema["enum"][0]
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return None if {"type": "null"} in options else _example(options[0], root)
    kind = schema.get("type", "object")
    match (kind[0] if isinstance(kind, list) else kind).lower():
        case "object":
            fields = schema.get("properties", {})
            return {name: _example(fields.get(name, {}), root) for name in schema.get("required", ())}
        case "array":
            items = schema.get("prefixItems") or [schema.get("items", {})] * schema.get("minItems", 0)
            return [_example(item, root) for item in items]
        case "string":
            text = "example".ljust(schema.get("minLength", 0), "e")[: schema.get("maxLength")]
            return _FORMATTED.get(schema.get("format", ""), text)
        case "integer" | "number":
            return _number(schema)
        case "boolean":
            return True
    return None


def _number(schema: Json) -> Any:
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if low is None:
        return 1 if high is None else min(1, high - 1)
    if high is None:
        return low + 1
    return (low + high) // 2 if schema["type"] == "integer" else (low + high) / 2
