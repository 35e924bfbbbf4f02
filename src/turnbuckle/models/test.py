"""A model that exercises an agent's tools and output type, offline and repeatably."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from turnbuckle._text import did_you_mean, to_json, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.messages import (
    Emit,
    MessageList,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    RetryPromptPart,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from turnbuckle.models import Model, ModelRequestParameters, emit_whole
from turnbuckle.models._estimate import estimate_usage
from turnbuckle.schema.example import example
from turnbuckle.settings import ModelSettings
from turnbuckle.turn.definitions import ToolDefinition

__all__ = ["TestModel"]

_NEED_REAL_ARGUMENTS = ("load_capability", "search_tools")


class TestModel(Model):
    """Calls the tools on each new prompt, with arguments made from their schemas, and then answers.

    A call that gets a retry prompt is made again. The answer is the custom output if one is given; else a
    value made from the output schema; else the turn's tool results as JSON.
    """

    __test__ = False
    provider = model_name = "test"

    def __init__(
        self,
        call_tools: Sequence[str] | Literal["all"] = "all",
        custom_output_text: str | None = None,
        custom_output_args: Any = None,
        seed: int = 0,
    ) -> None:
        if custom_output_text is not None and custom_output_args is not None:
            raise UserError("Give TestModel custom_output_text or custom_output_args, not both.")
        if isinstance(call_tools, str) and call_tools != "all":
            raise UserError(f"call_tools takes 'all' or a list of names: try [{call_tools!r}].")
        self.call_tools = call_tools
        self.custom_output_text = custom_output_text
        self.custom_output_args = custom_output_args
        self.seed = seed
        self.last_model_request_parameters: ModelRequestParameters | None = None

    async def request(
        self,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        emit: Emit | None = None,
    ) -> ModelResponse:
        self.last_model_request_parameters = parameters
        steps = _steps_of_this_turn(messages)
        if steps:
            retried = {part.tool_name for part in steps[-1] if isinstance(part, RetryPromptPart)}
            tools = [tool for tool in parameters.function_tools if tool.name in retried]
        else:
            tools = self._chosen(parameters.function_tools)
        parts: list[ModelResponsePart] = [
            ToolCallPart(
                tool.name, example(tool.parameters_json_schema, self.seed), f"call_{len(messages)}_{i}"
            )
            for i, tool in enumerate(tools)
        ]
        parts = parts or [self._answer(parameters, steps, f"call_{len(messages)}_0")]
        response = ModelResponse(
            parts,
            model_name=self.model_name,
            provider_name=self.provider,
            finish_reason="stop" if isinstance(parts[0], TextPart) else "tool_call",
        )
        if emit and isinstance(parts[0], TextPart):
            await _emit_words(parts[0], emit)
        elif emit:
            emit_whole(response, emit)
        return msgspec.structs.replace(response, usage=estimate_usage(messages, parameters, response))

    def _chosen(self, offered: Sequence[ToolDefinition]) -> list[ToolDefinition]:
        if self.call_tools == "all":
            return [tool for tool in offered if tool.name not in _NEED_REAL_ARGUMENTS]
        by_name = {tool.name: tool for tool in offered}
        for name in self.call_tools:
            if name not in by_name:
                raise UserError(
                    f"TestModel is to call {name!r}, which is not on offer. {did_you_mean(name, by_name)}"
                )
        return [by_name[name] for name in self.call_tools]

    def _answer(
        self, parameters: ModelRequestParameters, steps: list[list[ModelRequestPart]], call_id: str
    ) -> ModelResponsePart:
        has_args = self.custom_output_args is not None
        if self.custom_output_text is not None:
            if not parameters.allow_text_output:
                raise UserError("This agent's output is not text. Give TestModel custom_output_args.")
            return TextPart(self.custom_output_text)
        if parameters.output_tools and (has_args or not parameters.allow_text_output):
            tool = parameters.output_tools[0 if has_args else self.seed % len(parameters.output_tools)]
            return ToolCallPart(tool.name, self._output(tool.parameters_json_schema), call_id)
        if parameters.output_object:
            return TextPart(to_json(self._output(parameters.output_object.json_schema)).decode())
        if has_args:
            raise UserError("This agent's output is text. Give TestModel custom_output_text.")
        results = {p.tool_name: p.content for step in steps for p in step if isinstance(p, ToolReturnPart)}
        return TextPart(to_json(results).decode() if results else "success (no tool calls)")

    def _output(self, schema: dict[str, Any]) -> Any:
        if self.custom_output_args is None:
            return example(schema, self.seed)
        value = to_plain(self.custom_output_args)
        has_wrapper = list(schema.get("properties", ())) == ["response"]
        is_wrapped = isinstance(value, dict) and list(value) == ["response"]
        return {"response": value} if has_wrapper and not is_wrapped else value


def _steps_of_this_turn(messages: MessageList) -> list[list[ModelRequestPart]]:
    """What came back after each of this turn's responses. Empty at a new prompt."""
    steps: list[list[ModelRequestPart]] = []
    after: list[ModelRequestPart] = []
    prompt_run_id = None
    for message in reversed(messages):
        if not isinstance(message, ModelResponse):
            after[:0] = message.parts
            if any(isinstance(part, UserPromptPart) for part in message.parts):
                prompt_run_id = prompt_run_id or message.run_id
            continue
        # A tool's result may bring a prompt part with it, and a new prompt may follow an interrupted call.
        has_results = any(isinstance(part, ToolReturnPart | RetryPromptPart) for part in after)
        if not has_results or (prompt_run_id and message.run_id and prompt_run_id != message.run_id):
            break
        steps.append(after)
        after = []
    return steps[::-1]


async def _emit_words(part: TextPart, emit: Emit) -> None:
    first, *rest = re.split(r"(?<= )(?=\S)", part.content)
    emit(PartStartEvent(0, TextPart(first)))
    for word in rest:
        await asyncio.sleep(0)  # lets the listener run between words, as it would on a socket
        emit(PartDeltaEvent(0, TextPartDelta(word)))
    emit(PartEndEvent(0, part))
