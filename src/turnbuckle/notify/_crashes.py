"""Finds the calls that dead processes left running. Nobody is asked about one until its session is read."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from datetime import datetime

from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.store._lists import MAX_PAGE, Filter, ListStore

log = logging.getLogger("turnbuckle.notify")

_MAX_REMEMBERED = 10 * MAX_PAGE


class CrashFinder:
    """Calls `ask(session_id)` once for each crash, so a session that stays crashed is not read again."""

    def __init__(self, store: ListStore, ask: Callable[[str], Awaitable[object]]) -> None:
        self._store, self._ask = store, ask
        self._seen: set[tuple[str, datetime]] = set()

    async def look(self) -> None:
        where = Filter(attention="crashed")
        if len(self._seen) > _MAX_REMEMBERED:
            self._seen.clear()
        for session in (await self._store.list_sessions(where, limit=MAX_PAGE)).items:
            if (session.id, session.updated_at) not in self._seen:
                try:
                    await self._ask(session.id)
                except (StoreError, UserError) as error:
                    log.warning("The crashed session %r cannot be read: %s", session.id, error)
                    # This raises if the whole store is down, so that the session is tried again later.
                    await self._store.list_sessions(limit=1)
                self._seen.add((session.id, session.updated_at))
