"""The OAuth settings of an MCP server, as plain data. `logins.py` uses them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

from turnbuckle.exceptions import UserError

GrantFunction = Callable[[Any], Awaitable[Mapping[str, str]]]

_TEXTS = ("issuer", "client_id", "client_secret", "private_key", "redirect_uri", "resource")


class LoginStore(Protocol):
    """The MCP SDK's `OAuthStore`, declared here so that naming it does not import the SDK."""

    async def get(self, key: Any, /) -> str | None: ...

    async def compare_and_set(
        self, key: Any, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class MCPOAuth:
    """How to get tokens for an MCP server. A server with dynamic client registration needs no settings.

    A `${NAME}` in the client's details is read from the environment on connecting.
    """

    grant: Literal["authorization_code", "client_credentials"] | GrantFunction = "authorization_code"
    """A person's login in a browser, a service's own credentials, or a grant function of the MCP SDK."""
    issuer: str | None = None
    """The URL of the authorization server. The client's secret or key is used only there."""
    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    private_key: str | None = field(default=None, repr=False)
    """A key in PEM format that signs the client's requests, in place of a secret."""
    signing_algorithm: str = "RS256"
    client_metadata_url: str | None = None
    """The address of your Client ID Metadata Document, for servers that accept one."""
    scopes: Sequence[str] | None = None
    redirect_uri: str | None = None
    """The loopback address that is registered for `client_id`, such as `http://localhost:8080/callback`."""
    resource: str | None = None
    """The resource to request a token for, if it is not the server's own URL."""
    allow_insecure_http: bool = False

    def __post_init__(self) -> None:
        if not (callable(self.grant) or self.grant in ("authorization_code", "client_credentials")):
            raise UserError(
                f"Unknown OAuth grant {self.grant!r:.80}. Use authorization_code or client_credentials."
            )
        if isinstance(self.scopes, str):
            raise UserError("OAuth takes scopes as a list, with each scope in its own quotes.")
        if self.client_secret and self.private_key:
            raise UserError("OAuth takes client_secret or private_key, not both.")
        if self.has_credentials and not self.client_id:
            raise UserError("OAuth needs the client_id that the secret or key belongs to.")
        if self.grant == "client_credentials" and not self.has_credentials:
            raise UserError("The client_credentials grant needs client_id, and client_secret or private_key.")
        if not (self.needs_login or self.issuer):
            raise UserError("OAuth for a service needs issuer, the URL of its authorization server.")

    @property
    def needs_login(self) -> bool:
        """Whether a person has to log in. A service does not."""
        return self.grant == "authorization_code"

    @property
    def has_credentials(self) -> bool:
        return bool(self.client_secret or self.private_key)

    def _filled(self, fill: Callable[[str], str]) -> Self:
        texts: dict[str, Any] = {name: fill(text).strip() for name in _TEXTS if (text := getattr(self, name))}
        return replace(self, **texts)
