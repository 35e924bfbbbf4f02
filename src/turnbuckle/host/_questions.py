"""The questions of a turn's calls: putting them to handlers, and what each answer does to its call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from turnbuckle._text import to_plain
from turnbuckle.hooks._compiler import Chains, in_capability
from turnbuckle.host._answers import match_answers
from turnbuckle.host._authority import Authority
from turnbuckle.host._decision import Call
from turnbuckle.host._events import Events
from turnbuckle.host._kit import Slot
from turnbuckle.host._results import INTERRUPTED, denied, last_word, returned
from turnbuckle.host._session import Conclusion, Session, Writable
from turnbuckle.messages import (
    ToolCallPart,
    ToolResultPart,
    ToolReturnPart,
)
from turnbuckle.policy import Action
from turnbuckle.turn.pending import DeferredToolRequests, PendingCall, ToolApproved, ToolDenied, ToolOutcome
from turnbuckle.turn.receipt import Receipt
from turnbuckle.turn.run_context import RunContext
from turnbuckle.turn.session import CallState


class Questions:
    def __init__(self, session: Session, authority: Authority, runtime: str, events: Events) -> None:
        self._session = session
        self._state = session.state
        self._authority = authority
        self._runtime = runtime
        self._events = events

    def is_ready(self, call: ToolCallPart) -> bool:
        state = self._state.calls.get(call.tool_call_id)
        if state is None:
            return True
        questions = state.live_questions
        settled = any(question.id in self._state.answers or question.expired for question in questions)
        return state.result is None and (settled or not questions)

    async def ask_inline(
        self, calls: Sequence[ToolCallPart], offered: set[str], chains: Chains, ctx: RunContext[Any]
    ) -> bool:
        """Put the new questions to the hooks, and say whether any was answered."""
        if chains.deferred_tool_calls is None:
            return False
        states = (self._state.calls.get(call.tool_call_id) for call in calls)
        questions = DeferredToolRequests(
            replace(question, args=to_plain(question.args))  # a copy, so that a hook cannot edit the record
            for state in states
            for question in (state.live_questions if state else ())
            if question.id not in offered
            and question.id not in self._state.answers
            and self._may_answer(question)
        )
        if not questions:
            return False
        offered.update(question.id for question in questions)
        await self._events.settle()
        answers = await chains.deferred_tool_calls(in_capability(ctx), {"requests": questions})
        entries = match_answers(self._state, answers, among=questions)
        if self._authority.parent:  # its caller has had no say on other arguments
            entries = [entry for entry in entries if getattr(entry.answer, "override_args", None) is None]
        if entries:
            await self._session.commit(*entries)
        return bool(entries)

    def _may_answer(self, question: PendingCall) -> bool:
        """A child's hooks may not approve what its caller would have had to ask about."""
        if self._authority.parent is None or question.kind == "external":
            return True
        if question.kind == "outcome_unknown" or (
            question.effects and question.digest in self._session.in_doubt
        ):
            return False
        action = Action(
            tool_name=question.tool_name,
            effects=question.effects,
            targets=question.targets,
            session_ids=self._authority.session_ids,
        )
        decision = self._authority.parent.decide(action)
        return decision.verdict == "allow" and not decision.spend

    def ending(
        self, part: ToolCallPart, history: CallState, slot: Slot | None
    ) -> tuple[ToolResultPart, Sequence[Writable]] | None:
        """The result and record of a call that was denied, expired, or ran in a process that then died."""
        if not history.live_questions:
            may_repeat = slot and slot.tool.idempotent and history.intents and history.intents[-1].idempotent
            return (last_word(part, history), ()) if history.intents and not may_repeat else None
        question = history.live_questions[0]
        answer = self._state.answers.get(question.id)
        if question.path:
            return None
        if isinstance(answer, ToolOutcome):
            if slot:
                return None
            # The tool is gone, but what happened still happened.
            result = replace(returned(part, answer.value), outcome="failed" if answer.failed else "success")
            return result, self._report(question, history, answer)
        if isinstance(answer, ToolDenied):
            message, reason = answer.message, f"Denied by {answer.by or 'an approver'}: {answer.message}"
        elif question.expired:
            message = reason = "The call was not run, because its approval expired."
        else:
            return None
        if question.kind == "outcome_unknown":  # its attempt has a receipt, and there is no new one
            text = f"{INTERRUPTED} It was not run again. {message}"
            return ToolReturnPart(part.tool_name, text, part.tool_call_id, "interrupted"), ()
        return denied(part, message, history), [self.refusal(history, reason)]

    def take_answer(self, call: Call, history: CallState) -> tuple[str, Any] | None:
        """Put the call's answer on it. If that replaces the arguments, return its id and those."""
        override = None
        for question in history.asked:
            answer = None if question.path else self._state.answers.get(question.id)
            if isinstance(answer, ToolApproved):
                call.ctx = replace(call.ctx, tool_call_approved=True)
                if answer.override_args is not None:
                    override = question.id, answer.override_args
            elif isinstance(answer, ToolOutcome):
                call.reported = answer
                call.unrecorded += self._report(question, history, answer)
        return override

    def _report(self, question: PendingCall, history: CallState, outcome: ToolOutcome) -> list[Receipt]:
        if question.kind == "outcome_unknown":  # the attempt already has its one receipt
            return []
        allowed_by = (
            history.intents[-1].allowed_by if history.intents and question.kind == "external" else None
        )
        facts = {"reason": f"Reported by {outcome.by or 'the caller'}.", "reported": True}
        return [
            self._receipt(question, "failed" if outcome.failed else "passed", allowed_by=allowed_by, **facts)
        ]

    def refusal(self, history: CallState, reason: str) -> Writable:
        """The record of a question that is refused. Work that its tool sent out may go on regardless."""
        if history.sent_out:
            return Conclusion(history.sent_out, "unknown", reason)
        return self._receipt(history.asked[-1], "denied", reason=reason)

    def _receipt(self, question: PendingCall, status: Any, **facts: Any) -> Receipt:
        return self._session.receipt(
            question.tool_call_id,
            question.tool_name,
            status,
            runtime=self._runtime,
            effects=question.effects,
            targets=question.targets,
            args=question.args,
            **facts,
        )
