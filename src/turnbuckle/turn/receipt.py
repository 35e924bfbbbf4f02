"""The record that each attempt at a call leaves."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal, TypeAlias

from turnbuckle._record import Record

ReceiptStatus: TypeAlias = Literal["passed", "failed", "denied", "unknown"]


class Receipt(Record, frozen=True, kw_only=True):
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
    """Redacted, with long values cut."""
    allowed_by: str | None = None
    """Such as "grant:ID", "approval:NAME", "matrix:RUNNER" or "no-effects". None when denied."""
    reason: str = ""
    """Why it was denied, failed or is unknown. Redacted."""
    reported: bool = False
    """True when the host did not see the outcome, but was told it by a provider, a CLI or a person."""
    sequence: int = 0
    """Its place in the session's chain, from 1."""
    keyed: bool = False
    previous_hash: str = ""
    hash: str = ""
