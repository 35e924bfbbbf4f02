"""The rules that every store applies to an append's changes: their order, and exact budget totals."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from decimal import Context, Decimal
from functools import reduce
from hashlib import sha256
from typing import Any, NamedTuple, TypeAlias, TypeVar

from msgspec.structs import astuple, replace

from turnbuckle.exceptions import StoreError
from turnbuckle.store._codec import digest
from turnbuckle.turn.pending import EarlierAttempt
from turnbuckle.turn.shared import Account, Charge, Conflict, StoredGrant

T = TypeVar("T")

MAX_DIGITS = 400
"""The most digits on each side of an amount's decimal point. Every float fits."""

_DIGEST = re.compile("sha256:[0-9a-f]{64}")
_ZERO = Decimal()
_EXACT = Context(prec=3 * MAX_DIGITS)


class Share(NamedTuple):
    """What one store has added to an account. Of two copies, the one with the higher version is later."""

    version: int = 0
    amount: Decimal = _ZERO


Shares: TypeAlias = dict[str, Share]
"""An account's amounts, by the id of the store that charged them, so that a second copy adds nothing."""


def of_kind(kind: type[T], changes: Iterable[Any]) -> list[T]:
    return [change for change in changes if isinstance(change, kind)]


def erased_account(account: Account) -> Account:
    """The account with a digest in place of the name in its scope."""
    if _DIGEST.fullmatch(account.scope):
        return account
    name = account.scope.encode("utf-8", "surrogatepass")
    return replace(account, scope=f"sha256:{sha256(name).hexdigest()}")


def account_key(account: Account) -> str:
    """The key is the same with or without the name, so a total goes on counting after an erasure."""
    return digest(*astuple(erased_account(account)))


def by_account(changes: Iterable[Any]) -> dict[str, list[Charge]]:
    """The charges, by the key of their account."""
    charges: dict[str, list[Charge]] = {}
    for charge in of_kind(Charge, changes):
        charges.setdefault(account_key(charge.account), []).append(charge)
    return charges


def total(shares: Shares) -> Decimal:
    """Return an account's total, at least zero. Two copies of a store may both refund one charge."""
    return max(_ZERO, _sum(shares))


def charged(shares: Shares, store_id: str, charges: Sequence[Charge]) -> Shares:
    """The account after these charges. Raises `Conflict` if one of them would pass its limit."""
    running = total(shares)
    for charge in charges:
        amount = _checked(charge.amount)
        running = max(_ZERO, _EXACT.add(running, amount))
        if amount > 0 and charge.limit is not None and running > charge.limit:
            raise Conflict(f"The budget {charge.account.budget_id!r} has less than {amount} left.")
    own = shares.get(store_id, Share())
    added = _EXACT.subtract(running, _sum(shares))
    return shares | {store_id: Share(own.version + 1, _EXACT.add(own.amount, added))}


def merged(ours: Shares, theirs: Shares) -> Shares:
    return ours | {store_id: max(share, ours.get(store_id, share)) for store_id, share in theirs.items()}


def erased_holder(holder: EarlierAttempt) -> EarlierAttempt:
    """Remove a holder's text. Its claim stays, so a `once` tool still asks before it acts again."""
    return replace(holder, args={}, targets=(), digest="", sent=None, reason="Its session has been erased.")


def erased_grant(grant: StoredGrant) -> StoredGrant:
    return replace(grant, targets=(), digest=None)


def claim_lost() -> Conflict:
    return Conflict("Another call has acted on this target in the meantime.")


def _sum(shares: Shares) -> Decimal:
    return reduce(_EXACT.add, (share.amount for share in shares.values()), _ZERO)


def _checked(amount: Decimal) -> Decimal:
    """Refuse an amount such as 1e-999999, after which no later charge could be added exactly."""
    amount = Decimal(amount)
    exponent = amount.as_tuple().exponent
    if isinstance(exponent, str) or exponent < -MAX_DIGITS or amount.adjusted() >= MAX_DIGITS:
        raise StoreError(
            f"A budget's amount is a finite number with at most {MAX_DIGITS} digits on each side of "
            f"its point, not {amount!s:.80}."
        )
    return amount
