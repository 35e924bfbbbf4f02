"""The `budgets` command. A store keeps only totals, so the limits come from a policy."""

from __future__ import annotations

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from turnbuckle.cli._grants import TenantOption, rule_store
from turnbuckle.cli._options import JsonOption, StoreOfOption, StoreOption, Where
from turnbuckle.cli._rulings import PolicyArgument, Rules
from turnbuckle.cli._terminal import say, write_json, write_table
from turnbuckle.policy import Budget
from turnbuckle.policy._arguments import number_to_json, show
from turnbuckle.store import Account

_AMOUNTS = ("spent", "limit", "left")


async def budgets(
    policy: PolicyArgument,
    /,
    *,
    tenant: TenantOption = None,
    all: bool = False,
    store: StoreOption = None,
    agent: StoreOfOption = None,
    json: JsonOption = False,
) -> None:
    """Show what each of a policy's budgets has spent and has left.

    Args:
        all: Show earlier periods too, beside the limit as it is now.
    """
    rules = Rules.load(policy)
    kept = rule_store(Where.existing(store, agent) if store or agent else Where.choose(None, rules.agent))
    lines: list[dict[str, Any]] = []
    for budget in rules.policy.budgets:
        period, owner = budget.period_at(datetime.now(UTC)), None if budget.per == "store" else tenant
        totals = await kept.accounts(budget_id=budget.id, tenant=owner, period=None if all else period)
        totals = totals or {Account(budget.id, owner or "", "", period): Decimal(0)}
        accounts = sorted(totals, key=lambda account: (account.period, account.tenant, account.scope))
        lines += (_line(budget, account, totals[account]) for account in accounts)
    if json:
        write_json([line | {name: number_to_json(line[name]) for name in _AMOUNTS} for line in lines])
    elif lines:
        write_table(["Effect", "Counts", "Per", "For", "Period", "Spent", "Limit", "Left"], map(_row, lines))
    else:
        say("The policy has no budgets.")


def _line(budget: Budget, account: Account, total: Decimal) -> dict[str, Any]:
    terms = {"id": budget.id, "effect": budget.effect, "sum": budget.sum, "per": budget.per}
    holder = {"tenant": account.tenant, "scope": account.scope, "period": account.period}
    left = budget.left_after(total)
    return terms | holder | {"spent": total, "limit": budget.limit, "left": left}


def _row(line: dict[str, Any]) -> list[str]:
    holder = " / ".join(filter(None, [line["tenant"], line["scope"]]))
    terms = [line["effect"], line["sum"] or "calls", line["per"], holder, line["period"] or "for ever"]
    return [*terms, *(show(line[name]) for name in _AMOUNTS)]
