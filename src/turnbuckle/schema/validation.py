"""Checks values against a schema that a user or a server wrote. This module is slow to import."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import filterfalse
from typing import Any

import jsonschema
import referencing.jsonschema
from jsonschema import SchemaError, ValidationError
from jsonschema.protocols import Validator

from turnbuckle.schema.patterns import is_python, searcher
from turnbuckle.schema.walk import Schema, references, rewrite, walk


def validator_for(schema: Schema) -> Validator:
    """Return a validator for `schema`. Raises `SchemaError`, or `Unresolvable` for an external reference."""
    draft: type[Validator] = jsonschema.Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        draft = jsonschema.validators.validator_for(schema, draft)
    draft.check_schema(schema, format_checker=None)  # type: ignore[call-arg]
    _check_patterns(schema)

    # jsonschema's default registry downloads what a $ref names. An empty one cannot.
    registry: referencing.Registry[Any] = referencing.Registry()
    resource = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    resolver = registry.resolver_with_root(resource)
    for ref in references(schema):
        resolver.lookup(ref)

    def without_draft(node: Schema) -> Schema:
        """Remove `$schema`, which would make jsonschema switch back to its own regular expressions."""
        if node.get("$schema") == schema.get("$schema"):
            node.pop("$schema", None)
        return node

    return _with_ecmascript_patterns(draft)(rewrite(schema, without_draft), registry=registry)


def _check_patterns(schema: Schema) -> None:
    nodes = list(walk(schema))
    for_keys = [pattern for node in nodes for pattern in node.get("patternProperties", ())]
    for pattern in (*for_keys, *(node["pattern"] for node in nodes if "pattern" in node)):
        try:
            searcher(pattern)
        except ValueError as error:
            raise SchemaError(f"{pattern!r} is not a regular expression: {error}.") from None
    # jsonschema's `unevaluatedProperties` matches `patternProperties` itself, with Python's syntax.
    if any("unevaluatedProperties" in node for node in nodes):
        for pattern in filterfalse(is_python, for_keys):
            raise SchemaError(
                f"{pattern!r} cannot be combined with unevaluatedProperties. Use additionalProperties."
            )


@cache
def _with_ecmascript_patterns(draft: Any) -> type[Validator]:
    def pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
        if isinstance(value, str) and not searcher(pattern)(value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def pattern_properties(validator: Any, patterns: Schema, value: Any, schema: Schema) -> Iterator[Any]:
        for pattern, inner in patterns.items():
            for key in _matching_keys(pattern, value):
                yield from validator.descend(value[key], inner, path=key, schema_path=pattern)

    def additional_properties(validator: Any, additional: Any, value: Any, schema: Schema) -> Any:
        matched = [key for each in schema.get("patternProperties", ()) for key in _matching_keys(each, value)]
        known = {"properties": dict.fromkeys([*schema.get("properties", ()), *matched])}
        return draft.VALIDATORS["additionalProperties"](validator, additional, value, known)

    keywords = {
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
    return jsonschema.validators.extend(draft, keywords)  # type: ignore[no-any-return,no-untyped-call]


def _matching_keys(pattern: str, value: Any) -> list[str]:
    return list(filter(searcher(pattern), value)) if isinstance(value, dict) else []
