"""A type's JSON Schema, together with the means to check a model's answer against it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from turnbuckle._text import to_plain
from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.schema.compose import embed
from turnbuckle.schema.walk import Schema
from turnbuckle.tools import _plain_types
from turnbuckle.tools._reading import TOO_DEEP, Reader, parse_json, path_of, problem, retry


class TypeSchema:
    """A type's JSON Schema and its validators, which raise `ModelRetry` for an invalid value.

    Agents share instances, so treat `json_schema` as read-only.
    """

    def __init__(
        self, json_schema: Schema, convert: Callable[[Any, str], Any], *, coerce_scalars: bool = False
    ) -> None:
        self.json_schema = json_schema
        self.convert = convert
        """Converts a parsed value to the type.

        Its second argument is the value's path, for error messages.
        """
        self.coerce_scalars = coerce_scalars
        """Whether "3" must be coerced to 3 before `convert` is called. Otherwise `convert` decides."""
        self._read = Reader(json_schema, coerce_scalars=coerce_scalars).read

    def validate_json(self, text: str | bytes) -> Any:
        return self.validate_python(parse_json(text))

    def validate_python(self, value: Any) -> Any:
        try:
            return self.convert(self._read(value), "")
        except RecursionError:
            raise ModelRetry(TOO_DEEP) from None


def type_schema(tp: Any) -> TypeSchema:
    """Return the schema and validators for `tp`. Raises `UserError` if JSON cannot represent the type."""
    try:
        hash(tp)
    except TypeError:
        return _build(tp)
    return _remembered(tp, repr(tp))


@lru_cache(maxsize=1024)
def _remembered(tp: Any, spelling: str) -> TypeSchema:
    """Cache the schema of `tp`. `spelling` separates unions and literals that differ only in their order."""
    return _build(tp)


def _build(tp: Any) -> TypeSchema:
    try:
        schema = _plain_types.describe(tp)
    except _plain_types.NotPlain:
        pass
    else:
        return TypeSchema(schema, partial(_plain_types.convert, tp, schema))
    from turnbuckle.tools import _pydantic_types

    return TypeSchema(*_pydantic_types.describe(tp))


def json_schema_type(schema: Mapping[str, Any]) -> TypeSchema:
    """Return validators for a raw JSON Schema.

    Raises `UserError` if it is invalid or has external references.
    """
    import jsonschema
    import referencing.exceptions

    from turnbuckle.schema.validation import validator_for

    if not isinstance(schema, Mapping):
        raise UserError(f"A JSON Schema must be a dict, not {type(schema).__name__}.")
    own = to_plain(schema)
    try:
        validator = validator_for(own)
    except jsonschema.SchemaError as error:
        raise UserError(
            f"The JSON Schema is invalid. {problem(path_of(error.path), error.message)}"
        ) from None
    except referencing.exceptions.Unresolvable as error:
        raise UserError(
            f"The JSON Schema refers to {error.ref!r}, which it does not contain. "
            "Nothing is fetched: put the definition under $defs."
        ) from None
    except RecursionError:
        raise UserError("The JSON Schema is nested too deeply. Move its inner parts under $defs.") from None

    def convert(value: Any, path: str) -> Any:
        if errors := [jsonschema.exceptions.best_match([e]) for e in islice(validator.iter_errors(value), 8)]:
            raise retry([problem(path + path_of(error.absolute_path), error.message) for error in errors])
        return value

    return TypeSchema(own, convert, coerce_scalars=True)


def wrapped(ts: TypeSchema, key: str = "response") -> TypeSchema:
    """Nest `ts` in an object under `key`, for APIs that require an object.

    Validation returns the inner value.
    """
    defs: dict[str, Schema] = {}
    schema: Schema = {
        "type": "object",
        "properties": {key: embed(ts.json_schema, f"#/properties/{key}", defs)},
        "required": [key],
        "additionalProperties": False,
    }
    if defs:
        schema["$defs"] = defs

    def convert(value: Any, path: str) -> Any:
        if not isinstance(value, dict) or value.keys() != {key}:
            raise ModelRetry(problem(path, f"Expected an object whose only key is {key!r}."))
        return ts.convert(value[key], f"{path}.{key}")

    return TypeSchema(schema, convert, coerce_scalars=ts.coerce_scalars)
