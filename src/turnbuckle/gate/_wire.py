"""The gate's values as a server sends them and `RemoteGate` reads them."""

from __future__ import annotations

from typing import Any, Literal, Self, TypeAlias

from msgspec import Struct

from turnbuckle.exceptions import ApprovalRequired, OutcomeUnknown, ToolFailed
from turnbuckle.gate._failures import did_nothing
from turnbuckle.gate._request import Admission, Admitted, Denied, Reported, Waiting
from turnbuckle.turn.masking import masked
from turnbuckle.turn.pending import PendingCall
from turnbuckle.turn.people import Principal

REPORT_WITHIN = 600.0
"""The seconds that a remote caller has to report, unless it asks for another limit."""
MAX_REPORT_WITHIN = 7 * 86_400.0
MAX_WAIT = 25.0
"""The seconds that one request may wait for an answer. Proxies end requests that stay silent for longer."""
MAX_MESSAGE = 2000

Outcome: TypeAlias = Literal["passed", "nothing_happened", "failed", "unknown"]


class GateDecision(Struct, kw_only=True, omit_defaults=True):
    """Run the tool only if `status` is "admitted", with these `args`, and then report `attempt_id`.

    "denied" has a `reason`. "waiting" has `pending`: wait for its answer, and send the call again.
    "reported" has the call's `result`, which it had already or which a person gave, so it must not run.
    """

    status: Literal["admitted", "denied", "waiting", "reported"]
    attempt_id: str = ""
    args: dict[str, Any] | None = None
    idempotency_key: str = ""
    approved: bool = False
    requester: Principal | None = None
    reason: str = ""
    by_policy: bool = False
    pending: tuple[PendingCall, ...] = ()
    result: Any = None
    failed: bool = False

    @classmethod
    def of(cls, admission: Admission) -> Self:
        match admission:
            case Admitted(intent, key, approved):
                terms: dict[str, Any] = {"idempotency_key": key, "approved": approved, "args": intent.args}
                return cls(status="admitted", attempt_id=admission.id, requester=intent.requester, **terms)
            case Denied(reason, by_policy):
                return cls(status="denied", reason=reason, by_policy=by_policy)
            case Waiting(questions):
                return cls(status="waiting", pending=questions)
            case Reported(value, failed):
                return cls(status="reported", result=value, failed=failed)


class GateQuestions(Struct):
    """What the call waits on. If this is empty, it needs no answer now."""

    pending: tuple[PendingCall, ...]


class GateAnswered(Struct):
    """Whether the question has stopped waiting. If it has, send the call again."""

    answered: bool


class GateRecorded(Struct):
    """The reply to a report.

    `found` is false if it named its call by tool and arguments, and no such attempt was open.
    """

    found: bool


class ToolError(Exception):
    """What a tool raised in another process."""


def outcome_of(error: BaseException | None) -> tuple[Outcome, str]:
    """How an attempt that raised `error` is reported, and the message for its receipt."""
    if error is None:
        return "passed", ""
    message = masked(str(error))[:MAX_MESSAGE]
    if did_nothing(error) or isinstance(error, ApprovalRequired):
        return "nothing_happened", message
    if isinstance(error, OutcomeUnknown) or not isinstance(error, Exception):
        return "unknown", message or "It was cancelled."
    return "failed", f"{type(error).__name__}: {message}"[:MAX_MESSAGE]


def error_for(outcome: Outcome, message: str) -> Exception | None:
    """The reverse of `outcome_of`."""
    errors = {"nothing_happened": ToolFailed, "failed": ToolError, "unknown": OutcomeUnknown}
    return None if outcome == "passed" else errors[outcome](message)
