"""The lists of budget accounts and stored grants, which are searched in the same way as the other lists.

Their rows belong to no session, so `session_id` is empty and `key` alone finds one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from turnbuckle.exceptions import StoreError
from turnbuckle.store._base import KeptGrant, now
from turnbuckle.store._codec import UNREADABLE, digest, dump, escape, load
from turnbuckle.store._index import ListRow, add_rows
from turnbuckle.store._rules import account_key
from turnbuckle.store._sql import Sql, select_in
from turnbuckle.store._terms import LAST_NUMBER, List, Query, first_number, term, text_clauses, words_of
from turnbuckle.turn.shared import Account, StoredGrant

T = TypeVar("T")

_RANGES, _RANGE_LENGTH = 1024, 2**52
"""A range of account numbers has room for each microsecond until the year 2112."""


def account_words(account: Account) -> list[str]:
    return words_of([account.tenant, account.scope])


def grant_words(grant: StoredGrant) -> list[str]:
    return words_of([grant.id, grant.tool_name, grant.by, grant.session_id, *grant.targets])


def write_accounts(sql: Sql, accounts: Iterable[Account]) -> None:
    """List accounts that are new or have another name. One that is listed already keeps its place."""
    keyed, time = {account_key(account): account for account in accounts}, now()
    places = _remove(sql, List.ACCOUNTS, keyed)
    rows = []
    for key, account in keyed.items():
        budget, start = _budget(account.budget_id, account.period)
        found_by = " ".join([budget, term("tenant", account.tenant), *account_words(account)])
        rows.append(ListRow(places.get(key, start + time), "", key, found_by, dump(account)))
    add_rows(sql, List.ACCOUNTS, rows)


def write_grants(sql: Sql, grants: Mapping[str, KeptGrant | None]) -> None:
    """List these grants as they now stand, by id. None is one that is gone.

    A row's number is the time at which its grant ends, so no page has to read past expired ones.
    """
    _remove(sql, List.GRANTS, map(escape, grants))
    rows = []
    for kept in grants.values():
        if kept and kept.ends_at:
            grant = kept.grant
            found_by = " ".join([term("id", grant.id), term("tenant", grant.tenant), *grant_words(grant)])
            rows.append(ListRow(first_number(kept.ends_at), "", escape(grant.id), found_by, dump(grant)))
    add_rows(sql, List.GRANTS, rows)


def _remove(sql: Sql, table: List, keys: Iterable[str]) -> dict[str, int]:
    """Returns the number that each removed row had."""
    places = {}
    for key in keys:
        for (number,) in sql(
            f"SELECT number FROM {table} WHERE session_id = '' AND key = ?", (key,)
        ).fetchall():
            sql(f"DELETE FROM {table} WHERE number = ?", (number,))
            places[key] = number
    return places


def _budget(budget_id: str, period: str) -> tuple[str, int]:
    """The term of a budget's accounts in one period, and the start of the range of their numbers.

    Few share a range, so a page of one budget does not have to read past the newer accounts of another.
    """
    key = digest(budget_id, period)
    return term("budget", key), int(key, 16) % _RANGES * _RANGE_LENGTH


def accounts_query(budget_id: str, period: str, tenant: str | None, text: str) -> Query:
    budget, start = _budget(budget_id, period)
    clauses = [[budget], *_clauses(tenant=tenant), *text_clauses(text)]
    return Query(List.ACCOUNTS, clauses, start, start + _RANGE_LENGTH - 1)


def grants_query(grant_id: str | None, tenant: str | None, text: str) -> Query:
    clauses = [*_clauses(id=grant_id, tenant=tenant), *text_clauses(text)]
    return Query(List.GRANTS, clauses, first_number(now() + 1), LAST_NUMBER)


def _clauses(**fields: str | None) -> list[list[str]]:
    return [[term(field, value)] for field, value in fields.items() if value is not None]


def read(table: List, kind: type[T], sql: Sql, rows: list[Any]) -> dict[int, T]:
    statement = f"SELECT number, data FROM {table} WHERE number IN ({{}})"
    stored = select_in(sql, statement, [number for number, _, _ in rows])
    try:
        return {number: load(data, kind) for number, data in stored}
    except UNREADABLE as error:
        raise StoreError(f"A row of {table} is damaged: {error}. Restore the store from a backup.") from None
