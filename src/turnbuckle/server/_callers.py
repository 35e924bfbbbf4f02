"""Defines callers and tokens: what each may do, and whose sessions they see."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import Literal, TypeAlias, get_args
from urllib.parse import unquote

from msgspec.structs import replace

from turnbuckle.exceptions import UserError
from turnbuckle.server._replies import Refused
from turnbuckle.store import Filter
from turnbuckle.turn.people import Principal

SCOPES = ("read", "run", "approve", "erase")
MIN_SECRET = 16

Sees: TypeAlias = Literal["own", "tenant", "all"]


@dataclass(frozen=True)
class Caller:
    """A principal, with what the server lets them do. By default an end user, who runs their own sessions.

    `sees` is "own" for an end user, "tenant" for staff, and "all" for an operator of the whole store. Every
    caller may read what they see. Their streams end at `expires_at`.
    """

    principal: Principal
    scopes: Collection[str] = ("run",)
    _: KW_ONLY
    sees: Sees = "own"
    expires_at: datetime | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.principal, Principal):
            raise UserError(f"A caller is made from a Principal, not {self.principal!r:.80}.")
        if self.sees not in get_args(Sees):
            raise UserError(f"A caller sees 'own', 'tenant' or 'all', not {self.sees!r:.80}.")
        if self.expires_at and self.expires_at.tzinfo is None:
            raise UserError("A caller's expires_at needs a time zone, such as datetime.now(UTC).")
        object.__setattr__(self, "scopes", checked_scopes("A caller's", self.scopes))

    @property
    def name(self) -> str:
        return self.principal.id

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)

    def acting_for(self, owner: Principal | None) -> Principal:
        """Return the principal to use in this owner's session. An operator takes the owner's tenant."""
        if self.sees != "all":
            return self.principal
        return replace(self.principal, tenant=owner.tenant if owner else None)

    def may_see(self, owner: Principal | None) -> bool:
        """Whether this caller may see a session with this owner. If not, it appears not to exist."""
        if self.sees == "own":
            return self.principal.is_same_person(owner)
        return self.sees == "all" or self.principal.tenant == (owner.tenant if owner else None)


def for_staff(caller: Caller) -> Caller:
    if caller.sees == "own":
        raise Refused(403, "staff_only", "This is for staff, and an end user sees only their own sessions.")
    return caller


def tenant_seen_by(caller: Caller, asked: str | None = None) -> str | None:
    """Return the tenant to query. None means every tenant, and "" means the sessions that have none."""
    if caller.sees == "all":
        return asked
    own = caller.principal.tenant or ""
    if asked not in (None, own):
        raise Refused(404, "no_tenant", f"There is no tenant {asked!r:.100}.")
    return own


def narrowed(where: Filter, caller: Caller) -> Filter:
    """Restrict the filter to the sessions that the caller may see."""
    if caller.sees == "all":
        return where
    where = replace(where, tenant=_only(caller.principal.tenant or "", where.tenant))
    return replace(where, owner=_only(caller.name, where.owner)) if caller.sees == "own" else where


def _only(allowed: str, asked: str | Sequence[str] | None) -> list[str]:
    return [allowed] if asked is None or allowed in ([asked] if isinstance(asked, str) else asked) else []


def checked_scopes(whose: str, given: Collection[str]) -> tuple[str, ...]:
    scopes = {"read", *([given] if isinstance(given, str) else given)}
    if not scopes.issubset(SCOPES):
        raise UserError(f"{whose} scopes are among {', '.join(SCOPES)}.")
    return tuple(scope for scope in SCOPES if scope in scopes)


@dataclass(frozen=True)
class Token:
    """A bearer token. Its `name` goes on the receipt of each call that it answers. Every token may read.

    With a `tenant` it sees that tenant's sessions, and with none it sees the whole store.
    """

    name: str
    secret: str = field(repr=False)
    scopes: Collection[str] = ("read",)
    _: KW_ONLY
    roles: Sequence[str] = ()
    tenant: str | None = None

    def __post_init__(self) -> None:
        # No error quotes a value: if two fields were swapped, any of them could be the secret.
        if not (0 < len(self.name) <= 100 and self.name.isprintable() and self.name.strip()):
            raise UserError("A token's name is 1 to 100 printable characters.")
        object.__setattr__(self, "scopes", checked_scopes("A token's", self.scopes))
        if len(self.secret) < MIN_SECRET or not re.fullmatch(r"[!-~]+", self.secret):
            raise UserError(
                f"A token's secret is at least {MIN_SECRET} ASCII characters, with no space. "
                "`openssl rand -hex 24` makes one."
            )
        object.__setattr__(self, "roles", caller_of(self).principal.roles)


def caller_of(token: Token) -> Caller:
    principal = Principal(token.name, tenant=token.tenant, roles=token.roles)
    return Caller(principal, token.scopes, sees="all" if token.tenant is None else "tenant")


def read_tokens(text: str) -> list[Token]:
    """Parse NAME:SCOPE,SCOPE:SECRET entries, separated by spaces or lines. A `#` begins a comment.

    The scopes may include `role=ROLE` and `tenant=TENANT`.
    """
    tokens = []
    for number, entry in enumerate(re.sub(r"(?m)(^|\s)#.*", "", text).split(), 1):
        try:
            tokens.append(_read_token(entry))
        except UserError as error:
            raise UserError(f"Token {number} is not valid. {error}") from None
    return tokens


def _read_token(entry: str) -> Token:
    if entry.count(":") < 2:
        raise UserError("Write it as NAME:SCOPES:SECRET, such as ops:run,approve:SECRET.")
    name, terms, secret = entry.split(":", 2)
    scopes: list[str] = []
    named: dict[str, list[str]] = {"role": [], "tenant": []}
    for term in terms.split(","):
        key, is_named, value = term.partition("=")
        if not is_named:
            scopes.append(term.lower())
        elif key.lower() in named:
            named[key.lower()].append(unquote(value))
        else:
            raise UserError("Beside its scopes, a token takes role=ROLE and tenant=TENANT.")
    if len(named["tenant"]) > 1:
        raise UserError("A token has one tenant at most.")
    return Token(name, secret, scopes, roles=named["role"], tenant=next(iter(named["tenant"]), None))
