"""Backends that take and give only text, adapted to the one shape of a runtime or a model."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Mapping
from contextlib import aclosing
from typing import Any, Protocol, runtime_checkable

from turnbuckle.config import REDUCED_FEATURES, RuntimeCapabilityMatrix
from turnbuckle.exceptions import RuntimeFailedError, TurnbuckleError
from turnbuckle.messages import (
    Emit,
    MessageList,
    ModelResponse,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from turnbuckle.models import Model, ModelRequestParameters, emit_whole
from turnbuckle.policy import RunnerCapabilityMatrix
from turnbuckle.runtime._base import Runtime
from turnbuckle.runtime._quoting import quoted_prompt
from turnbuckle.settings import ModelSettings
from turnbuckle.turn.context import PreparedTurnContext

_END = object()


@runtime_checkable
class CliBackendProtocol(Protocol):
    """A text-only backend for `runtime=`. With a `capabilities()` method it reports its own features.

    If those include `streaming_deltas`, a streamed turn iterates over `stream(prompt, system_prompt=)`,
    which yields text, or dicts or objects with a `type` of "text" or "error" and a `content`.
    """

    def execute(self, prompt: str, **kwargs: Any) -> Any:
        """Answer `prompt`, given `system_prompt=`.

        Return text, or a dict or object with `content` and optionally `error`.

        It may be async. A sync one runs in a thread.
        """


class TextRuntime(Runtime):
    """A `CliBackendProtocol`, or a resolver's `RuntimeProtocol`, given as `runtime=`."""

    text_only = True

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.id = getattr(backend, "id", None) or type(backend).__name__

    def capabilities(self) -> RuntimeCapabilityMatrix:
        declared = getattr(self._backend, "capabilities", None)
        return declared() if declared else REDUCED_FEATURES

    def effects(self) -> RunnerCapabilityMatrix | None:
        declared = getattr(self._backend, "effects", None)
        return declared() if declared else None

    def unavailable(self, metadata: Mapping[str, Any]) -> str | None:
        declared = getattr(self._backend, "unavailable", None)
        return declared(metadata) if declared else None

    async def run_turn(self, context: PreparedTurnContext) -> str:
        backend, transcript = self._backend, context.transcript
        prompt, instructions = quoted_prompt(transcript.messages), transcript.system_prompt
        streams = self.capabilities().streaming_deltas and hasattr(backend, "stream")
        try:
            if streams and context.delivery.has_streaming():
                return await self._stream(await _ask(backend.stream, prompt, instructions), context.host.emit)
            execute = getattr(backend, "aexecute", None) or backend.execute
            return _text_of(await _ask(execute, prompt, instructions), self.id)
        except TurnbuckleError:
            raise
        except Exception as error:  # its message may quote a command line, and with that a key
            raise RuntimeFailedError(f"{self.id} failed with {type(error).__name__}.") from error

    async def _stream(self, source: Any, emit: Emit) -> str:
        texts: list[str] = []
        async with aclosing(source if inspect.isasyncgen(source) else _pieces(source)) as pieces:
            async for piece in pieces:
                kind = _field(piece, "type") or "text"
                if kind == "error":
                    raise RuntimeFailedError(f"{self.id} failed: {_field(piece, 'content')}.")
                if kind == "text" and (text := _text_of(piece, self.id)):
                    emit(
                        PartDeltaEvent(0, TextPartDelta(text)) if texts else PartStartEvent(0, TextPart(text))
                    )
                    texts.append(text)
        if whole := "".join(texts):
            emit(PartEndEvent(0, TextPart(whole)))
        return whole


async def _ask(method: Callable[..., Any], prompt: str, instructions: str | None) -> Any:
    """Call a sync or async method. If it takes no `system_prompt=`, put the instructions above the prompt."""
    keywords = {"system_prompt": instructions}
    try:
        inspect.signature(method).bind(prompt, **keywords)
    except TypeError:
        prompt, keywords = "\n\n".join(filter(None, [instructions, prompt])), {}
    if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
        result = method(prompt, **keywords)
    else:
        result = await asyncio.to_thread(method, prompt, **keywords)
    return await result if inspect.isawaitable(result) else result


async def _pieces(source: Any) -> AsyncGenerator[Any, None]:
    if isinstance(source, AsyncIterable):
        async for piece in source:
            yield piece
        return
    iterator = iter(source)
    while (piece := await asyncio.to_thread(next, iterator, _END)) is not _END:
        yield piece


def _field(reply: Any, name: str) -> Any:
    return reply.get(name) if isinstance(reply, Mapping) else getattr(reply, name, None)


def _text_of(reply: Any, name: str) -> str:
    if isinstance(reply, str):
        return reply
    content, error = _field(reply, "content"), _field(reply, "error")
    if error or not isinstance(content, str):
        raise RuntimeFailedError(
            f"{name} failed: {error or f'it returned {type(reply).__name__}, not text'}."
        )
    return content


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
