"""Builds what the model is told about a call: its value, its denial, or that it did not finish."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from turnbuckle._text import to_json, to_plain
from turnbuckle.gate._request import Denied, Reported, Unknown
from turnbuckle.messages import Media, ToolCallPart, ToolResultPart, ToolReturn, ToolReturnPart
from turnbuckle.turn.pending import EarlierAttempt
from turnbuckle.turn.session import CallState

INTERRUPTED = "The call was interrupted, and it is not known whether it took effect."
_NOT_RUN = "The call was not run, because the turn ended first."
_RESULT_LOST = "The call ran and succeeded, but its result was lost. Do not repeat it."
_FAILED = "The call ran and failed."
_MAY_HAVE_ACTED = "It may have taken effect, so check before you make it again."
_MAX_LISTED = 20


def ended_early(call: ToolCallPart, ending: Denied | Unknown, history: CallState) -> ToolResultPart:
    """What the model is told about a call that the gate will not run."""
    if isinstance(ending, Denied):
        message = f"The call was denied. {ending.reason}" if ending.by_policy else ending.reason
        if history.ran:
            message += " An earlier attempt at this call did run."
        return ToolReturnPart(call.tool_name, message, call.tool_call_id, "denied")
    if ending.refusal is None:
        return closing_result(call, history)
    text = f"{INTERRUPTED} It was not run again. {ending.refusal}"
    return ToolReturnPart(call.tool_name, text, call.tool_call_id, "interrupted")


def reported_result(call: ToolCallPart, reported: Reported) -> ToolReturnPart:
    return replace(returned(call, reported.value), outcome="failed" if reported.failed else "success")


def with_doubts(result: ToolResultPart, doubts: Sequence[EarlierAttempt]) -> ToolResultPart:
    """Add to a result a note of what may have taken effect, unless it already says so."""
    notes = []
    others = [attempt for attempt in doubts if attempt.tool_call_id != result.tool_call_id]
    said = isinstance(result.content, str) and (
        result.content.endswith((_MAY_HAVE_ACTED, _RESULT_LOST)) or INTERRUPTED in result.content
    )
    if len(others) < len(doubts) and not said:
        notes.append(f"The call did run. {_MAY_HAVE_ACTED}")
    if others:
        listed = "; ".join(
            f"{attempt.tool_name} with {to_json(attempt.args).decode():.200}"
            for attempt in others[:_MAX_LISTED]
        )
        more = f", and {len(others) - _MAX_LISTED} more" if len(others) > _MAX_LISTED else ""
        notes.append(
            f"These calls inside it ran and may have taken effect, so do not repeat them: {listed}{more}."
        )
    if not notes:
        return result
    note = " ".join(notes)
    return replace(
        result,
        content=f"{result.content}\n{note}" if isinstance(result.content, str) else [result.content, note],
    )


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


def closing_result(
    call: ToolCallPart, history: CallState | None, reported: Reported | None = None
) -> ToolResultPart:
    """What the model is told about a call that will get no further."""
    name, call_id = call.tool_name, call.tool_call_id
    if history and history.result:
        result: ToolResultPart = history.result
        return result
    if reported:
        status, in_doubt = "failed" if reported.failed else "passed", False
    elif history and history.intents:
        last = history.intents[-1]
        status, in_doubt = history.status_of(last) or "unknown", history.left_in_doubt(last)
    else:
        return ToolReturnPart(name, _NOT_RUN, call_id, "interrupted")
    if status == "passed":
        return ToolReturnPart(name, _RESULT_LOST, call_id)
    if status == "failed":
        return ToolReturnPart(
            name, f"{_FAILED} {_MAY_HAVE_ACTED}" if in_doubt else _FAILED, call_id, "failed"
        )
    return ToolReturnPart(name, INTERRUPTED, call_id, "interrupted")
