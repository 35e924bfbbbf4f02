"""What the API answers with. These shapes are a promise: a field may be added, but never changed."""

from __future__ import annotations

import logging
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct
from starlette.responses import Response

from turnbuckle._text import to_json
from turnbuckle.exceptions import TurnbuckleError
from turnbuckle.policy import Verification, redact_text
from turnbuckle.turn.pending import PendingCall
from turnbuckle.turn.receipt import Receipt

Status = Literal["empty", "running", "open", "suspended", "completed", "failed", "cancelled"]

log = logging.getLogger("turnbuckle.server")


class Problem(Struct):
    """Why a request was refused. Programs should go by `error`, and show `message`."""

    error: str
    message: str


class Health(Struct):
    status: Literal["ok"] = "ok"


class Caller(Struct):
    """The token that made the request, and the agents that are served."""

    name: str
    scopes: list[str]
    agents: list[str]


class Usage(Struct):
    """Of a whole session, without its handoffs. `cost` is in US dollars, where a price is known."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal | None = None


class Session(Struct, kw_only=True):
    """A session and its latest turn. "running" is in this server; "open" is elsewhere, or has crashed."""

    session_id: str
    status: Status
    agent: str | None
    runtime: str | None
    caller: str | None
    output: Any
    error: str | None
    pending: list[PendingCall]
    usage: Usage


class SessionRow(Struct):
    session_id: str
    status: Status
    agent: str | None
    message_count: int
    created_at: datetime
    updated_at: datetime


class Sessions(Struct):
    """Most recently updated first. `more` says that `limit` cut the list."""

    sessions: list[SessionRow]
    more: bool


class Waiting(Struct):
    session_id: str
    agent: str | None
    prompt: str | None
    calls: list[PendingCall]


class Inbox(Struct):
    """The sessions that wait for an answer, longest first."""

    sessions: list[Waiting]
    more: bool


class Chain(Struct):
    session_id: str
    verification: Verification
    receipts: list[Receipt]


class Chains(Struct):
    chains: list[Chain]
    more: bool


class Runtime(Struct):
    """As `turnbuckle runtimes --json` has it. `problem` says why it cannot start here, if it cannot."""

    id: str
    problem: str | None
    features: list[str]
    effects: dict[str, str]
    other_effects: str
    matrix: dict[str, Any]


class Runtimes(Struct):
    runtimes: list[Runtime]


def reply(value: Struct, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


class Refused(Exception):
    def __init__(self, status: int, error: str, message: str) -> None:
        super().__init__(message)
        self.status, self.problem = status, Problem(error, message)

    def response(self) -> Response:
        wait = {"retry-after": "1"}
        headers = {401: {"www-authenticate": "Bearer"}, 429: wait, 503: wait}.get(self.status)
        return reply(self.problem, self.status, headers)


def describe(error: BaseException) -> str:
    """What a client is told of an error. Only the library's own messages are written to be shown."""
    if isinstance(error, TurnbuckleError):
        return redact_text(str(error), limit=2000)
    return f"{type(error).__name__} was raised. The server's log has the details."
