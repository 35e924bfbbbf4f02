"""What OpenAI's two formats share: how each generation of model reasons, and strict schemas."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from turnbuckle.llm._encoding import EFFORTS, Json, nearest, present
from turnbuckle.llm._schema import converted
from turnbuckle.llm._wire import Wire
from turnbuckle.schema.dialects import Unconvertible, as_object, for_openai_strict
from turnbuckle.turn.definitions import OutputObjectDefinition, ToolDefinition


class Reasoning(NamedTuple):
    efforts: tuple[str, ...]
    can_stop: bool = False
    by_default: bool = True


_USUAL, _WIDE = EFFORTS[1:4], EFFORTS[1:]
_NEVER = Reasoning((), by_default=False)
# The first pattern that matches the start of a model's name applies.
_REASONING = {
    r"gpt-[34]|chatgpt-|gpt-5-chat|grok.*non-reasoning": _NEVER,
    r"o\d|gpt-5(\.1)?-codex": Reasoning(_USUAL),
    r"gpt-5-pro": Reasoning(("high",)),
    r"gpt-5(-|$)": Reasoning(EFFORTS[:4]),
    r"gpt-5\.\d+-chat": Reasoning(("medium",)),
    r"gpt-5\.\d+-pro": Reasoning(EFFORTS[2:]),
    r"gpt-5\.1": Reasoning(_USUAL, can_stop=True, by_default=False),
    r"gpt-5\.[234]": Reasoning(_WIDE, can_stop=True, by_default=False),
    r"gpt-5|gpt-6-sol|gpt-[\d.]+-(terra|luna)": Reasoning(_WIDE, can_stop=True),
    r"gpt-\d": Reasoning(_WIDE),
    r"grok-3-mini": Reasoning(("low", "high")),
    r"grok-4\.3": Reasoning(_USUAL, can_stop=True),
    r"grok-(3|code|4(-|$|\.20))": Reasoning(()),
    r"grok": Reasoning(_USUAL),
    r"": Reasoning(_USUAL, can_stop=True, by_default=False),
}
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "stop_sequences")


class OpenAIWire(Wire):
    def __init__(self, provider: str, model: str, dialect: Mapping[str, Any]) -> None:
        super().__init__(provider, model, dialect)
        name = model.removeprefix("ft:") if provider in ("openai", "azure", "xai") else ""
        self.by_openai = provider == "azure" or bool(re.match(r"gpt-\d|chatgpt-|o\d", name))
        """Whether the model is OpenAI's own, and not one that another server offers in its format."""
        self.reasoning = next(value for pattern, value in _REASONING.items() if re.match(pattern, name))
        self.reasons = self.reasoning is not _NEVER

    def take_effort(self, settings: Json) -> str | None:
        thinking = settings.get("thinking")
        if thinking is False and (self.reasoning.can_stop or not self.reasons):
            del settings["thinking"]
            return "none" if self.reasons else None
        if thinking and self.reasoning.efforts:
            del settings["thinking"]
            return nearest("medium" if thinking is True else thinking, self.reasoning.efforts)
        return None

    def usable(self, names: Mapping[str, str], effort: str | None) -> Mapping[str, str]:
        """OpenAI's models refuse sampling settings while they reason."""
        if self.by_openai and (effort != "none" if effort else self.reasoning.by_default):
            return {name: value for name, value in names.items() if name not in _SAMPLING}
        return names

    def function(self, tool: ToolDefinition) -> Json:
        convert = for_openai_strict if tool.strict else as_object
        schema = converted(convert, tool.parameters_json_schema, tool.name, self.model)
        return present(name=tool.name, description=tool.description, parameters=schema, strict=tool.strict)

    def output_format(self, output: OutputObjectDefinition) -> Json:
        schema, strict = output.json_schema, False
        if output.strict:
            schema, strict = converted(for_openai_strict, schema, output.name, self.model), True
        elif output.strict is None and self.by_openai:  # other servers enforce a schema as it is
            try:
                schema, strict = for_openai_strict(schema), True
            except Unconvertible:
                strict = False
        name = re.sub(r"[^A-Za-z0-9_-]", "_", output.name)[:64]
        return present(name=name, description=output.description, schema=schema, strict=strict)
