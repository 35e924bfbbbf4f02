"""The checks that a request passes before any route sees it."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnbuckle.exceptions import UserError
from turnbuckle.server._authentication import Authenticator
from turnbuckle.server._oidc import LOOPBACK
from turnbuckle.server._replies import Refused

BODY_SECONDS = 60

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


class Guard:
    """Middleware that checks a request's host, origin and size, and puts its caller in `scope["auth"]`.

    Only paths under /v1/ have a caller. A route elsewhere is open to anyone, or checks a signature itself.
    """

    def __init__(
        self,
        app: ASGIApp,
        authenticate: Authenticator,
        hosts: Iterable[str],
        max_body: int,
        origins: Iterable[str] = (),
    ) -> None:
        self._app, self._authenticate, self._max_body = app, authenticate, max_body
        self._hosts = {*LOOPBACK, *map(_allowed_host, [hosts] if isinstance(hosts, str) else hosts)}
        self._origins = [*map(_allowed_origin, [origins] if isinstance(origins, str) else origins)]
        self._with_cors = CORSMiddleware(
            self._guarded,
            allow_origins=self._origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            allow_credentials=True,
            expose_headers=("turnbuckle-session-id",),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        return await (self._with_cors if self._is_invited(scope) else self._guarded)(scope, receive, send)

    def _is_invited(self, scope: Scope) -> bool:
        """Whether a page from one of the allowed origins is calling a chat route."""
        return Headers(scope=scope).get("origin") in self._origins and _route_path(scope).startswith(
            "/v1/chat/"
        )

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers, path = Headers(scope=scope), _route_path(scope)
        try:
            if path != "/health":  # Health probes may use any of the machine's addresses.
                self._check_site(headers, is_invited=self._is_invited(scope))
            caller = await self._authenticate(Request(scope)) if path.startswith("/v1/") else None
            scope = {**scope, "auth": caller}
            if scope["method"] == "POST":
                receive = await self._buffered(headers, receive)
        except Refused as refusal:
            return await refusal.response()(scope, receive, send_with_headers)
        return await self._app(scope, receive, send_with_headers)

    def _check_site(self, headers: Headers, *, is_invited: bool) -> None:
        host = headers.get("host", "").lower()
        if _host_name(host) not in self._hosts:
            fix = "Add it with --allow-host, or AgentServer(hosts=)."
            raise Refused(403, "wrong_host", f"This server does not go by the name {host!r:.100}. {fix}")
        origin = headers.get("origin", "").lower()
        if not is_invited and origin not in ("", f"http://{host}", f"https://{host}"):
            fix = "For the chat routes, name it with --allow-origin, or AgentServer(origins=)."
            raise Refused(403, "wrong_origin", f"Pages of another origin may not call this server. {fix}")

    async def _buffered(self, headers: Headers, receive: Receive) -> Receive:
        too_long = Refused(413, "body_too_large", f"A request's body has at most {self._max_body} bytes.")
        declared = headers.get("content-length", "")
        if re.fullmatch("[0-9]{1,20}", declared) and int(declared) > self._max_body:
            raise too_long
        body, more = bytearray(), True
        deadline = asyncio.get_running_loop().time() + BODY_SECONDS
        while more:
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise Refused(408, "too_slow", f"A request's body must arrive in {BODY_SECONDS} s.") from None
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


def _route_path(scope: Scope) -> str:
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def _host_name(host: str) -> str | None:
    match = _HOST.fullmatch(host)
    return (match[1] or match[2]) if match else None


def _allowed_origin(given: str) -> str:
    """Normalise an origin to the form that a browser sends, with no path and no default port."""
    scheme, _, host = given.strip().lower().removesuffix("/").partition("://")
    if scheme not in ("http", "https") or not _host_name(host):
        raise UserError(
            f"{given!r} is not an origin. Give a scheme and a host, such as https://shop.example."
        )
    return f"{scheme}://{host.removesuffix(':443' if scheme == 'https' else ':80')}"


def _allowed_host(given: str) -> str:
    if name := _host_name(given.lower()) or _host_name(f"[{given.lower()}]"):
        return name
    raise UserError(f"{given!r} is not a host. Give a name or an address, such as agents.example.com.")
