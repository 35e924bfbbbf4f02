"""How the shared queries run a statement on SQLite or PostgreSQL, and statements for many rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, Protocol, TypeAlias

from turnbuckle.store._base import now

_MAX_VALUES = 900
"""The most parameters in one statement. SQLite before 3.32 allows 999."""


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> list[Any]: ...


class Sql(Protocol):
    """Runs one statement. Its result must be read before the same statement is run again."""

    def __call__(self, statement: str, values: Sequence[Any] = (), /) -> Cursor: ...


Step: TypeAlias = str | Callable[[Sql], None]
"""Part of a migration: a statement, or a function that runs statements."""


def run_steps(sql: Sql, migrations: Iterable[Iterable[Step]]) -> None:
    for migration in migrations:
        for step in migration:
            if isinstance(step, str):
                sql(step)
            else:
                step(sql)


def insert(sql: Sql, statement: str, rows: Sequence[Sequence[Any]]) -> int:
    """Run `statement` with the rows in place of its `{}`, in batches. Return how many were added."""
    added = 0
    for filled, values in _batches(statement, rows):
        added += sql(filled, values).rowcount
    return added


def select_with(sql: Sql, statement: str, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Run `statement` with the rows in place of its `{}`, in batches, and return all that it finds."""
    return [row for batch in _batches(statement, rows) for row in sql(*batch).fetchall()]


def _batches(statement: str, rows: Sequence[Sequence[Any]]) -> Iterator[tuple[str, list[Any]]]:
    width = len(rows[0]) if rows else 1
    for start in range(0, len(rows), step := _MAX_VALUES // width):
        part = rows[start : start + step]
        yield _with_marks(statement, width, len(part)), list(chain.from_iterable(part))


@lru_cache(256)
def _with_marks(statement: str, width: int, height: int) -> str:
    return statement.format(", ".join([f"({', '.join(['?'] * width)})"] * height))


def sweep(sql: Sql, table: str, added: int) -> None:
    """Remove more expired rows than were just added, so that the table needs no job to keep it small."""
    if added:
        time, expired = now(), f"SELECT id FROM {table} WHERE expires_at <= ? ORDER BY expires_at LIMIT ?"
        sql(f"DELETE FROM {table} WHERE id IN ({expired}) AND expires_at <= ?", (time, added + 20, time))


def select_in(sql: Sql, statement: str, values: Iterable[Any]) -> list[Any]:
    """Run `statement` with the values in place of its `{}`, in batches, and return all the rows."""
    values, found = list(values), []
    for start in range(0, len(values), _MAX_VALUES):
        part = values[start : start + _MAX_VALUES]
        found += sql(statement.format(", ".join(["?"] * len(part))), part).fetchall()
    return found
