"""The tool step: taking a response's calls through their hooks and the gate, to results or questions."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from turnbuckle._text import did_you_mean, to_plain
from turnbuckle.exceptions import UnexpectedModelBehavior
from turnbuckle.gate._answers import record_answers
from turnbuckle.gate._call import GatedCall
from turnbuckle.gate._decide import Ruling
from turnbuckle.gate._delegation import started_by
from turnbuckle.gate._request import CallRequest
from turnbuckle.gate._session_gate import SessionGate
from turnbuckle.hooks._compiler import Chains, in_capability
from turnbuckle.host._answers import cannot_run, no_such_tool, take_answers
from turnbuckle.host._compiled import BoundTool
from turnbuckle.host._events import Events
from turnbuckle.host._results import ended_early, reported_result, with_doubts
from turnbuckle.host._session import Session
from turnbuckle.host._tool_call import ToolCall, unused_approval
from turnbuckle.messages import (
    FunctionToolCallEvent,
    FunctionToolResultEvent,
    GateDecisionEvent,
    RetryPromptPart,
    ToolCallPart,
    ToolResultPart,
    ToolReturnPart,
)
from turnbuckle.turn.journal import Answered, CallFinished
from turnbuckle.turn.pending import DeferredToolRequests, PendingCall, ToolApproved
from turnbuckle.turn.run_context import RunContext

MAX_INLINE_ROUNDS = 100
"""Rounds in a row in which no call finishes.

A hook that changes the arguments every time, beside one that approves, would otherwise never end.
"""


class ToolStep:
    """Runs calls for one turn."""

    def __init__(self, session: Session, gate: SessionGate, events: Events, retries: int) -> None:
        self._session = session
        self._state = session.state
        self._gate = gate
        self._events = events
        self._default_retries = retries
        self._retries: dict[str | None, int] = {}
        self._announced: set[str] = set()
        self._offered: frozenset[str] = frozenset()
        """The ids of the questions that this run has put to its handlers."""

    async def run(
        self,
        calls: Sequence[ToolCallPart],
        bound_tools: Mapping[str, BoundTool],
        chains: Chains,
        ctx: RunContext[Any],
    ) -> list[ToolResultPart] | None:
        """The calls' results in call order, or None if one of them has to wait."""
        states = self._state.calls
        rounds = 0
        waited: set[object] = set()
        while True:
            await self._run_ready(calls, bound_tools, chains, ctx)
            results = [
                state.result for call in calls if (state := states.get(call.tool_call_id)) and state.result
            ]
            if len(results) == len(calls):
                return results
            # A delegation outlasts its delegate's calls, so progress shows in which calls wait, at any depth.
            waiting: set[object] = {(each.path, each.tool_call_id) for each in self._live_questions(calls)}
            rounds, waited = rounds + 1 if waiting == waited else 1, waiting
            if rounds == MAX_INLINE_ROUNDS or not await self._ask_handlers(calls, chains, ctx):
                return None

    def _live_questions(self, calls: Sequence[ToolCallPart]) -> list[PendingCall]:
        states = (self._state.calls.get(call.tool_call_id) for call in calls)
        return [question for state in states if state for question in state.live_questions]

    async def run_nested(
        self, part: ToolCallPart, bound_tools: Mapping[str, BoundTool], chains: Chains, ctx: RunContext[Any]
    ) -> ToolResultPart:
        """Run a call from inside another tool, which cannot be suspended half way."""
        if results := await self.run([part], bound_tools, chains, ctx):
            return results[0]
        reason = (
            "It would have to wait for an answer, which a call inside another tool cannot. Call it directly."
        )
        call = GatedCall(self._gate, part.tool_call_id)
        call.refuse(reason)
        result = ToolReturnPart(part.tool_name, f"The call was denied. {reason}", part.tool_call_id, "denied")
        return await self.finish(result, call)

    def count_retries(self, results: Sequence[ToolResultPart], bound_tools: Mapping[str, BoundTool]) -> None:
        """Spend a retry of each tool that the model got wrong in this step, and raise past a limit."""
        for name, result in self.tally_retries(results, bound_tools).items():
            if self._retries[name] > (limit := self._max_retries(bound_tools.get(name or ""))):
                raise UnexpectedModelBehavior(
                    f"Tool {result.tool_name!r} exceeded max retries count of {limit}. "
                    f"The last problem: {result.content:.500} Raise retries= to give the model more tries."
                )

    def tally_retries(
        self, results: Sequence[ToolResultPart], bound_tools: Mapping[str, BoundTool] | None
    ) -> dict[str | None, RetryPromptPart]:
        """Count one step's mistakes, and return them by tool. Unknown tools share a count."""
        wrong = {
            result.tool_name if bound_tools is None or result.tool_name in bound_tools else None: result
            for result in results
            if type(result) is RetryPromptPart
        }
        if self._retries:
            for name in {result.tool_name for result in results} - wrong.keys():
                self._retries.pop(name, None)
        for name in wrong:
            self._retries[name] = self._retries.get(name, 0) + 1
        return wrong

    def _max_retries(self, bound: BoundTool | None) -> int:
        return (
            self._default_retries
            if bound is None or bound.tool.max_retries is None
            else bound.tool.max_retries
        )

    def _is_ready(self, part: ToolCallPart) -> bool:
        call = self._state.calls.get(part.tool_call_id)
        if call is not None and call.phase == "waiting":
            return any(question.expired for question in call.questions)
        return call is None or call.phase != "finished"

    async def _run_ready(
        self,
        calls: Sequence[ToolCallPart],
        bound_tools: Mapping[str, BoundTool],
        chains: Chains,
        ctx: RunContext[Any],
    ) -> None:
        if len(calls) == 1 or any(
            c.tool_name in bound_tools and bound_tools[c.tool_name].definition.sequential for c in calls
        ):
            for call in calls:
                if self._is_ready(call):
                    await self._run_one(call, bound_tools, chains, ctx)
                    if call is not calls[-1]:  # a crash in the next call's hooks must not lose this outcome
                        await self._session.flush()
                if self._state.calls[call.tool_call_id].result is None:
                    return
            return
        # A call that raises lets the others finish: stopping them would leave their outcomes unknown.
        running = [self._run_one(call, bound_tools, chains, ctx) for call in calls if self._is_ready(call)]
        for error in await asyncio.gather(*running, return_exceptions=True):
            if error is not None:
                raise error

    async def _run_one(
        self, part: ToolCallPart, bound_tools: Mapping[str, BoundTool], chains: Chains, ctx: RunContext[Any]
    ) -> None:
        events, call_id = self._events, part.tool_call_id
        if events.listening and call_id not in self._announced:
            self._announced.add(call_id)
            events.emit(FunctionToolCallEvent(part))
            await events.settle()
        bound = bound_tools.get(part.tool_name)
        announce = partial(self._announce, call_id) if events.listening or events.observers else None
        call = GatedCall(self._gate, call_id, announce)
        if call_id in self._state.calls and (
            ending := call.take_up(idempotent=bool(bound and bound.tool.idempotent))
        ):
            await self.finish(ended_early(part, ending, call.history), call)
        elif bound is None:
            await self._finish_without_tool(part, call, bound_tools)
        else:
            ctx = replace(
                ctx,
                tool_name=part.tool_name,
                tool_call_id=call_id,
                retry=self._retries.get(part.tool_name, 0),
                max_retries=self._max_retries(bound),
                capability_loaded=True if bound.owner else None,
            )
            ended = await ToolCall(part, bound, call, self._session).run(chains, ctx)
            if ended.result and not (ended.failure and self._keeps_its_approval(call)):
                source = part.tool_name if ended.delivered and self._is_untrusted(bound) else None
                await self.finish(ended.result, call, delivered=ended.delivered, source=source)
            if ended.failure:
                raise ended.failure

    def _announce(self, call_id: str, request: CallRequest, ruling: Ruling) -> None:
        event = GateDecisionEvent(request.tool_name, call_id, ruling.verdict, ruling.reason, request.effects)
        self._events.emit(event)
        for observer in self._events.observers:
            observer.decided(event)

    def _keeps_its_approval(self, call: GatedCall) -> bool:
        """Whether the call keeps its approval after failing before it ran.

        It does unless a handler can approve it again.
        """
        question = unused_approval(call, self._state.answers)
        return question is not None and question.id not in self._offered

    def _is_untrusted(self, bound: BoundTool) -> bool:
        tool = bound.tool
        return tool.untrusted or (bool(tool.effects) and self._gate.authority.distrusts(tool.effects))

    async def _finish_without_tool(
        self, part: ToolCallPart, call: GatedCall, bound_tools: Mapping[str, BoundTool]
    ) -> None:
        if call.reported:  # the tool no longer exists, but its reported outcome still counts
            await self.finish(reported_result(part, call.reported), call, delivered=True)
        elif question := unused_approval(call, self._state.answers):
            raise cannot_run(question, no_such_tool(part.tool_name))
        else:
            problem = f"There is no tool {part.tool_name!r:.80}. {did_you_mean(part.tool_name, bound_tools)}"
            await self.finish(RetryPromptPart(problem, part.tool_name, part.tool_call_id), call)

    async def finish(
        self,
        result: ToolResultPart,
        call: GatedCall | None = None,
        *,
        delivered: bool = False,
        source: str | None = None,
    ) -> ToolResultPart:
        """Commit a call's result, and give up on whatever the call has left running.

        `delivered` says that the result is the tool's own, as the hooks left it. The model is told of
        anything else that the call may have done.
        """
        session, call = self._session, call or GatedCall(self._gate, result.tool_call_id or "")
        if session.unsent:  # so that a crash cannot keep the result and lose what the tool enqueued
            await session.send_unsent()
        doubts = call.in_doubt(delivered=delivered)
        # A server's error reaches the model word for word, as it does through the gateway.
        if doubts and not (delivered and call.succeeded) and not call.history.got_error_result:
            result = with_doubts(result, doubts)
        # The result is committed with the step's message, unless someone will see it before then.
        is_private = not (self._events.listening or session.children or call.history.is_inner)
        closing = call.close(
            CallFinished(result), delivered=delivered, doubts=doubts, source=source, with_next=is_private
        )
        if session.children:
            await session.cancel_children(started_by(self._state, session.children, call.id), after=closing)
        else:
            await closing
        self._announced.discard(call.id)
        if self._events.listening:
            self._events.emit(FunctionToolResultEvent(result))
        return result

    async def _ask_handlers(
        self, calls: Sequence[ToolCallPart], chains: Chains, ctx: RunContext[Any]
    ) -> bool:
        """Put the new questions to the handlers inside the turn, and say whether any was answered."""
        if chains.deferred_tool_calls is None:
            return False
        questions = DeferredToolRequests(
            replace(question, args=to_plain(question.args))  # a copy, so that a hook cannot edit the record
            for question in self._live_questions(calls)
            if question.id not in self._offered
            and question.id not in self._state.answers
            and self._gate.leaves_to_handlers(question)
        )
        if not questions:
            return False
        self._offered |= {question.id for question in questions}
        await self._events.settle()
        answers = await chains.deferred_tool_calls(in_capability(ctx), {"requests": questions})
        entries = take_answers(self._state, answers, among=questions)
        if self._session.parent:
            entries = [entry for entry in entries if not _goes_beyond_the_call(entry)]
        await record_answers(self._session, entries)
        return bool(entries)


def _goes_beyond_the_call(entry: object) -> bool:
    """Whether an answer changes the arguments or allows later calls.

    A delegate's caller has approved neither.
    """
    answer = entry.answer if isinstance(entry, Answered) else None
    return isinstance(answer, ToolApproved) and (answer.override_args is not None or bool(answer.always))
