"""How the shared queries run a statement on SQLite or PostgreSQL, and statements for many rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

from turnbuckle.store._base import now

_MAX_VALUES = 900
"""The most parameters in one statement. SQLite before 3.32 allows 999."""


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> list[Any]: ...


class Sql(Protocol):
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
    return sum(cursor.rowcount for cursor in _run_with(sql, statement, rows))


def select_with(sql: Sql, statement: str, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Runs `statement` with the rows in place of its `{}`, in as few parts as it can."""
    return [row for cursor in _run_with(sql, statement, rows) for row in cursor.fetchall()]


def _run_with(sql: Sql, statement: str, rows: Sequence[Sequence[Any]]) -> Iterator[Cursor]:
    if not rows:
        return
    marks, step = f"({', '.join(['?'] * len(rows[0]))})", _MAX_VALUES // len(rows[0])
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        yield sql(statement.format(", ".join([marks] * len(part))), [value for row in part for value in row])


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
