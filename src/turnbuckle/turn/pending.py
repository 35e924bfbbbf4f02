"""The questions that a turn waits on, and their answers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from msgspec.structs import force_setattr

from turnbuckle._record import Record
from turnbuckle.turn.people import Principal, Reviewers

PendingKind: TypeAlias = Literal["approval", "outcome_unknown", "external", "handoff"]


class EarlierAttempt(Record, frozen=True, kw_only=True):
    """An attempt that has, or may have, taken effect, and that a later call would repeat."""

    id: str
    session_id: str = ""
    tool_call_id: str = ""
    tool_name: str
    args: dict[str, Any] = {}
    targets: tuple[str, ...] = ()
    digest: str = ""
    sent: dict[str, str] | None = None
    """A digest of each argument as its caller sent it, if defaults or hooks made `args` differ."""
    idempotency_key: str = ""
    """The attempt's idempotency key, which a repeat reuses."""
    kind: Literal["in_doubt", "finished", "once"] = "in_doubt"
    """Why repeating the attempt needs approval.

    "in_doubt": it may have taken effect. "finished": it succeeded in a turn that then failed or was
    cancelled. "once": it is an earlier call of a `once` tool.
    """
    reason: str = ""
    """What happened to the attempt, as a sentence for the approver."""


class PendingCall(Record, frozen=True, kw_only=True):
    """A question about a call that is waiting, such as a request for approval.

    Each question has its own `id`, so an answer that is sent twice can never settle a later question
    about the same call.
    """

    id: str
    kind: PendingKind
    tool_name: str
    tool_call_id: str
    args: dict[str, Any]
    reason: str
    effects: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    digest: str = ""
    """A digest of the tool's name and final arguments. An approval holds only for this digest."""
    path: tuple[str, ...] = ()
    """The agents that were delegated to on the way to this call."""
    asked_at: datetime | None = None
    expires_at: datetime | None = None
    metadata: dict[str, Any] | None = None
    repeats: EarlierAttempt | None = None
    """The earlier attempt that this call would repeat.

    If it is set, approving may make something happen twice.
    """
    also_repeats: tuple[str, ...] = ()
    """The ids of any other earlier attempts that this call would repeat."""
    requester: Principal | None = None
    reviews: tuple[Reviewers, ...] = ()
    """Who must approve. A delegated call may be under a review of each agent's policy."""
    votes: tuple[ToolApproved, ...] = ()
    """The approvals so far, while the call waits for more."""
    over_budget: tuple[str, ...] = ()
    """The ids of the budgets that approving would take past their limits."""
    labels: tuple[str, ...] = ()
    """The sources of untrusted text that the session had read, if the policy tracks them."""

    def args_as_dict(self) -> dict[str, Any]:
        return self.args

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)


class AlwaysAllow(Record, frozen=True):
    """Turns an approval into a stored grant for the same tool on the same targets."""

    scope: Literal["session", "tenant"] = "session"
    """"tenant" covers every session of the tenant. Sessions with no tenant count as one tenant."""
    expires_at: datetime | None = None
    """By default the grant lasts 30 days."""


class _Answer(Record, frozen=True, kw_only=True, tag_field="kind"):
    principal: Principal | None = None
    """Who is answering. This sets `by`, and is required for a call under a review."""

    def __post_init__(self) -> None:
        if isinstance(self.principal, Principal):
            force_setattr(self, "by", self.principal.id)


class ToolApproved(_Answer, frozen=True, kw_only=True, tag="approved"):
    """An answer that lets the call run once."""

    by: str | None = None
    override_args: dict[str, Any] | None = None
    """Run the call with these arguments instead of the model's."""
    expires_at: datetime | None = None
    """When the approval expires. A call that has not started by then needs a new approval."""
    repeat: bool = False
    """A handler inside the turn must set this to approve a call that `repeats` an earlier attempt."""
    always: AlwaysAllow | bool = False
    """Also store a grant, so that the same call need not ask again. True is `AlwaysAllow()`."""


class ToolDenied(_Answer, frozen=True, tag="denied"):
    """An answer that denies the call. The model is given `message`."""

    message: str = "The tool call was denied."
    by: str | None = None


class ToolOutcome(_Answer, frozen=True, tag="outcome"):
    """An answer that reports the call's result as `value`. The tool does not run."""

    value: Any
    by: str | None = None
    failed: bool = False


Answer: TypeAlias = ToolApproved | ToolDenied | ToolOutcome


@dataclass
class DeferredToolResults:
    """Answers, keyed by a pending call's `id` or `tool_call_id`. `calls` holds plain results."""

    approvals: dict[str, bool | Answer] = field(default_factory=dict)
    calls: dict[str, Any] = field(default_factory=dict)


Answers: TypeAlias = Mapping[str, bool | Answer] | DeferredToolResults


class DeferredToolRequests(tuple[PendingCall, ...]):
    """The calls that a turn waits on, in the order that the model made them."""

    __slots__ = ()

    def __new__(cls, calls: Iterable[PendingCall] = ()) -> DeferredToolRequests:
        return super().__new__(cls, calls)

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | tuple) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    @property
    def approvals(self) -> list[PendingCall]:
        """The calls that wait for approval.

        Unknown outcomes are left out, since approving one would repeat it.
        """
        return [call for call in self if call.kind == "approval"]

    @property
    def calls(self) -> list[PendingCall]:
        """The calls that wait for a result."""
        return [call for call in self if call.kind != "approval"]

    @property
    def metadata(self) -> dict[str, dict[str, Any]]:
        return {call.tool_call_id: call.metadata for call in self if call.metadata}

    def build_results(
        self,
        *,
        approvals: Mapping[str, bool | Answer] | None = None,
        calls: Mapping[str, Any] | None = None,
        approve_all: bool = False,
    ) -> DeferredToolResults:
        """Build answers for these calls.

        `approve_all` approves every call in `approvals` that you do not name.

        `approve_all` skips a call that `repeats` an earlier attempt, which needs `ToolApproved(repeat=True)`.
        """
        answers = dict(approvals or {})
        if approve_all:
            for call in self.approvals:
                if not (call.repeats or call.id in answers or call.tool_call_id in answers):
                    answers[call.id] = True
        return DeferredToolResults(answers, dict(calls or {}))
