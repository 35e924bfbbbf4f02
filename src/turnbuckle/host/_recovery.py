"""Reading from a session's state what its last writer left open."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from hashlib import sha256

from turnbuckle.host._family import child_id, lifted
from turnbuckle.messages import ModelResponse, ToolCallPart
from turnbuckle.turn import journal
from turnbuckle.turn.pending import PendingCall
from turnbuckle.turn.session import CallState, SessionState

_MAX_UNASKED = 5
"""Attempts at an idempotent call that may be cut short. It could be what kills each worker that takes it."""


def open_calls(state: SessionState) -> list[ToolCallPart]:
    last = state.messages[-1] if state.messages else None
    return last.tool_calls if isinstance(last, ModelResponse) else []


def doubts(state: SessionState, children: Mapping[str, SessionState]) -> list[journal.Asked]:
    """A question for each call that a dead writer left running and that may not simply run again.

    A handoff may run again, but what its child left in doubt is asked first.
    """
    asked = []
    for part in open_calls(state):
        call = state.calls.get(part.tool_call_id)
        if call is None or call.live_questions or call.result:
            continue
        assert state.turn is not None
        if call.unfinished and (child := children.get(child_id(state.turn, part.tool_call_id))):
            inner = [question for entry in doubts(child, children) for question in entry.questions]
            if questions := [q for q in (*child.pending, *inner) if q.id not in state.answers]:
                asked.append(journal.Asked(part.tool_call_id, lifted(child, questions)))
        elif intent := _not_to_repeat(call):
            # The id is derived, so that a reader can name the question before any writer has stored it.
            name = sha256(f"{state.turn.turn_id}:{intent.tool_call_id}:{intent.attempt}".encode()).hexdigest()
            question = PendingCall(
                id=f"ask_{name[:16]}",
                kind="outcome_unknown",
                tool_name=intent.tool_name,
                tool_call_id=intent.tool_call_id,
                args=intent.args,
                reason="The process ended while this call ran, so it may or may not have taken effect.",
                effects=intent.effects,
                targets=intent.targets,
                digest=intent.digest,
                asked_at=datetime.now(UTC),
            )
            asked.append(journal.Asked(intent.tool_call_id, (question,)))
    return asked


def _not_to_repeat(call: CallState) -> journal.Intent | None:
    worn_out = sum(map(call.was_unknown, call.intents)) + 1 >= _MAX_UNASKED
    return next((intent for intent in call.unfinished if worn_out or not intent.idempotent), None)
