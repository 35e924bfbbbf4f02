"""Builds the search terms of a list's rows, and those that a `Filter` asks for.

A term is a word of the row's text, or a digest of a field's name and value. With both in one search index,
any mix of filters is a single look-up, and a row costs one index entry instead of one for each field. The
terms are stored, so changing how they are made needs a migration.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from hashlib import blake2b
from itertools import islice, starmap
from operator import itemgetter
from typing import Any, NamedTuple, get_args

from turnbuckle._text import did_you_mean
from turnbuckle.exceptions import UserError
from turnbuckle.store._base import STATUSES, to_microseconds
from turnbuckle.store._lists import ATTENTION, Filter
from turnbuckle.store._outline import Outline, asks_about_doubt, is_in_doubt, people
from turnbuckle.store._words import MAX_QUERY_WORDS, words
from turnbuckle.turn.pending import PendingCall, PendingKind
from turnbuckle.turn.receipt import Receipt, ReceiptStatus

MAX_WORDS = 200
MAX_VALUES = 1000
_MAX_TEXT = 2000
_MAX_ARGUMENT = 200
_LAST_MOMENT = 2**62 // 1000
LAST_NUMBER = 2**63 - 2


class List(StrEnum):
    """A list, and the name of its table."""

    SESSIONS = "session_list"
    WAITING = "waiting_list"
    RECEIPTS = "receipt_list"
    ACCOUNTS = "account_list"
    GRANTS = "grant_list"


JOURNAL_LISTS = (List.SESSIONS, List.WAITING, List.RECEIPTS)
"""The lists that are made from sessions' journals."""

_COMMON_FIELDS = ("agent", "owner", "tenant", "tool", "target", "person", "status", "session_id")
_STANDALONE = ("standalone", "True")
_OWN_FIELDS = {
    "attention": List.SESSIONS,
    "parent_id": List.SESSIONS,
    "erased": List.SESSIONS,
    "question_id": List.WAITING,
}
_CHOICES: dict[tuple[List, str], Sequence[str]] = {
    (List.SESSIONS, "status"): STATUSES,
    (List.SESSIONS, "attention"): ATTENTION,
    (List.WAITING, "status"): (*get_args(PendingKind), "in_doubt"),
    (List.RECEIPTS, "status"): (*get_args(ReceiptStatus), "in_doubt"),
}


class Query(NamedTuple):
    """The rows with a number from `low` to `high` that have a term of each clause."""

    table: List
    clauses: list[list[str]]
    low: int
    high: int
    oldest_first: bool = False

    def after(self, number: int) -> Query:
        if self.oldest_first:
            return self._replace(low=max(self.low, number + 1))
        return self._replace(high=min(self.high, number - 1))

    def from_cursor(self, cursor: str | None) -> Query:
        if cursor is None:
            return self
        is_number = isinstance(cursor, str) and cursor.isdecimal() and len(cursor) < 20
        if not (is_number and int(cursor) <= LAST_NUMBER):
            raise UserError(f"{cursor!r:.80} is not a cursor. Pass the one that came with the last page.")
        return self.after(int(cursor))


def first_number(microseconds: int) -> int:
    """Return the first row number for a time. Each microsecond has room for 1,000 rows."""
    return 1000 * min(max(microseconds, 0), _LAST_MOMENT)


@lru_cache(1024)
def term(field: str, value: str | None) -> str:
    """Return the term for a field's value. It is longer than any word, so no text can imitate it."""
    text = f"{field}={value or ''}"
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=13).hexdigest()


def of_session(session_id: str, parent_id: str | None, outline: Outline) -> str:
    summary, details = outline.summary, outline.details
    fields = [
        ("status", summary.status),
        ("parent_id", parent_id),
        ("erased", str(details.erased_at is not None)),
        ("person", summary.owner),
        *[_STANDALONE] * summary.standalone,
        *(("attention", reason) for reason in details.attention),
        *outline.recent,
    ]
    texts = [details.title, summary.owner, details.reason, *map(itemgetter(1), reversed(outline.recent))]
    return _terms(session_id, summary.agent, summary.owner, summary.tenant, fields, texts)


def of_question(session_id: str, outline: Outline, question: PendingCall) -> str:
    summary = outline.summary
    asker = question.requester.id if question.requester else summary.owner
    fields = [
        ("question_id", question.id),
        *[_STANDALONE] * summary.standalone,
        ("status", question.kind),
        *[("status", "in_doubt")] * asks_about_doubt(question),
        ("tool", question.tool_name),
        *(("target", target) for target in question.targets),
        *(("person", name) for name in (asker, *(vote.by for vote in question.votes))),
    ]
    texts = [question.id, question.tool_name, asker, *question.targets, outline.details.title]
    texts += [*_values(question.args), question.reason]
    return _terms(session_id, summary.agent, summary.owner, summary.tenant, fields, texts)


def of_receipt(session_id: str, outline: Outline, receipt: Receipt) -> str:
    summary, names = outline.summary, people(receipt)
    fields = [
        ("status", receipt.status),
        *[("status", "in_doubt")] * is_in_doubt(receipt),
        ("tool", receipt.tool_name),
        *(("target", target) for target in receipt.targets),
        *(("person", name) for name in names),
    ]
    texts = [receipt.tool_name, *names, *receipt.targets, receipt.reason, *_values(receipt.args)]
    return _terms(session_id, receipt.agent, summary.owner, summary.tenant or receipt.tenant, fields, texts)


def _terms(
    session_id: str,
    agent: str | None,
    owner: str | None,
    tenant: str | None,
    fields: Sequence[tuple[str, str | None]],
    texts: Iterable[str | None],
) -> str:
    own = starmap(term, fields[:MAX_VALUES])
    return " ".join([_whose(session_id, agent, owner, tenant), *own, *words_of(texts)])


def words_of(texts: Iterable[str | None]) -> list[str]:
    """The words by which a row with these texts is found."""
    found: dict[str, None] = {}
    room = _MAX_TEXT
    for text in filter(None, texts):
        found |= _words_in(start := text[:_MAX_ARGUMENT])
        if (room := room - len(start)) <= 0:
            break
    return list(islice(found, MAX_WORDS))


@lru_cache(1024)
def _words_in(text: str) -> dict[str, None]:
    """A session's row is written again and again, with much the same texts."""
    return dict.fromkeys(words(text))


@lru_cache(1024)
def _whose(session_id: str, agent: str | None, owner: str | None, tenant: str | None) -> str:
    fields = {"session_id": session_id, "agent": agent, "owner": owner, "tenant": tenant}
    return " ".join([*(term(*field) for field in fields.items()), *words(f"{session_id} {agent or ''}")])


def _values(arguments: dict[str, Any]) -> Iterator[str]:
    """The first texts and numbers in a call's arguments, the outer ones first."""
    found = list(islice(arguments.values(), MAX_WORDS))
    for value in found:
        if isinstance(value, dict | list | tuple):
            found += islice(value.values() if isinstance(value, dict) else value, MAX_WORDS - len(found))
        elif isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 10**24):
            yield str(value)


def query(table: List, where: Filter, cursor: str | None = None, oldest_first: bool = False) -> Query:
    """Build a query. Raises `UserError` for a filter or cursor that does not fit the list."""
    clauses = []
    for field in (*_COMMON_FIELDS, *_OWN_FIELDS):
        if (given := getattr(where, field)) is not None:
            if _OWN_FIELDS.get(field, table) is not table:
                raise UserError(f"This list cannot be filtered by {field}.")
            values = [str(bool(given))] if field == "erased" else _one_of(table, field, given)
            clauses.append([term(field, value) for value in values])
    if where.served_by is not None:
        agents = _one_of(table, "served_by", where.served_by)
        clauses.append([*(term("agent", agent) for agent in agents), term(*_STANDALONE)])
    if table is List.SESSIONS and where.parent_id is None and where.session_id is None:
        clauses.append([term("parent_id", None)])
    clauses += text_clauses(where.text)
    low, high = _bound("since", where.since, 0), _bound("until", where.until, LAST_NUMBER + 1) - 1
    return Query(table, clauses, low, high, oldest_first).from_cursor(cursor)


def text_clauses(text: str | None) -> list[list[str]]:
    """Text that has no words, such as "?", matches nothing."""
    if not (text and text.strip()):
        return []
    return [[word] for word in words(text[:_MAX_TEXT], MAX_QUERY_WORDS)] or [[]]


def _one_of(table: List, field: str, given: object) -> list[str]:
    values: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(values) > MAX_VALUES or not all(isinstance(value, str) for value in values):
        raise UserError(f"A filter's {field} is a string or up to {MAX_VALUES} strings, not {given!r:.80}.")
    choices = _CHOICES.get((table, field))
    for value in values:
        if choices and value not in choices:
            raise UserError(f"This list has no {field} {value!r:.80}. {did_you_mean(value, choices)}")
    return values


def _bound(field: str, moment: object, default: int) -> int:
    if moment is None:
        return default
    if not isinstance(moment, datetime) or moment.tzinfo is None:
        raise UserError(f"A filter's {field} is a datetime with a time zone, not {moment!r:.80}.")
    return first_number(to_microseconds(moment))
