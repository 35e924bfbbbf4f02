"""Signing in with an OpenID Connect provider: checking its JWTs, and the server's half of the code flow."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import Any

import aiohttp
import jwt
import msgspec
from yarl import URL

from turnbuckle.exceptions import UserError
from turnbuckle.server._callers import Caller, checked_scopes
from turnbuckle.server._replies import Refused, log
from turnbuckle.turn.people import Principal

LOOPBACK = ("localhost", "127.0.0.1", "::1")

# No HMAC, since an attacker could then sign with the public key as the secret.
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
_LEEWAY_SECONDS = 10
_KEEP_KEYS_SECONDS = 300
_COOL_DOWN_SECONDS = 5
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_LAST_EXPIRY = 2**33


@dataclass(frozen=True)
class OIDC:
    """An OpenID Connect provider whose JWTs the server accepts, if they are for `audience` or `client_id`.

    With a `client_id`, the console offers to sign in there. `staff` gives scopes to roles: a person with
    one of those roles sees their tenant's sessions. Anyone else sees their own, and has `user_scopes`.
    A claim's name may be a dotted path, such as "realm_access.roles".
    """

    issuer: str
    _: KW_ONLY
    audience: str | None = None
    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    staff: Mapping[str, Collection[str]] = field(default_factory=dict)
    user_scopes: Collection[str] = ("run",)
    id_claim: str = "sub"
    roles_claim: str = "roles"
    tenant_claim: str | None = None
    """If this is set, a JWT without the claim is refused."""
    sign_in_scope: str = "openid profile"

    def __post_init__(self) -> None:
        if not is_private(self.issuer):
            raise UserError(f"An OIDC issuer is an https:// address, not {self.issuer!r:.100}.")
        if not (self.audience or self.client_id):
            raise UserError("OIDC needs audience= or client_id=, or a JWT for any other service would do.")
        staff = {role: checked_scopes(f"The role {role!r}'s", each) for role, each in self.staff.items()}
        object.__setattr__(self, "staff", staff)
        object.__setattr__(self, "user_scopes", checked_scopes("An end user's", self.user_scopes))


def is_private(address: str) -> bool:
    """Whether traffic to this address is private: it uses HTTPS, or stays on this machine."""
    try:
        url = URL(address)
    except (ValueError, TypeError):
        return False
    return bool(url.host) and (url.scheme == "https" or (url.scheme == "http" and url.host in LOOPBACK))


class Metadata(msgspec.Struct):
    issuer: str
    jwks_uri: str
    authorization_endpoint: str = ""
    token_endpoint: str = ""


class Provider:
    """Caches the provider's endpoints and keys. A JWT with an unknown key causes a new fetch."""

    def __init__(self, settings: OIDC) -> None:
        self.settings = settings
        self._known: tuple[Metadata, list[jwt.PyJWK]] | None = None
        self._tried_at = self._fetched_at = -math.inf
        self._lock = asyncio.Lock()

    async def metadata(self) -> Metadata:
        return (await self._current())[0]

    async def caller(self, token: str) -> Caller:
        """Return the JWT's caller, or raise a 401 that says what is wrong with it."""
        try:
            return self._caller_of(await self._claims(token))
        except jwt.ExpiredSignatureError:
            raise Refused(401, "unauthorized", "The sign-in has expired. Sign in again.") from None
        except (jwt.PyJWTError, UserError) as error:
            raise Refused(401, "unauthorized", f"The JWT is refused. {error!s:.200}") from None

    async def _claims(self, token: str) -> dict[str, Any]:
        header = jwt.get_unverified_header(token)
        if (algorithm := header.get("alg")) not in _ALGORITHMS:
            raise UserError("It must be signed with the provider's public-key algorithm.")
        settings = self.settings
        for again in (False, True):
            metadata, keys = await self._current(again=again)
            for key in (key for key in keys if header.get("kid") in (None, key.key_id)):
                try:
                    return jwt.decode(
                        token,
                        key.key,
                        [algorithm],
                        audience=[name for name in (settings.audience, settings.client_id) if name],
                        issuer=metadata.issuer,
                        leeway=_LEEWAY_SECONDS,
                        options={"require": ["iss", "aud", "exp", "sub"]},
                    )
                except (jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):
                    continue  # PyJWT raises TypeError for a key of another family than the algorithm's.
        raise UserError("None of the provider's keys signed it.")

    def _caller_of(self, claims: dict[str, Any]) -> Caller:
        settings = self.settings
        for name in filter(None, (settings.id_claim, settings.tenant_claim)):
            if _claim(claims, name) is None:
                raise UserError(f"It lacks the claim {name!r}.")
        roles = _claim(claims, settings.roles_claim) or ()
        principal = Principal(
            _claim(claims, settings.id_claim),
            tenant=_claim(claims, settings.tenant_claim) if settings.tenant_claim else None,
            roles=[roles] if isinstance(roles, str) else roles,
        )
        expires_at = datetime.fromtimestamp(min(int(claims["exp"]), _LAST_EXPIRY), UTC)
        if scopes := {scope for role in principal.roles for scope in settings.staff.get(role, ())}:
            return Caller(principal, scopes, sees="tenant", expires_at=expires_at)
        return Caller(principal, settings.user_scopes, expires_at=expires_at)

    async def _current(self, *, again: bool = False) -> tuple[Metadata, list[jwt.PyJWK]]:
        """Return the metadata and keys, fetched if stale. If the provider is down, the last ones are used."""
        if again or time.monotonic() - self._fetched_at > _KEEP_KEYS_SECONDS:
            async with self._lock:
                if time.monotonic() - self._tried_at > _COOL_DOWN_SECONDS:
                    try:
                        self._known, self._fetched_at = await self._fetch(), time.monotonic()
                    except (aiohttp.ClientError, TimeoutError, ValueError, jwt.PyJWTError) as error:
                        log.warning("The keys of %s cannot be fetched: %s", self.settings.issuer, error)
                    self._tried_at = time.monotonic()
        if self._known is None:
            raise _unreachable()
        return self._known

    async def _fetch(self) -> tuple[Metadata, list[jwt.PyJWK]]:
        issuer = self.settings.issuer.rstrip("/")
        async with aiohttp.ClientSession(timeout=_TIMEOUT, raise_for_status=True, trust_env=True) as http:
            async with http.get(f"{issuer}/.well-known/openid-configuration") as response:
                metadata = msgspec.json.decode(await response.read(), type=Metadata)
            if metadata.issuer.rstrip("/") != issuer:
                raise ValueError(f"the provider calls itself {metadata.issuer!r}")
            addresses = (metadata.jwks_uri, metadata.authorization_endpoint, metadata.token_endpoint)
            if not all(map(is_private, filter(None, addresses))):
                raise ValueError("the provider names an address that is not https://")
            async with http.get(metadata.jwks_uri) as response:
                keys = jwt.PyJWKSet.from_dict(msgspec.json.decode(await response.read(), type=dict))
        return metadata, [key for key in keys.keys if key.public_key_use in ("sig", None)]

    async def exchange(self, code: str, verifier: str, redirect_uri: str) -> str:
        """Exchange an authorization code for an ID token. Doing it here avoids needing CORS."""
        form = {
            "grant_type": "authorization_code",
            "client_id": self.settings.client_id,
            "code": code,
            "code_verifier": verifier,
            "redirect_uri": redirect_uri,
        }
        if self.settings.client_secret:
            form["client_secret"] = self.settings.client_secret
        address = (await self.metadata()).token_endpoint
        try:
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True) as http,
                http.post(address, data=form, allow_redirects=False) as response,
            ):
                answer = msgspec.json.decode(await response.read(), type=dict)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            log.warning("A sign-in failed at %s: %s", address, error)
            raise _unreachable() from None
        if not isinstance(token := answer.get("id_token"), str):
            why = answer.get("error_description") or answer.get("error") or "It gave no ID token."
            raise Refused(401, "unauthorized", f"The provider refused the sign-in: {why!s:.200}")
        await self.caller(token)
        return token


def _claim(claims: Any, name: str) -> Any:
    """Look up a claim by its whole name, which may be a URL, and then as a dotted path."""
    if not isinstance(claims, dict):
        return None
    first, _, rest = name.partition(".")
    return claims.get(name) if name in claims or not rest else _claim(claims.get(first), rest)


def _unreachable() -> Refused:
    return Refused(503, "unavailable", "The sign-in provider cannot be reached. The server's log says why.")
