"""Checks that several providers make."""

import re
from base64 import b64decode
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from turnbuckle.testing._script import Json

WEB_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_SIGNATURES = {
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
}


def version_of(pattern: str, model: str) -> tuple[int, int] | None:
    """`pattern` has groups for the major and the minor version."""
    match = re.search(pattern, model)
    return (int(match[1]), int(match[2] or 0)) if match else None


def fits(where: str, value: str, pattern: str) -> Iterator[str]:
    if not re.fullmatch(pattern, value):
        yield f"{where}: {value!r:.80} should match the pattern {pattern}"


def unique(where: str, values: Iterable[str]) -> Iterator[str]:
    for value, count in Counter(values).items():
        if count > 1:
            yield f"{where}: must be unique, but {value!r:.80} appears {count} times"


def object_at_root(where: str, schema: Json, refused: Iterable[str]) -> Iterator[str]:
    if schema.get("type") != "object":
        yield f"{where}: the schema must have the type 'object'"
    for keyword in refused:
        if keyword in schema:
            yield f"{where}: the schema cannot have {keyword} at the top level"


def subschemas(schema: Any) -> Iterator[Json]:
    """`schema`, and every schema inside it."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword in ("properties", "$defs", "definitions"):
            yield from subschemas(list(schema.get(keyword, {}).values()))
        for keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from subschemas(schema.get(keyword))


def closed_objects(where: str, schema: Json) -> Iterator[str]:
    for node in subschemas(schema):
        if node.get("type") == "object" and node.get("additionalProperties") is not False:
            yield f"{where}: in a strict schema, every object must set additionalProperties to false"


def image_type(data: str) -> str | None:
    """The type that the first bytes of a base64 image show, if it is one of `WEB_IMAGES`."""
    start = b64decode(data[:16])
    return next((kind for kind, mark in _SIGNATURES.items() if re.match(mark, start, re.DOTALL)), None)
