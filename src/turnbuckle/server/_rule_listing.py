"""Pages of budget accounts and stored grants."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from turnbuckle.exceptions import UserError
from turnbuckle.policy import Budget
from turnbuckle.server._cards import BudgetUse, budget_use
from turnbuckle.server._listing import Part, joined, slice_of
from turnbuckle.store import Account, Page, RuleListStore, RuleStore, Store, StoredGrant
from turnbuckle.store._rule_lists import account_words, grant_words
from turnbuckle.store._terms import text_clauses, words_of


def rules_of(store: Store) -> RuleStore:
    if not isinstance(store, RuleStore):
        raise UserError(f"A {type(store).__name__} keeps no grants or budgets, as it is not a RuleStore.")
    return store


def rule_lists_of(store: Store) -> RuleListStore:
    rules = rules_of(store)
    return rules if isinstance(rules, RuleListStore) else _ReadWhole(rules)


async def budget_uses(
    store: Store, budgets: Sequence[Budget], tenant: str | None, text: str, cursor: str | None, limit: int
) -> Page[BudgetUse]:
    """Budget by budget, for this period. A page costs one read for each budget, and one for the totals."""
    if not budgets:
        return Page([])
    lists, now = rule_lists_of(store), datetime.now(UTC)

    async def read(budget: Budget, cursor: str | None, limit: int) -> Page[tuple[Budget, Account]]:
        period, whose = budget.period_at(now), None if budget.per == "store" else tenant
        # The store knows nothing of a budget's effect, so it is asked only for the other words.
        own = words_of([budget.id, budget.effect])
        rest = " ".join(word for word in text.split() if not _matches(word, own))
        page = await lists.list_accounts(
            budget.id, period, tenant=whose, text=rest, cursor=cursor, limit=limit
        )
        is_unused = not (page.items or rest or cursor)
        accounts = [Account(budget.id, whose or "", "", period)] if is_unused else page.items
        return Page([(budget, account) for account in accounts], page.cursor)

    page = await joined([Part(partial(read, budget)) for budget in budgets], cursor, limit)
    totals = await rules_of(store).totals([account for _, account in page.items])
    return Page([budget_use(budget, account, totals[account]) for budget, account in page.items], page.cursor)


def _matches(text: str, words: Sequence[str]) -> bool:
    return all(any(word in words for word in clause) for clause in text_clauses(text))


class _ReadWhole:
    """For a store with no lists of its own. It reads every row for each page."""

    def __init__(self, store: RuleStore) -> None:
        self._store = store

    async def list_accounts(
        self,
        budget_id: str,
        period: str,
        *,
        tenant: str | None = None,
        text: str = "",
        cursor: str | None = None,
        limit: int = 50,
    ) -> Page[Account]:
        accounts = await self._store.accounts(budget_id=budget_id, tenant=tenant, period=period)
        found = [account for account in accounts if not text or _matches(text, account_words(account))]
        return slice_of(sorted(found, key=lambda account: (account.tenant, account.scope)), cursor, limit)

    async def list_grants(
        self,
        *,
        grant_id: str | None = None,
        tenant: str | None = None,
        text: str = "",
        cursor: str | None = None,
        limit: int = 50,
    ) -> Page[StoredGrant]:
        found = [
            grant
            for grant in await self._store.stored_grants(tenant=tenant)
            if grant_id in (None, grant.id) and (not text or _matches(text, grant_words(grant)))
        ]
        return slice_of(sorted(found, key=lambda grant: grant.expires_at, reverse=True), cursor, limit)
