"""Backends that take and give only text, adapted to the one shape of a runtime or a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from turnbuckle._text import to_json
from turnbuckle.config import REDUCED_FEATURES, RuntimeCapabilityMatrix
from turnbuckle.exceptions import RuntimeFailedError
from turnbuckle.messages import (
    Emit,
    MessageList,
    ModelMessage,
    ModelResponse,
    RetryPromptPart,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from turnbuckle.models import Model, ModelRequestParameters, emit_whole
from turnbuckle.runtime._base import Runtime
from turnbuckle.settings import ModelSettings
from turnbuckle.turn.context import PreparedTurnContext


@runtime_checkable
class CliBackendProtocol(Protocol):
    """A text-only backend for `runtime=`. With a `capabilities()` method it reports its own features."""

    async def execute(self, prompt: str, **kwargs: Any) -> Any:
        """Given `system_prompt=`. Returns text, or a dict or object with `content` and perhaps `error`."""


def quoted_prompt(messages: MessageList) -> str:
    """A transcript as one prompt. Each entry is a line of JSON, so no text can pose as another speaker."""
    *earlier, last = [entry for entries in messages.derive(_entries) for entry in entries]
    is_prompt = last["role"] == "user"
    if is_prompt and not earlier:
        return str(last["text"])
    lines = "\n".join(to_json(entry).decode() for entry in (earlier if is_prompt else [*earlier, last]))
    then = (
        f"The user now says:\n{last['text']}"
        if is_prompt
        else "Carry on from there. Do not repeat those calls."
    )
    return f"This is the conversation so far, as one JSON object a line:\n{lines}\n\n{then}"


def _entries(message: ModelMessage) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for part in message.parts:
        match part:
            case SystemPromptPart():
                entries.append({"role": "system", "text": part.content})
            case UserPromptPart():
                entries.append({"role": "user", "text": part.text})
            case TextPart():
                entries.append({"role": "assistant", "text": part.content})
            case ToolCallPart():
                entries.append({"role": "assistant", "calls": part.tool_name, "with": part.args_as_dict()})
            case RetryPromptPart(tool_name=None):
                entries.append({"role": "user", "text": part.model_response_str()})
            case ToolReturnPart() | RetryPromptPart():
                entries.append({"role": "tool", "name": part.tool_name, "result": part.model_response_str()})
    return entries


def _text_of(reply: Any, name: str) -> str:
    if isinstance(reply, str):
        return reply
    content, error = (
        reply.get(key) if isinstance(reply, Mapping) else getattr(reply, key, None)
        for key in ("content", "error")
    )
    if error or not isinstance(content, str):
        raise RuntimeFailedError(
            f"{name} failed: {error or f'it returned {type(reply).__name__}, not text'}."
        )
    return content


class TextRuntime(Runtime):
    """A `CliBackendProtocol`, or a resolver's `RuntimeProtocol`, given as `runtime=`."""

    text_only = True

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.id = getattr(backend, "id", None) or type(backend).__name__

    def capabilities(self) -> RuntimeCapabilityMatrix:
        declared = getattr(self._backend, "capabilities", None)
        return declared() if declared else REDUCED_FEATURES

    async def run_turn(self, context: PreparedTurnContext) -> str:
        execute = getattr(self._backend, "aexecute", None) or self._backend.execute
        transcript = context.transcript
        reply = await execute(quoted_prompt(transcript.messages), system_prompt=transcript.system_prompt)
        return _text_of(reply, self.id)


class TextModel(Model):
    """What a resolver returned in place of an `LLMRuntimeWrapper`, as the native loop's model."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.model_name, self.provider = backend.model_ref, backend.provider

    async def request(
        self,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        emit: Emit | None = None,
    ) -> ModelResponse:
        if parameters.tools:
            raise RuntimeFailedError(f"{self.model_name} takes only text, so it cannot be offered tools.")
        reply = await self._backend.aexecute(
            quoted_prompt(messages), system_prompt=parameters.instructions, **settings
        )
        text = TextPart(_text_of(reply, self.model_name))
        response = ModelResponse([text], model_name=self.model_name, provider_name=self.provider)
        if emit:
            emit_whole(response, emit)
        return response
