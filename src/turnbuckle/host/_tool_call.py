"""Runs one tool call: fires its hooks around the gate, and turns verdicts into exceptions and text."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from turnbuckle._text import is_plain, to_plain
from turnbuckle._threads import call_off_loop, current_executor, in_thread
from turnbuckle.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    OutcomeUnknown,
    StoreError,
    ToolFailed,
    UserError,
)
from turnbuckle.gate._call import WAIT_SIGNALS, GatedCall
from turnbuckle.gate._delegation import ChildWaiting
from turnbuckle.gate._execute import execute, refuse_if_lazy
from turnbuckle.gate._ledger import late_outcome
from turnbuckle.gate._recovery import never_run
from turnbuckle.gate._request import Admission, Admitted, CallRequest, Denied, Reported, digest_of
from turnbuckle.hooks._compiler import Chain, Chains
from turnbuckle.host._answers import cannot_run
from turnbuckle.host._compiled import BoundTool
from turnbuckle.host._results import INTERRUPTED, closing_result, ended_early, returned
from turnbuckle.host._session import Session
from turnbuckle.messages import RetryPromptPart, ToolCallPart, ToolResultPart, ToolReturn, ToolReturnPart
from turnbuckle.turn.journal import Intent
from turnbuckle.turn.pending import Answer, PendingCall, ToolApproved
from turnbuckle.turn.run_context import RunContext

_PLAIN = frozenset((str, dict, list, int, float, bool, type(None)))
"""Types of result that cannot be lazy."""


class Stopped(BaseException):
    """Unwinds the hooks when the call is denied or has to wait. Catching it changes nothing."""


class CallEnd(NamedTuple):
    result: ToolResultPart | None
    """What the model is to be told, or None if the call waits."""
    delivered: bool = False
    """Whether the result is a value that came back through all the hooks."""
    failure: BaseException | None = None
    """An error that ends the turn once the result is committed."""


class ToolCall:
    """Takes one tool call through validation, hooks and the gate.

    The tool runs only when the gate admits an attempt.
    """

    def __init__(self, part: ToolCallPart, bound: BoundTool, call: GatedCall, session: Session) -> None:
        self._part = part
        self._bound_tool = bound
        self._call = call
        self._session = session
        self._earlier_args = call.history.latest_args
        self._lost_approval: Exception | None = None

    async def run(self, chains: Chains, ctx: RunContext[Any]) -> CallEnd:
        part, call = self._part, self._call
        name, call_id = part.tool_name, part.tool_call_id
        if call.history.asked and call.approved:
            ctx = replace(ctx, tool_call_approved=True)
        result: ToolResultPart | None = None
        failure: BaseException | None = None
        delivered = False
        try:
            value = await self._through_hooks(chains, ctx)
            # Encoding an object may block: a QuerySet makes its query only when it is read.
            plain = type(value) is str or is_plain(value)
            result = returned(part, value) if plain else await in_thread(returned, part, value)
            delivered = True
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
        except BaseExceptionGroup:  # a wrap hook's task group puts `Stopped` inside a group
            if call.stopped is None:
                raise

        if self._lost_approval:  # the call keeps its question and its answer, for a version that can run it
            raise self._lost_approval
        if stopped := await call.stop():
            cancellation = failure if isinstance(failure, asyncio.CancelledError) else None
            result = ended_early(part, stopped, call.history) if isinstance(stopped, Denied) else None
            return CallEnd(result, False, cancellation)
        if not delivered:
            await call.flush()
            if not call.reported and never_run(call.history):
                call.refuse("It was approved, but a hook or its arguments stopped it before it ran.")
        return CallEnd(result or closing_result(part, call.history, call.reported), delivered, failure)

    async def _through_hooks(self, chains: Chains, ctx: RunContext[Any]) -> Any:
        part, call, tool = self._part, self._call, self._bound_tool.tool
        args: Any = call.override[1] if call.override else part.args
        if isinstance(args, dict):
            # Hooks and tools may edit their arguments, and the transcript's must not change.
            args = to_plain(args)
        about: dict[str, Any] = {"call": part, "tool_def": self._bound_tool.definition}
        checking, around = chains.tool_validate, chains.tool_execute
        if call.reported:  # there is nothing left to wait for, but the result must still pass every hook
            checking, around = (c and c.ignoring(ApprovalRequired, CallDeferred) for c in (checking, around))
        unreadable: ModelRetry | None = None

        async def validate(raw: Any) -> dict[str, Any]:
            nonlocal args, unreadable
            try:
                args = tool.validate(raw, self._earlier_args)
            except ModelRetry as invalid:
                unreadable = invalid
                raise
            if tool.args_validator and not call.reported:
                await call_off_loop(partial(tool.args_validator, ctx, **args))
            return args  # type: ignore[no-any-return]

        attempt = partial(self._attempt, ctx, around)
        try:
            try:
                args = await (
                    checking.run(validate, ctx, args or {}, **about) if checking else validate(args)
                )
            except ModelRetry as retry:
                if not call.reported:
                    if retry is unreadable and not call.override:
                        self._note_lost_approval(retry.message)
                    raise
                # The call has already happened, which may be why its arguments are now invalid.
                args = to_plain(self._earlier_args)
            if call.override:
                call.override_digest = digest_of(tool.name, args)
            return await (around.run(attempt, ctx, args, **about) if around else attempt(args))
        except (ApprovalRequired, CallDeferred) as signal:
            if call.stopped:
                raise Stopped from None
            if not isinstance(args, Mapping):
                raise UserError(f"Raise {type(signal).__name__} only once the arguments are valid.") from None
            await self._defer(self._request(args), signal)

    def _note_lost_approval(self, problem: str) -> None:
        if question := unused_approval(self._call, self._session.state.answers):
            self._lost_approval = cannot_run(question, problem)

    def _request(self, args: Mapping[str, Any]) -> CallRequest:
        bound = self._bound_tool
        request = self._call.describe(
            bound.tool, args, self._part.args_as_dict() if bound.tool.effects or bound.tool.once else None
        )
        if isinstance(request, Denied):
            raise Stopped
        return replace(request, requires_approval=True) if bound.definition.kind == "unapproved" else request

    async def _attempt(self, ctx: RunContext[Any], around: Chain | None, final: Mapping[str, Any]) -> Any:
        """Run the tool once, if the gate admits it."""
        call, tool, args = self._call, self._bound_tool.tool, dict(final)
        admission: Admission | None = call.stopped or call.reported
        if admission is None:
            request = self._request(args)
            for asks in tool.asks_when:
                if await asks(ctx, args):
                    request = replace(request, requires_approval=True)
            admission = await call.admit(request)
        if isinstance(admission, Reported):
            if admission.failed:
                raise ToolFailed(str(admission.value))
            return to_plain(admission.value)  # a copy, since hooks may edit it
        if not isinstance(admission, Admitted):
            raise Stopped(admission.reason if isinstance(admission, Denied) else "The call waits.")
        intent, elsewhere = admission.intent, self._bound_tool.reported
        record_late = partial(self._record_late, intent)
        ctx = replace(ctx, idempotency_key=admission.idempotency_key, tool_call_approved=admission.approved)
        try:
            result = await execute(tool, ctx, args, record_late, current_executor.get())
            if type(result) not in _PLAIN:
                refuse_if_lazy(tool, result.return_value if isinstance(result, ToolReturn) else result)
        except WAIT_SIGNALS as signal:
            if isinstance(signal, ChildWaiting):
                self._lost_approval = signal.error
            await self._defer(request, signal, intent)
        except (Exception, asyncio.CancelledError, KeyboardInterrupt) as error:
            await call.report(intent, error, elsewhere=elsewhere)
            raise
        # A hook that sees the result may be slow or crash, so in that case commit the success first.
        await call.report(intent, elsewhere=elsewhere, hold=not (around and around.sees_result))
        return result

    async def _record_late(self, intent: Intent, passed: bool) -> None:
        await self._session.store.record_late(self._session.id, late_outcome(intent, passed))

    async def _defer(self, request: CallRequest, signal: Exception, intent: Intent | None = None) -> NoReturn:
        await self._call.defer(request, signal, intent)
        raise Stopped


def unused_approval(call: GatedCall, answers: Mapping[str, Answer]) -> PendingCall | None:
    """The call's open question, if that has been approved."""
    approved = (
        each for each in call.history.live_questions if isinstance(answers.get(each.id), ToolApproved)
    )
    return next(approved, None)
