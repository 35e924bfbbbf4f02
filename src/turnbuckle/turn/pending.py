"""The questions that a turn waits on, and their answers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from turnbuckle._record import Record

PendingKind: TypeAlias = Literal["approval", "outcome_unknown", "external", "handoff"]


class PendingCall(Record, frozen=True, kw_only=True):
    """One question about one call.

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
    """Of the tool's name and final arguments. An approval holds for this digest alone."""
    path: tuple[str, ...] = ()
    """The agents that were handed off to on the way to this call."""
    asked_at: datetime | None = None
    expires_at: datetime | None = None
    metadata: dict[str, Any] | None = None

    def args_as_dict(self) -> dict[str, Any]:
        return self.args

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)


class ToolApproved(Record, frozen=True, kw_only=True, tag="approved", tag_field="kind"):
    """Run the call, once."""

    by: str | None = None
    override_args: dict[str, Any] | None = None
    """Run it with these arguments in place of the model's."""
    expires_at: datetime | None = None
    """If the call has not started by then, it asks again."""


class ToolDenied(Record, frozen=True, tag="denied", tag_field="kind"):
    """Do not run the call. The model is given `message`."""

    message: str = "The tool call was denied."
    by: str | None = None


class ToolOutcome(Record, frozen=True, tag="outcome", tag_field="kind"):
    """Here is what happened: `value` is the call's result, and the tool does not run."""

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
        """The calls that wait for a yes or no. An unknown outcome is not one: a yes would repeat it."""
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
        """Answers for these calls. `approve_all` approves each of `approvals` that is not named."""
        answers = dict(approvals or {})
        if approve_all:
            for call in self.approvals:
                if call.id not in answers and call.tool_call_id not in answers:
                    answers[call.id] = True
        return DeferredToolResults(answers, dict(calls or {}))
