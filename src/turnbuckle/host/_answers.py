"""Checks answers before they are recorded, so that an invalid answer does not cost a waiting call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.gate._answers import AnswerEntry, match_answers
from turnbuckle.gate._state import LedgerState
from turnbuckle.host._cli_tools import is_marked
from turnbuckle.host._compiled import CompiledAgent
from turnbuckle.host._replies import check_reply
from turnbuckle.host._session import open_calls
from turnbuckle.messages import ModelResponse
from turnbuckle.tools import Tool
from turnbuckle.turn.journal import Answered, TurnStarted
from turnbuckle.turn.pending import Answers, PendingCall, ToolApproved, ToolOutcome
from turnbuckle.turn.session import SessionState


class CannotRun(UserError):
    """An approved call does not fit this version of the agent. The call keeps its question and its answer."""


def take_answers(
    state: LedgerState, answers: Answers | None, among: Sequence[PendingCall] | None = None
) -> list[AnswerEntry]:
    """Like the gate's `match_answers`, but this also refuses a pasted reply that cannot be acted on."""
    entries = match_answers(state, answers, among)
    for entry in entries:
        question = state.questions[entry.question_id]
        if (
            question.kind == "handoff"
            and isinstance(entry, Answered)
            and isinstance(entry.answer, ToolOutcome)
        ):
            check_reply(state, question, entry.answer)
    return entries


def check_approvals(state: SessionState, entries: Sequence[AnswerEntry], compiled: CompiledAgent) -> None:
    """Refuse to go on if an approved call could not run, as when a new version has renamed its tool."""
    answers = state.answers | {e.question_id: e.answer for e in entries if isinstance(e, Answered)}
    for question, args in waiting_calls(state):
        answer = answers.get(question.id)
        if not isinstance(answer, ToolApproved) or question.expired:
            continue
        if answer.override_args is None:
            if problem := why_it_cannot_run(compiled, question, args):
                raise cannot_run(question, problem)
        elif problem := why_it_cannot_run(compiled, question, answer.override_args):
            if question.tool_name not in compiled.bound_tools or question.id in state.answers:
                raise cannot_run(question, problem)
            raise UserError(
                f"The override_args for {question.tool_name} replace all its arguments, and are not valid. "
                f"{problem}"
            )


def missing_capabilities(turn: TurnStarted, compiled: CompiledAgent) -> list[str]:
    """The capabilities that the turn began with and this agent lacks. One of them may be a guard."""
    return list(Counter(turn.capabilities) - Counter(compiled.names))


def waiting_calls(state: SessionState) -> list[tuple[PendingCall, Any]]:
    """The open questions about the agent's own tools, each with the arguments that its call would use."""
    last = state.messages[-1] if state.messages else None
    if isinstance(last, ModelResponse) and is_marked(last):  # a runtime's own tool
        return []
    found = []
    for part in open_calls(state):
        if (call := state.calls.get(part.tool_call_id)) and call.live_questions:
            answers = (state.answers.get(question.id) for question in call.own_questions)
            overrides = [a.override_args for a in answers if isinstance(a, ToolApproved) and a.override_args]
            own = (question for question in call.live_questions if not question.path)
            found += [(question, overrides[-1] if overrides else part.args) for question in own]
    return found


def why_it_cannot_run(compiled: CompiledAgent, question: PendingCall, args: Any) -> str | None:
    """Return why this agent cannot run the call, as far as that is known before a turn starts, or None."""
    if (bound := compiled.bound_tools.get(question.tool_name)) is None:
        lists_more = compiled.varies_by_run or any(part.changing_toolsets for part in compiled.parts)
        return None if lists_more or compiled.reads_loads else no_such_tool(question.tool_name)
    if compiled.varies_by_run or any(
        hook.point.name.count("tool_validate") for p in compiled.parts for hook in p.hooks
    ):
        return None  # a hook may still fix the arguments
    return _invalid(bound.tool, args)


def _invalid(tool: Tool, args: Any) -> str | None:
    try:
        tool.validate(args)
    except ModelRetry as invalid:
        return invalid.message
    return None


def no_such_tool(name: str) -> str:
    return f"The agent has no tool named {name!r}."


def cannot_run(question: PendingCall, problem: str) -> CannotRun:
    return CannotRun(
        f"The approved call of {question.tool_name} cannot run on this version of the agent. {problem} "
        "It still waits. Resume with the version that asked, deny the call, or use sessions.cancel."
    )
