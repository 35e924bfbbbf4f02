"""The question of a copy-and-paste runtime, and the response that its answer stands for.

The question belongs to no tool call. It is kept under `REPLY` until the next message, so neither the
prompt nor the pasted text enters the transcript.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from turnbuckle._text import new_id
from turnbuckle.exceptions import AgentRunError, UserError
from turnbuckle.gate._ledger import now
from turnbuckle.gate._state import LedgerState
from turnbuckle.host._session import Session
from turnbuckle.messages import MessageList, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from turnbuckle.turn.journal import Asked
from turnbuckle.turn.pending import PendingCall, ToolDenied, ToolOutcome
from turnbuckle.turn.session import REPLY

if TYPE_CHECKING:
    from turnbuckle.host._pasted import Reply

_HELD = "answer_after_actions"


async def replied(session: Session, runtime: str, prompt: str, *, has_tools: bool) -> ModelResponse | None:
    """Return the pasted reply as a response, or None until it arrives. Ask for it if no question is open."""
    state = session.state
    if REPLY not in state.calls or not state.calls[REPLY].questions:
        question = PendingCall(
            id=new_id("ask"),
            kind="handoff",
            tool_name=runtime,
            tool_call_id=new_id("handoff"),
            args={"prompt": prompt},
            reason=f"Give this prompt to {runtime}, and resume with its reply.",
            asked_at=now(),
            metadata={"has_tools": has_tools},
        )
        await session.commit(Asked(REPLY, (question,)))
    (question,) = state.calls[REPLY].questions
    answer = state.answers.get(question.id)
    if answer is None:
        return None
    if not isinstance(answer, ToolOutcome) or answer.failed:
        await session.commit(Asked(REPLY, ()))
        why = answer.message if isinstance(answer, ToolDenied) else getattr(answer, "value", "")
        raise AgentRunError(f"The handoff to {runtime} was declined, so the turn has ended. {why!s:.500}")
    reply = _read(question, answer)
    if not reply.actions:
        return ModelResponse([TextPart(reply.answer or "")], model_name=runtime, finish_reason="stop")
    return ModelResponse(
        [ToolCallPart(name, args) for name, args in reply.actions],
        model_name=runtime,
        finish_reason="tool_call",
        metadata={_HELD: reply.answer} if reply.answer else None,
    )


def standing_answer(messages: MessageList) -> ModelResponse | None:
    """Return the answer that was pasted with the latest actions, provided that all of them succeeded."""
    if len(messages) < 2 or not isinstance(response := messages[-2], ModelResponse):
        return None
    answer = (response.metadata or {}).get(_HELD)
    if answer and all(type(p) is ToolReturnPart and p.outcome == "success" for p in messages[-1].parts):
        return ModelResponse([TextPart(answer)], model_name=response.model_name, finish_reason="stop")
    return None


def check_reply(state: LedgerState, question: PendingCall, outcome: ToolOutcome) -> None:
    """Raise `UserError` for a reply that cannot be acted on, before it uses up its question."""
    if outcome.failed or not _read(question, outcome).actions or state.turn is None:
        return
    for earlier in state.questions.values():
        answer = state.answers.get(earlier.id)
        in_this_turn = earlier.asked_at and earlier.asked_at >= state.turn.started_at
        is_same = isinstance(answer, ToolOutcome) and answer.value == outcome.value
        if is_same and in_this_turn and earlier.path == question.path:
            raise UserError(
                "The reply was not taken. This turn already acted on the very same text, and now waits for "
                "the reply to a new prompt. If the actions really are to run again, add a word to it."
            )


def _read(question: PendingCall, outcome: ToolOutcome) -> Reply:
    from turnbuckle.host._pasted import read_reply  # its patterns are slow to compile

    has_tools = (question.metadata or {}).get("has_tools", True)
    return read_reply(outcome.value, question.args["prompt"], may_be_prose=not has_tools)
