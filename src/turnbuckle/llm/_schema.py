"""Fits the schemas of a request to a provider."""

from __future__ import annotations

from collections.abc import Callable

from turnbuckle.exceptions import UserError
from turnbuckle.schema.dialects import Unconvertible
from turnbuckle.schema.resolve import Unresolvable
from turnbuckle.schema.walk import Schema


def converted(convert: Callable[[Schema], Schema], schema: Schema, name: str, model: str) -> Schema:
    """`convert(schema)`, or an error that names the tool or output."""
    try:
        return convert(schema)
    except (Unconvertible, Unresolvable) as error:
        raise UserError(f"{model} cannot take the schema of {name!r}: {error}.") from None
