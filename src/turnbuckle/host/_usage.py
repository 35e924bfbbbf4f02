"""Reading from the journal what a turn has used, so that its totals and limits hold across resumes.

A response in the transcript carries its own usage. Any other request is kept as a value of the session.
A reply that was given while a call waited has limits of its own, so talk cannot use up the turn's.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

from turnbuckle._text import new_id, to_plain
from turnbuckle.host._session import Session
from turnbuckle.messages import ModelResponse
from turnbuckle.turn.envelope import envelope_of
from turnbuckle.turn.journal import ValueSet
from turnbuckle.turn.session import SessionState
from turnbuckle.usage import RequestUsage, RunUsage

SIDE_REQUEST = "side_request:"
"""The key prefix of such a value. The turn's id follows it."""

Request: TypeAlias = tuple[RequestUsage, str | None, str | None]
"""A request's usage, provider and model."""


def request_of(response: ModelResponse) -> Request:
    return response.usage, response.provider_name, response.model_name


def side_request(turn_id: str | None, response: ModelResponse) -> ValueSet:
    return ValueSet(new_id(f"{SIDE_REQUEST}{turn_id}:"), to_plain(request_of(response)), "turnbuckle")


def read_side_request(value: Any) -> Request:
    request: Request = msgspec.convert(value, Request)
    return request


def catch_up(usage: RunUsage, session: Session) -> None:
    """Count what the session's latest turn and its delegations have used, unless `usage` already has."""
    if session.turn.turn_id in usage._turns:
        return
    usage._turns.add(session.turn.turn_id)
    for state in (session.state, *session.children.values()):
        for message in state.messages[state.turn_start :]:
            if isinstance(message, ModelResponse) and not envelope_of(message):
                usage.add(*request_of(message))
        for request in _side_requests(state):
            usage.add(*request)
        usage.tool_calls += state.calls_begun


def _side_requests(state: SessionState) -> Iterator[Request]:
    if state.turn:
        prefix = f"{SIDE_REQUEST}{state.turn.turn_id}:"
        yield from (
            read_side_request(value) for key, value in state.builtin_values.items() if key.startswith(prefix)
        )
