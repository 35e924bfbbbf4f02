"""`FallbackModel`: asks the next model when one fails."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

from turnbuckle.exceptions import ModelAPIError, TurnbuckleWarning, UserError
from turnbuckle.llm._refs import split_ref
from turnbuckle.llm._wire import has_remote_effects
from turnbuckle.llm.llm import LLM
from turnbuckle.messages import (
    AgentStreamEvent,
    Emit,
    MessageList,
    ModelResponse,
    StreamResetEvent,
)
from turnbuckle.models import Model, ModelRequestParameters
from turnbuckle.native_tools import AbstractNativeTool
from turnbuckle.settings import ModelSettings

__all__ = ["FallbackModel"]


class FallbackModel(Model):
    """Tries its models in order, at each request. Only that request is repeated, never a tool.

    `fallback_on` is the errors that move on to the next model, or a function that decides. A model that
    cannot take the request at all (it has no key, say, or cannot read audio) is skipped with a warning. Only
    the last model retries, unless the request sets `max_retries`. If all fail, the last error that a provider
    gave is raised, with a note for each of the others. A request that carries `MCPServerTool` never moves on
    once it is sent.
    """

    def __init__(
        self,
        first: Model | str,
        *others: Model | str,
        fallback_on: type[Exception]
        | Sequence[type[Exception]]
        | Callable[[Exception], bool] = ModelAPIError,
    ) -> None:
        self.models = tuple(as_model(model) for model in (first, *others))
        self.provider, self.runner_id = self.models[0].provider, self.models[0].runner_id
        self.model_name = f"fallback:{','.join(model.model_name for model in self.models)}"
        self._moves_on: Callable[[Exception], bool]
        if isinstance(fallback_on, type | Sequence):
            kinds = (fallback_on,) if isinstance(fallback_on, type) else tuple(fallback_on)
            if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
                raise UserError(f"fallback_on takes exception classes or one function, not {fallback_on!r}.")
            self._moves_on = lambda error: isinstance(error, kinds)
        else:
            self._moves_on = fallback_on

    def __repr__(self) -> str:
        return f"FallbackModel({', '.join(map(repr, self.models))})"

    def supports_native_tool(self, tool: AbstractNativeTool) -> bool:
        return all(model.supports_native_tool(tool) for model in self.models)

    @property
    def context_window(self) -> int | None:
        return min(filter(None, (model.context_window for model in self.models)), default=None)

    async def request(
        self,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        emit: Emit | None = None,
    ) -> ModelResponse:
        relay = _Relay(emit) if emit else None
        failures: list[tuple[str, Exception]] = []
        for position, model in enumerate(self.models, 1):
            if relay and relay.partial:
                relay(StreamResetEvent(str(failures[-1][1])))
            is_last = position == len(self.models)
            patience: ModelSettings = {} if is_last else {"max_retries": 0}
            try:
                return await model.request(messages, patience | settings, parameters, relay)
            except UserError as error:
                if not is_last:
                    warnings.warn(
                        f"Passing over {model.model_name}: {error}", TurnbuckleWarning, stacklevel=2
                    )
                failures.append((model.model_name, error))
            except Exception as error:
                if has_remote_effects(parameters) or not self._moves_on(error):
                    raise
                failures.append((model.model_name, error))
        chosen = next((e for _, e in reversed(failures) if not isinstance(e, UserError)), failures[-1][1])
        for name, failure in failures:
            if failure is not chosen:
                chosen.add_note(f"{name} failed too: {failure}")
        raise chosen


class _Relay:
    """Forwards events, and tracks whether the listener has received part of a response."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.partial = False

    def __call__(self, event: AgentStreamEvent) -> None:
        self.partial = type(event) is not StreamResetEvent
        self._emit(event)


def as_model(model: Model | str) -> Model:
    if isinstance(model, Model):
        return model
    if model == "test":
        from turnbuckle.models.test import TestModel

        return TestModel()
    if isinstance(model, str) and split_ref(model)[0] == "local":
        from turnbuckle.llm.local import LocalModel

        return LocalModel(split_ref(model)[1])
    return LLM(model)
