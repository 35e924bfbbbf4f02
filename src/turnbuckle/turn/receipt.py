"""The record that each attempt at a call leaves."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, TypeAlias

from msgspec.structs import asdict

from turnbuckle._record import Record

ReceiptStatus: TypeAlias = Literal["passed", "failed", "denied", "unknown"]


class Receipt(Record, frozen=True, kw_only=True, gc=False):  # it holds only JSON, so it is in no cycle
    """One attempt: what was tried, who or what allowed it, and how it ended. Each session has one chain."""

    session_id: str
    turn_id: str
    tool_call_id: str
    tool_name: str
    status: ReceiptStatus
    runtime: str
    created_at: datetime
    agent: str | None = None
    effects: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    args: dict[str, Any] = {}
    """The call's arguments, with secrets redacted and long values truncated."""
    allowed_by: str | None = None
    """Such as "grant:ID", "approval:NAME", "matrix:RUNNER" or "no-effects". None when denied."""
    reason: str = ""
    """Why the attempt was denied or failed, or why its outcome is unknown. Secrets are redacted."""
    reported: bool = False
    """True when the host did not see the outcome, but was told it by a provider, a CLI or a person."""
    in_doubt: bool = False
    """True when the attempt may have taken effect although it did not succeed."""
    repeats: str | None = None
    """The `tool_call_id` of the earlier attempt that this one repeated."""
    cancelled: bool = False
    """True for a call that never ran because its turn ended while it waited."""
    grants: tuple[str, ...] = ()
    """The id of every grant that the attempt used, when `allowed_by` does not name exactly these."""
    answered_by: tuple[str, ...] = ()
    """Everyone who answered a question of this attempt, when there were several or one was a principal."""
    requested_by: str | None = None
    """The id of the principal that asked for the turn."""
    tenant: str | None = None
    observed: Literal["allow", "ask", "deny"] | None = None
    """Under `mode="observe"`, the verdict that the rules would have enforced. `reason` then says why."""
    labels: tuple[str, ...] = ()
    """The sources of untrusted text that the session had read."""
    erased: bool = False
    """True when the arguments, targets, reason and labels have been erased. The receipt keeps its hash."""
    erases: str = ""
    """Set on the last receipt of an erased session: a digest of what is left of all the others."""
    sequence: int = 0
    """The receipt's position in the session's chain, starting at 1."""
    keyed: bool = False
    previous_hash: str = ""
    hash: str = ""


class PaddedReceipt(Receipt, frozen=True, kw_only=True):
    """A receipt that was read with unknown fields. They count in its hash, so it fails verification."""

    unknown_fields: dict[str, Any]


def with_unknown_fields(receipt: Receipt, data: Mapping[str, Any]) -> Receipt:
    """`receipt`, with whatever else was in the JSON object that it was read from."""
    unknown = {name: value for name, value in data.items() if name not in Receipt.__struct_fields__}
    return PaddedReceipt(**asdict(receipt), unknown_fields=unknown) if unknown else receipt
