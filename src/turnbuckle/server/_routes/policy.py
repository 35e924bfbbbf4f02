"""The routes that show the rules, the budgets and the stored grants. They are for staff."""

from typing import Annotated, Any

from fastapi import Query, Response
from msgspec import Struct

from turnbuckle.server._callers import for_staff, tenant_seen_by
from turnbuckle.server._cards import BudgetUse
from turnbuckle.server._depends import Approves, Body, Cursor, Limit, Name, Reads, Served, gives, new_router
from turnbuckle.server._replies import Refused, reply
from turnbuckle.server._rule_listing import budget_uses, rule_lists_of, rules_of
from turnbuckle.store import StoredGrant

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
    seen = tenant_seen_by(for_staff(caller), tenant)
    budgets = {(each.id, each.limit): each for policy in service.policies.values() for each in policy.budgets}
    page = await budget_uses(service.store, list(budgets.values()), seen, text, cursor, limit)
    return reply(Budgets(page.items, page.cursor is not None, page.cursor))


@router.get("/v1/grants", responses=gives(Grants))
async def list_grants(
    caller: Reads,
    service: Served,
    tenant: Name | None = None,
    text: Text = "",
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """The grants that approvers have stored and that have not expired, the last to expire first."""
    seen = tenant_seen_by(for_staff(caller), tenant)
    page = await rule_lists_of(service.store).list_grants(tenant=seen, text=text, cursor=cursor, limit=limit)
    return reply(Grants(page.items, page.cursor is not None, page.cursor))


@router.post("/v1/grants/revoke", responses=gives(Revoked))
async def revoke_grant(caller: Approves, body: Revoke, service: Served) -> Response:
    """Remove a stored grant, so that the calls which it covered ask again."""
    tenant = tenant_seen_by(for_staff(caller))
    found = await rule_lists_of(service.store).list_grants(grant_id=body.id, tenant=tenant, limit=1)
    if not (found.items and await rules_of(service.store).revoke_grant(body.id, tenant=tenant)):
        raise Refused(404, "no_grant", f"There is no stored grant {body.id!r}. It may have been revoked.")
    return reply(Revoked(found.items[0]))
