"""Copying one store into another."""

from __future__ import annotations

import asyncio
import os
from contextlib import AsyncExitStack
from typing import Any

from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.store._base import BuiltinStore
from turnbuckle.store._codec import encode
from turnbuckle.store._lists import Filter, ListStore
from turnbuckle.store._open import open_store
from turnbuckle.store._queue import Dequeue
from turnbuckle.store._sqlite import SQLiteStore
from turnbuckle.turn.envelope import queued_id
from turnbuckle.turn.journal import Entry, Journal, MessageAdded, SessionInfo, Store


async def copy_store(source: str | os.PathLike[str] | Store, target: str | os.PathLike[str] | Store) -> int:
    """Add the sessions, grant uses and notes of `source` to `target`. Return how many sessions changed.

    This is safe to repeat: only what the target lacks is written. It stops with `SessionBusyError` at a
    session that is in use, and with `StoreError` at one that has a different history in each store.
    """
    source, target = open_store(source), open_store(target)
    if not (isinstance(source, BuiltinStore) and isinstance(target, BuiltinStore)):
        raise UserError("Only the memory, SQLite and PostgreSQL stores can be copied.")
    if source is target:
        raise UserError("The source and the target are the same store. Name two different ones.")
    if isinstance(source, SQLiteStore) and not await asyncio.to_thread(source.path.exists):
        raise UserError(f"There is no store at {source.path} to copy. Check the path.")
    # Copy grant uses first, so that an interrupted copy never leaves a grant with more uses left than it had.
    await target._merge(await source._export())
    changed = 0
    for info in reversed(await source.sessions()):
        changed += await _copy_session(source, target, info)
    return changed


async def _copy_session(source: Any, target: Any, info: SessionInfo) -> bool:
    if await _is_erased(target, info.id):  # A copy never brings back what was erased.
        return False
    async with AsyncExitStack() as held:
        if not await _is_erased(source, info.id):  # An erased session has no writer, and cannot be opened.
            held.push_async_callback((await source.open(info.id)).close)
        journal = await target.open(info.id, parent_id=info.parent_id)
        held.push_async_callback(journal.close)
        theirs, ours = await source.entries(info.id), await target.entries(info.id)
        for position, (their, our) in enumerate(zip(theirs, ours, strict=False)):
            if their != our and encode(their) != encode(our):
                raise StoreError(
                    f"Session {info.id!r} differs between the two stores from entry {position}. "
                    "Delete it from one of them and copy again."
                )
        if missing := theirs[len(ours) :]:
            await target._append_copied(journal, missing)
        if theirs and len(theirs) >= len(ours):
            await _copy_queue(source, target, journal, info.id, missing)
            await target._backdate(info, theirs)
        return bool(missing)


async def _copy_queue(
    source: Any, target: Any, journal: Journal, session_id: str, copied: list[Entry]
) -> None:
    """Copy a session's queue, and drop messages of an earlier copy that have since entered the journal."""
    ours = await target.queued(session_id)
    taken = {queued_id(entry.message) for entry in copied if isinstance(entry, MessageAdded)} - {None}
    if stale := tuple(row.id for row in ours if queued_id(row.message) in taken):
        await journal.append((), [Dequeue(stale)])
    for row in await source.queued(session_id):
        if all(row.message != other.message for other in ours):
            await target.enqueue(session_id, row.message, principal=row.principal)


async def _is_erased(store: ListStore, session_id: str) -> bool:
    return bool((await store.list_sessions(Filter(session_id=session_id, erased=True))).items)
