"""The outbox: events that are written with the entries that cause them, for delivery somewhere else."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from turnbuckle._record import Record
from turnbuckle.turn.journal import TurnStatus
from turnbuckle.turn.pending import Answer, PendingCall
from turnbuckle.turn.receipt import Receipt

EventKind: TypeAlias = Literal["asked", "answered", "withdrawn", "in_doubt", "ended"]
DeliveryStatus: TypeAlias = Literal["pending", "delivered", "failed"]

EVENT_KINDS: tuple[EventKind, ...] = ("asked", "answered", "withdrawn", "in_doubt", "ended")
KEEP_EVENTS = timedelta(days=7)
HOLD_DELIVERY = timedelta(minutes=1)


class OutboxEvent(Record, frozen=True, kw_only=True):
    """Something that happened in a session. Its question and answer are not redacted.

    "withdrawn" is a question that went away unanswered. "in_doubt" has the question about an unknown
    outcome, or else the receipt of the attempt.
    """

    id: str
    """The same at every destination and in every retry, so that a receiver can drop duplicates."""
    kind: EventKind
    subject: str
    """The id of the question, call or turn that it is about."""
    created_at: datetime
    session_id: str
    agent: str | None = None
    owner: str | None = None
    tenant: str | None = None
    title: str | None = None
    question: PendingCall | None = None
    answer: Answer | None = None
    receipt: Receipt | None = None
    status: TurnStatus | None = None
    reason: str = ""
    """Why the turn failed."""


class Delivery(Record, frozen=True, kw_only=True):
    """One event on its way to one destination."""

    destination: str
    event: OutboxEvent
    status: DeliveryStatus = "pending"
    attempts: int = 0
    """How often it has been claimed."""
    note: str = ""
    """The last attempt's error, or the receiver's id for the message."""


@runtime_checkable
class OutboxStore(Protocol):
    """What notifications need of a store, beyond `Store`.

    Every process that writes to the store adds events for each subscription, and with none it adds
    nothing. An event is delivered at least once. Those about one subject are delivered in order.
    """

    async def subscribe(
        self,
        destination: str,
        kinds: Sequence[str] = EVENT_KINDS,
        *,
        tenant: str | None = None,
        keep: timedelta = KEEP_EVENTS,
    ) -> None:
        """Queue later events for this destination, from one tenant or all. Call it again to change that.

        An event is dropped after `keep`, delivered or not.
        """

    async def unsubscribe(self, destination: str) -> bool:
        """End a subscription and drop its events. Return whether it existed."""

    async def subscriptions(self) -> list[str]:
        """Return the names of the subscribed destinations."""

    async def claim_deliveries(
        self, destination: str, *, limit: int = 10, hold: timedelta = HOLD_DELIVERY
    ) -> list[Delivery]:
        """Take deliveries that are due. Nobody else gets them until `hold` has passed."""

    async def settle_delivery(
        self, delivery: Delivery, status: DeliveryStatus, *, note: str = "", retry_in: timedelta = timedelta()
    ) -> bool:
        """Record how an attempt ended. "pending" makes it due again after `retry_in`; "failed" gives up.

        Returns False, and records nothing, if the delivery has been claimed again since.
        """

    async def deliveries(
        self,
        destination: str,
        *,
        session_id: str | None = None,
        subject: str | None = None,
        status: DeliveryStatus | None = None,
        limit: int = 50,
    ) -> list[Delivery]:
        """The destination's deliveries that match, the latest first."""
