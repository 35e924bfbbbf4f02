"""The queries for grant uses, budgets, `once` targets and stored grants.

Every writer locks these rows table by table in that order, and by key within a table, so no two
writers can deadlock.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from msgspec.structs import astuple

from turnbuckle.store import _rule_lists as lists
from turnbuckle.store import _rules as rules
from turnbuckle.store._base import KeptGrant, Rules, now, to_microseconds
from turnbuckle.store._codec import digest, dump, escape, load, unescape
from turnbuckle.store._rules import Shares, account_key
from turnbuckle.store._sql import Sql, select_in
from turnbuckle.turn.pending import EarlierAttempt
from turnbuckle.turn.shared import Account, Claim, GrantSpent, GrantUse, StoredGrant


def apply(sql: Sql, session_id: str, changes: Sequence[Any]) -> None:
    """Apply the changes. Raises `Conflict`, after which the caller must roll back."""
    uses = {use.grant_id: use.max_uses for use in rules.of_kind(GrantUse, changes)}
    for grant_id, max_uses in sorted(uses.items()):
        _use_grant(sql, grant_id, max_uses)
    named = []
    for key, charges in sorted(rules.by_account(changes).items()):
        account = charges[0].account
        before = _update_account(sql, key, account, partial(rules.charged, charges=charges))
        if before != account.scope:  # It is new, or an erasure took the name that this session uses again.
            named.append(account)
    _name_accounts(sql, named)
    for claim in sorted(rules.of_kind(Claim, changes), key=lambda claim: claim.key):
        if not _claim(sql, claim):
            raise rules.claim_lost()
    grants = rules.of_kind(StoredGrant, changes)
    _keep_grants(sql, [KeptGrant(grant, session_id, to_microseconds(grant.expires_at)) for grant in grants])


def _use_grant(sql: Sql, grant_id: str, max_uses: int) -> None:
    """Count a use, then check the limit. Counting first takes the row's lock."""
    key = escape(grant_id)
    sql(
        "INSERT INTO grant_uses (grant_id, origin, uses) VALUES (?, (SELECT id FROM store), 1)"
        " ON CONFLICT (grant_id, origin) DO UPDATE SET uses = grant_uses.uses + 1",
        (key,),
    )
    [(uses,)] = sql("SELECT sum(uses) FROM grant_uses WHERE grant_id = ?", (key,)).fetchall()
    if uses > max_uses:
        raise GrantSpent(grant_id)


def _update_account(
    sql: Sql, key: str, account: Account, change: Callable[[Shares, str], Shares]
) -> str | None:
    """Returns the scope that the account is stored under, or None if it is new.

    `change` is given the account and this store's id. It does the sums, since SQLite has no decimals.
    """
    sql(
        "INSERT INTO accounts (key, budget_id, tenant, scope, period, shares) VALUES (?, ?, ?, ?, ?, ?)"
        " ON CONFLICT (key) DO UPDATE SET shares = accounts.shares",  # This locks the row.
        (key, *map(escape, astuple(account)), dump({})),
    )
    [(scope, data, store_id)] = sql(
        "SELECT scope, shares, (SELECT id FROM store) FROM accounts WHERE key = ?", (key,)
    ).fetchall()
    shares = load(data, Shares)
    sql("UPDATE accounts SET shares = ? WHERE key = ?", (dump(change(shares, store_id)), key))
    return unescape(scope) if shares else None


def _name_accounts(sql: Sql, accounts: Sequence[Account]) -> None:
    """Store and list each account under the scope that it has here."""
    rename = "UPDATE accounts SET scope = ? WHERE key = ?"
    keyed = sorted({account_key(account): account for account in accounts}.items())
    lists.write_accounts(
        sql, [each for key, each in keyed if sql(rename, (escape(each.scope), key)).rowcount]
    )


def _claim(sql: Sql, claim: Claim) -> bool:
    """Apply a claim. Return False if the target's holder is not the one that the claim replaces."""
    key, holder = escape(claim.key), claim.holder
    if claim.replaces is None and holder is None:
        return not sql("SELECT 1 FROM claims WHERE key = ?", (key,)).fetchall()
    if claim.replaces is None:
        statement = (
            "INSERT INTO claims (holder_id, session_id, holder, key) VALUES (?, ?, ?, ?)"
            " ON CONFLICT (key) DO NOTHING"
        )
    elif holder is None:
        statement = "DELETE FROM claims WHERE key = ? AND holder_id = ?"
    else:
        statement = (
            "UPDATE claims SET holder_id = ?, session_id = ?, holder = ? WHERE key = ? AND holder_id = ?"
        )
    new = () if holder is None else (escape(holder.id), escape(holder.session_id), dump(holder))
    old = () if claim.replaces is None else (escape(claim.replaces),)
    return sql(statement, (*new, key, *old)).rowcount > 0


def _keep_grants(sql: Sql, grants: Sequence[KeptGrant]) -> None:
    in_order = sorted(grants, key=lambda kept: kept.grant.id)
    lists.write_grants(sql, {kept.grant.id: kept for kept in in_order if _keep_grant(sql, kept)})


def _keep_grant(sql: Sql, kept: KeptGrant) -> bool:
    """Whether that changed anything."""
    grant = kept.grant
    written = sql(
        "INSERT INTO stored_grants (id, tool_key, tenant, session_id, made_in, created_at, ends_at, data)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET ends_at = excluded.ends_at"
        " WHERE excluded.ends_at < stored_grants.ends_at",
        (
            escape(grant.id),
            digest(grant.tenant or "", grant.tool_name),
            escape(grant.tenant or ""),
            grant.session_id and escape(grant.session_id),
            escape(kept.made_in),
            to_microseconds(grant.created_at),
            kept.ends_at,
            dump(grant),
        ),
    )
    return written.rowcount > 0


def totals(sql: Sql, accounts: Sequence[Account]) -> dict[Account, Decimal]:
    keys = {account: account_key(account) for account in accounts}
    found = dict(select_in(sql, "SELECT key, shares FROM accounts WHERE key IN ({})", keys.values()))
    return {account: rules.total(load(found.get(key, b"{}"), Shares)) for account, key in keys.items()}


def accounts(sql: Sql, **filters: str | None) -> dict[Account, Shares]:
    given = {f"{column} = ?": escape(value) for column, value in filters.items() if value is not None}
    found = sql(
        f"SELECT budget_id, tenant, scope, period, shares FROM accounts"
        f" WHERE {' AND '.join(given) or 'TRUE'}",
        list(given.values()),
    ).fetchall()
    return {Account(*map(unescape, names)): load(shares, Shares) for *names, shares in found}


def holders(sql: Sql, keys: Sequence[str]) -> dict[str, EarlierAttempt]:
    return _holders(select_in(sql, "SELECT key, holder FROM claims WHERE key IN ({})", map(escape, keys)))


def _holders(found: list[Any]) -> dict[str, EarlierAttempt]:
    return {unescape(key): load(holder, EarlierAttempt) for key, holder in found}


def grants_for(sql: Sql, tool_name: str, tenant: str | None, session_ids: Sequence[str]) -> list[StoredGrant]:
    sessions = ", ".join(["?"] * len(session_ids)) or "NULL"
    return _live_grants(
        sql,
        f"tool_key = ? AND (session_id IS NULL OR session_id IN ({sessions}))",
        [digest(tenant or "", tool_name), *map(escape, session_ids)],
    )


def stored_grants(sql: Sql, tenant: str | None) -> list[StoredGrant]:
    return _live_grants(sql, *_in_tenant(tenant))


def revoke_grant(sql: Sql, grant_id: str, tenant: str | None) -> bool:
    condition, values = _in_tenant(tenant)
    revoke = f"UPDATE stored_grants SET ends_at = 0 WHERE id = ? AND ends_at > 0 AND {condition}"
    if revoked := sql(revoke, (escape(grant_id), *values)).rowcount > 0:
        lists.write_grants(sql, {grant_id: None})
    return revoked


def remove_grants(sql: Sql, session_id: str) -> None:
    """Remove the grants that cover only this session."""
    key = escape(session_id)
    if found := sql("SELECT id FROM stored_grants WHERE session_id = ?", (key,)).fetchall():
        sql("DELETE FROM stored_grants WHERE session_id = ?", (key,))
        lists.write_grants(sql, {unescape(grant_id): None for (grant_id,) in found})


def _in_tenant(tenant: str | None) -> tuple[str, list[str]]:
    return ("TRUE", []) if tenant is None else ("tenant = ?", [escape(tenant)])


def _live_grants(sql: Sql, condition: str, values: list[str]) -> list[StoredGrant]:
    found = sql(
        f"SELECT data FROM stored_grants WHERE ends_at > ? AND {condition} ORDER BY created_at DESC, id DESC",
        (now(), *values),
    ).fetchall()
    return [load(data, StoredGrant) for (data,) in found]


def erase(sql: Sql, session_ids: Sequence[str], accounts: Sequence[Account]) -> None:
    """Take the sessions' targets out of these accounts and their claims, and revoke the grants they made."""
    keys = [escape(session_id) for session_id in session_ids]
    _name_accounts(sql, [rules.erased_account(account) for account in accounts])
    for claim, data in sorted(
        select_in(sql, "SELECT key, holder FROM claims WHERE session_id IN ({})", keys)
    ):
        holder = rules.erased_holder(load(data, EarlierAttempt))
        sql("UPDATE claims SET holder = ? WHERE key = ? AND holder = ?", (dump(holder), claim, data))
    grants = sorted(select_in(sql, "SELECT id, data FROM stored_grants WHERE made_in IN ({})", keys))
    for grant_id, data in grants:
        grant = rules.erased_grant(load(data, StoredGrant))
        sql("UPDATE stored_grants SET ends_at = 0, data = ? WHERE id = ?", (dump(grant), grant_id))
    lists.write_grants(sql, {unescape(grant_id): None for grant_id, _ in grants})


def export(sql: Sql) -> Rules:
    uses = sql("SELECT grant_id, origin, uses FROM grant_uses").fetchall()
    grants = sql("SELECT data, made_in, ends_at FROM stored_grants").fetchall()
    return Rules(
        {(unescape(grant_id), origin): count for grant_id, origin, count in uses},
        accounts(sql),
        _holders(sql("SELECT key, holder FROM claims").fetchall()),
        [KeptGrant(load(data, StoredGrant), unescape(made_in), ends_at) for data, made_in, ends_at in grants],
    )


def merge(sql: Sql, theirs: Rules) -> None:
    for (grant_id, origin), count in sorted(theirs.uses.items()):
        sql(
            "INSERT INTO grant_uses (grant_id, origin, uses) VALUES (?, ?, ?) ON CONFLICT (grant_id, origin)"
            " DO UPDATE SET uses = excluded.uses WHERE excluded.uses > grant_uses.uses",
            (escape(grant_id), origin, count),
        )
    new = []  # The others keep the scope that they have here, so a copy never brings back an erased name.
    for key, account in sorted({account_key(account): account for account in theirs.accounts}.items()):
        if _update_account(sql, key, account, partial(_merge_shares, theirs.accounts[account])) is None:
            new.append(account)
    lists.write_accounts(sql, new)
    for key in sorted(theirs.holders):
        _claim(sql, Claim(key, theirs.holders[key]))
    _keep_grants(sql, theirs.grants)


def _merge_shares(theirs: Shares, ours: Shares, _store_id: str) -> Shares:
    return rules.merged(ours, theirs)
