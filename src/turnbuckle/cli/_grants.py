"""The `grants` command, for grants that approvers have stored. A policy's own are in its file."""

from __future__ import annotations

from typing import Annotated

from cyclopts import App, Parameter

from turnbuckle._text import did_you_mean
from turnbuckle.cli._options import JsonOption, StoreOfOption, StoreOption, Where
from turnbuckle.cli._terminal import exact, moment, say, write, write_json, write_table
from turnbuckle.exceptions import UserError
from turnbuckle.store import RuleStore, StoredGrant

TenantOption = Annotated[str | None, Parameter(help="Only this tenant's.")]

app = App(help="List or revoke the grants that approvers have stored. By itself it lists them.")


def rule_store(where: Where) -> RuleStore:
    if not isinstance(where.store, RuleStore):
        raise UserError(f"{type(where.store).__name__} keeps no grants or budgets, as it is not a RuleStore.")
    return where.store


@app.default
@app.command(name="list")
async def list_grants(
    *,
    tenant: TenantOption = None,
    store: StoreOption = None,
    agent: StoreOfOption = None,
    json: JsonOption = False,
) -> None:
    """List the stored grants that have not expired, the latest first."""
    grants = await rule_store(Where.existing(store, agent)).stored_grants(tenant=tenant)
    if json:
        write_json(grants)
    elif grants:
        write_table(["Grant", "Tool", "Covers", "Tenant", "Session", "By", "Expires"], map(_row, grants))
    else:
        say("There are no stored grants.")


def _row(grant: StoredGrant) -> list[str]:
    covers = ", ".join(grant.targets) or "the same arguments"
    scope = [grant.tenant or "", grant.session_id or "any"]
    return [grant.id, grant.tool_name, covers, *scope, grant.by or "", moment(grant.expires_at)]


@app.command
async def revoke(
    grant: str,
    /,
    *more: str,
    tenant: TenantOption = None,
    store: StoreOption = None,
    agent: StoreOfOption = None,
) -> None:
    """Remove stored grants, so that the calls which they covered ask again.

    Args:
        grant: The grant's id.
    """
    kept = rule_store(Where.existing(store, agent))
    ids, known = dict.fromkeys((grant, *more)), {each.id for each in await kept.stored_grants(tenant=tenant)}
    if unknown := [id for id in ids if id not in known]:
        nearest = did_you_mean(unknown[0], known)
        hint = nearest if nearest.endswith("?") else "`turnbuckle grants` lists those in force."
        raise UserError(f"There is no stored grant {unknown[0]!r:.80}, so nothing was revoked. {hint}")
    for id in ids:
        await kept.revoke_grant(id, tenant=tenant)
        write(f"Revoked {exact(id)}\n")
