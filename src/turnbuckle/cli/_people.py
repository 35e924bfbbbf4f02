"""Identifies who is at the terminal. This is not verified, since they can open the store anyway."""

from __future__ import annotations

import getpass
from dataclasses import dataclass
from typing import Annotated, TypedDict

from cyclopts import Parameter

from turnbuckle.exceptions import UserError
from turnbuckle.turn.people import Principal


class Signature(TypedDict):
    """The fields of an answer that say who gave it."""

    by: str
    principal: Principal | None


def user() -> str:
    """Return the local user's name, for the receipt."""
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        return "terminal"


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Who:
    principal: Annotated[
        str | None, Parameter(help="Act as this principal. With a tenant or role alone, your user name.")
    ] = None
    tenant: Annotated[str | None, Parameter(help="The principal's tenant.")] = None
    role: Annotated[list[str] | None, Parameter(help="A role of the principal. Repeat it for more.")] = None

    def as_principal(self) -> Principal | None:
        if self.principal is None and self.tenant is None and not self.role:
            return None
        roles = [role.strip() for given in self.role or () for role in given.split(",")]
        id = user() if self.principal is None else self.principal
        return Principal(id, tenant=self.tenant, roles=roles)

    def signature(self, by: str | None = None) -> Signature:
        principal = self.as_principal()
        if principal and by not in (None, principal.id):
            raise UserError(f"The receipt names the principal, {principal.id!r}, so leave --by out.")
        return {"by": by or user(), "principal": principal}


NOBODY = Who()
