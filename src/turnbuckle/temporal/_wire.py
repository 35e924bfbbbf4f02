"""What the client, the workflow and the activities send each other.

Temporal keeps these for as long as a turn waits, so a field may be added, with a default, and none changed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Status: TypeAlias = Literal["completed", "suspended", "failed", "cancelled"]

MAX_PAYLOAD_BYTES = 2**20
"""Half of what Temporal accepts, which leaves room for a codec."""

ADVANCE, LOOK, RECORD, CLOSE = (f"turnbuckle.{name}" for name in ("advance", "look", "record", "close"))

SHORT_QUEUE = "{}.short"
"""The queue for every activity but `ADVANCE`, so that answers and cancellations never wait for turns."""

KEY_MEMO = "key"
SUSPENDED_MEMO = "suspended"
"""Holds the turn's `Report` while it waits, so that a client can read it with no worker running."""


@dataclass(frozen=True)
class TurnInput:
    """The input of a workflow and its activities: which turn to run, and with which agent."""

    agent: str
    session_id: str
    heartbeat_timeout: float
    id: str | None = None
    """The turn's id in the journal.

    None means the session's latest turn, to be continued however it stopped.
    """
    key: str | None = None
    """The prefix of `id` that all submissions with the same key share."""
    prompt: str | None = None
    principal: dict[str, Any] | None = None
    """Who asks, as the JSON of a `Principal`."""
    content: list[Any] | None = None
    """For a prompt that has files, the JSON of all its items."""


@dataclass(frozen=True)
class Progress:
    """The details of a heartbeat."""

    begun: bool = False
    """The turn has been in its journal, so its prompt may never be started again."""
    messages: int = 0
    takeovers: int = 0
    """How many workers took the turn over while its session had this many `messages`."""


@dataclass(frozen=True)
class Report:
    """The state of a turn when a worker released it."""

    status: Status
    turn_id: str | None = None
    output: Any = None
    error: str | None = None
    pending: list[dict[str, Any]] = field(default_factory=list)
    truncated: bool = False
    delay: float | None = None
    """Seconds until a suspended turn should be checked, or the least wait before a failed turn is retried."""
