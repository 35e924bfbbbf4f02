"""Writes what is derived from a session's journal: its own row, its rows in the lists, and its events."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from turnbuckle.store import _outbox_rows as outbox_rows
from turnbuckle.store import _terms as terms
from turnbuckle.store._base import to_microseconds
from turnbuckle.store._codec import dump, escape
from turnbuckle.store._outline import Outline
from turnbuckle.store._sql import Sql, insert, select_in
from turnbuckle.store._terms import JOURNAL_LISTS, List, first_number
from turnbuckle.turn.journal import Entry, Receipted
from turnbuckle.turn.session import SessionState

_NEARBY = 10**6
"""How far past its own number a row looks for a free one. This many numbers cover a millisecond."""


class ListRow(NamedTuple):
    number: int
    session_id: str
    key: str
    """A question's id or a receipt's position. It is empty for a session."""
    terms: str
    data: bytes | None = None


class Update:
    """The rows that one append changes besides the journal. Later changes to the outline leave it alone."""

    def __init__(
        self,
        session_id: str,
        parent_id: str | None,
        outline: Outline,
        entries: Sequence[Entry],
        time: int,
        *,
        is_first: bool,
    ) -> None:
        """`outline` has just advanced by `entries`."""
        self._session_id, self._parent_id, self._time = session_id, parent_id, time
        self._summary, self._details, self._happenings = outline.summary, outline.details, outline.happenings
        self._key = key = escape(session_id)
        self._terms = terms.of_session(session_id, parent_id, outline) if is_first or outline.moved else None
        self._receipts = [
            (offset, entry.receipt.created_at, terms.of_receipt(session_id, outline, entry.receipt))
            for offset, entry in enumerate(entries)
            if type(entry) is Receipted
        ]
        # A delegation's questions are asked again by its caller, and people know only the caller's turn.
        questions = {} if parent_id else outline.changed_questions
        if parent_id:
            self._happenings = [each for each in self._happenings if "receipt" in each.facts]
        self._question_ids = [escape(question_id) for question_id in questions]
        self._questions = [
            ListRow(
                first_number(to_microseconds(question.asked_at) if question.asked_at else time),
                key,
                escape(question.id),
                terms.of_question(session_id, outline, question),
                dump(question),
            )
            for question in questions.values()
            if question is not None
        ]

    def write_session(self, sql: Sql) -> None:
        """Write the session's row. This locks it, which orders an append against writes with no lease."""
        summary = self._summary
        sql(
            "INSERT INTO sessions (id, parent_id, status, agent, message_count, owner, tenant, standalone,"
            " details, created_at, updated_at) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id)"
            " DO UPDATE SET message_count = excluded.message_count, details = excluded.details,"
            " updated_at = excluded.updated_at" + (_SET_LISTED_COLUMNS if self._terms else ""),
            (
                self._key,
                self._parent_id and escape(self._parent_id),
                summary.status,
                summary.agent and escape(summary.agent),
                summary.message_count,
                summary.owner and escape(summary.owner),
                summary.tenant and escape(summary.tenant),
                summary.standalone,
                dump(self._details),
                self._time,
                self._time,
            ),
        )

    def write_correction(self, sql: Sql) -> None:
        """Write an update that has no entries, after `Outline.correct`."""
        self.write_details(sql)
        self.write_lists(sql, 1)

    def write_details(self, sql: Sql) -> None:
        """Write only the details, for a session whose other columns are already right."""
        sql("UPDATE sessions SET details = ? WHERE id = ?", (dump(self._details), self._key))

    def write_lists(self, sql: Sql, start: int) -> None:
        """Write the rows in the lists. `start` is the position of the update's first entry."""
        if start and self._terms:
            sql(f"DELETE FROM {List.SESSIONS} WHERE session_id = ?", (self._key,))
        for question_id in self._question_ids if start else ():
            sql(f"DELETE FROM {List.WAITING} WHERE session_id = ? AND key = ?", (self._key, question_id))
        if self._terms or self._questions or self._receipts:
            for table, rows in self.list_rows(start).items():
                add_rows(sql, table, rows)

    def list_rows(self, start: int) -> dict[List, list[ListRow]]:
        own = [ListRow(first_number(self._time), self._key, "", self._terms)] if self._terms else []
        receipts = [
            ListRow(first_number(to_microseconds(created_at)), self._key, str(start + offset), found_by)
            for offset, created_at, found_by in self._receipts
        ]
        return {List.SESSIONS: own, List.WAITING: self._questions, List.RECEIPTS: receipts}

    def write_events(self, sql: Sql, start: int) -> None:
        if self._happenings:
            outbox_rows.publish(sql, self._session_id, self._summary, self._details, self._happenings, start)


_SET_LISTED_COLUMNS = (
    ", status = excluded.status, agent = excluded.agent, owner = excluded.owner, tenant = excluded.tenant,"
    " standalone = excluded.standalone"
)


def whole(
    session_id: str, parent_id: str | None, entries: Sequence[Entry], time: int, damage: str | None = None
) -> Update:
    """The update that indexes a whole journal, as of `time`."""
    outline = Outline()
    outline.advance(entries)
    outline.correct(SessionState(entries))
    outline.details.damage = damage
    return Update(session_id, parent_id, outline, entries, time, is_first=True)


def relist(sql: Sql, session_id: str, update: Update) -> None:
    """Replace the session's rows with those of an update from `whole`."""
    _unlist(sql, escape(session_id))
    update.write_session(sql)
    update.write_lists(sql, 0)


def clear(sql: Sql, session_id: str) -> None:
    """Remove the session's text from every table but the journal's and the rules'."""
    key = escape(session_id)
    _unlist(sql, key)
    sql("DELETE FROM deliveries WHERE session_id = ?", (key,))
    sql("DELETE FROM queue WHERE session_id = ?", (key,))
    sql("UPDATE requests SET value = NULL WHERE session_id = ?", (key,))


def _unlist(sql: Sql, key: str) -> None:
    for table in JOURNAL_LISTS:
        sql(f"DELETE FROM {table} WHERE session_id = ?", (key,))


def add_rows(sql: Sql, table: List, rows: list[ListRow]) -> None:
    """Insert rows. One whose number is taken, even by an uncommitted write, gets a slightly later one.

    The later rows of its session move with it, so that they stay in order.
    """
    statement = (
        f"INSERT INTO {table} (number, session_id, key, terms, data) VALUES {{}} ON CONFLICT DO NOTHING"
    )
    while rows:
        rows = _spread(rows)
        if insert(sql, statement, rows) == len(rows):
            return
        numbers = (row.number for row in rows)
        kept = set(
            select_in(sql, f"SELECT number, session_id, key FROM {table} WHERE number IN ({{}})", numbers)
        )
        moving: list[ListRow] = []
        displaced: set[str] = set()
        for row in rows:
            if row[:3] not in kept:
                displaced.add(row.session_id)
            elif row.session_id in displaced:
                sql(f"DELETE FROM {table} WHERE number = ?", (row.number,))
            if row.session_id in displaced:
                moving.append(row)
        rows = [row._replace(number=_free_after(sql, table, row.number)) for row in moving]


def _spread(rows: list[ListRow]) -> list[ListRow]:
    """Return the rows in order, renumbered where needed so that no two share a number."""
    spread: list[ListRow] = []
    for row in sorted(rows, key=attrgetter("number")):
        is_taken = spread and row.number <= spread[-1].number
        spread.append(row._replace(number=spread[-1].number + 1) if is_taken else row)
    return spread


def _free_after(sql: Sql, table: List, number: int) -> int:
    nearby = f"SELECT max(number) FROM {table} WHERE number BETWEEN ? AND ?"
    [(last,)] = sql(nearby, (number, number + _NEARBY)).fetchall()
    return int(last or number) + 1
