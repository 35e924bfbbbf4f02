"""What the model is told about a call: its value, its denial, or that it got no further."""

from __future__ import annotations

from typing import Any

from turnbuckle._text import to_plain
from turnbuckle.messages import Media, ToolCallPart, ToolResultPart, ToolReturn, ToolReturnPart
from turnbuckle.turn.pending import ToolOutcome
from turnbuckle.turn.session import CallState

INTERRUPTED = "The call was interrupted, and it is not known whether it took effect."
_NOT_RUN = "The call was not run, because the turn ended first."
_RESULT_LOST = {
    "passed": "The call ran and succeeded, but its result was lost. Do not repeat it.",
    "failed": "The call ran and failed.",
}


def denied(call: ToolCallPart, message: str, history: CallState | None) -> ToolReturnPart:
    if history and history.ran:
        message += " An earlier attempt at this call did run."
    return ToolReturnPart(call.tool_name, message, call.tool_call_id, "denied")


def returned(call: ToolCallPart, value: Any) -> ToolReturnPart:
    if type(value) is str:
        return ToolReturnPart(call.tool_name, value, call.tool_call_id)
    extra: list[Any] = []
    metadata = None
    if isinstance(value, ToolReturn):
        extra = [value.content] if isinstance(value.content, str) else list(value.content or ())
        value, metadata = value.return_value, to_plain(value.metadata)
    if isinstance(value, Media):
        value, extra = "The result is the attached file.", [value, *extra]
    elif isinstance(value, list | tuple) and any(isinstance(item, Media) for item in value):
        extra = [*(item for item in value if isinstance(item, Media)), *extra]
        value = [
            item for item in value if not isinstance(item, Media)
        ] or "The results are the attached files."
    texts = [item for item in extra if isinstance(item, str)]
    files = tuple(item for item in extra if not isinstance(item, str))
    content = to_plain([value, *texts] if texts else value)
    return ToolReturnPart(call.tool_name, content, call.tool_call_id, files=files, metadata=metadata)


def last_word(
    call: ToolCallPart, state: CallState | None, reported: ToolOutcome | None = None
) -> ToolResultPart:
    """What the model is told about a call that will get no further."""
    if state and state.result:
        return state.result
    name, call_id = call.tool_name, call.tool_call_id
    if reported:
        status: str | None = "failed" if reported.failed else "passed"
    elif state and state.intents:
        status = state.outcomes.get(len(state.intents))
    else:
        return ToolReturnPart(name, _NOT_RUN, call_id, "interrupted")
    if status in _RESULT_LOST:
        return ToolReturnPart(
            name, _RESULT_LOST[status], call_id, "success" if status == "passed" else "failed"
        )
    return ToolReturnPart(name, INTERRUPTED, call_id, "interrupted")
