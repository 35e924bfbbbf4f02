"""Posts events as Slack messages, and turns clicks on their buttons into answers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from hashlib import sha256
from inspect import isawaitable
from typing import NamedTuple, TypeAlias
from urllib.parse import parse_qs

import msgspec

from turnbuckle.exceptions import MissingExtraError, UserError
from turnbuckle.notify._notifier import SEND_SECONDS, Undelivered, checked_url, link_to, seconds_in
from turnbuckle.notify._slack_messages import APPROVE, DENY, message
from turnbuckle.store import OutboxEvent, OutboxStore
from turnbuckle.turn.pending import Answer, ToolApproved, ToolDenied
from turnbuckle.turn.people import Principal

Users: TypeAlias = Mapping[str, Principal] | Callable[[str], Principal | Awaitable[Principal | None] | None]

_NEVER_ACCEPTED = ("invalid_blocks", "msg_too_long", "message_not_found", "cant_update_message")


class Click(NamedTuple):
    """A click on a button. `principal` is None if the Slack user is not mapped to one."""

    principal: Principal | None
    session_id: str
    question_id: str
    answer: Answer
    user: str
    channel: str


class _Named(msgspec.Struct):
    id: str
    team_id: str | None = None


class _Action(msgspec.Struct):
    action_id: str
    block_id: str
    value: str


class _Interaction(msgspec.Struct):
    user: _Named
    channel: _Named
    actions: tuple[_Action]
    team: _Named | None = None


class Slack:
    """A channel that gets a message for each call that waits or is in doubt. An answer updates it.

    `token` is a bot token with the scope `chat:write`. For Approve and Deny buttons, also give the app's
    `signing_secret`, your workspace's id as `team`, and `users`: a mapping, or a sync or async function, from
    a Slack user's id to a `Principal`. An `AgentServer` takes the clicks at `/slack/actions`.
    """

    events = ("asked", "answered", "withdrawn", "in_doubt")

    def __init__(
        self,
        token: str,
        channel: str,
        *,
        signing_secret: str | None = None,
        team: str | None = None,
        users: Users | None = None,
        tenant: str | None = None,
        console_url: str | None = None,
        api_url: str = "https://slack.com/api/",
        name: str | None = None,
    ) -> None:
        try:
            from slack_sdk.signature import SignatureVerifier
            from slack_sdk.web.async_client import AsyncWebClient
        except ImportError as error:
            raise MissingExtraError("Slack", "slack") from error
        if not (token and channel):
            raise UserError("Slack needs a bot token and a channel's id, and one of them is empty.")
        if len({bool(signing_secret and signing_secret.strip()), bool(team), users is not None}) > 1:
            raise UserError("Slack's buttons need signing_secret=, team= and users=. Give all or none.")
        if isinstance(users, Mapping) and not all(isinstance(each, Principal) for each in users.values()):
            raise UserError("users maps each Slack user's id to a Principal, such as Principal('bo').")
        self.tenant = tenant
        self.name = name or ":".join(filter(None, ["slack", channel, tenant]))
        self._channel, self._team, self._users = channel, team, users or {}
        self._console = checked_url("console_url", console_url) if console_url else None
        self._verifier = SignatureVerifier(signing_secret.strip()) if signing_secret and team else None
        self._buttons_id = sha256(self.name.encode()).hexdigest()[:32] if self._verifier else None
        address = str(checked_url("api_url", api_url))
        self._client = AsyncWebClient(token, base_url=address, timeout=SEND_SECONDS, retry_handlers=[])

    async def send(self, event: OutboxEvent, outbox: OutboxStore) -> str:
        """Post or update the message. A post returns its channel and timestamp, so later events find it."""
        from slack_sdk.errors import SlackApiError

        content = message(event, link_to(self._console, event.session_id), self._buttons_id)
        try:
            if event.kind in ("asked", "in_doubt"):
                sent = await self._client.chat_postMessage(
                    channel=self._channel, unfurl_links=False, unfurl_media=False, **content
                )
                return f"{sent['channel']} {sent['ts']}"
            for earlier in await outbox.deliveries(
                self.name, session_id=event.session_id, subject=event.subject, status="delivered"
            ):
                if earlier.event.kind in ("asked", "in_doubt"):
                    channel, _, timestamp = earlier.note.partition(" ")
                    await self._client.chat_update(channel=channel, ts=timestamp, **content)
            return ""
        except SlackApiError as error:
            data, headers = getattr(error.response, "data", None), error.response.headers
            code = data.get("error") if isinstance(data, dict) else None
            raise Undelivered(
                f"Slack answered {code or 'with an error'}.",
                retry_after=seconds_in(headers.get("Retry-After") or headers.get("retry-after")),
                give_up=code in _NEVER_ACCEPTED,
            ) from None

    def _has_signed(self, body: bytes, headers: Mapping[str, str]) -> bool:
        return bool(self._verifier and body.isascii() and self._verifier.is_valid_request(body, headers))

    async def _click(self, body: bytes) -> Click | None:
        """Parse a request that Slack signed. Return None unless it is a click on our buttons."""
        try:
            sent = msgspec.json.decode(parse_qs(body.decode())["payload"][0], type=_Interaction)
            [action] = sent.actions
            session_id, question_id = msgspec.json.decode(action.value, type=tuple[str, str])
        except (KeyError, msgspec.DecodeError):
            return None
        if action.block_id != self._buttons_id or action.action_id not in (APPROVE, DENY):
            return None
        # A shared channel includes users from other workspaces, who may not answer.
        is_ours = (sent.user.team_id or (sent.team and sent.team.id)) == self._team
        principal = await self._principal(sent.user.id) if is_ours else None
        answer = ToolApproved() if action.action_id == APPROVE else ToolDenied()
        return Click(principal, session_id, question_id, answer, sent.user.id, sent.channel.id)

    async def _principal(self, user: str) -> Principal | None:
        found = self._users.get(user) if isinstance(self._users, Mapping) else self._users(user)
        return await found if isawaitable(found) else found

    async def _tell(self, click: Click, text: str) -> None:
        """Post a message that only the person who clicked can see."""
        block = {"type": "section", "text": {"type": "plain_text", "text": text[:2000], "emoji": False}}
        await self._client.chat_postEphemeral(
            channel=click.channel, user=click.user, text="About your answer", blocks=[block]
        )
