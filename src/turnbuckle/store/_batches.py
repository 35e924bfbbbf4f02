"""Reading many sessions at once, so that a page of them costs a fixed number of queries."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from turnbuckle.exceptions import StoreError
from turnbuckle.turn.journal import Entry, SessionInfo, Store


@runtime_checkable
class BatchStore(Protocol):
    """What lets the server read a page of sessions at once, beyond `Store`."""

    async def read_journals(self, starts: Mapping[str, int]) -> dict[str, list[Entry] | StoreError]:
        """The entries of each session from its start on, or the error that says how it is damaged."""

    async def descendants(self, session_ids: Sequence[str]) -> list[SessionInfo]:
        """The delegations of these sessions at every depth, the latest first."""


def in_batches(store: Store) -> BatchStore:
    return store if isinstance(store, BatchStore) else _OneByOne(store)


class _OneByOne:
    """Implements `BatchStore` for any store, with one query for each session."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def read_journals(self, starts: Mapping[str, int]) -> dict[str, list[Entry] | StoreError]:
        found = await asyncio.gather(*(self._read(id, start) for id, start in starts.items()))
        return dict(zip(starts, found, strict=True))

    async def _read(self, session_id: str, start: int) -> list[Entry] | StoreError:
        try:
            return await self._store.entries(session_id, start=start)
        except StoreError as error:
            await self._store.sessions(limit=1)  # This raises if the whole store is down.
            return error

    async def descendants(self, session_ids: Sequence[str]) -> list[SessionInfo]:
        found: dict[str, SessionInfo] = {}
        parents = list(session_ids)
        for parent_id in parents:
            for child in await self._store.sessions(parent_id=parent_id):
                if child.parent_id == parent_id and child.id not in found:
                    found[child.id] = child
                    parents.append(child.id)
        return sorted(found.values(), key=lambda info: info.updated_at, reverse=True)
