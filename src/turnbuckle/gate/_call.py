"""One call on its way through the gate. Nothing else lets a tool run.

A caller asks to `admit` an attempt, runs the tool if that gives `Admitted`, and then must `report` how it
ended. The intent is on disk before the tool starts, so a crash in between leaves a doubt and never a
silent repeat. When the caller knows the call's result, it must `close` it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from turnbuckle._text import new_id, to_plain
from turnbuckle.exceptions import ApprovalRequired, CallDeferred, OutcomeUnknown, ToolFailed
from turnbuckle.gate import _doubt as doubt
from turnbuckle.gate._decide import NO_HISTORY, Circumstances, Ruling, action_for, repeated_attempts
from turnbuckle.gate._delegation import ChildWaiting
from turnbuckle.gate._failures import ErrorResult, did_nothing, leaves_doubt
from turnbuckle.gate._ledger import Writable, now
from turnbuckle.gate._receipts import AttemptResult, answerers, grants_not_named
from turnbuckle.gate._recovery import doubts_of_call, unknown_result, unknown_results
from turnbuckle.gate._request import Admission, Admitted, CallRequest, Denied, Reported, Unknown, Waiting
from turnbuckle.gate._session_gate import SessionGate
from turnbuckle.gate._state import CallState
from turnbuckle.turn.journal import Asked, Doubted, Intent, Labelled, Outcome
from turnbuckle.turn.masking import masked
from turnbuckle.turn.pending import (
    EarlierAttempt,
    PendingCall,
    PendingKind,
    ToolApproved,
    ToolDenied,
    ToolOutcome,
)
from turnbuckle.turn.shared import Change, Charge, Claim, Conflict

if TYPE_CHECKING:
    from turnbuckle.gate._foreign import ForeignTool
    from turnbuckle.tools import Tool

WAIT_SIGNALS = (ApprovalRequired, CallDeferred, ChildWaiting)
_OVER = Denied("The call is over.")


class GatedCall:
    """The one owner of a call's state, from when its caller takes it up until it waits or is closed.

    Once the call is denied or has to wait, `stopped` holds that, and no later attempt is admitted. So a
    hook that catches the denial and tries again changes nothing.
    """

    def __init__(
        self, gate: SessionGate, call_id: str, on_ruling: Callable[[CallRequest, Ruling], None] | None = None
    ) -> None:
        self.id = call_id
        self.stopped: Denied | Waiting | None = None
        self.reported: Reported | None = None
        self.override: tuple[str, dict[str, Any]] | None = None
        """If an approver replaced the arguments, the id of that question and the new arguments."""
        self.override_digest = ""
        """The digest of the new arguments, set once the caller validates them. Only these are approved."""
        self._gate = gate
        self._ledger = gate.ledger
        self._on_ruling = on_ruling
        self._attempts_before = len(self.history.intents)
        self._deciding = asyncio.Lock()
        self._unwritten: list[Writable] = []

    @property
    def history(self) -> CallState:
        return self._ledger.state.calls.get(self.id, NO_HISTORY)

    @property
    def approved(self) -> bool:
        answers = self._ledger.state.answers
        return any(isinstance(answers.get(each.id), ToolApproved) for each in self.history.own_questions)

    @property
    def succeeded(self) -> bool:
        """Whether the last attempt returned. One with no outcome is a success that `report` is holding."""
        history = self.history
        return bool(history.intents) and history.status_of(history.intents[-1]) in (None, "passed")

    def take_up(self, *, idempotent: bool) -> Denied | Unknown | None:
        """Apply the answers that the call received while it waited. Return how the call ended, if it has."""
        history, answers = self.history, self._ledger.state.answers
        if not history.live_questions:
            may_repeat = idempotent and history.intents and history.intents[-1].idempotent
            if history.intents and not may_repeat:
                return Unknown()
        elif not (question := history.live_questions[0]).path:
            answer = answers.get(question.id)
            if isinstance(answer, ToolDenied):
                why = f"Denied by {answer.by or 'an approver'}: {answer.message}"
                return self._end_refused(question, answer.message, why)
            if question.expired and not isinstance(answer, ToolOutcome):
                why = "The call was not run, because its approval expired."
                return self._end_refused(question, why, why)
        for question in history.own_questions:
            answer = answers.get(question.id)
            if isinstance(answer, ToolApproved) and answer.override_args is not None:
                self.override = question.id, answer.override_args
            elif isinstance(answer, ToolOutcome):
                self._take_outcome(question, answer)
        return None

    def _end_refused(self, question: PendingCall, message: str, why: str) -> Denied | Unknown:
        # That attempt already has a receipt, and no new attempt was made.
        if question.kind == "outcome_unknown":
            return Unknown(message)
        self.refuse(why)
        return Denied(message)

    def refuse(self, reason: str) -> None:
        """End a waiting call without running it. Work that its tool sent elsewhere may still happen."""
        history = self.history
        if history.sent_out:
            self._unwritten.append(unknown_result(history.sent_out, reason))
        else:
            receipts = self._ledger.receipts
            self._unwritten.append(
                receipts.for_question(history.asked[-1], "denied", self._answerers(), reason=reason)
            )

    def _take_outcome(self, question: PendingCall, outcome: ToolOutcome) -> None:
        self.reported = Reported(outcome.value, outcome.failed)
        if question.kind != "outcome_unknown":  # that attempt already has its one receipt
            intents = self.history.intents
            receipt = self._ledger.receipts.for_question(
                question,
                "failed" if outcome.failed else "passed",
                self._answerers(),
                allowed_by=intents[-1].allowed_by if intents and question.kind == "external" else None,
                reason=f"Reported by {outcome.by or 'the caller'}.",
                reported=True,
            )
            self._unwritten.append(receipt)

    def describe(
        self, tool: Tool | ForeignTool, args: Mapping[str, Any], sent: Mapping[str, Any] | None
    ) -> CallRequest | Denied:
        """Build the request for an attempt. A call whose arguments or target cannot be read is denied."""
        try:
            return CallRequest.of(tool, args, sent)
        except ToolFailed as refusal:  # the target function refused the call, so no approval is needed
            readable, reason = to_plain(args), masked(refusal.message)
        except Exception as error:
            readable, reason = {}, f"Its arguments or target could not be read ({type(error).__name__})."
        return self._deny(CallRequest(tool_name=tool.name, effects=tool.effects, args=readable), reason)

    async def ask(self, request: CallRequest) -> Waiting | None:
        """Ask for approval now if this attempt would need it. Nothing is admitted or spent."""

        async def commit_nothing(ruling: Ruling, given: Circumstances) -> None: ...

        ruling = await self._gate.rule(request, self._circumstances, commit_nothing)
        if ruling.verdict != "ask":
            return None
        return await self._wait((self._question(request, "approval", ruling),))

    async def admit(
        self,
        request: CallRequest,
        *,
        witness: str | None = None,
        report_by: datetime | None = None,
        call_key: str | None = None,
    ) -> Admission:
        """Decide one attempt. If it may run, commit its intent with the grants and budgets that it uses.

        A caller that releases the session while the tool runs passes `witness` or `report_by`. See `Intent`.
        """
        if settled := self.stopped or self.reported:
            return settled
        intent: Intent | None = None

        async def commit(ruling: Ruling, given: Circumstances) -> None:
            nonlocal intent
            intent, changes = self._intent(request, ruling, given)
            if witness or report_by:
                intent = replace(intent, witness=witness, report_by=report_by, call_key=call_key)
            await self._ledger.commit(intent, spend=changes)

        # One decision at a time, or a hook could use one approval for two attempts at once.
        async with self._deciding:
            if self.stopped:
                return self.stopped
            ruling = await self._gate.rule(request, self._circumstances, commit)
            if self._on_ruling:
                self._on_ruling(request, ruling)
            if ruling.verdict == "deny":
                return self._deny(request, ruling.reason)
            if ruling.verdict == "ask":
                return await self._wait((self._question(request, "approval", ruling),))
        assert intent is not None
        key = doubt.idempotency_key(self._ledger.turn.turn_id, intent)
        return Admitted(intent, key, any(each.approval for each in self.history.intents))

    def _circumstances(self) -> Circumstances:
        override = (self.override[0], self.override_digest) if self.override else None
        return self._gate.circumstances(
            history=self.history, attempts_before=self._attempts_before, override=override
        )

    def _intent(
        self, request: CallRequest, ruling: Ruling, given: Circumstances
    ) -> tuple[Intent, Sequence[Change]]:
        gate, history, sent = self._gate, given.history, request.sent
        repeats: EarlierAttempt | None = None
        settles: tuple[str, ...] = ()
        if ruling.continues:
            repeats, settles = ruling.continues.repeats, ruling.continues.settles
        elif ruling.repeated:
            repeats, settles = self._located(ruling.repeated[-1]), doubt.settled_by(request, ruling.repeated)
        untrusted = request.untrusted or (request.effects and gate.authority.distrusts(request.effects))
        intent = Intent(
            self.id,
            len(history.intents) + 1,
            request.tool_name,
            request.args,
            request.digest,
            ruling.allowed_by,
            gate.runtime,
            request.effects,
            request.targets,
            request.idempotent,
            ruling.approval,
            sent=None if sent is None or sent == request.args else doubt.value_digests(sent),
            repeats=repeats,
            settles=settles,
            grants=grants_not_named(ruling.allowed_by, ruling.grants) if ruling.grants else (),
            answered_by=self._answerers(),
            observed=ruling.observed.verdict if ruling.observed else None,
            observed_reason=ruling.observed.reason if ruling.observed else "",
            charges=ruling.charges,
            labels=(request.tool_name,) if untrusted else (),
            after_untrusted=gate.heeded_labels if given.labels else (),
            requester=gate.principal,
            reviews=ruling.reviews,
        )
        if not request.once:
            return intent, (*ruling.spend, *ruling.charges)
        # Other sessions of the tenant can see the holder, so its arguments are removed.
        holder = doubt.earlier_attempt(self._ledger.turn.turn_id, intent, doubt.ACTED, "once")
        holder = replace(holder, session_id=self._ledger.id, args={}, sent=None)
        held = {key: given.holders.get(key) for key in gate.once_keys(request)}
        claims = [Claim(key, holder, before.id if before else None) for key, before in held.items()]
        restores = tuple(Claim(key, before, holder.id) for key, before in held.items())
        return replace(intent, restores=restores), (*ruling.spend, *ruling.charges, *claims)

    async def report(
        self,
        intent: Intent,
        error: BaseException | None = None,
        *,
        elsewhere: bool = False,
        hold: bool = False,
    ) -> None:
        """Record that an attempt returned, or raised `error`.

        Only `ToolFailed` and `ModelRetry` say that nothing happened. Any other error leaves a doubt.
        With `hold`, a success is committed with the call's closing entries, which saves a write.
        """
        if error is None:
            result = AttemptResult(intent, "passed")
        elif isinstance(error, OutcomeUnknown):
            result = unknown_result(intent, masked(error.reason))
        elif isinstance(error, Exception):
            reason = f"{type(error).__name__}: {masked(str(error))}"
            in_doubt = doubt.can_be_in_doubt(intent.effects) and leaves_doubt(error)
            result = AttemptResult(intent, "failed", reason, in_doubt)
            if isinstance(error, ErrorResult) and intent.targets == (error.target,):
                result = replace(result, error_result=True)
        else:
            result = unknown_result(intent, "It was cancelled.")
        if elsewhere:
            result = replace(result, reported=True)
        # The caller stopped waiting, so the attempt already has a receipt.
        if not self._ledger.awaits(intent):
            await self._ledger.record_late(result)
        elif error is None and hold:
            self._unwritten.append(result)
        else:
            await self.commit(result, returning=intent if did_nothing(error) else None)

    async def defer(self, request: CallRequest, signal: Exception, intent: Intent | None = None) -> Waiting:
        """Make the call wait, because a hook asked for that, or the tool did during the attempt `intent`."""
        ended = [Outcome(self.id, intent.attempt, "deferred")] if intent else []
        if isinstance(signal, ChildWaiting):
            return await self._wait(signal.questions, *ended)
        if isinstance(signal, ApprovalRequired):
            question = self._question(request, "approval", self._asked_by_the_tool(request, intent))
        else:
            question = self._question(
                request, "external", Ruling("ask", "Its result comes from outside the agent.")
            )
        question = replace(question, metadata=to_plain(getattr(signal, "metadata", None)))
        return await self._wait(
            (question,), *ended, returning=intent if question.kind == "approval" else None
        )

    def _asked_by_the_tool(self, request: CallRequest, intent: Intent | None) -> Ruling:
        """Build the ruling for an approval that a tool or hook asked for.

        An approval skips the repeat check, so the ruling warns the approver if the call may already have run.
        """
        given = replace(self._circumstances(), attempts_before=len(self.history.intents))
        repeated = repeated_attempts(request, given)
        if intent and intent.repeats and intent.repeats.kind == "once":
            repeated = (intent.repeats, *repeated)
        reason = "The tool or one of its hooks asks for approval."
        if self.history.ran:
            reason += " This call already ran, and approving runs it again."
        elif repeated:
            reason += f" {doubt.repeat_warning(request, repeated[-1])}"
        authority = self._gate.authority
        enforced = authority.enforced()
        reviews = enforced.reviews_for(action_for(request, authority, given)) if enforced else ()
        return Ruling("ask", reason, repeated=repeated, reviews=reviews)

    def _question(self, request: CallRequest, kind: PendingKind, ruling: Ruling) -> PendingCall:
        lifetime = self._gate.authority.policy.approval_ttl if kind == "approval" else None
        return PendingCall(
            id=new_id("ask"),
            kind=kind,
            tool_name=request.tool_name,
            tool_call_id=self.id,
            args=request.args,
            reason=ruling.reason,
            effects=request.effects,
            targets=request.targets,
            digest=request.digest,
            asked_at=now(),
            expires_at=None if lifetime is None else now() + timedelta(seconds=lifetime),
            repeats=self._located(ruling.repeated[-1]) if ruling.repeated else None,
            also_repeats=tuple(attempt.id for attempt in ruling.repeated[:-1]),
            requester=self._gate.principal,
            reviews=ruling.reviews,
            votes=ruling.votes,
            over_budget=ruling.over_budget,
            labels=self._gate.heeded_labels,
        )

    def _located(self, attempt: EarlierAttempt) -> EarlierAttempt:
        """Return `attempt` with its session id, which is left empty while it is stored in its own session."""
        home = self._ledger if attempt.tool_call_id == self.id else self._ledger.lineage[-1]
        return attempt if attempt.session_id else replace(attempt, session_id=home.id)

    def _answerers(self) -> tuple[str, ...]:
        history = self.history
        return answerers(history, self._ledger.state.answers) if history.asked else ()

    async def _wait(
        self, questions: tuple[PendingCall, ...], *first: Writable, returning: Intent | None = None
    ) -> Waiting:
        self.stopped = waiting = Waiting(questions)
        await self.commit(*first, Asked(self.id, questions), returning=returning)
        return waiting

    def _deny(self, request: CallRequest, reason: str) -> Denied:
        self.stopped = denied = Denied(reason, by_policy=True)
        receipt = self._gate.receipt(request, self.id, "denied", reason=reason, answered_by=self._answerers())
        self._unwritten.append(receipt)
        return denied

    async def commit(self, *entries: Writable, returning: Intent | None = None) -> None:
        """Commit the entries. `returning` is an attempt that did nothing: release its charges and claims."""
        if returning is None or not (returning.charges or returning.restores):
            await self._ledger.commit(*entries)
            return
        refunds = [Charge(charge.account, charge.amount.copy_negate()) for charge in returning.charges]
        try:
            await self._ledger.commit(*entries, spend=(*refunds, *returning.restores))
        except Conflict:  # an approved repeat holds the target by now
            await self._ledger.commit(*entries, spend=refunds)

    async def stop(self) -> Denied | Waiting | None:
        """Admit no more attempts. Return the denial or wait that had already stopped the call, if any."""
        if self._deciding.locked():  # a hook abandoned an attempt that is still being decided
            async with self._deciding:
                pass
        stopped, self.stopped = self.stopped, _OVER
        return stopped

    async def flush(self) -> None:
        """Commit a success that `report` held back."""
        if any(isinstance(entry, AttemptResult) for entry in self._unwritten):
            entries, self._unwritten = self._unwritten, []
            await self._ledger.commit(*entries)

    def in_doubt(self, *, delivered: bool) -> list[EarlierAttempt]:
        """What the call leaves in doubt: its own attempts, those inside it and those of its delegates.

        `delivered` says whether its caller gets a result. If not, even what succeeded is in doubt.
        """
        ledger = self._ledger
        if (delivered and not ledger.state.doubts and not ledger.children) or self.history is NO_HISTORY:
            return []
        found = doubts_of_call(ledger, self.id, delivered=delivered)
        settled = self._settled_by_report(delivered=delivered)
        return [attempt for attempt in found if attempt.id not in settled]

    def _settled_by_report(self, *, delivered: bool) -> tuple[str, ...]:
        """A person who says what became of an unknown attempt ends the doubt, once the caller is told."""
        history = self.history
        if not (self.reported and history.intents and (delivered or self.reported.failed)):
            return ()
        intent = history.intents[-1]
        if not (history.left_in_doubt(intent) and doubt.can_be_in_doubt(intent.effects)):
            return ()
        own = doubt.attempt_id(self._ledger.turn.turn_id, intent)
        return (own,) if self.reported.failed else (own, *intent.settles)

    async def close(
        self,
        *last: Writable,
        delivered: bool,
        doubts: Sequence[EarlierAttempt],
        source: str | None = None,
        with_next: bool = False,
    ) -> None:
        """Commit what is left to record of the call, and then the caller's own entries `last`.

        `doubts` is what `in_doubt` gave. `source` names the result if it is untrusted text, which it can be
        without an attempt, as when a hook or a person supplies it. `with_next` is as in `Ledger.commit`.
        """
        history, state = self.history, self._ledger.state
        entries, self._unwritten = self._unwritten, []
        if history is not NO_HISTORY:
            entries += unknown_results((history, *history.inner_calls), "Its caller did not wait for it.")
            if doubts or self.reported:
                new = tuple(attempt for attempt in doubts if attempt.id not in state.doubts)
                if (settled := self._settled_by_report(delivered=delivered)) or new:
                    entries.append(Doubted(new, settled))
        if source and not history.intents and source not in state.labels:
            entries.append(Labelled((source,)))
        never_happened = self.reported and self.reported.failed and history.intents
        holds = never_happened and (history.sent_out or history.left_in_doubt(history.intents[-1]))
        if holds:
            await self.commit(*entries, *last, returning=history.intents[-1])
        else:
            await self._ledger.commit(*entries, *last, with_next=with_next)
