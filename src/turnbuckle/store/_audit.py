"""Defines `AuditStore`, which `turnbuckle.audit` needs to verify all receipts and to erase sessions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from turnbuckle._record import Record
from turnbuckle.store._lists import ListedReceipt, ListStore, Page
from turnbuckle.turn.journal import Entry
from turnbuckle.turn.shared import Account


class Remains(Record, frozen=True):
    """What an erasure leaves of one session, and what goes from the rest of the store."""

    entries: Sequence[Entry]
    notes: Sequence[tuple[str, str]] = ()
    """The namespace and text of each note to delete."""
    accounts: Sequence[Account] = ()
    """Those that name one of the session's targets. Each loses the name and keeps its total."""


@runtime_checkable
class AuditStore(ListStore, Protocol):
    """What `turnbuckle.audit` needs of a store, beyond `Store`."""

    async def read_chains(
        self, *, tenant: str | None = None, cursor: str | None = None, limit: int = 1000
    ) -> Page[ListedReceipt]:
        """Read receipts directly from the journals, session by session and in the order of each chain."""

    async def erase_family(self, session_id: str, erase: Callable[[str, list[Entry]], Remains]) -> list[str]:
        """Atomically replace the journals of a session and its delegations, and return their ids.

        `erase` is given each id and journal, perhaps twice and on another thread, and may raise. The
        sessions' queued messages, events, stored grants and saved replies are removed too. Raises
        `SessionBusyError` if one of the sessions is in use.
        """

    async def purge_indexes(self) -> None:
        """Make the search indexes forget the words of rows that have been removed."""
