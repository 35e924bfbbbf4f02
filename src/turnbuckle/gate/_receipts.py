"""The one place where receipts are written. The ledger seals each into its session's chain."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal

from turnbuckle._record import Record
from turnbuckle.gate._request import CallRequest
from turnbuckle.gate._state import CallState
from turnbuckle.turn.journal import Intent
from turnbuckle.turn.pending import Answer, PendingCall
from turnbuckle.turn.people import Principal
from turnbuckle.turn.receipt import Receipt, ReceiptStatus


class AttemptResult(Record, frozen=True):
    """How an attempt ended. The first to be committed becomes its outcome and its one receipt."""

    intent: Intent
    status: Literal["passed", "failed", "unknown"]
    reason: str = ""
    in_doubt: bool = False
    """True for a failure that may have taken effect."""
    reported: bool = False
    """True if the tool ran elsewhere, so that the gate was only told the outcome."""
    error_result: bool = False
    """As in `Outcome`."""


class ReceiptWriter(Record, frozen=True):
    """Holds what all the receipts of one turn share."""

    session_id: str
    turn_id: str
    agent: str | None
    runtime: str

    def for_attempt(self, result: AttemptResult) -> Receipt:
        intent = result.intent
        return self.about(
            intent,
            intent.tool_call_id,
            result.status,
            intent.requester,
            runtime=intent.runtime,
            allowed_by=intent.allowed_by,
            reason=" ".join(filter(None, [intent.observed_reason, result.reason])),
            reported=result.reported,
            in_doubt=result.in_doubt,
            repeats=intent.repeats.tool_call_id if intent.repeats else None,
            grants=intent.grants,
            answered_by=intent.answered_by,
            observed=intent.observed,
            labels=intent.after_untrusted,
        )

    def for_question(
        self, question: PendingCall, status: ReceiptStatus, answered_by: tuple[str, ...], **facts: Any
    ) -> Receipt:
        """Build the receipt of a call that an answer, or the lack of one, ended without an attempt."""
        facts |= {"answered_by": answered_by, "labels": question.labels}
        return self.about(question, question.tool_call_id, status, question.requester, **facts)

    def about(
        self,
        call: CallRequest | Intent | PendingCall,
        call_id: str,
        status: ReceiptStatus,
        requester: Principal | None,
        **facts: Any,
    ) -> Receipt:
        return Receipt(
            session_id=self.session_id,
            turn_id=self.turn_id,
            agent=self.agent,
            tool_call_id=call_id,
            tool_name=call.tool_name,
            effects=call.effects,
            targets=call.targets,
            args=call.args,
            status=status,
            created_at=datetime.now(UTC),
            requested_by=requester.id if requester else None,
            tenant=requester.tenant if requester else None,
            runtime=facts.pop("runtime", self.runtime),
            **facts,
        )


def answerers(history: CallState, answers: Mapping[str, Answer]) -> tuple[str, ...]:
    """Return everyone who answered the call's questions, unless the receipt already names the only one."""
    given: list[Answer] = []
    for question in history.own_questions:
        given += question.votes
        if answer := answers.get(question.id):
            given.append(answer)
    names = tuple(dict.fromkeys(answer.by or "unnamed" for answer in given))
    return names if len(names) > 1 or any(answer.principal for answer in given) else ()


def grants_not_named(allowed_by: str, grants: tuple[str, ...]) -> tuple[str, ...]:
    """All the grants that an attempt used, unless `allowed_by` already names each of them."""
    named = allowed_by.split(", ")
    return () if all(f"grant:{id}" in named for id in grants) else grants
