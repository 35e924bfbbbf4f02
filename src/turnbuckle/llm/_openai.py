"""What OpenAI's two formats share: the effort of reasoning, and strict schemas."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from turnbuckle.llm._encoding import Json, nearest, present
from turnbuckle.llm._schema import converted
from turnbuckle.llm._wire import Wire
from turnbuckle.schema.dialects import Unconvertible, as_object, for_openai_strict
from turnbuckle.schema.portable import portable
from turnbuckle.turn.definitions import OutputObjectDefinition, ToolDefinition


class OpenAIWire(Wire):
    """The base of the writers for Chat Completions and Responses."""

    def __init__(self, provider: str, model: str, overrides: Mapping[str, Any]) -> None:
        super().__init__(provider, model, overrides)
        name = model.removeprefix("ft:") if provider == "openai" else ""
        self.by_openai = provider == "azure" or bool(re.match(r"gpt-\d|chatgpt-|o\d", name))
        """Whether the model is OpenAI's own, and not one that another server offers in its format."""

    def unsupported(self, settings: Json) -> list[str]:
        """OpenAI's models count stop sequences among the sampling settings."""
        names = super().unsupported(settings)
        refuses_stop = self.by_openai and not self.allows(self.profile["sampling"], settings)
        if refuses_stop and "stop_sequences" in settings and "stop_sequences" not in names:
            names.append("stop_sequences")
        return names

    def take_effort(self, settings: Json) -> str | None:
        profile, thinking = self.profile, settings.get("thinking")
        can_think = profile["thinking"] != "none"
        if thinking is False and (profile["thinking_off"] is True or not can_think):
            del settings["thinking"]
            return "none" if can_think else None
        if thinking and can_think and profile["efforts"]:
            del settings["thinking"]
            return nearest("medium" if thinking is True else thinking, profile["efforts"])
        return None

    def function(self, tool: ToolDefinition) -> Json:
        convert = for_openai_strict if tool.strict else as_object
        schema = converted(convert, tool.parameters_json_schema, tool.name, self.model)
        return present(name=tool.name, description=tool.description, parameters=schema, strict=tool.strict)

    def output_format(self, output: OutputObjectDefinition) -> Json:
        schema, strict = output.json_schema, False
        if self.by_openai or output.strict:
            schema = converted(portable, schema, output.name, self.model)
        if output.strict:
            schema, strict = converted(for_openai_strict, schema, output.name, self.model), True
        elif output.strict is None and self.by_openai:  # other servers enforce a schema as it is
            try:
                schema, strict = for_openai_strict(schema), True
            except Unconvertible:
                strict = False
        name = re.sub(r"[^A-Za-z0-9_-]", "_", output.name)[:64]
        return present(name=name, description=output.description, schema=schema, strict=strict)
