"""Request keys, by which a request that is sent twice is carried out once."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, Protocol, runtime_checkable

from turnbuckle._record import Record
from turnbuckle.turn.shared import Conflict


class RequestKey(Record, frozen=True, kw_only=True):
    """Marks a request as begun. Pass it in an append's `spend` to commit it with the work that it starts."""

    key: str
    """The key that the caller chose, such as an `Idempotency-Key` header."""
    scope: str = ""
    """Whose key it is, so that two callers who choose the same one never see each other's request."""
    fingerprint: str = ""
    """A digest of the request, to detect a key that is reused for a different request."""
    session_id: str | None = None
    value: Any = None
    """JSON from which to answer a repeat. Erasing or deleting the session clears it, and keeps the key."""
    keep: timedelta = timedelta(days=1)


class RequestRepeated(Conflict):
    """The key is taken, so nothing was written. `first` is the request that took it."""

    def __init__(self, first: RequestKey) -> None:
        super().__init__(first)
        self.first = first


@runtime_checkable
class RequestStore(Protocol):
    """What idempotent requests need of a store, beyond `Store`.

    Its journals take a `RequestKey` as a change, and raise `RequestRepeated` if the key is taken.
    """

    async def begin_request(self, request: RequestKey) -> RequestKey | None:
        """Take the key and return None, or return the earlier request that has it."""

    async def find_request(self, key: str, *, scope: str = "") -> RequestKey | None: ...

    async def finish_request(self, key: str, value: Any, *, scope: str = "") -> bool:
        """Replace the request's `value`, and return whether its key existed."""

    async def drop_request(self, key: str, *, scope: str = "") -> bool:
        """Free the key of a request that was refused before it did anything. Return whether it existed."""
