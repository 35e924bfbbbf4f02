"""Who asks for a call, and who may answer when it waits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import force_setattr

from turnbuckle._record import Record
from turnbuckle.exceptions import UserError

MAX_NAME = 400
"""The most characters in an id, a tenant or a role. Stores index ids and tenants."""


class _Identified(Record, frozen=True):
    """Holds the one field of `Principal` that may be given by position."""

    id: str


class Principal(_Identified, frozen=True, kw_only=True):
    """A person or service that asks for a turn or answers a call. The library takes your word for it."""

    tenant: str | None = None
    roles: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.roles, str) or not isinstance(self.roles, Iterable):
            raise UserError(f"A principal's roles are a list, such as ['lead'], not {self.roles!r:.80}.")
        force_setattr(self, "roles", tuple(self.roles))
        _check_name("id", self.id)
        if self.tenant is not None:
            _check_name("tenant", self.tenant)
        for role in self.roles:
            _check_name("role", role)

    def is_same_person(self, other: Principal | None) -> bool:
        """Whether both principals are the same person.

        Roles are ignored, since they can change between requests.
        """
        return other is not None and (self.id, self.tenant) == (other.id, other.tenant)


class Reviewers(Record, frozen=True):
    """Who must approve a call, copied from the policy's `Review` when the call began to wait."""

    roles: tuple[str, ...] = ()
    """An approver needs one of these roles.

    If there are none, any principal of the session's tenant may approve.
    """
    approvers: int = 1
    """How many different people must approve. The requester is never one of them."""


def _check_name(what: str, name: object) -> None:
    if not (isinstance(name, str) and name.strip() and len(name) <= MAX_NAME and name.isprintable()):
        raise UserError(f"A principal's {what} is 1 to {MAX_NAME} printable characters, not {name!r:.80}.")
