"""Defines `Model`, the interface between the host and whatever answers a request, and models for tests."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from turnbuckle._record import Editable
from turnbuckle.exceptions import UserError
from turnbuckle.messages import Emit, MessageList, ModelMessage, ModelResponse, PartEndEvent, PartStartEvent
from turnbuckle.native_tools import AbstractNativeTool
from turnbuckle.settings import ModelSettings, merge_settings
from turnbuckle.turn.definitions import ModelRequestParameters

__all__ = ["Model", "ModelRequestContext", "ModelRequestParameters"]

ALLOW_MODEL_REQUESTS = True
"""A test suite sets this to False, so that an agent whose model it forgot to replace spends nothing."""


class Model(ABC):
    """Answers requests. One instance serves many turns at once, on any event loop."""

    model_name: str
    provider: str
    """The provider's id, as genai-prices spells it where it knows the provider."""
    runner_id: str = "provider_local_openai_compatible"
    """The runner matrix that governs what the provider itself may do."""

    @abstractmethod
    async def request(
        self,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        emit: Emit | None = None,
    ) -> ModelResponse:
        """Return the whole response. With `emit`, stream it and report each part as it comes.

        Call ids may be empty or repeated; the host makes them unique.
        """

    def supports_native_tool(self, tool: AbstractNativeTool) -> bool:
        return False

    @property
    def context_window(self) -> int | None:
        """The most tokens that a request may hold, where that is known."""
        return None


class ModelRequestContext(Editable, kw_only=True):
    """A model request as hooks see it.

    To change it, assign its fields or return a `dataclasses.replace` copy.
    """

    model: Model
    messages: Sequence[ModelMessage]
    """The history to send. A hook receives it immutable and hashable. Changes apply to this request only."""
    model_settings: ModelSettings
    model_request_parameters: ModelRequestParameters
    streaming: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "messages":
            value = MessageList(value)
        elif name == "model_settings":
            value = merge_settings(value)
        elif name == "model" and not isinstance(value, Model):
            raise UserError(f"A request's model is a Model, such as LLM(...), not {value!r:.80}.")
        msgspec.Struct.__setattr__(self, name, value)

    def __post_init__(self) -> None:
        if type(self.messages) is not MessageList:
            self.messages = MessageList(self.messages)


def check_allow_model_requests() -> None:
    if not ALLOW_MODEL_REQUESTS:
        raise UserError(
            "turnbuckle.models.ALLOW_MODEL_REQUESTS is False, so no real model may be asked. "
            "Use agent.override(model=TestModel()), or set it to True."
        )


def emit_whole(response: ModelResponse, emit: Emit) -> None:
    """Emit the stream events for a response that was not streamed."""
    for index, part in enumerate(response.parts):
        emit(PartStartEvent(index, part))
        emit(PartEndEvent(index, part))
