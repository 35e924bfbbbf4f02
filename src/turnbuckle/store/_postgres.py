"""The store in a PostgreSQL database, for workers on many machines."""

from __future__ import annotations

from typing import Any

from turnbuckle.exceptions import MissingExtraError, StoreError
from turnbuckle.store._durable import DurableStore, Lease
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
        super().__init__(Workers(self._pool.run, self._rest, threads=self._address.pool))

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
            await self._write(lambda sql: self._leases.release(sql, lease))
        except StoreError:
            pass  # The turn is safe, and the heartbeat clears the lease once the database is back.
        finally:
            self._leases.held.discard(lease)

    def _match(self, sql: Sql, namespace: str, wanted: list[str], limit: int) -> list[Any]:
        return sql(
            "SELECT id, text, created_at FROM notes, CAST(? AS tsquery) AS query"
            " WHERE vector @@ query AND namespace = ? ORDER BY ts_rank(vector, query) DESC, created_at DESC"
            " LIMIT ?",
            (" | ".join(f"'{word}'" for word in wanted), namespace, limit),
        ).fetchall()
