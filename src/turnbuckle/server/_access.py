"""Who may ask what: tokens, and the checks that a request passes before any route sees it."""

from __future__ import annotations

import hmac
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from hashlib import sha256

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnbuckle.exceptions import UserError
from turnbuckle.server._replies import Refused

SCOPES = ("read", "run", "approve")
MIN_SECRET = 16

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


@dataclass(frozen=True)
class Token:
    """A bearer token. Its `name` goes on the receipt of each call that it answers. Every token may read."""

    name: str
    secret: str = field(repr=False)
    scopes: Collection[str] = ("read",)

    def __post_init__(self) -> None:
        # No message repeats a value: with two fields swapped, any of them could be the secret.
        scopes = {"read", *([self.scopes] if isinstance(self.scopes, str) else self.scopes)}
        if not (0 < len(self.name) <= 100 and self.name.isprintable()):
            raise UserError("A token's name is 1 to 100 printable characters.")
        if not scopes.issubset(SCOPES):
            raise UserError(f"A token's scopes are among {', '.join(SCOPES)}.")
        if len(self.secret) < MIN_SECRET or not re.fullmatch(r"[!-~]+", self.secret):
            raise UserError(
                f"A token's secret is at least {MIN_SECRET} ASCII characters, with no space. "
                "`openssl rand -hex 24` makes one."
            )
        object.__setattr__(self, "scopes", tuple(scope for scope in SCOPES if scope in scopes))


def read_tokens(text: str) -> list[Token]:
    """Entries of the form NAME:SCOPE,SCOPE:SECRET, apart by spaces or lines. A `#` begins a comment."""
    tokens = []
    for number, entry in enumerate(re.sub(r"(?m)(^|\s)#.*", "", text).split(), 1):
        try:
            if entry.count(":") < 2:
                raise UserError("Write it as NAME:SCOPES:SECRET, such as ops:run,approve:SECRET.")
            name, scopes, secret = entry.split(":", 2)
            tokens.append(Token(name, secret, scopes.lower().split(",")))
        except UserError as error:
            raise UserError(f"Token {number} is not valid. {error}") from None
    return tokens


class Guard:
    """Refuses other hosts and origins and long bodies, and leaves the caller in `scope["auth"]`."""

    def __init__(self, app: ASGIApp, tokens: Iterable[Token], hosts: Iterable[str], max_body: int) -> None:
        self._app, self._max_body = app, max_body
        self._tokens = [(sha256(token.secret.encode()).digest(), token) for token in tokens]
        self._hosts = {*_LOOPBACK, *map(_allowed_host, [hosts] if isinstance(hosts, str) else hosts)}
        if not self._tokens:
            raise UserError("The server needs a token: tokens=[Token(name, secret, scopes)].")
        if max(Counter(digest for digest, _ in self._tokens).values()) > 1:
            raise UserError("Two tokens have one secret, so a receipt could not say who approved.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        try:
            # Probes ask for the health check by whatever address the machine has.
            if scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
                self._check_site(headers)
            scope = {**scope, "auth": self._caller(headers)}
            if scope["method"] == "POST":
                require(scope, "read")  # before a stranger's body is read
                receive = await self._buffered(headers, receive)
        except Refused as refusal:
            return await refusal.response()(scope, receive, send_with_headers)
        return await self._app(scope, receive, send_with_headers)

    def _check_site(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if _host_name(host) not in self._hosts:
            fix = "Add it with --allow-host, or AgentServer(hosts=)."
            raise Refused(403, "wrong_host", f"This server does not go by the name {host!r:.100}. {fix}")
        if (origin := headers.get("origin")) and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise Refused(403, "wrong_origin", "Pages of another origin may not call this server.")

    def _caller(self, headers: Headers) -> Token | None:
        """Digests are compared, all of them, so the time taken says nothing of any secret or its length."""
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        given = sha256(secret.strip().encode()).digest()
        matches = [token for digest, token in self._tokens if hmac.compare_digest(digest, given)]
        return matches[0] if matches and scheme.lower() == "bearer" else None

    async def _buffered(self, headers: Headers, receive: Receive) -> Receive:
        too_long = Refused(413, "body_too_large", f"A request's body has at most {self._max_body} bytes.")
        declared = headers.get("content-length", "")
        if re.fullmatch("[0-9]{1,20}", declared) and int(declared) > self._max_body:
            raise too_long
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise Refused(400, "invalid_request", "The body was cut short.")
            body += message.get("body", b"")
            if len(body) > self._max_body:
                raise too_long
            more = message.get("more_body", False)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return replay


def require(scope: Scope, needed: str) -> Token:
    """The caller of a request that passed the guard, if its token has this scope."""
    token: Token | None = scope["auth"]
    if token is None:
        raise Refused(401, "unauthorized", "Send a valid token in the header 'Authorization: Bearer TOKEN'.")
    if needed not in token.scopes:
        raise Refused(403, "missing_scope", f"The token {token.name!r} lacks the scope {needed!r}.")
    return token


def _host_name(host: str) -> str | None:
    match = _HOST.fullmatch(host)
    return (match[1] or match[2]) if match else None


def _allowed_host(given: str) -> str:
    if name := _host_name(given.lower()) or _host_name(f"[{given.lower()}]"):
        return name
    raise UserError(f"{given!r} is not a host. Give a name or an address, such as agents.example.com.")
