"""The embedded model: llama.cpp on this machine, with no key and no server to set up."""

from __future__ import annotations

import asyncio

from msgspec.structs import replace

from turnbuckle.llm.llm import LLM
from turnbuckle.llm.local._engine import context_window, engine_for
from turnbuckle.llm.local._weights import DEFAULT
from turnbuckle.messages import Emit, MessageList, ModelResponse
from turnbuckle.models import Model, ModelRequestParameters, check_allow_model_requests
from turnbuckle.settings import ModelSettings

__all__ = ["LocalModel"]


class LocalModel(Model):
    """A model that llama.cpp runs on this machine.

    `name` is a GGUF file, a Hugging Face repository of such files, or empty for the default model.

    Constructing one does nothing. The first request downloads and loads the model, and every `LocalModel` of
    that name then shares it until the process ends.
    """

    provider = "local"

    def __init__(self, name: str = "") -> None:
        self.model_name = name.strip() or DEFAULT

    def __repr__(self) -> str:
        return f"LocalModel({self.model_name!r})"

    @property
    def context_window(self) -> int:
        return context_window()

    async def request(
        self,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        emit: Emit | None = None,
    ) -> ModelResponse:
        """Ask the model.

        Raises `UserError` if it cannot be fetched or loaded, and the next request tries again.
        """
        check_allow_model_requests()  # before any weights are downloaded
        engine = engine_for(self.model_name)
        url = await asyncio.wrap_future(engine.url)
        llm = LLM("local", api_base=f"{url}/v1", api_key=engine.key, context_window=self.context_window)
        response = await llm.request(messages, settings, parameters, emit)
        return replace(response, provider_name=self.provider, model_name=self.model_name)
