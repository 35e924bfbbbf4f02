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

from turnbuckle._record import Record
from turnbuckle._text import canonical_json, new_id, to_plain
from turnbuckle.exceptions import ApprovalRequired, CallDeferred, OutcomeUnknown, Signal, ToolFailed
from turnbuckle.host._authority import Authority
from turnbuckle.host._events import Events
from turnbuckle.host._execute import in_thread
from turnbuckle.host._kit import Slot
from turnbuckle.host._session import Conclusion, Session, Writable, now
from turnbuckle.messages import GateDecisionEvent, ToolCallPart
from turnbuckle.policy import Action, Decision
from turnbuckle.turn.journal import Asked, Entry, GrantSpent, Intent, Outcome
from turnbuckle.turn.pending import PendingCall, PendingKind, ToolApproved, ToolOutcome
from turnbuckle.turn.run_context import RunContext
from turnbuckle.turn.session import CallState

_FRESH = CallState()
_IN_DOUBT = "An identical call in this session was interrupted, and may already have taken effect."
_HOST_TOOL = Decision(
    verdict="allow", reason="It is one of the host's own tools.", allowed_by="host", spend=()
)


class Stopped(BaseException):
    """The call is denied, with a `denial` for the model, or else it waits."""

    def __init__(self, denial: str | None = None) -> None:
        self.denial = denial


class ChildWaiting(Signal):
    """From an idempotent tool that runs another turn: that turn's questions become this call's."""

    def __init__(self, questions: tuple[PendingCall, ...]) -> None:
        self.questions = questions


class Call:
    """One call on its way through the hooks and the gate."""

    def __init__(
        self, part: ToolCallPart, slot: Slot, ctx: RunContext[Any], history: CallState | None
    ) -> None:
        self.part = part
        self.slot = slot
        self.ctx = ctx
        self.earlier = len(history.intents) if history else 0
        """How many attempts it had made before it last waited or crashed."""
        self.earlier_args = history.latest_args if history else None
        self.reported: ToolOutcome | None = None
        self.approval_digest: tuple[str, str] | None = None
        """A question's id, and the digest of the arguments that its approver put in the call's place."""
        self.stopped: Stopped | None = None
        self.deciding = asyncio.Lock()
        self.unrecorded: list[Writable] = []
        """Entries that wait to be committed with the result, since no hook can change it."""


class Facts(Record, frozen=True):
    """An attempt's arguments, as they are decided on and recorded."""

    args: dict[str, Any]
    digest: str
    targets: tuple[str, ...]


def digest_of(tool_name: str, args: Mapping[str, Any]) -> str:
    return sha256(canonical_json([tool_name, args])).hexdigest()


class Gate:
    def __init__(self, session: Session, authority: Authority, runtime: str, events: Events) -> None:
        self._session = session
        self._state = session.state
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
        except (ApprovalRequired, CallDeferred, ChildWaiting) as signal:
            await self.defer(call, args, signal, Outcome(intent.tool_call_id, intent.attempt, "deferred"))
        except (OutcomeUnknown, asyncio.CancelledError, KeyboardInterrupt) as error:
            reason = error.reason if isinstance(error, OutcomeUnknown) else "It was cancelled."
            await self._conclude(call, intent, "unknown", reason, record_now=True)
            raise
        except Exception as error:
            await self._conclude(
                call, intent, "failed", f"{type(error).__name__}: {error}", record_now=record_now
            )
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
                history = self._state.calls.get(call_id, _FRESH)
                approval = self._approval(call, history, facts) if history.asked else None
                decision = self._decide(call, history, facts, spent, approval)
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
            await self._deny(call, Facts(to_plain(args), "", ()), refusal.message)
        except Exception as error:
            reason = f"Its arguments or target could not be read ({type(error).__name__})."
            await self._deny(call, Facts({}, "", ()), reason)

    def _approval(self, call: Call, history: CallState, facts: Facts) -> str | None:
        """The id of a question whose approval is for these arguments and targets, unused and still good."""
        used = {intent.approval for intent in history.intents}
        for question in history.asked:
            answer = self._state.answers.get(question.id)
            if (
                not isinstance(answer, ToolApproved)
                or question.path
                or question.id in used
                or question.expired
            ):
                continue
            if answer.expires_at and answer.expires_at <= now():
                continue
            as_asked = _is_about(question, call, facts)
            as_overridden = (
                call.approval_digest == (question.id, facts.digest)
                and question.effects == call.slot.tool.effects
            )
            if as_asked if answer.override_args is None else as_overridden:
                return question.id
        return None

    def _decide(
        self, call: Call, history: CallState, facts: Facts, spent: set[str], approval: str | None
    ) -> Decision:
        tool = call.slot.tool
        asks = tool.requires_approval or call.slot.definition.kind == "unapproved"
        if tool.brings_grant and not tool.effects and not asks:
            decision = _HOST_TOOL
        else:
            action = Action(
                tool_name=tool.name,
                effects=tool.effects,
                targets=facts.targets,
                requires_approval=asks,
                brings_grant=tool.brings_grant,
                session_ids=self._authority.session_ids,
            )
            decision = self._authority.decide(action, spent)
        if decision.verdict == "deny" or (history is _FRESH and not self._session.in_doubt):
            return decision
        if approval:
            by = f"approval:{self._state.answers[approval].by or 'unnamed'}"
            return Decision(verdict="allow", reason="It was approved.", allowed_by=by, spend=decision.spend)
        same = [intent for intent in history.intents if _is_about(intent, call, facts)]
        if same and tool.idempotent and same[-1].idempotent and _cut_short(call, history, same[-1]):
            reason = "It was allowed before it was cut short, and is idempotent."
            return Decision(verdict="allow", reason=reason, allowed_by=same[-1].allowed_by, spend=())
        if doubt := self._doubt(call, history, facts):
            return Decision(verdict="ask", reason=doubt, allowed_by=None, spend=())
        return decision

    def _doubt(self, call: Call, history: CallState, facts: Facts) -> str | None:
        """Why a call must ask whatever the policy says, if it must."""
        if call.slot.tool.effects and facts.digest in self._session.in_doubt:
            return _IN_DOUBT
        before = [intent.digest for intent in history.ran if intent.attempt <= call.earlier]
        if facts.digest in before:
            return "This call already ran with these arguments before the turn had to wait."
        if before and call.slot.tool.effects and len(history.intents) == call.earlier:
            return "This call already ran with other arguments, and may have taken effect."
        if asked := [question for question in history.asked if not question.path]:
            if any(_is_about(question, call, facts) for question in asked):
                return "An approval is good for one attempt, and this one is used or has expired."
            return "The arguments have changed since they were approved, or what they act on has."
        return None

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
            reason = "The tool or one of its hooks asks for approval."
            # An approval outranks every doubt, so whoever gives it must hear of them.
            if self._state.calls.get(call.part.tool_call_id, _FRESH).ran:
                reason += " This call already ran, and approving runs it again."
            elif call.slot.tool.effects and facts.digest in self._session.in_doubt:
                reason += f" {_IN_DOUBT}"
            question = self._question(call, facts, "approval", reason)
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


def _is_about(record: Intent | PendingCall, call: Call, facts: Facts) -> bool:
    """The same arguments may act on something else by now, or the tool may have been changed."""
    return (record.digest, record.targets, record.effects) == (
        facts.digest,
        facts.targets,
        call.slot.tool.effects,
    )


def _cut_short(call: Call, history: CallState, intent: Intent) -> bool:
    """Whether an attempt was left without a result by a crash, a timeout or a handoff that had to wait."""
    if history.outcomes.get(intent.attempt) == "deferred":
        return any(question.path for question in history.questions)
    return history.was_unknown(intent) or intent.attempt <= call.earlier
