"""The rule that every provider has: a tool call and its result stay together."""

from __future__ import annotations

from collections.abc import Iterable

from turnbuckle.exceptions import UserError
from turnbuckle.messages._parts import ModelMessage, ModelResponse, RetryPromptPart, ToolReturnPart


def check_pairing(messages: Iterable[ModelMessage], edited_by: str) -> None:
    """Refuse a history in which a call and its result have been separated."""
    waiting: dict[str, str] = {}
    problem = None
    empty = True
    for message in messages:
        empty = False
        if isinstance(message, ModelResponse):
            if waiting:
                break
            waiting = {call.tool_call_id: call.tool_name for call in message.tool_calls}
            continue
        for part in message.parts:
            is_result = isinstance(part, ToolReturnPart | RetryPromptPart) and part.tool_name
            if is_result and waiting.pop(part.tool_call_id, None) is None:  # type: ignore[union-attr]
                problem = problem or f"a result of {is_result!r} without its call"
    if waiting:
        problem = f"a call of {next(iter(waiting.values()))!r} without its result"
    if problem or empty:
        raise UserError(
            f"{edited_by} left {problem or 'no message at all'} in the history, which providers refuse. "
            "Keep or drop a response with tool calls together with the request that follows it."
        )
