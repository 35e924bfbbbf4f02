"""Gets, stores and deletes the OAuth tokens of one server, with the SDK's `mcp.client.oauth`.

A person's tokens are kept in the login store, and a service's in memory. Both are keyed by tenant, and no
tenant falls back on another's. Only `log_in` opens a browser; a turn never does.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import jwt
from mcp.client import oauth

from turnbuckle._folders import data_folder
from turnbuckle.capabilities._mcp.endpoint import Server
from turnbuckle.capabilities._mcp.oauth import LoginStore, MCPOAuth
from turnbuckle.exceptions import MCPConnectionError, UserError

_ASSERTION_LIFETIME = 300


class Logins:
    """One server's logins. Each method takes the resolved server, since its variables may change."""

    def __init__(self, store: Path | LoginStore | None) -> None:
        self._is_default_store = store is None
        store = store or data_folder() / "mcp-logins"
        self._people: LoginStore = _PrivateFolder(store) if isinstance(store, Path) else store
        self._services = oauth.InMemoryOAuthStore()

    def auth(self, server: Server, tenant: str | None) -> oauth.UserAuth | None:
        """Return the auth object that adds the tenant's token to each request, and refreshes it."""
        return self._auth(server, server.oauth, tenant) if server.oauth else None

    def _auth(self, server: Server, options: MCPOAuth, tenant: str | None) -> oauth.UserAuth:
        url = server.url or ""
        try:
            app = oauth.OAuthApp(
                "Turnbuckle",
                store=self._people if options.needs_login else self._services,
                client_metadata_url=options.client_metadata_url,
                server_settings={url: _settings(options)},
            )
            return app.auth(url, user_id="no tenant" if tenant is None else f"tenant {tenant}")
        except (ValueError, oauth.OAuthError) as error:
            reason = server.scrubbed(str(error))
            raise UserError(f"The OAuth settings of {server.name!r} cannot be used. {reason}.") from None

    async def log_in(
        self,
        server: Server,
        tenant: str | None,
        challenge: oauth.Challenge | None,
        scopes: Sequence[str],
        open_url: Callable[[str], object] | None,
    ) -> None:
        """Log in. `challenge` is the server's reply to a request without a token, and says where to go."""
        options = login_options(server)
        if scopes:  # Imitate a server's step-up challenge, so that the scopes already granted are kept.
            asked = challenge.params if challenge else {}
            wanted = " ".join([asked.get("scope", ""), *scopes])
            params = {**asked, "error": "insufficient_scope", "scope": wanted}
            challenge = oauth.Challenge(server_url=server.url or "", params=params)
        with _explained(server, "log in to"):
            if options.client_id and not options.issuer:
                options = await self._with_issuer(server, options, tenant)
            await oauth.authorize_in_browser(
                self._auth(server, options, tenant),
                challenge,
                open_url=(lambda url: asyncio.to_thread(open_url, url)) if open_url else None,
            )

    async def _with_issuer(self, server: Server, options: MCPOAuth, tenant: str | None) -> MCPOAuth:
        """Discover the issuer. A client with credentials is refused, so a server cannot redirect them."""
        issuer = (await self._auth(server, options, tenant).discover()).authorization_server.issuer
        if options.has_credentials:
            raise UserError(
                f"The MCP server {server.name!r} names {issuer!r:.200} as its authorization server. "
                "If your client is registered there, add that URL to its OAuth settings as issuer."
            )
        return replace(options, issuer=issuer)

    async def log_out(self, server: Server, tenant: str | None) -> Literal["revoked", "deleted", "absent"]:
        auth = self._auth(server, login_options(server), tenant)
        with _explained(server, "log out of"):
            status = await auth.status()
            if status.state == "not_authorized" and status.failure is None:
                return "absent"
            return "revoked" if await auth.delete_tokens() else "deleted"

    def command(self, server: Server, tenant: str | None, scopes: Sequence[str]) -> str:
        """Return the command that logs in. An address that may contain a key is shown as a placeholder."""
        url = server.url or ""
        if server.file and self._is_default_store:
            words = [server.name, "--config", server.file]
        elif self._is_default_store and server.oauth == MCPOAuth():
            words = [url if server.scrubbed(url) == url else "URL"]
        else:
            words = [server.name, "--agent", "AGENT"]
        words += [] if tenant is None else ["--tenant", tenant]
        words += [word for scope in scopes for word in ("--scope", scope)]
        return shlex.join(["turnbuckle", "mcp", "login", *words])


def login_options(server: Server) -> MCPOAuth:
    if server.oauth is None or not server.oauth.needs_login:
        raise UserError(
            f"The MCP server {server.name!r} takes no login. It is a program, has credentials of its own, "
            "or has OAuth switched off."
        )
    return server.oauth


def describe(error: oauth.OAuthError) -> str:
    if isinstance(error, oauth.PreRegistrationRequiredError):
        return (
            f"Its authorization server, {error.issuer}, does not let clients register themselves. Register "
            "one there, and give its client_id and redirect_uri in the server's OAuth settings."
        )
    cause = error.__cause__  # Such as why the store failed, which the SDK's own message leaves out.
    return f"{error}. {cause}" if cause else f"{error}."


@contextmanager
def _explained(server: Server, action: str) -> Iterator[None]:
    try:
        yield
    except oauth.OAuthError as error:
        reason = server.scrubbed(describe(error))
        raise MCPConnectionError(f"Cannot {action} the MCP server {server.name!r}. {reason}") from None


def _settings(options: MCPOAuth) -> oauth.ServerSettings:
    client = None
    if options.client_id and options.issuer:
        client = oauth.RegisteredClient(
            issuer=options.issuer,
            client_id=options.client_id,
            client_secret=options.client_secret or None,
            assertion_provider=partial(_assertion, options) if options.private_key else None,
        )
    grant = options.grant if callable(options.grant) else oauth.client_credentials
    return oauth.ServerSettings(
        client=client,
        issuer=options.issuer or None,
        resource=options.resource or None,
        grant=None if options.needs_login else grant,
        scopes=options.scopes if options.needs_login else options.scopes or (),
        redirect_uri=options.redirect_uri or None,
        allow_fixed_redirect_uri=bool(options.redirect_uri),  # It has to be exactly what was registered.
        allow_insecure_http=options.allow_insecure_http,
    )


async def _assertion(options: MCPOAuth, audience: str) -> str:
    """The signed proof of the client's identity (RFC 7523)."""
    now, client = int(time.time()), options.client_id
    claims = {"iss": client, "sub": client, "aud": audience, "iat": now, "exp": now + _ASSERTION_LIFETIME}
    key = options.private_key or ""
    return jwt.encode({**claims, "jti": secrets.token_hex(16)}, key, options.signing_algorithm)


class _PrivateFolder:
    """The SDK's file store. Only a login creates the folder, and only its owner may have access."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._store = oauth.FileOAuthStore(folder, encryption_key=None)

    async def get(self, key: oauth.StoreKey, /) -> str | None:
        return await self._store.get(key) if self._check_exists() else None

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        self._check_exists()
        return await self._store.compare_and_set(key, expected, value, ttl)

    def _check_exists(self) -> bool:
        try:
            mode = self._folder.stat().st_mode
        except OSError:  # A service with no home folder must still reach the servers that need no login.
            return False
        if os.name == "posix" and mode & 0o077:
            fix = shlex.join(["chmod", "700", str(self._folder)])
            raise PermissionError(f"Other users can open the folder of MCP logins. Run: {fix}")
        return True
