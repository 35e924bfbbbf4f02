"""An agent's output type: how it is asked for, and how a response becomes a value."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from inspect import isroutine
from typing import Any, Literal, Union

import msgspec

from turnbuckle._record import Record
from turnbuckle._text import to_json
from turnbuckle._threads import call_off_loop
from turnbuckle.capabilities._calling import given_context
from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.hooks._compiler import Chains
from turnbuckle.messages import ModelMessage, ToolCallPart, ToolReturnPart
from turnbuckle.models._answers import json_in
from turnbuckle.output import (
    NativeOutput,
    OutputContext,
    PromptedOutput,
    StructuredDict,
    TextOutput,
    ToolOutput,
)
from turnbuckle.tools import Tool
from turnbuckle.tools._schema import TypeSchema, json_schema_type, wrapped
from turnbuckle.tools._unions import has_twins, members_of, union_schema
from turnbuckle.turn.definitions import OutputObjectDefinition, ToolDefinition
from turnbuckle.turn.frozen import freeze
from turnbuckle.turn.pending import DeferredToolRequests
from turnbuckle.turn.result import ACCEPTED
from turnbuckle.turn.run_context import RunContext


class _Shape(Record, frozen=True):
    """One structured form that the output may take."""

    type: Any
    definition: OutputObjectDefinition
    parse: Callable[[Any], Any]
    function: Tool | None = None
    bare: TypeSchema | None = None


def _shape(marker: ToolOutput | NativeOutput | PromptedOutput, name: str) -> _Shape:
    kind, name, description = marker.output, marker.name or name, marker.description
    if isroutine(kind):
        function: Tool = Tool(kind, name=name)
        found = function.definition
        definition = OutputObjectDefinition(
            found.parameters_json_schema, name, description or found.description, marker.strict
        )
        return _Shape(kind, definition, function.validate, function)
    if isinstance(kind, StructuredDict):
        bare, name, description = json_schema_type(kind.json_schema), kind.name or name, kind.description
    else:
        bare = union_schema(Union[tuple(kind)] if isinstance(kind, list | tuple) else kind)  # noqa: UP007
    schema = bare if bare.json_schema.get("type") == "object" else wrapped(bare)

    def parse(raw: Any) -> Any:
        return schema.validate_json(raw or "{}") if isinstance(raw, str) else schema.validate_python(raw)

    description = description or bare.json_schema.get("description")
    definition = OutputObjectDefinition(schema.json_schema, name, description, marker.strict)
    return _Shape(kind, definition, parse, bare=bare)


def _choices(output_type: Any) -> list[Any]:
    if isinstance(output_type, list | tuple):
        return [choice for item in output_type for choice in _choices(item)]
    members = members_of(output_type)
    if any(member is DeferredToolRequests for member in members):
        raise UserError(
            "Leave DeferredToolRequests out of output_type: a turn that waits has result.pending."
        )
    return list(members) if len(members) > 1 and (str in members or has_twins(members)) else [output_type]


class Output:
    """A compiled `output_type`."""

    def __init__(self, output_type: Any, validators: Sequence[Callable[..., Any]] = ()) -> None:
        self.type = output_type
        self.validators = [given_context(validator, "output") for validator in validators]
        self.mode: Literal["text", "tool", "native", "prompted"] = "text"
        self.allows_text = True
        self.tools: tuple[ToolDefinition, ...] = ()
        self.object: OutputObjectDefinition | None = None
        self.instructions: str | None = None
        self._shapes: dict[str, _Shape] = {}
        self._text_function: Callable[..., Any] | None = None
        if isinstance(output_type, NativeOutput | PromptedOutput):
            self._ask_for_json(output_type)
        elif output_type is not str:
            self._offer_tools(_choices(output_type))

    def _ask_for_json(self, marker: NativeOutput | PromptedOutput) -> None:
        shape = _shape(marker, "final_result")
        self._shapes[shape.definition.name] = shape
        self.mode = "native" if isinstance(marker, NativeOutput) else "prompted"
        self.object = shape.definition
        if self.mode == "prompted":
            schema = to_json(shape.definition.json_schema).decode()
            self.instructions = f"Answer with one JSON object, and nothing else, in this schema:\n{schema}"

    def _offer_tools(self, choices: list[Any]) -> None:
        structured = [choice for choice in choices if choice is not str and type(choice) is not TextOutput]
        self.allows_text = len(structured) < len(choices)
        self._text_function = next(
            (given_context(c.output_function, "text") for c in choices if type(c) is TextOutput), None
        )
        if not choices:
            raise UserError("output_type is an empty list. Name at least one type.")
        for number, choice in enumerate(structured, 1):
            marker = choice if isinstance(choice, ToolOutput) else ToolOutput(choice)
            label = re.sub(r"\W", "", getattr(marker.output, "__name__", ""), flags=re.ASCII)
            name = f"final_result_{label}"[:60] if len(structured) > 1 else "final_result"
            shape = _shape(marker, f"{name}_{number}" if name in self._shapes else name)
            self._shapes[shape.definition.name] = shape
        self.mode = "tool" if structured else "text"
        self.tools = tuple(
            ToolDefinition(
                name,
                freeze(shape.definition.json_schema),
                shape.definition.description or "Give the final answer, which ends the conversation.",
                strict=shape.definition.strict,
                kind="output",
            )
            for name, shape in self._shapes.items()
        )

    async def from_call(self, call: ToolCallPart, ctx: RunContext[Any], chains: Chains) -> Any:
        """The output that a call of an output tool gives. Raises `ModelRetry`."""
        shape = self._shapes[call.tool_name]
        tool_def = next(tool for tool in self.tools if tool.name == call.tool_name)
        about = self._about(shape, tool_call=call, tool_def=tool_def)
        return await self._structured(shape, call.args or {}, about, ctx, chains)

    async def from_text(self, text: str, ctx: RunContext[Any], chains: Chains) -> Any:
        """The output that the model's text gives. Raises `ModelRetry`."""
        if self.allows_text and self.object is None:
            function = self._text_function
            if not (function or self.validators or chains.output_process):
                return text
            about = OutputContext("text", str, has_function=function is not None, allows_text=True)
            return await self._process(text, function, about, ctx, chains)
        raw = json_in(text)
        # Small models often write the tool's arguments as text. With one tool, the meaning is clear.
        if self.object is None and not (len(self._shapes) == 1 and raw.lstrip().startswith("{")):
            raise ModelRetry(
                f"Plain text is not accepted. Give the answer by calling {' or '.join(self._shapes)}."
            )
        (shape,) = self._shapes.values()
        return await self._structured(shape, raw, self._about(shape), ctx, chains)

    def restore(self, plain: Any, messages: Sequence[ModelMessage]) -> Any:
        """A stored output, as its type again where that is possible."""
        parts = messages[-1].parts if messages else ()
        used = [part.tool_name for part in parts if type(part) is ToolReturnPart and part.content == ACCEPTED]
        # Several types may fit the value, so the one whose tool the model called is tried first.
        shapes = sorted(self._shapes.values(), key=lambda shape: shape.definition.name not in used)
        for shape in () if isinstance(plain, str) and self.allows_text else shapes:
            try:
                return shape.bare.validate_json(to_json(plain).decode()) if shape.bare else plain
            except ModelRetry:
                continue
        return plain

    def parse_partial(self, text: str) -> Any:
        """The value of an unfinished JSON text, or `msgspec.UNSET` if it has none yet."""
        from pydantic_core import from_json

        for shape in self._shapes.values():
            try:
                if shape.bare:
                    return shape.parse(to_json(from_json(text, allow_partial="trailing-strings")).decode())
            except (ValueError, ModelRetry):
                continue
        return msgspec.UNSET

    def _about(self, shape: _Shape, **call: Any) -> OutputContext:
        has_function = shape.function is not None
        return OutputContext(
            self.mode, shape.type, shape.definition, has_function, allows_text=self.allows_text, **call
        )

    async def _structured(
        self,
        shape: _Shape,
        raw: str | Mapping[str, Any],
        about: OutputContext,
        ctx: RunContext[Any],
        chains: Chains,
    ) -> Any:
        async def validate(raw: Any) -> Any:
            return shape.parse(raw)

        chain = chains.output_validate
        value = await (chain.run(validate, ctx, raw, output_context=about) if chain else validate(raw))
        return await self._process(value, shape.function and shape.function.invoke, about, ctx, chains)

    async def _process(
        self, value: Any, function: Any, about: OutputContext, ctx: RunContext[Any], chains: Chains
    ) -> Any:
        async def process(value: Any) -> Any:
            for step in ([function] if function else []) + self.validators:
                value = await call_off_loop(step, ctx, value)
            return value

        chain = chains.output_process
        return await (chain.run(process, ctx, value, output_context=about) if chain else process(value))


TEXT = Output(str)
