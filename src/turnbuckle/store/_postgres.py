"""The store in a PostgreSQL database, for workers on many machines."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from turnbuckle.exceptions import MissingExtraError, StoreError
from turnbuckle.store._base import Access
from turnbuckle.store._durable import DurableStore
from turnbuckle.store._jobs import Job
from turnbuckle.store._journal import Lease
from turnbuckle.store._search import PostgresSearch
from turnbuckle.store._sql import Sql
from turnbuckle.store._workers import Workers


class PostgresStore(DurableStore):
    """Keeps sessions in the schema `turnbuckle` of the database at `url`, which it creates and migrates.

    The URL is libpq's, with three more options: `lease`, the seconds for which a paused worker keeps its
    sessions; `retry`, the seconds for which a lost database is tried again; and `pool`, the most
    connections for queries.
    """

    def __init__(self, url: str) -> None:
        try:
            from turnbuckle.store._postgres_leases import Leases
            from turnbuckle.store._postgres_pool import Pool
            from turnbuckle.store._postgres_url import parse
        except ImportError as error:
            raise MissingExtraError("The PostgreSQL store", "postgres") from error
        self._address = parse(url)
        self._pool = Pool(self._address)
        self._leases = Leases(self._pool)
        self._search = PostgresSearch()
        workers = Workers(self._pool.run, self._rest, threads=self._address.pool)
        super().__init__(workers, workers)

    def __repr__(self) -> str:
        return f"PostgresStore({self._address.name!r})"

    def _rest(self) -> None:
        self._leases.rest()
        self._pool.rest()

    def _acquire(self, sql: Sql, lease: Lease) -> None:
        self._leases.acquire(sql, lease)

    def _holds(self, sql: Sql, lease: Lease) -> bool:
        return self._leases.holds(sql, lease)

    async def _release(self, lease: Lease) -> None:
        if lease not in self._leases.held:
            return
        try:
            if not self._pool.is_down:
                await self._write(lambda sql: self._leases.release(sql, lease), Access.LEASE)
        except StoreError:
            pass  # The turn is already stored, and the heartbeat clears the lease once the database is back.
        finally:
            self._leases.held.discard(lease)

    def _disown(self, leases: Collection[Lease]) -> None:
        self._leases.held.difference_update(leases)  # The heartbeat clears their rows.

    def _in_use(self, sql: Sql, session_ids: Sequence[str]) -> set[str]:
        return self._leases.in_use(sql, session_ids)

    def _is_stuck(self, job: Job[Any]) -> bool:
        return self._pool.is_stuck(job)

    def _match(self, sql: Sql, namespace: str, wanted: list[str], limit: int) -> list[Any]:
        return sql(
            "SELECT id, text, created_at FROM notes, CAST(? AS tsquery) AS query"
            " WHERE vector @@ query AND namespace = ? ORDER BY ts_rank(vector, query) DESC, created_at DESC"
            " LIMIT ?",
            (" | ".join(f"'{word}'" for word in wanted), namespace, limit),
        ).fetchall()
