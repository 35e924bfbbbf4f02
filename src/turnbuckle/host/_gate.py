"""The gate: the only code that runs a tool.

An attempt is decided on its final arguments, its intent is committed, it runs, and its outcome is
committed with its receipt. Once a call is denied or has to wait, that is latched on the call, so no
hook can catch it and carry on.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from datetime import timedelta
from hashlib import sha256
from typing import Any, Literal, NoReturn

from msgspec.structs import replace

from turnbuckle._text import new_id, to_plain
from turnbuckle.exceptions import ApprovalRequired, CallDeferred, OutcomeUnknown, Signal, ToolFailed
from turnbuckle.host._authority import Authority
from turnbuckle.host._decision import Call, Facts, Stopped, caution, decide, digest_of, history_of
from turnbuckle.host._events import Events
from turnbuckle.host._execute import PLAIN, in_thread, refuse_if_lazy
from turnbuckle.host._session import Conclusion, Session, now
from turnbuckle.messages import GateDecisionEvent
from turnbuckle.turn.journal import Asked, Entry, GrantSpent, Intent, Outcome
from turnbuckle.turn.masking import masked
from turnbuckle.turn.pending import PendingCall, PendingKind
from turnbuckle.turn.run_context import RunContext


class ChildWaiting(Signal):
    """From an idempotent tool that runs another turn: that turn's questions become this call's."""

    def __init__(self, questions: tuple[PendingCall, ...]) -> None:
        self.questions = questions


class Gate:
    def __init__(self, session: Session, authority: Authority, runtime: str, events: Events) -> None:
        self._session = session
        self._authority = authority
        self._runtime = runtime
        self._events = events

    async def attempt(self, call: Call, args: Mapping[str, Any], *, record_now: bool) -> Any:
        """Run the tool once, if that is allowed. Raises `Stopped` if it is not."""
        if call.stopped:
            raise call.stopped
        if call.reported:  # someone has said what happened, which takes the place of running it
            if call.reported.failed:
                raise ToolFailed(str(call.reported.value))
            return to_plain(call.reported.value)  # a copy, since hooks may edit it
        args = dict(args)
        intent, approved = await self._admit(call, args)
        key = sha256(f"{call.ctx.run_id}:{intent.tool_call_id}:{intent.digest}".encode()).hexdigest()[:32]
        ctx = replace(call.ctx, idempotency_key=key, tool_call_approved=approved)
        try:
            result = await self._execute(call, intent, ctx, args)
            if type(result) not in PLAIN:
                refuse_if_lazy(call.slot.tool, result)
        except (ApprovalRequired, CallDeferred, ChildWaiting) as signal:
            await self.defer(call, args, signal, Outcome(intent.tool_call_id, intent.attempt, "deferred"))
        except (OutcomeUnknown, asyncio.CancelledError, KeyboardInterrupt) as error:
            reason = masked(error.reason) if isinstance(error, OutcomeUnknown) else "It was cancelled."
            await self._conclude(call, intent, "unknown", reason, record_now=True)
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {masked(str(error))}"
            await self._conclude(call, intent, "failed", reason, record_now=record_now)
            raise
        await self._conclude(call, intent, "passed", "", record_now=record_now)
        return result

    async def _admit(self, call: Call, args: dict[str, Any]) -> tuple[Intent, bool]:
        """Decide, and commit the intent. The store has the last word on whether a grant has a use left."""
        tool, call_id = call.slot.tool, call.part.tool_call_id
        facts = await self._facts(call, args)
        spent: set[str] = set()
        # One decision at a time for each call, or a wrap could use one approval for two attempts at once.
        async with call.deciding:
            while True:
                if call.stopped:
                    raise call.stopped
                history = history_of(call, self._session)
                decision, approval = decide(call, facts, self._session, self._authority, spent)
                if self._events.listening or self._events.observers:
                    event = GateDecisionEvent(
                        tool.name, call_id, decision.verdict, decision.reason, tool.effects
                    )
                    self._events.emit(event)
                    for observer in self._events.observers:
                        observer.decided(event)
                if decision.verdict == "deny":
                    await self._deny(call, facts, decision.reason)
                if decision.verdict == "ask":
                    await self._wait(call, (self._question(call, facts, "approval", decision.reason),))
                intent = Intent(
                    call_id,
                    len(history.intents) + 1,
                    tool.name,
                    facts.args,
                    facts.digest,
                    decision.allowed_by or "",
                    self._runtime,
                    tool.effects,
                    facts.targets,
                    tool.idempotent,
                    approval,
                )
                try:
                    await self._session.commit(intent, spend=decision.spend)
                except GrantSpent as used_up:
                    spent.add(used_up.grant_id)
                else:
                    return intent, any(earlier.approval for earlier in (*history.intents, intent))

    async def _facts(self, call: Call, args: Mapping[str, Any]) -> Facts:
        tool = call.slot.tool
        try:
            return Facts(to_plain(args), digest_of(tool.name, args), tool.targets(args))
        except ToolFailed as refusal:  # the target function knows that nobody need be asked
            await self._deny(call, Facts(to_plain(args), "", ()), masked(refusal.message))
        except Exception as error:
            reason = f"Its arguments or target could not be read ({type(error).__name__})."
            await self._deny(call, Facts({}, "", ()), reason)

    async def _execute(self, call: Call, intent: Intent, ctx: RunContext[Any], args: dict[str, Any]) -> Any:
        tool = call.slot.tool
        if tool.is_async:
            running = tool.invoke(ctx, args)
        else:
            running = in_thread(
                tool,
                ctx,
                args,
                lambda passed: self._session.record_late(
                    Conclusion(intent, "passed" if passed else "failed")
                ),
            )
        if tool.timeout is None:
            return await running
        deadline = asyncio.timeout(tool.timeout)
        try:
            async with deadline:
                return await running
        except Exception:  # a tool that is being stopped may raise anything
            if deadline.expired():
                raise OutcomeUnknown(f"It timed out. No result came within {tool.timeout:g} s.") from None
            raise

    async def _conclude(
        self,
        call: Call,
        intent: Intent,
        status: Literal["passed", "failed", "unknown"],
        reason: str,
        *,
        record_now: bool,
    ) -> None:
        conclusion = Conclusion(intent, status, reason, call.slot.reported)
        if not self._session.awaits(intent):  # a wrap walked away from this attempt
            await self._session.record_late(conclusion)
        elif record_now:
            await self._session.commit(conclusion)
        else:
            call.unrecorded.append(conclusion)

    async def defer(self, call: Call, args: Mapping[str, Any], signal: Signal, *first: Entry) -> NoReturn:
        """Make the call wait because its tool, or a hook, asked for that."""
        if isinstance(signal, ChildWaiting):
            await self._wait(call, signal.questions, *first)
        facts = await self._facts(call, args)
        if isinstance(signal, ApprovalRequired):
            reason = f"The tool or one of its hooks asks for approval. {caution(call, facts, self._session)}"
            question = self._question(call, facts, "approval", reason.rstrip())
        else:
            question = self._question(call, facts, "external", "Its result comes from outside the agent.")
        await self._wait(
            call, (replace(question, metadata=to_plain(getattr(signal, "metadata", None))),), *first
        )

    def _question(self, call: Call, facts: Facts, kind: PendingKind, reason: str) -> PendingCall:
        lifetime = self._authority.policy.approval_ttl if kind == "approval" else None
        return PendingCall(
            id=new_id("ask"),
            kind=kind,
            tool_name=call.slot.tool.name,
            tool_call_id=call.part.tool_call_id,
            args=facts.args,
            reason=reason,
            effects=call.slot.tool.effects,
            targets=facts.targets,
            digest=facts.digest,
            asked_at=now(),
            expires_at=None if lifetime is None else now() + timedelta(seconds=lifetime),
        )

    async def _wait(self, call: Call, questions: tuple[PendingCall, ...], *first: Entry) -> NoReturn:
        call.stopped = Stopped()
        await self._session.commit(*first, Asked(call.part.tool_call_id, questions))
        raise call.stopped

    async def _deny(self, call: Call, facts: Facts, reason: str) -> NoReturn:
        call.stopped = Stopped(f"The call was denied. {reason}")
        call.unrecorded.append(
            self._session.receipt(
                call.part.tool_call_id,
                call.slot.tool.name,
                "denied",
                runtime=self._runtime,
                effects=call.slot.tool.effects,
                targets=facts.targets,
                args=facts.args,
                reason=reason,
            )
        )
        raise call.stopped
