"""Sends events as signed HTTP requests, in the form that standardwebhooks.com specifies."""

from __future__ import annotations

import hmac
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Any

import aiohttp

from turnbuckle._text import to_json, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.notify._notifier import Undelivered, checked_events, checked_url, link_to, seconds_in
from turnbuckle.policy import redact, redact_text
from turnbuckle.store import OutboxEvent, OutboxStore
from turnbuckle.store._outbox import EVENT_KINDS

_MIN_KEY_BYTES = 24


class Webhook:
    """A URL that receives each event as a signed POST.

    `secret` is "whsec_" followed by a key in base64. To rotate keys, pass a list: each one signs the request.
    `tenant` limits the webhook to one tenant's events. With `console_url`, an event links to its session's
    page.
    """

    def __init__(
        self,
        url: str,
        secret: str | Sequence[str],
        *,
        events: Iterable[str] = EVENT_KINDS,
        tenant: str | None = None,
        console_url: str | None = None,
        name: str | None = None,
    ) -> None:
        self._url = checked_url("A webhook's url", url)
        self._keys = [*map(_key, secret if secret and isinstance(secret, list | tuple) else [secret])]
        self._console = checked_url("console_url", console_url) if console_url else None
        self.events, self.tenant = checked_events(events), tenant
        # The rest of an address is often a secret, so only its host is stored and logged.
        self.name = name or f"webhook:{self._url.host}:{sha256(to_json([url, tenant])).hexdigest()[:12]}"

    async def send(self, event: OutboxEvent, outbox: OutboxStore) -> str:
        body, sent_at = to_json(self._payload(event)), str(int(time.time()))
        signed = f"{event.id}.{sent_at}.".encode() + body
        signatures = (f"v1,{b64encode(hmac.digest(key, signed, 'sha256')).decode()}" for key in self._keys)
        headers = {
            "content-type": "application/json",
            "webhook-id": event.id,
            "webhook-timestamp": sent_at,
            "webhook-signature": " ".join(signatures),
        }
        try:
            async with (
                aiohttp.ClientSession(trust_env=True) as http,
                http.post(self._url, data=body, headers=headers, allow_redirects=False) as response,
            ):
                status, retry_after = response.status, seconds_in(response.headers.get("retry-after"))
        except aiohttp.ClientResponseError:  # The error's text quotes the whole URL, which may be secret.
            raise Undelivered("The reply was not HTTP.") from None
        if status == 410:
            raise Undelivered("The receiver answered 410 Gone, so it is sent no more.", unsubscribe=True)
        if not 200 <= status < 300:
            raise Undelivered(f"The receiver answered {status}.", retry_after=retry_after)
        return str(status)

    def _payload(self, event: OutboxEvent) -> dict[str, Any]:
        data = to_plain(event)
        del data["id"], data["kind"], data["created_at"]
        for part in data.keys() & {"question", "answer"}:
            # Redact each field separately, so that cutting long arguments does not lose later fields.
            data[part] = {name: redact(value) for name, value in data[part].items()}
        if event.title:
            data["title"] = redact_text(event.title)
        if url := link_to(self._console, event.session_id):
            data["url"] = url
        about = "turn" if event.kind == "ended" else "call"
        return {"type": f"{about}.{event.kind}", "timestamp": event.created_at, "data": data}


def _key(secret: object) -> bytes:
    try:
        text = secret.strip().removeprefix("whsec_").rstrip("=") if isinstance(secret, str) else ""
        key = b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < _MIN_KEY_BYTES:
        raise UserError(
            f"A webhook's secret is 'whsec_' and at least {_MIN_KEY_BYTES} bytes in base64. "
            "`echo whsec_$(openssl rand -base64 32)` makes one."
        )
    return key
