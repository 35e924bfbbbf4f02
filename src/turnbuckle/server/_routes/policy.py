"""The routes that show the rules, the budgets and the stored grants. They are for staff."""

from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any

from fastapi import Query, Response
from msgspec import Struct

from turnbuckle.exceptions import UserError
from turnbuckle.server import _listing as listing
from turnbuckle.server._callers import for_staff, tenant_seen_by
from turnbuckle.server._cards import BudgetUse, budget_use
from turnbuckle.server._depends import Approves, Body, Cursor, Limit, Name, Reads, Served, gives, new_router
from turnbuckle.server._replies import Refused, reply
from turnbuckle.store import Account, RuleStore, Store, StoredGrant

router = new_router()

Text = Annotated[str, Query(max_length=1000, description="Words that must all be there.")]


class AgentPolicy(Struct):
    """`policy` has the keys of a policy file."""

    agent: str
    policy: dict[str, Any]


class Policies(Struct):
    policies: list[AgentPolicy]


class Budgets(Struct):
    budgets: list[BudgetUse]
    more: bool
    cursor: str | None


class Grants(Struct):
    grants: list[StoredGrant]
    more: bool
    cursor: str | None


class Revoked(Struct):
    grant: StoredGrant


class Revoke(Body):
    id: Name


@router.get("/v1/policy", responses=gives(Policies))
async def get_policies(caller: Reads, service: Served) -> Response:
    """The rules of each agent that is served."""
    for_staff(caller)
    return reply(Policies([AgentPolicy(name, policy.to_dict()) for name, policy in service.policies.items()]))


@router.get("/v1/budgets", responses=gives(Budgets))
async def list_budgets(
    caller: Reads,
    service: Served,
    tenant: Name | None = None,
    text: Text = "",
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """What each account of each budget has spent in this period, and has left."""
    seen, uses = tenant_seen_by(for_staff(caller), tenant), []
    budgets = {(each.id, each.limit): each for policy in service.policies.values() for each in policy.budgets}
    for budget in budgets.values():
        period, whose = budget.period_at(datetime.now(UTC)), None if budget.per == "store" else seen
        totals = await _rules(service.store).accounts(budget_id=budget.id, tenant=whose, period=period)
        totals = totals or {Account(budget.id, whose or "", "", period): Decimal(0)}
        for account in sorted(totals, key=lambda account: (account.tenant, account.scope)):
            if _has_words(text, [budget.id, budget.effect, account.tenant, account.scope]):
                uses.append((budget, account, totals[account]))
    page = listing.slice_of(uses, cursor, limit)
    return reply(Budgets([budget_use(*each) for each in page.items], page.cursor is not None, page.cursor))


@router.get("/v1/grants", responses=gives(Grants))
async def list_grants(
    caller: Reads,
    service: Served,
    tenant: Name | None = None,
    text: Text = "",
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """The grants that approvers have stored and that have not expired, the latest first."""
    grants = await _rules(service.store).stored_grants(tenant=tenant_seen_by(for_staff(caller), tenant))
    found = [
        grant
        for grant in grants
        if _has_words(text, [grant.id, grant.tool_name, grant.by, grant.session_id, *grant.targets])
    ]
    page = listing.slice_of(found, cursor, limit)
    return reply(Grants(page.items, page.cursor is not None, page.cursor))


@router.post("/v1/grants/revoke", responses=gives(Revoked))
async def revoke_grant(caller: Approves, body: Revoke, service: Served) -> Response:
    """Remove a stored grant, so that the calls which it covered ask again."""
    store, tenant = _rules(service.store), tenant_seen_by(for_staff(caller))
    grant = next((each for each in await store.stored_grants(tenant=tenant) if each.id == body.id), None)
    if grant is None or not await store.revoke_grant(body.id, tenant=tenant):
        raise Refused(404, "no_grant", f"There is no stored grant {body.id!r}. It may have been revoked.")
    return reply(Revoked(grant))


def _rules(store: Store) -> RuleStore:
    if not isinstance(store, RuleStore):
        raise UserError(f"A {type(store).__name__} keeps no grants or budgets, as it is not a RuleStore.")
    return store


def _has_words(text: str, values: Sequence[str | None]) -> bool:
    return not text or all(word in " ".join(filter(None, values)).lower() for word in text.lower().split())
