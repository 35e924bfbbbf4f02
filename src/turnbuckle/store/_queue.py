"""Messages that wait for a session's writer to take them into its journal."""

from __future__ import annotations

from datetime import datetime
from typing import Protocol, runtime_checkable

from turnbuckle._record import Record
from turnbuckle.messages import ModelRequest
from turnbuckle.store._requests import RequestKey
from turnbuckle.turn.people import Principal

MAX_QUEUED = 1000


class QueuedMessage(Record, frozen=True, kw_only=True):
    """A message that was sent to a session while its turn ran."""

    id: str
    message: ModelRequest
    queued_at: datetime
    principal: Principal | None = None


class Dequeue(Record, frozen=True):
    """Pass this in an append's `spend` to remove messages from the queue as they enter the journal."""

    ids: tuple[str, ...] = ()
    last: bool = False
    """Also require that no other message is queued, so that a turn cannot end just as one arrives."""


@runtime_checkable
class QueueStore(Protocol):
    """What sending a message to a running turn needs of a store, beyond `Store`.

    Its journals take a `Dequeue` as a change. They raise `Conflict` if one of its messages is not in the
    queue, or if `last` is set and another message is queued.
    """

    async def enqueue(
        self,
        session_id: str,
        message: ModelRequest,
        *,
        principal: Principal | None = None,
        request: RequestKey | None = None,
    ) -> QueuedMessage:
        """Add a message without being the writer. `request` is committed with it, as in an append.

        Raises `UserError` if the session does not exist, was erased, or has 1,000 messages queued.
        """

    async def queued(self, session_id: str) -> list[QueuedMessage]:
        """The session's queue, oldest first."""
