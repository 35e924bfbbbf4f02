"""Fits the schemas of a request to a provider, and the arguments that come back to the original schemas."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from turnbuckle._text import to_json
from turnbuckle.exceptions import UserError
from turnbuckle.messages import ModelResponse, ModelResponsePart, TextPart, ToolCallPart
from turnbuckle.schema.dialects import Unconvertible, drop_nulls
from turnbuckle.schema.portable import portable_tool
from turnbuckle.schema.resolve import Unresolvable
from turnbuckle.schema.walk import Schema
from turnbuckle.turn.definitions import ModelRequestParameters, ToolDefinition

T = TypeVar("T")

_WIRE_NAMES = "argument_names"
"""The key in a call's `provider_details` that holds the names which the model used for its arguments."""

_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def converted(convert: Callable[[Schema], T], schema: Schema, name: str, model: str) -> T:
    """`convert(schema)`, or an error that names the tool or output."""
    try:
        return convert(schema)
    except (Unconvertible, Unresolvable) as error:
        reason = str(error)
    except (RecursionError, TypeError, AttributeError):
        reason = "it is not valid JSON Schema, or is nested too deeply"
    raise UserError(f"{model} cannot take the schema of {name!r}: {reason}.")


class WireTools(NamedTuple):
    """A request's tools as one provider is offered them."""

    parameters: ModelRequestParameters
    names: dict[str, dict[str, str]]
    """For each tool, the name on the wire of each renamed argument."""
    strict: dict[str | None, Schema]
    """For each tool, the schema to send in strict mode. The output's schema is under None."""

    def restore(self, response: ModelResponse) -> ModelResponse:
        """`response` with its arguments as the original schemas have them."""
        if not (self.names or self.strict):
            return response
        return replace(response, parts=tuple(map(self._restore, response.parts)))

    def _restore(self, part: ModelResponsePart) -> ModelResponsePart:
        # In strict mode the model writes null for an argument that it would leave out.
        if type(part) is TextPart and None in self.strict:
            return replace(part, content=drop_nulls(part.content, self.strict[None]))
        if type(part) is not ToolCallPart:
            return part
        if isinstance(part.args, str) and part.tool_name in self.strict:
            part = replace(part, args=drop_nulls(part.args, self.strict[part.tool_name]))
        if names := self.names.get(part.tool_name):
            part = _rename_arguments(part, {wire: own for own, wire in names.items()})
            part = replace(part, provider_details={**(part.provider_details or {}), _WIRE_NAMES: names})
        return part


def wire_tools(parameters: ModelRequestParameters, model: str, *, ascii_names: bool) -> WireTools:
    names: dict[str, dict[str, str]] = {}
    convert = partial(portable_tool, ascii_names=ascii_names)

    def fit(tool: ToolDefinition) -> ToolDefinition:
        fitted = converted(convert, tool.parameters_json_schema, tool.name, model)
        if fitted.names:
            names[tool.name] = fitted.names
        description = (
            f"{tool.description or ''}\n\n{fitted.note}".strip() if fitted.note else tool.description
        )
        return replace(tool, parameters_json_schema=fitted.schema, description=description)

    offered = replace(
        parameters,
        function_tools=tuple(map(fit, parameters.function_tools)),
        output_tools=tuple(map(fit, parameters.output_tools)),
    )
    strict: dict[str | None, Schema] = {t.name: t.parameters_json_schema for t in offered.tools if t.strict}
    if parameters.output_mode == "native" and parameters.output_object:
        strict[None] = parameters.output_object.json_schema
    return WireTools(offered, names, strict)


def with_wire_names(response: ModelResponse) -> ModelResponse:
    """`response` as the model wrote it, so that its history agrees with the schemas that it is offered."""
    parts = list(response.parts)
    for index, part in enumerate(parts):
        if type(part) is ToolCallPart and (names := (part.provider_details or {}).get(_WIRE_NAMES)):
            parts[index] = _rename_arguments(part, names)
            response = replace(response, parts=tuple(parts))
    return response


def _rename_arguments(call: ToolCallPart, names: Mapping[str, str]) -> ToolCallPart:
    try:
        given = _decode_object(call.args if isinstance(call.args, str) else to_json(call.args))
    except (ValueError, RecursionError):  # Validation will tell the model what is wrong.
        return call
    renamed = {names.get(name, name): value for name, value in given.items()}
    # If one argument came under both of its names, neither value is dropped in favour of the other.
    return replace(call, args=to_json(renamed).decode()) if len(renamed) == len(given) else call
