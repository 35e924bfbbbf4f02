"""Grant uses, budgets, `once` targets and stored grants, for the memory store."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from turnbuckle._text import new_id
from turnbuckle.store import _rule_lists as lists
from turnbuckle.store import _rules as rules
from turnbuckle.store._base import KeptGrant, Rules, now, to_microseconds
from turnbuckle.store._rules import Shares, account_key
from turnbuckle.store._sql import Sql
from turnbuckle.turn.pending import EarlierAttempt
from turnbuckle.turn.shared import Account, Claim, GrantSpent, GrantUse, StoredGrant


class MemoryRules:
    """Implements `RuleStore`. The private methods expect the caller to hold the lock."""

    _lock: threading.Lock

    def __init__(self) -> None:
        self._id = new_id("store")
        self._uses: dict[str, Counter[str]] = {}
        self._accounts: dict[str, Account] = {}
        self._shares: dict[str, Shares] = {}
        self._holders: dict[str, EarlierAttempt] = {}
        self._grants: dict[str, KeptGrant] = {}
        # What has changed since `_list_rules`. Nothing is listed until a list is needed.
        self._changed_accounts: dict[str, Account] = {}
        self._changed_grants: dict[str, KeptGrant | None] = {}

    async def totals(self, accounts: Sequence[Account]) -> dict[Account, Decimal]:
        with self._lock:
            return {account: rules.total(self._shares.get(account_key(account), {})) for account in accounts}

    async def accounts(
        self, *, budget_id: str | None = None, tenant: str | None = None, period: str | None = None
    ) -> dict[Account, Decimal]:
        with self._lock:
            return {
                account: rules.total(self._shares[key])
                for key, account in self._accounts.items()
                if budget_id in (None, account.budget_id)
                and tenant in (None, account.tenant)
                and period in (None, account.period)
            }

    async def holders(self, keys: Sequence[str]) -> dict[str, EarlierAttempt]:
        with self._lock:
            return {key: self._holders[key] for key in keys if key in self._holders}

    async def grants_for(
        self, tool_name: str, tenant: str | None, session_ids: Sequence[str]
    ) -> list[StoredGrant]:
        return [
            grant
            for grant in await self.stored_grants(tenant=tenant or "")
            if grant.tool_name == tool_name and grant.session_id in (None, *session_ids)
        ]

    async def stored_grants(self, *, tenant: str | None = None) -> list[StoredGrant]:
        time = now()
        with self._lock:
            live = [kept.grant for kept in self._grants.values() if kept.ends_at > time]
        found = [grant for grant in live if tenant in (None, grant.tenant or "")]
        return sorted(found, key=lambda grant: (grant.created_at, grant.id), reverse=True)

    async def revoke_grant(self, grant_id: str, *, tenant: str | None = None) -> bool:
        with self._lock:
            kept = self._grants.get(grant_id)
            if kept is None or not kept.ends_at or tenant not in (None, kept.grant.tenant or ""):
                return False
            self._put_grant(kept._replace(ends_at=0))
            return True

    def _apply_rules(self, session_id: str, changes: Sequence[Any]) -> None:
        """Apply the changes. All are checked first, so a `Conflict` changes nothing."""
        uses = {use.grant_id: use.max_uses for use in rules.of_kind(GrantUse, changes)}
        for grant_id, max_uses in sorted(uses.items()):
            if self._uses.setdefault(grant_id, Counter()).total() >= max_uses:
                raise GrantSpent(grant_id)
        charges = rules.by_account(changes)
        shares = {key: rules.charged(self._shares.get(key, {}), self._id, charges[key]) for key in charges}
        holders: dict[str, EarlierAttempt | None] = {}
        for claim in rules.of_kind(Claim, changes):
            holder = holders.get(claim.key, self._holders.get(claim.key))
            if (holder.id if holder else None) != claim.replaces:
                raise rules.claim_lost()
            holders[claim.key] = claim.holder
        grants = [
            KeptGrant(grant, session_id, to_microseconds(grant.expires_at))
            for grant in rules.of_kind(StoredGrant, changes)
        ]

        for grant_id in uses:
            self._uses[grant_id][self._id] += 1
        self._shares |= shares
        for key in charges:
            self._name_account(key, charges[key][0].account)
        for key, holder in holders.items():
            if holder is None:
                self._holders.pop(key, None)
            else:
                self._holders[key] = holder
        self._keep_grants(grants)

    def _keep_grants(self, grants: list[KeptGrant]) -> None:
        for new in grants:
            kept = self._grants.get(new.grant.id, new)
            self._put_grant(kept._replace(ends_at=min(kept.ends_at, new.ends_at)))

    def _put_grant(self, kept: KeptGrant) -> None:
        self._grants[kept.grant.id] = self._changed_grants[kept.grant.id] = kept

    def _remove_grants(self, session_id: str) -> None:
        """Remove the grants that cover only this session."""
        for grant_id in [id for id, kept in self._grants.items() if kept.grant.session_id == session_id]:
            del self._grants[grant_id]
            self._changed_grants[grant_id] = None

    def _name_account(self, key: str, account: Account) -> None:
        if self._accounts.get(key) != account:
            self._accounts[key] = self._changed_accounts[key] = account

    def _list_rules(self, sql: Sql) -> None:
        lists.write_accounts(sql, self._changed_accounts.values())
        lists.write_grants(sql, self._changed_grants)
        self._changed_accounts, self._changed_grants = {}, {}

    def _erase_rules(self, session_id: str, accounts: Sequence[Account]) -> None:
        for account in accounts:
            if (key := account_key(account)) in self._accounts:
                self._name_account(key, rules.erased_account(account))
        for key, holder in self._holders.items():
            if holder.session_id == session_id:
                self._holders[key] = rules.erased_holder(holder)
        for kept in self._grants.values():
            if kept.made_in == session_id:
                self._put_grant(kept._replace(grant=rules.erased_grant(kept.grant), ends_at=0))

    def _export_rules(self) -> Rules:
        uses = {(grant, origin): n for grant, counts in self._uses.items() for origin, n in counts.items()}
        accounts = {account: self._shares[key] for key, account in self._accounts.items()}
        return Rules(uses, accounts, dict(self._holders), list(self._grants.values()))

    def _merge_rules(self, theirs: Rules) -> None:
        for (grant_id, origin), uses in theirs.uses.items():
            counts = self._uses.setdefault(grant_id, Counter())
            counts[origin] = max(counts[origin], uses)
        for account, shares in theirs.accounts.items():
            key = account_key(account)
            self._shares[key] = rules.merged(self._shares.get(key, {}), shares)
            self._name_account(key, self._accounts.get(key, account))  # An erased name is not brought back.
        self._holders = theirs.holders | self._holders
        self._keep_grants(theirs.grants)
