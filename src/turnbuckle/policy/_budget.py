"""Budgets: what a call would cost, and in which account. The gate keeps the totals in the store."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from decimal import Context, Decimal
from typing import Any, Literal, TypeAlias, get_args

from turnbuckle._record import Record
from turnbuckle._text import did_you_mean, to_json
from turnbuckle.exceptions import UserError
from turnbuckle.policy import _check
from turnbuckle.policy._action import Action
from turnbuckle.policy._arguments import (
    MAX_DIGITS,
    Arguments,
    as_number,
    check_number,
    check_path,
    is_in_range,
    number_to_json,
    show,
    show_argument,
)
from turnbuckle.policy._redact import redact_text
from turnbuckle.policy._rule import Rule
from turnbuckle.policy._spelling import loosely
from turnbuckle.turn.shared import Account, Charge

Per: TypeAlias = Literal["store", "tenant", "principal", "session", "target"]
Period: TypeAlias = Literal["hour", "day", "month"]
Over: TypeAlias = Literal["deny", "ask"]

_MAX_SCOPE = 200
_PERIOD_LENGTHS = {"hour": len("2030-01-31T09"), "day": len("2030-01-31"), "month": len("2030-01")}
_PERIOD_WORDS = {"hour": "this hour's", "day": "today's", "month": "this month's", None: "the budget's"}
_EXACT = Context(prec=3 * MAX_DIGITS)
"""Wide enough that no sum is rounded, whatever context the application has set."""


class Unchargeable(Exception):
    """The call lacks something that a budget needs. The message is the reason for denying it."""


@dataclass(frozen=True, init=False)
class Budget(Rule):
    """Limits the total of the argument `sum`, or without one the number of calls, that have `effect`.

    A total is kept `per` store, tenant, principal, session or target, and resets each `period` in `timezone`,
    a name such as "Europe/Paris". A call past `limit` is denied, or asks with `over="ask"`.

    Totals are stored under `id`. By default it derives from `effect`, `sum`, `per` and `period`, so a new
    limit keeps what has been spent.
    """

    limit: Decimal
    sum: str | None
    per: Per
    period: Period | None
    timezone: str
    over: Over
    id: str

    _noun = "A budget"
    _required = ("effect", "limit")

    def __init__(
        self,
        effect: str,
        *,
        limit: int | float | Decimal | str,
        sum: str | None = None,
        per: Per = "store",
        period: Period | None = None,
        timezone: str = "UTC",
        over: Over = "deny",
        id: str | None = None,
    ) -> None:
        _check.effect("A budget's effect", effect)
        with _check.inside("limit"):
            most = check_number("A budget's limit", limit)
            if most < 0:
                raise UserError(f"A budget's limit cannot be negative, as {limit} is.")
            if sum is None and most != int(most):
                raise UserError(f"A budget with no `sum` counts calls, so its limit cannot be {limit}.")
        if sum is not None:
            with _check.inside("sum"):
                check_path("A budget's sum", sum)
        for name, value, choices in (("per", per, Per), ("period", period, Period), ("over", over, Over)):
            if (name, value) != ("period", None):
                with _check.inside(name):
                    _check.choice(f"A budget's {name}", value, get_args(choices))
        with _check.inside("timezone"):
            zone = _zone(_check.text("A budget's timezone", timezone))
        terms = to_json([effect.lower(), sum, per, period])
        self._zone: tzinfo
        vars(self).update(
            effect=effect,
            limit=most,
            sum=sum,
            per=per,
            period=period,
            timezone=timezone,
            over=over,
            id=_check.rule_id("A budget", id) or f"b_{hashlib.sha256(terms).hexdigest()[:16]}",
            _zone=zone,
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"limit": number_to_json(self.limit)}

    def period_at(self, moment: datetime) -> str:
        """The name of the period that holds this moment, as in `Account.period`."""
        return (
            moment.astimezone(self._zone).isoformat()[: _PERIOD_LENGTHS[self.period]] if self.period else ""
        )

    def left_after(self, spent: Decimal) -> Decimal:
        return max(_EXACT.subtract(self.limit, spent), Decimal(0))

    def _charges(self, action: Action, arguments: Arguments, now: datetime) -> list[BudgetCharge]:
        amount, period = self._amount(arguments), self.period_at(now)
        tenant = action.principal.tenant if action.principal and self.per != "store" else None
        accounts = [Account(self.id, tenant or "", scope, period) for scope in self._scopes(action)]
        for_target = self.per == "target"
        return [BudgetCharge(self, Charge(account, amount, self.limit, for_target)) for account in accounts]

    def _amount(self, arguments: Arguments) -> Decimal:
        if self.sum is None:
            return Decimal(1)
        total = Decimal(0)
        for value in arguments.at(self.sum):
            number = as_number(value)
            if number is None:
                problem = "is missing" if value is None else "is not a finite number"
            elif number < 0:
                problem = "is negative"
            elif not is_in_range(number):
                problem = "has too many digits"
            else:
                total = _EXACT.add(total, number)
                continue
            found = show_argument(self.sum, value)
            raise Unchargeable(f"The budget for {self.effect} adds up {self.sum}, and {found} {problem}.")
        return total

    def _scopes(self, action: Action) -> list[str]:
        principal = action.principal
        if self.per == "store" or (self.per == "tenant" and principal and principal.tenant):
            return [""]
        if self.per == "principal" and principal:
            return [principal.id]
        if self.per == "session" and action.session_ids:
            # Use the top-level session, so that delegating does not open a new account.
            return [action.session_ids[-1]]
        if self.per == "target" and action.targets:
            return list(dict.fromkeys(map(_target_scope, action.targets)))
        raise Unchargeable(
            f"The budget for {self.effect} is kept for each {self.per}, and this call has no {self.per}."
        )


class BudgetCharge(Record, frozen=True):
    """What one call would add to one account of a budget."""

    budget: Budget
    charge: Charge

    def fits(self, total: Decimal) -> bool:
        """Whether the call is within the budget, if the account holds `total` before it."""
        return _EXACT.add(total, self.charge.amount) <= self.budget.limit

    def explain(self, total: Decimal) -> str:
        """Describe the budget's state for this call, if the account holds `total` before it."""
        budget = self.budget
        left = budget.left_after(total)
        whole = f"{_PERIOD_WORDS[budget.period]} {show(budget.limit)}"
        if budget.sum is None:
            whole += " call" if budget.limit == 1 else " calls"
            return f"{show(left) if left else 'None'} of {whole} {'are' if left > 1 else 'is'} left."
        if self.fits(total):
            return f"{show(left)} of {whole} is left."
        return f"{show(self.charge.amount)} is over the {show(left)} that is left of {whole}."


def _target_scope(target: str) -> str:
    """Return a target's account name.

    All its spellings share one, and a target unfit to store becomes a digest.
    """
    name = loosely(target)
    if len(name) <= _MAX_SCOPE and name.isprintable() and redact_text(target) == target:
        return name
    return f"sha256:{hashlib.sha256(name.encode('utf-8', 'replace')).hexdigest()}"


def _zone(name: str) -> tzinfo:
    if name == "UTC":
        return UTC
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        known = zoneinfo.available_timezones()
        hint = did_you_mean(name, known) if known else "This system lists none: run `pip install tzdata`."
        advice = "Use a name such as 'Europe/Paris'." if hint.startswith("Choose") else hint
        raise UserError(f"There is no time zone {name!r:.80}. {advice}") from None
