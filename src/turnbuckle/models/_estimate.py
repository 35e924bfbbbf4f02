"""Rough token counts for the models that have no tokenizer, so that usage limits can be tested."""

from __future__ import annotations

import re

from turnbuckle._text import to_json
from turnbuckle.messages import MessageList, ModelMessage, ModelResponse
from turnbuckle.turn.definitions import ModelRequestParameters
from turnbuckle.usage import RequestUsage

_TOKEN = re.compile(r"\w{1,8}")
_REQUEST_OVERHEAD = 50


def estimate_usage(
    messages: MessageList, parameters: ModelRequestParameters, response: ModelResponse
) -> RequestUsage:
    sent = sum(messages.derive(_message_tokens)) + _tokens(parameters.instructions)
    return RequestUsage(input_tokens=_REQUEST_OVERHEAD + sent, output_tokens=_message_tokens(response))


def _message_tokens(message: ModelMessage) -> int:
    return sum(
        _tokens(getattr(part, field, None))
        for part in message.parts
        for field in ("tool_name", "args", "content")
    )


def _tokens(value: object) -> int:
    if value is None:
        return 0
    if isinstance(value, tuple):  # a prompt with media, whose bytes are not text
        return sum(_tokens(item) for item in value if isinstance(item, str))
    return len(_TOKEN.findall(value if isinstance(value, str) else to_json(value).decode()))
