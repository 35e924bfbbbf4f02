"""The tool step: taking a response's calls through their hooks and the gate, to results or questions."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from turnbuckle._text import did_you_mean, to_plain
from turnbuckle.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    OutcomeUnknown,
    StoreError,
    ToolFailed,
    UnexpectedModelBehavior,
    UserError,
)
from turnbuckle.hooks._compiler import Chains
from turnbuckle.host._authority import Authority
from turnbuckle.host._decision import Call, Stopped, digest_of
from turnbuckle.host._events import Events
from turnbuckle.host._family import started_by, unheard
from turnbuckle.host._gate import Gate
from turnbuckle.host._kit import Slot
from turnbuckle.host._questions import Questions
from turnbuckle.host._results import INTERRUPTED, denied, last_word, returned
from turnbuckle.host._session import Session, Writable, given_up
from turnbuckle.messages import (
    FunctionToolCallEvent,
    FunctionToolResultEvent,
    RetryPromptPart,
    ToolCallPart,
    ToolResultPart,
    ToolReturnPart,
)
from turnbuckle.turn.journal import CallFinished
from turnbuckle.turn.run_context import RunContext

MAX_INLINE_ROUNDS = 100
"""A hook that changes the arguments every time, beside one that approves, would otherwise never end."""


class ToolStep:
    """Runs calls for one turn."""

    def __init__(
        self, session: Session, authority: Authority, runtime: str, events: Events, retries: int
    ) -> None:
        self._session = session
        self._state = session.state
        self._events = events
        self._gate = Gate(session, authority, runtime, events)
        self._questions = Questions(session, authority, runtime, events)
        self._default_retries = retries
        self._retries: dict[str | None, int] = {}
        self._announced: set[str] = set()

    async def run(
        self, calls: Sequence[ToolCallPart], slots: Mapping[str, Slot], chains: Chains, ctx: RunContext[Any]
    ) -> list[ToolResultPart] | None:
        """The calls' results in call order, or None if one of them has to wait."""
        states = self._state.calls
        offered: set[str] = set()
        for rounds_left in reversed(range(MAX_INLINE_ROUNDS)):
            await self._run_ready(calls, slots, chains, ctx)
            results = [
                state.result for call in calls if (state := states.get(call.tool_call_id)) and state.result
            ]
            if len(results) == len(calls):
                return results
            if not (rounds_left and await self._questions.ask_inline(calls, offered, chains, ctx)):
                break
        return None

    def count_retries(self, results: Sequence[ToolResultPart], slots: Mapping[str, Slot]) -> None:
        """Spend a retry of each tool that the model got wrong in this step. Unknown tools share a count."""
        wrong = {
            r.tool_name if r.tool_name in slots else None: r for r in results if type(r) is RetryPromptPart
        }
        if self._retries:
            for name in {result.tool_name for result in results} - wrong.keys():
                self._retries.pop(name, None)
        for name, result in wrong.items():
            self._retries[name] = self._retries.get(name, 0) + 1
            limit = self._max_retries(slots.get(name or ""))
            if self._retries[name] > limit:
                raise UnexpectedModelBehavior(
                    f"Tool {result.tool_name!r} exceeded max retries count of {limit}. "
                    f"The last problem: {result.content:.500} Raise retries= to give the model more tries."
                )

    def _max_retries(self, slot: Slot | None) -> int:
        return (
            self._default_retries if slot is None or slot.tool.max_retries is None else slot.tool.max_retries
        )

    async def _run_ready(
        self, calls: Sequence[ToolCallPart], slots: Mapping[str, Slot], chains: Chains, ctx: RunContext[Any]
    ) -> None:
        states = self._state.calls
        if len(calls) == 1 or any(
            c.tool_name in slots and slots[c.tool_name].definition.sequential for c in calls
        ):
            for call in calls:
                if self._questions.is_ready(call):
                    await self._run_one(call, slots, chains, ctx)
                if states[call.tool_call_id].result is None:
                    return
            return
        # A call that raises lets the others finish: stopping them would leave their outcomes unknown.
        running = [
            self._run_one(call, slots, chains, ctx) for call in calls if self._questions.is_ready(call)
        ]
        for error in await asyncio.gather(*running, return_exceptions=True):
            if error is not None:
                raise error

    async def _run_one(
        self, part: ToolCallPart, slots: Mapping[str, Slot], chains: Chains, ctx: RunContext[Any]
    ) -> None:
        if self._events.listening and part.tool_call_id not in self._announced:
            self._announced.add(part.tool_call_id)
            self._events.emit(FunctionToolCallEvent(part))
            await self._events.settle()
        history = self._state.calls.get(part.tool_call_id)
        slot = slots.get(part.tool_name)
        if history and (ending := self._questions.ending(part, history, slot)):
            await self.finish(ending[0], *ending[1])
            return
        if slot is None:
            problem = f"There is no tool {part.tool_name!r:.80}. {did_you_mean(part.tool_name, slots)}"
            await self.finish(RetryPromptPart(problem, part.tool_name, part.tool_call_id))
            return
        ctx = replace(
            ctx,
            tool_name=part.tool_name,
            tool_call_id=part.tool_call_id,
            retry=self._retries.get(part.tool_name, 0),
            max_retries=self._max_retries(slot),
            capability_loaded=True if slot.owner else None,
        )
        call = Call(part, slot, ctx, history)
        override = self._questions.take_answer(call, history) if history else None
        name, call_id = part.tool_name, part.tool_call_id
        result: ToolResultPart | None = None
        failure: BaseException | None = None
        try:
            result = returned(part, await self._through_hooks(call, chains, override))
        except Stopped:
            pass
        except ModelRetry as retry:
            result = RetryPromptPart(retry.message, name, call_id)
        except ToolFailed as failed:
            result = ToolReturnPart(name, failed.message, call_id, "failed")
        except OutcomeUnknown as unknown:
            text = f"{unknown.reason} {INTERRUPTED}\n{unknown.detail}".rstrip()
            result = ToolReturnPart(name, text, call_id, "interrupted")
        except StoreError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            failure = error
        except BaseExceptionGroup:  # a wrap's task group puts `Stopped` in one
            if call.stopped is None:
                raise

        if call.deciding.locked():  # a wrap has walked away from an attempt that is about to start
            async with call.deciding:
                pass
        stopped, call.stopped = call.stopped, Stopped("The call is over.")
        if stopped and stopped.denial:
            result = denied(part, stopped.denial, self._state.calls.get(call_id))
        if stopped is None or stopped.denial:
            if result is None:
                await self._session.commit(*call.unrecorded)
                call.unrecorded.clear()
                result = last_word(part, self._state.calls.get(call_id), call.reported)
            await self.finish(result, *call.unrecorded)
        if failure and (stopped is None or isinstance(failure, asyncio.CancelledError)):
            raise failure

    async def _through_hooks(self, call: Call, chains: Chains, override: tuple[str, Any] | None) -> Any:
        part, tool, ctx = call.part, call.slot.tool, call.ctx
        args: Any = override[1] if override else part.args

        async def validate(raw: Any) -> dict[str, Any]:
            nonlocal args
            args = tool.validate(raw, call.earlier_args)
            return args  # type: ignore[no-any-return]

        async def attempt(final: Mapping[str, Any]) -> Any:
            return await self._gate.attempt(call, final, record_now=bool(around and around.sees_result))

        if isinstance(args, dict):
            args = to_plain(args)  # hooks and tools may edit theirs, and the transcript's must not change
        about: dict[str, Any] = {"call": part, "tool_def": call.slot.definition}
        checking, around = chains.tool_validate, chains.tool_execute
        if call.reported:  # there is nothing left to wait for, but the result must still pass every hook
            checking, around = (c and c.ignoring(ApprovalRequired, CallDeferred) for c in (checking, around))
        try:
            try:
                args = await (
                    checking.run(validate, ctx, args or {}, **about) if checking else validate(args)
                )
            except ModelRetry:
                if not call.reported:
                    raise
                args = to_plain(call.earlier_args)  # it has happened, which may be why they are now invalid
            if override:
                call.approval_digest = override[0], digest_of(tool.name, args)
            return await (around.run(attempt, ctx, args, **about) if around else attempt(args))
        except (ApprovalRequired, CallDeferred) as signal:
            if call.stopped:
                raise call.stopped from None
            if not isinstance(args, Mapping):
                raise UserError(f"Raise {type(signal).__name__} only once the arguments are valid.") from None
            await self._gate.defer(call, args, signal)

    async def finish(self, result: ToolResultPart, *first: Writable) -> None:
        """Commit a call's result, after `first`, and give up on whatever it has left running."""
        if history := self._state.calls.get(result.tool_call_id):
            first += tuple(given_up((history, *history.inner_calls), "Its caller did not wait for it."))
        if children := self._session.children:
            finished = CallFinished(result, unheard(self._state, children, result))
            await self._session.give_up(
                started_by(self._state, children, result.tool_call_id), *first, finished
            )
        else:
            await self._session.commit(*first, CallFinished(result))
        self._announced.discard(result.tool_call_id)
        if self._events.listening:
            self._events.emit(FunctionToolResultEvent(result))

    async def run_nested(
        self, part: ToolCallPart, slots: Mapping[str, Slot], chains: Chains, ctx: RunContext[Any]
    ) -> ToolResultPart:
        """Run a call from inside another tool, which cannot be suspended half way."""
        if results := await self.run([part], slots, chains, ctx):
            return results[0]
        reason = (
            "It would have to wait for an answer, which a call inside another tool cannot. Call it directly."
        )
        result = ToolReturnPart(part.tool_name, f"The call was denied. {reason}", part.tool_call_id, "denied")
        await self.finish(result, self._questions.refusal(self._state.calls[part.tool_call_id], reason))
        return result
