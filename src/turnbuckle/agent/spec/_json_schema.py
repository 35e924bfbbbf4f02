"""Builds the JSON Schema of spec files, from the same type hints that validate those files."""

from __future__ import annotations

from typing import Any, TypeAlias

from turnbuckle._documents import hints
from turnbuckle.agent.spec._capabilities import CapabilityType, Catalogue, signature_of
from turnbuckle.agent.spec._shapes import SpecEntry
from turnbuckle.agent.spec._values import SpecReader

Schema: TypeAlias = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_REFERENCE: Schema = {**_TEXT, "pattern": ":[A-Za-z_][A-Za-z0-9_.]*$", "description": "file.py:name"}
_VARIABLE: Schema = {"$ref": "#/definitions/variable"}
_SIMPLE: dict[hints.Kind, list[Schema]] = {
    "any": [{}],
    "none": [{"type": "null"}],
    "bool": [{"type": "boolean"}, _VARIABLE],
    "int": [{"type": "integer"}, _VARIABLE],
    "float": [{"type": "number"}, _VARIABLE],
    "duration": [{"type": "number"}, _VARIABLE],
    "text": [_TEXT],
    "path": [_TEXT],
    "moment": [_TEXT],
    "reference": [_REFERENCE],
    "agent": [_TEXT, {"$ref": "#"}],
    "capability": [{"$ref": "#/definitions/capability"}],
}


def json_schema(catalogue: Catalogue) -> Schema:
    agent = _object(hints.parameters(SpecEntry))
    agent["properties"]["$schema"] = _TEXT
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Turnbuckle agent",
        **agent,
        "patternProperties": {"^x-": {}},
        "definitions": {"variable": {**_TEXT, "pattern": r"\$\{"}, "capability": _capability(catalogue)},
    }


def _capability(catalogue: Catalogue) -> Schema:
    known = dict(catalogue.known())
    entries: Schema = {name: {} for name in catalogue.installed}
    entries |= {name: _arguments(cls) for name, cls in known.items()}
    bare = [name for name in entries if name not in known or not signature_of(known[name])[0].required]
    one = {"type": "object", "minProperties": 1, "maxProperties": 1, "additionalProperties": False}
    return {"anyOf": [{"enum": bare}, {**one, "properties": entries}, _REFERENCE]}


def _arguments(cls: CapabilityType) -> Schema:
    takes, first = signature_of(cls)
    forms = [_object(takes)] if takes.required else [_object(takes), {"type": "null"}]
    if first and takes.required <= {first}:
        forms.append({"allOf": [_schema(takes.hints.get(first, Any)), {"not": {"type": "object"}}]})
    return {"description": (cls.__doc__ or "").strip().partition("\n")[0], "anyOf": forms}


def _object(takes: hints.Parameters, within: tuple[Any, ...] = ()) -> Schema:
    return {
        "type": "object",
        "properties": {name: _schema(hint, within) for name, hint in takes.hints.items()},
        "additionalProperties": takes.others is not None and _schema(takes.others, within),
        **({"required": sorted(takes.required)} if takes.required else {}),
    }


def _schema(hint: Any, within: tuple[Any, ...] = ()) -> Schema:
    """Return the schema of a hint. `within` holds the enclosing types, to stop a recursive one."""
    forms: list[Schema] = []
    for option in hints.options(hint):
        forms += (form for form in _forms(option, (*within, option)) if form not in forms)
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _forms(hint: Any, within: tuple[Any, ...]) -> list[Schema]:
    match "any" if hint in within[:-1] else hints.kind(hint, SpecReader.classes):
        case "choice":
            return [{"enum": list(hints.choices(hint))}, _VARIABLE]
        case "list":
            items = _schema(hints.member(hint), within)
            return [{"type": "array", "items": items}, *([_TEXT] if items == _TEXT else [])]
        case "mapping":
            return [{"type": "object", "additionalProperties": _schema(hints.member(hint), within)}]
        case "record":
            return [_object(hints.parameters(hint), within)]
        case kind:
            return _SIMPLE[kind]
