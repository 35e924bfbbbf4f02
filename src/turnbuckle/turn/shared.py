"""What sessions share through their store: uses of grants, budgets, `once` targets and stored grants.

The gate passes changes to these with the entries that cause them, and a store commits both or neither.
So two processes can never both take the last of a budget, and a crash cannot separate a charge from
its intent.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Protocol, TypeAlias, runtime_checkable

from turnbuckle._record import Record
from turnbuckle.turn.pending import EarlierAttempt


class GrantUse(Record, frozen=True):
    grant_id: str
    max_uses: int


class Account(Record, frozen=True):
    """One running total of a budget, such as a tenant's refunds on one day."""

    budget_id: str
    tenant: str = ""
    """The tenant. It is empty for a store-wide budget, and for sessions with no tenant."""
    scope: str = ""
    """The principal, session or target that the budget is kept for, if it is kept for one.

    An erased target is "sha256:" and the digest of its name. That is the same account as the name's.
    """
    period: str = ""
    """The period, such as "2030-01-31" for a day. It is empty for a budget that never resets."""


class Charge(Record, frozen=True):
    """Adds `amount` to an account. A negative amount refunds an earlier charge."""

    account: Account
    amount: Decimal
    limit: Decimal | None = None
    """The most that the account's total may reach. None means no limit."""
    for_target: bool = False
    """Whether the account's scope names a target, which erasing the session then removes."""


class Claim(Record, frozen=True):
    """Records which attempt last acted on a target of a `once` tool."""

    key: str
    """A digest of the tenant, the tool and the target."""
    holder: EarlierAttempt | None
    """The attempt that now holds the target, or None to release the target."""
    replaces: str | None = None
    """The `id` of the holder that the gate saw, or None if it saw the target free."""


class StoredGrant(Record, frozen=True, kw_only=True):
    """A grant made from an "always allow" approval. It covers one tool with exactly these effects."""

    id: str
    tool_name: str
    effects: tuple[str, ...]
    created_at: datetime
    expires_at: datetime
    by: str | None = None
    tenant: str | None = None
    session_id: str | None = None
    """If set, the grant covers only this session and its delegations."""
    targets: tuple[str, ...] = ()
    """A call is covered if each of its targets is exactly one of these. They are not patterns."""
    digest: str | None = None
    """For a tool with no target, the digest of the only arguments that are covered."""


Change: TypeAlias = GrantUse | Charge | Claim | StoredGrant


class Conflict(Exception):
    """Another writer got there first, so nothing was written. The gate reads again and decides again."""


class GrantSpent(Conflict):
    """A grant has no use left. Nothing was written and no other grant was charged."""

    def __init__(self, grant_id: str) -> None:
        super().__init__(grant_id)
        self.grant_id = grant_id


@runtime_checkable
class RuleStore(Protocol):
    """What budgets, `once` and stored grants need of a store, beyond `Store`.

    The store's journals accept every kind of `Change`. They raise `Conflict` for a charge that would pass its
    limit, and for a claim whose target is not held by the attempt that it `replaces`.
    """

    async def totals(self, accounts: Sequence[Account]) -> dict[Account, Decimal]:
        """Return the total of each account. An account that was never charged has a total of zero."""

    async def accounts(
        self, *, budget_id: str | None = None, tenant: str | None = None, period: str | None = None
    ) -> dict[Account, Decimal]:
        """Every account that matches, for reports."""

    async def holders(self, keys: Sequence[str]) -> dict[str, EarlierAttempt]:
        """The holder of each of these claim keys that has one."""

    async def grants_for(
        self, tool_name: str, tenant: str | None, session_ids: Sequence[str]
    ) -> list[StoredGrant]:
        """The unexpired grants for this tool, in exactly this tenant, for these sessions or for all."""

    async def stored_grants(self, *, tenant: str | None = None) -> list[StoredGrant]:
        """The unexpired grants, of one tenant or of all, newest first."""

    async def revoke_grant(self, grant_id: str, *, tenant: str | None = None) -> bool:
        """Remove a stored grant, if it is this tenant's or no tenant is given. Say whether it was there."""
