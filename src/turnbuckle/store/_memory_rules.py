"""Grant uses, budgets, `once` targets and stored grants, for the memory store."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from turnbuckle._text import new_id
from turnbuckle.store import _rules as rules
from turnbuckle.store._base import KeptGrant, Rules, now, to_microseconds
from turnbuckle.store._rules import Shares
from turnbuckle.turn.pending import EarlierAttempt
from turnbuckle.turn.shared import Account, Claim, GrantSpent, GrantUse, StoredGrant


class MemoryRules:
    """Implements `RuleStore`. The private methods expect the caller to hold the lock."""

    _lock: threading.Lock

    def __init__(self) -> None:
        self._id = new_id("store")
        self._uses: dict[str, Counter[str]] = {}
        self._accounts: dict[Account, Shares] = {}
        self._holders: dict[str, EarlierAttempt] = {}
        self._grants: dict[str, KeptGrant] = {}

    async def totals(self, accounts: Sequence[Account]) -> dict[Account, Decimal]:
        with self._lock:
            return {account: rules.total(self._accounts.get(account, {})) for account in accounts}

    async def accounts(
        self, *, budget_id: str | None = None, tenant: str | None = None, period: str | None = None
    ) -> dict[Account, Decimal]:
        with self._lock:
            return {
                account: rules.total(shares)
                for account, shares in self._accounts.items()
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
            self._grants[grant_id] = kept._replace(ends_at=0)
            return True

    def _apply_rules(self, session_id: str, changes: Sequence[Any]) -> None:
        """Checks every change before it makes any, so a `Conflict` leaves nothing behind."""
        uses = {use.grant_id: use.max_uses for use in rules.of_kind(GrantUse, changes)}
        for grant_id, max_uses in sorted(uses.items()):
            if self._uses.setdefault(grant_id, Counter()).total() >= max_uses:
                raise GrantSpent(grant_id)
        accounts = {
            account: rules.charged(self._accounts.get(account, {}), self._id, charges)
            for account, charges in rules.by_account(changes).items()
        }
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
        self._accounts |= accounts
        for key, holder in holders.items():
            if holder is None:
                self._holders.pop(key, None)
            else:
                self._holders[key] = holder
        self._keep_grants(grants)

    def _keep_grants(self, grants: list[KeptGrant]) -> None:
        for new in grants:
            kept = self._grants.get(new.grant.id, new)
            self._grants[new.grant.id] = kept._replace(ends_at=min(kept.ends_at, new.ends_at))

    def _erase_rules(self, session_id: str) -> None:
        for key, holder in self._holders.items():
            if holder.session_id == session_id:
                self._holders[key] = rules.erased_holder(holder)
        for grant_id, kept in self._grants.items():
            if kept.made_in == session_id:
                self._grants[grant_id] = kept._replace(grant=rules.erased_grant(kept.grant), ends_at=0)

    def _export_rules(self) -> Rules:
        uses = {(grant, origin): n for grant, counts in self._uses.items() for origin, n in counts.items()}
        return Rules(uses, dict(self._accounts), dict(self._holders), list(self._grants.values()))

    def _merge_rules(self, theirs: Rules) -> None:
        for (grant_id, origin), uses in theirs.uses.items():
            counts = self._uses.setdefault(grant_id, Counter())
            counts[origin] = max(counts[origin], uses)
        for account, shares in theirs.accounts.items():
            self._accounts[account] = rules.merged(self._accounts.get(account, {}), shares)
        self._holders = theirs.holders | self._holders
        self._keep_grants(theirs.grants)
