"""How each database finds the rows of a list that a query asks for."""

from __future__ import annotations

from typing import Any, Protocol

from turnbuckle.store._codec import dump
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

# Whether a row has a term of each clause. The clauses come as JSON, since they may have 1,000 terms each.
_HAS_EACH = """NOT EXISTS (SELECT 1 FROM json_each(?) AS clause WHERE NOT EXISTS (
    SELECT 1 FROM json_each(clause.value) AS term WHERE instr(' ' || terms || ' ', ' ' || term.value || ' ')
))"""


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
    """An FTS5 index yields its matches in the order of their numbers, so a page reads only its own rows."""

    def rows(self, sql: Sql, query: Query, limit: int) -> list[Any]:
        numbers, values = self._numbers(query, limit)
        return sql(
            f"SELECT number, session_id, key FROM {query.table}"
            f" WHERE number IN ({numbers}) ORDER BY number {_order(query)} LIMIT ?",
            (*values, limit),
        ).fetchall()

    def count(self, sql: Sql, query: Query) -> int:
        numbers, values = self._numbers(query, limit=-1)
        return int(sql(f"SELECT count(*) FROM ({numbers})", values).fetchall()[0][0])

    def purge(self, sql: Sql) -> None:
        for index in (*(f"{table}_index" for table in List), "note_index"):
            sql(f"INSERT INTO {index} ({index}) VALUES ('optimize')")

    def _numbers(self, query: Query, limit: int) -> tuple[str, tuple[object, ...]]:
        """Select the numbers of the first matches in the index, and of the first ones above its mark."""
        first, bounds = f"ORDER BY rowid {_order(query)} LIMIT ?", (query.low, query.high)
        if not query.clauses:
            return f"{_in_range(query, 'number')} {first}", (*bounds, limit)
        index, mark = f"{query.table}_index", _MARK.format(table=query.table)
        indexed = f"SELECT rowid FROM {index} WHERE {index} MATCH ? AND rowid BETWEEN ? AND ?"
        newer = f"SELECT number FROM {query.table} WHERE number BETWEEN max(?, {mark} + 1) AND ?"
        wanted = " AND ".join('("' + '" OR "'.join(clause) + '")' for clause in query.clauses)
        return (
            f"SELECT * FROM ({indexed} {first}) UNION ALL SELECT * FROM ({newer} AND {_HAS_EACH} {first})",
            (wanted, *bounds, limit, *bounds, dump(query.clauses).decode(), limit),
        )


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
