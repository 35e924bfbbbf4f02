"""How the shared queries run a statement on SQLite or PostgreSQL, and statements for many rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

_MAX_VALUES = 900
"""SQLite before 3.32 takes 999 in one statement."""


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> list[Any]: ...


class Sql(Protocol):
    def __call__(self, statement: str, values: Sequence[Any] = (), /) -> Cursor: ...


def insert(sql: Sql, statement: str, rows: Sequence[Sequence[Any]]) -> None:
    """Runs `statement` with the rows in place of its `{}`, in as few parts as it can."""
    if not rows:
        return
    marks, step = f"({', '.join(['?'] * len(rows[0]))})", _MAX_VALUES // len(rows[0])
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        sql(statement.format(", ".join([marks] * len(part))), [value for row in part for value in row])


def select_in(sql: Sql, statement: str, values: Iterable[Any]) -> list[Any]:
    """Runs `statement` with the values in place of its `{}`, in as few parts as it can."""
    values, found = list(values), []
    for start in range(0, len(values), _MAX_VALUES):
        part = values[start : start + _MAX_VALUES]
        found += sql(statement.format(", ".join(["?"] * len(part))), part).fetchall()
    return found
