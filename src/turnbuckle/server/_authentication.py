"""Identifies a request's caller by a token, a provider's JWT, or the application's own function."""

from __future__ import annotations

import hmac
from collections.abc import Awaitable, Callable, Iterable
from hashlib import sha256
from inspect import isawaitable, iscoroutinefunction
from typing import TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from turnbuckle.exceptions import UserError
from turnbuckle.server._callers import Caller, Token, caller_of
from turnbuckle.server._oidc import OIDC, Provider
from turnbuckle.server._replies import Refused, log
from turnbuckle.turn.people import Principal

Authenticate: TypeAlias = Callable[
    [Request], Caller | Principal | Awaitable[Caller | Principal | None] | None
]


class Authenticator:
    """Tries the tokens, then the application's function, and then the provider."""

    def __init__(self, tokens: Iterable[Token], oidc: OIDC | None, function: Authenticate | None) -> None:
        self.tokens = [(sha256(token.secret.encode()).digest(), caller_of(token)) for token in tokens]
        self.provider = Provider(oidc) if oidc else None
        self.function = function
        if not (self.tokens or oidc or function):
            raise UserError(
                "The server needs a token: tokens=[Token(name, secret, scopes)]. "
                "Or give it oidc= or authenticate=."
            )
        if len({digest for digest, _ in self.tokens}) < len(self.tokens):
            raise UserError("Two tokens have one secret, so a receipt could not say who approved.")

    async def __call__(self, request: Request) -> Caller:
        """Return the request's caller. Raises `Refused` if it has none."""
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        # Compare digests, and all of them, so that the timing reveals nothing about any secret or its length.
        given = sha256(secret.encode()).digest()
        if matches := [caller for digest, caller in self.tokens if hmac.compare_digest(digest, given)]:
            return matches[0]
        if self.function and (caller := await _ask(self.function, request)):
            return caller
        if self.provider and secret.count(".") == 2:
            return await self.provider.caller(secret)
        raise Refused(401, "unauthorized", "Send a valid token in the header 'Authorization: Bearer TOKEN'.")


async def _ask(function: Authenticate, request: Request) -> Caller | None:
    try:
        # A sync function may query a database, so run it in a thread.
        found: object
        found = (
            function(request) if iscoroutinefunction(function) else await run_in_threadpool(function, request)
        )
        found = await found if isawaitable(found) else found
        if not isinstance(found, Caller | Principal | None):
            raise UserError(
                f"authenticate returns a Principal, a Caller or None, not {type(found).__name__}."
            )
    except HTTPException as error:
        code = "unauthorized" if error.status_code == 401 else "refused"
        raise Refused(error.status_code, code, str(error.detail)) from None
    except Exception:
        log.exception("The authenticate function raised an error.")
        raise Refused(503, "unavailable", "Nobody can be signed in now. The server's log says why.") from None
    return Caller(found) if isinstance(found, Principal) else found
