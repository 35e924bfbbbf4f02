"""How each database finds the rows of a list that a query asks for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from turnbuckle.store._sql import Sql
from turnbuckle.store._terms import List, Query

_WINDOW = 2000

# An FTS5 index writes a new segment at every commit that changes it, and the newest rows are the likeliest to
# be replaced. So a list's index holds only the rows up to its mark, which moves up once 64 rows are above it.
_MARK = "(SELECT mark FROM index_marks WHERE list = '{table}')"
_SQLITE_INDEX = (
    """CREATE VIRTUAL TABLE {table}_index USING fts5 (
        terms, content={table}, content_rowid=number, tokenize=ascii, detail=none, columnsize=0
    )""",
    "INSERT INTO index_marks VALUES ('{table}', -1)",
    """CREATE TRIGGER {table}_added AFTER INSERT ON {table} BEGIN
        INSERT INTO {table}_index (rowid, terms) SELECT new.number, new.terms WHERE new.number <= {mark};
        UPDATE index_marks SET mark = (SELECT max(number) FROM {table})
            WHERE list = '{table}' AND (SELECT count(*) FROM {table} WHERE number > mark) >= 64;
    END""",
    """CREATE TRIGGER {table}_marked AFTER UPDATE ON index_marks WHEN new.list = '{table}' BEGIN
        INSERT INTO {table}_index (rowid, terms) SELECT number, terms FROM {table} WHERE number > old.mark;
    END""",
    """CREATE TRIGGER {table}_removed AFTER DELETE ON {table} WHEN old.number <= {mark} BEGIN
        INSERT INTO {table}_index ({table}_index, rowid, terms) VALUES ('delete', old.number, old.terms);
    END""",
)
SQLITE_INDEXES = (
    "CREATE TABLE index_marks (list TEXT PRIMARY KEY, mark INTEGER NOT NULL) WITHOUT ROWID",
    *(
        statement.format(table=table, mark=_MARK.format(table=table))
        for table in List
        for statement in _SQLITE_INDEX
    ),
)


class Search(Protocol):
    def rows(self, sql: Sql, query: Query, limit: int) -> list[Any]:
        """Return the number, session id and key of the first rows that match, in order."""

    def count(self, sql: Sql, query: Query) -> int: ...

    def purge(self, sql: Sql) -> None:
        """Drop what the indexes still hold of rows that have been removed."""


def _order(query: Query) -> str:
    return "ASC" if query.oldest_first else "DESC"


def _in_range(query: Query, columns: str) -> str:
    return f"SELECT {columns} FROM {query.table} WHERE number BETWEEN ? AND ?"


class SQLiteSearch:
    """An FTS5 index yields its matches in the order of their numbers, so a page reads only its own rows.

    The few rows above the index's mark are searched here.
    """

    def rows(self, sql: Sql, query: Query, limit: int) -> list[Any]:
        columns, order = "number, session_id, key", _order(query)
        if not query.clauses:
            statement = f"{_in_range(query, columns)} ORDER BY number {order} LIMIT ?"
            return sql(statement, (query.low, query.high, limit)).fetchall()
        numbers, values = self._indexed(query)
        statement = (
            f"SELECT {columns} FROM {query.table} WHERE number IN ({numbers} ORDER BY rowid {order} LIMIT ?)"
        )
        with _one_snapshot(sql):
            found = sql(statement, (*values, limit)).fetchall() + self._unindexed(sql, query)
        return sorted(found, reverse=not query.oldest_first)[:limit]

    def count(self, sql: Sql, query: Query) -> int:
        if not query.clauses:
            return int(sql(_in_range(query, "count(*)"), (query.low, query.high)).fetchall()[0][0])
        numbers, values = self._indexed(query)
        with _one_snapshot(sql):
            [(indexed,)] = sql(f"SELECT count(*) FROM ({numbers})", values).fetchall()
            return int(indexed) + len(self._unindexed(sql, query))

    def purge(self, sql: Sql) -> None:
        for index in (*(f"{table}_index" for table in List), "note_index"):
            sql(f"INSERT INTO {index} ({index}) VALUES ('optimize')")

    def _indexed(self, query: Query) -> tuple[str, tuple[object, ...]]:
        index = f"{query.table}_index"
        wanted = " AND ".join('("' + '" OR "'.join(clause) + '")' for clause in query.clauses)
        statement = f"SELECT rowid FROM {index} WHERE {index} MATCH ? AND rowid BETWEEN ? AND ?"
        return statement, (wanted, query.low, query.high)

    def _unindexed(self, sql: Sql, query: Query) -> list[Any]:
        [(mark,)] = sql("SELECT mark FROM index_marks WHERE list = ?", (query.table,)).fetchall()
        bounds = max(query.low, mark + 1), query.high
        found = sql(_in_range(query, "number, session_id, key, terms"), bounds).fetchall()
        clauses = [set(clause) for clause in query.clauses]
        return [row[:3] for row in found if _has_each(clauses, row[3].split(" "))]


@contextmanager
def _one_snapshot(sql: Sql) -> Iterator[None]:
    """Hide others' commits, or a row that moves out of the index between two reads would be found twice."""
    sql("SAVEPOINT search")  # Unlike BEGIN, this also works inside the memory store's transaction.
    try:
        yield
    finally:
        sql("RELEASE search")


def _has_each(clauses: list[set[str]], terms: list[str]) -> bool:
    return not any(clause.isdisjoint(terms) for clause in clauses)


class PostgresSearch:
    """A GIN index yields its matches in no order, which is slow for a term that most rows have.

    The planner cannot tell which terms those are, least of all together. So the nearest rows are read in
    order first, and the index is asked only if they do not fill the page.
    """

    def rows(self, sql: Sql, query: Query, limit: int) -> list[Any]:
        columns, order = "number, session_id, key", f"ORDER BY number {_order(query)}"
        bounds = (query.low, query.high)
        if not query.clauses:
            return sql(f"{_in_range(query, columns)} {order} LIMIT ?", (*bounds, limit)).fetchall()
        window = f"{_in_range(query, f'{columns}, terms')} {order} LIMIT {_WINDOW}"
        found = sql(
            f"SELECT {columns} FROM ({window}) AS nearest WHERE terms @@ CAST(? AS tsquery) {order} LIMIT ?",
            (*bounds, self._wanted(query), limit),
        ).fetchall()
        beyond = f"{_in_range(query, 'number')} {order} LIMIT 1 OFFSET {_WINDOW}"
        if len(found) == limit or not sql(beyond, bounds).fetchall():
            return found
        return sql(
            f"{self._matches(query)} SELECT {columns} FROM {query.table} WHERE number IN"
            f" (SELECT number FROM matches WHERE number BETWEEN ? AND ? {order} LIMIT ?) {order}",
            (self._wanted(query), *bounds, limit),
        ).fetchall()

    def count(self, sql: Sql, query: Query) -> int:
        bounds = (query.low, query.high)
        if not query.clauses:
            return int(sql(_in_range(query, "count(*)"), bounds).fetchall()[0][0])
        statement = f"{self._matches(query)} SELECT count(*) FROM matches WHERE number BETWEEN ? AND ?"
        return int(sql(statement, (self._wanted(query), *bounds)).fetchall()[0][0])

    def purge(self, sql: Sql) -> None:
        """Do nothing, since autovacuum does this."""

    def _matches(self, query: Query) -> str:
        return (
            "WITH matches AS MATERIALIZED"
            f" (SELECT number FROM {query.table} WHERE terms @@ CAST(? AS tsquery))"
        )

    def _wanted(self, query: Query) -> str:
        return " & ".join("('" + "' | '".join(clause) + "')" for clause in query.clauses)
