"""Looks up context windows, and detects servers that silently cut the start off a long prompt."""

from __future__ import annotations

import warnings
from functools import lru_cache

from turnbuckle._text import to_json
from turnbuckle.exceptions import ModelContextWindowExceededError, TurnbuckleWarning
from turnbuckle.llm._failures import Failure
from turnbuckle.messages import (
    MessageList,
    ModelMessage,
    RetryPromptPart,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from turnbuckle.models import ModelRequestParameters

# Tokenizers average about four characters, so this errs towards letting a request through.
_CHARACTERS_PER_TOKEN = 5
_SMALLEST_WINDOW = 1024


@lru_cache(maxsize=256)
def listed(provider: str, model: str) -> int | None:
    """The window in the model list that genai-prices ships."""
    import genai_prices

    try:
        return genai_prices.calc_price(genai_prices.Usage(), model, provider_id=provider).model.context_window
    except LookupError:
        return None


def check_fits(window: int, messages: MessageList, parameters: ModelRequestParameters) -> None:
    if (tokens := _estimate(messages, parameters)) > window:
        detail = f"was not asked: about {tokens} tokens do not fit its context_window of {window}."
        raise Failure(ModelContextWindowExceededError, detail, status=400, retryable=False)


def warn_if_cut(
    model: str, read: int, sent_bytes: int, messages: MessageList, parameters: ModelRequestParameters
) -> None:
    suspect = _SMALLEST_WINDOW <= read < 0.7 * sent_bytes / _CHARACTERS_PER_TOKEN  # the estimate is no higher
    if suspect and read < 0.7 * _estimate(messages, parameters):
        warnings.warn(
            f"{model} read {read} tokens, far fewer than were sent, so the server probably cut the prompt. "
            "Raise its context size (OLLAMA_CONTEXT_LENGTH on Ollama) and declare it with "
            "LLM(context_window=...).",
            TurnbuckleWarning,
            stacklevel=2,
        )


def _estimate(messages: MessageList, parameters: ModelRequestParameters) -> int:
    return (sum(messages.derive(_message_size)) + parameters.derive(_fixed_size)) // _CHARACTERS_PER_TOKEN


def _fixed_size(parameters: ModelRequestParameters) -> int:
    tools = [(tool.name, tool.description, tool.parameters_json_schema) for tool in parameters.tools]
    return len(parameters.instructions or "") + len(to_json(tools))


def _message_size(message: ModelMessage) -> int:
    size = 0
    for part in message.parts:
        if isinstance(part, TextPart | SystemPromptPart):
            size += len(part.content)
        elif isinstance(part, UserPromptPart):
            size += len(part.text)
        elif isinstance(part, ToolReturnPart | RetryPromptPart):
            size += len(part.model_response_str())
        elif isinstance(part, ToolCallPart):
            size += len(part.args_as_json_str())
    return size
