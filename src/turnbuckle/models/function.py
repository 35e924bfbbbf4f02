"""A model whose answers come from a function that you write."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import msgspec

from turnbuckle._text import new_id
from turnbuckle.exceptions import UserError
from turnbuckle.messages import (
    AgentStreamEvent,
    Emit,
    MessageList,
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
)
from turnbuckle.models import Model, ModelRequestParameters, emit_whole
from turnbuckle.models._estimate import estimate_usage
from turnbuckle.native_tools import AbstractNativeTool
from turnbuckle.settings import ModelSettings
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.usage import RequestUsage

__all__ = ["AgentInfo", "DeltaThinkingPart", "DeltaToolCall", "DeltaToolCalls", "FunctionModel"]


@dataclass(frozen=True, kw_only=True)
class AgentInfo:
    """Everything in a request but its messages."""

    function_tools: list[ToolDefinition]
    allow_text_output: bool
    output_tools: list[ToolDefinition]
    model_settings: ModelSettings | None
    model_request_parameters: ModelRequestParameters
    instructions: str | None


@dataclass
class DeltaToolCall:
    """The next piece of a tool call. Pieces of `name` and `json_args` are joined."""

    name: str | None = None
    json_args: str | None = None
    _: KW_ONLY
    tool_call_id: str | None = None


@dataclass(kw_only=True)
class DeltaThinkingPart:
    """The next piece of the model's reasoning."""

    content: str | None = None
    signature: str | None = None


DeltaToolCalls: TypeAlias = dict[int, DeltaToolCall]
_Reply: TypeAlias = ModelResponse | str
_Function: TypeAlias = Callable[[list[ModelMessage], AgentInfo], _Reply | Awaitable[_Reply]]
_Stream: TypeAlias = AsyncIterator[str | DeltaToolCalls | dict[int, DeltaThinkingPart]]


class FunctionModel(Model):
    """A model that answers by calling `function` or `stream_function`.

    If you give only one of them, it serves every request. If you give both, `stream_function` serves the
    streamed requests.

    `function` returns a response or a string; a sync one runs in a thread. `stream_function` is an async
    generator of text, or of dicts that map a key of your choice for each part to its next piece.
    """

    provider = "function"

    def __init__(
        self,
        function: _Function | None = None,
        *,
        stream_function: Callable[[list[ModelMessage], AgentInfo], _Stream] | None = None,
        model_name: str | None = None,
    ) -> None:
        if function is None and stream_function is None:
            raise UserError("FunctionModel needs a function or a stream_function of (messages, info).")
        self.function = function
        self.stream_function = stream_function
        names = (getattr(each, "__name__", "") for each in (function, stream_function))
        self.model_name = model_name or f"function:{':'.join(names)}"

    def supports_native_tool(self, tool: AbstractNativeTool) -> bool:
        return True

    async def request(
        self,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        emit: Emit | None = None,
    ) -> ModelResponse:
        info = AgentInfo(
            function_tools=list(parameters.function_tools),
            allow_text_output=parameters.allow_text_output,
            output_tools=list(parameters.output_tools),
            model_settings=settings or None,
            model_request_parameters=parameters,
            instructions=parameters.instructions,
        )
        if self.stream_function and (emit or not self.function):
            response = await _assemble(self.stream_function(list(messages), info), emit or _ignore)
        else:
            response = await _call(self.function, list(messages), info)
            if emit:
                emit_whole(response, emit)
        has_usage = response.usage != RequestUsage()
        return msgspec.structs.replace(
            response,
            usage=response.usage if has_usage else estimate_usage(messages, parameters, response),
            model_name=response.model_name or self.model_name,
            provider_name=response.provider_name or self.provider,
        )


async def _call(function: Any, messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    if inspect.iscoroutinefunction(function):
        reply = function(messages, info)
    else:
        reply = await asyncio.to_thread(function, messages, info)
    if inspect.isawaitable(reply):
        reply = await reply
    if isinstance(reply, str):
        return ModelResponse([TextPart(reply)])
    if not isinstance(reply, ModelResponse):
        raise UserError(f"A FunctionModel's function must return a ModelResponse or a str, not {reply!r}.")
    return reply


def _ignore(event: AgentStreamEvent) -> None:
    """The listener of a request that is not streamed."""


@dataclass
class _Draft:
    """A part that is still arriving."""

    index: int
    kind: type
    pieces: list[str] = field(default_factory=list)
    name: str = ""
    call_id: str = field(default_factory=lambda: new_id("call"))
    signature: str | None = None

    def add(self, piece: str | DeltaToolCall | DeltaThinkingPart) -> AgentStreamEvent:
        delta: TextPartDelta | ThinkingPartDelta | ToolCallPartDelta
        if isinstance(piece, DeltaToolCall):
            self.name += piece.name or ""
            self.call_id = piece.tool_call_id or self.call_id
            delta = ToolCallPartDelta(text := piece.json_args or "", self.call_id)
        elif isinstance(piece, DeltaThinkingPart):
            self.signature = piece.signature or self.signature
            delta = ThinkingPartDelta(text := piece.content or "")
        else:
            delta = TextPartDelta(text := piece)
        self.pieces.append(text)
        return (
            PartDeltaEvent(self.index, delta)
            if len(self.pieces) > 1
            else PartStartEvent(self.index, self.part())
        )

    def part(self) -> ModelResponsePart:
        text = "".join(self.pieces)
        if self.kind is DeltaToolCall:
            return ToolCallPart(self.name, text, self.call_id)
        return ThinkingPart(text, self.signature) if self.kind is DeltaThinkingPart else TextPart(text)


async def _assemble(stream: _Stream, emit: Emit) -> ModelResponse:
    if not isinstance(stream, AsyncIterator):
        raise UserError("A stream_function must be an async generator: use `async def` and `yield`.")
    drafts: dict[tuple[type, object], _Draft] = {}
    try:
        async for item in stream:
            pieces: dict[Any, Any] = item if isinstance(item, dict) else {None: item}
            for key, piece in pieces.items():
                if not isinstance(piece, str | DeltaToolCall | DeltaThinkingPart):
                    raise UserError(f"A stream_function must yield text or a dict of deltas, not {item!r}.")
                draft = drafts.get((type(piece), key))
                if draft is None:
                    draft = drafts[type(piece), key] = _Draft(len(drafts), type(piece))
                emit(draft.add(piece))
            await asyncio.sleep(0)  # lets the listener run between pieces, as it would on a socket
    finally:
        if inspect.isasyncgen(stream):
            await stream.aclose()
    parts = [draft.part() for draft in drafts.values()]
    for index, part in enumerate(parts):
        emit(PartEndEvent(index, part))
    return ModelResponse(parts)
