"""Reading from the journal what a turn has used, so that its totals and limits hold across resumes.

A response in the transcript carries its own usage. Any other request is kept as a value of the session.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

from turnbuckle._text import new_id, to_plain
from turnbuckle.messages import ModelResponse
from turnbuckle.turn.journal import ValueSet
from turnbuckle.turn.session import SessionState
from turnbuckle.usage import RequestUsage, RunUsage

SIDE_REQUEST = "side_request:"
"""How the key of such a value begins. The turn's id follows."""

Request: TypeAlias = tuple[RequestUsage, str | None, str | None]
"""Its usage, provider and model."""


def request_of(response: ModelResponse) -> Request:
    return response.usage, response.provider_name, response.model_name


def side_request(turn_id: str | None, response: ModelResponse) -> ValueSet:
    return ValueSet(new_id(f"{SIDE_REQUEST}{turn_id}:"), to_plain(request_of(response)))


def read_side_request(value: Any) -> Request:
    request: Request = msgspec.convert(value, Request)
    return request


def add_usage(state: SessionState, usage: RunUsage) -> None:
    """Count what the session's latest turn has used so far."""
    for message in state.messages[state.turn_start :]:
        if isinstance(message, ModelResponse):
            usage.add(*request_of(message))
            usage.tool_calls += len(message.tool_calls)
    for request in _side_requests(state):
        usage.add(*request)
    nested = {receipt.tool_call_id for receipt in state.receipts if "/" in receipt.tool_call_id}
    usage.tool_calls += sum(not state.messages.has_call_id(id) for id in nested)


def _side_requests(state: SessionState) -> Iterator[Request]:
    if state.turn:
        prefix = f"{SIDE_REQUEST}{state.turn.turn_id}:"
        yield from (read_side_request(value) for key, value in state.values.items() if key.startswith(prefix))
