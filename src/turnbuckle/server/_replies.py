"""The API's reply types. They are a stable contract: a field may be added, but never changed."""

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
from turnbuckle.turn.journal import Answered
from turnbuckle.turn.pending import EarlierAttempt, PendingCall
from turnbuckle.turn.people import Principal
from turnbuckle.turn.receipt import Receipt

Status = Literal["empty", "running", "open", "suspended", "completed", "failed", "cancelled"]

log = logging.getLogger("turnbuckle.server")


class Problem(Struct, omit_defaults=True):
    """Why a request was refused. Programs should go by `error`, and show `message`."""

    error: str
    message: str
    answered: Answered | None = None
    """The answer that came first, when that is why this one was refused."""


class Health(Struct):
    status: Literal["ok"] = "ok"


class Caller(Struct, omit_defaults=True):
    """Who made the request, whose sessions they see, and the agents that are served."""

    name: str
    scopes: list[str]
    agents: list[str]
    tenant: str | None = None
    roles: list[str] = []
    sees: Literal["own", "tenant", "all"] = "all"


class SignInMethods(Struct, kw_only=True):
    """How the console can sign in. `application` means that a request may need no token, as with a cookie."""

    token: bool
    application: bool
    authorization_endpoint: str | None = None
    client_id: str | None = None
    scope: str | None = None
    problem: str | None = None
    """Why the provider cannot be used just now."""


class SignedIn(Struct):
    token: str


class Usage(Struct):
    """A whole session's usage, without its delegations. `cost` is in US dollars, where a price is known."""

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
    unpriced_requests: int = 0
    """How many of the requests `usage.cost` leaves out."""
    truncated: bool = False
    """True when `output` was cut off at the model's output limit."""
    reason: str = ""
    """Why the turn failed, as its journal has it. End users are not shown this."""
    turn_id: str | None = None
    title: str | None = None
    owner: Principal | None = None
    standalone: bool = False
    """True when a `Gate` made the session, so that it has no turn to resume."""
    erased: bool = False
    doubts: list[EarlierAttempt] = []
    """The attempts that may have taken effect, and that a later call repeats only if someone approves."""


class SessionRow(Struct):
    session_id: str
    status: Status
    agent: str | None
    message_count: int
    created_at: datetime
    updated_at: datetime
    title: str | None = None
    owner: str | None = None
    tenant: str | None = None
    standalone: bool = False
    running: bool = False
    """Whether any live process, here or elsewhere, is working on its turn."""
    attention: list[str] = []
    """Why it needs a person, the most urgent reason first."""
    reason: str = ""
    """Why its latest turn failed or was stopped."""
    waiting: int = 0
    usage: Usage | None = None
    unpriced_requests: int = 0
    erased_at: datetime | None = None
    damage: str | None = None


class Sessions(Struct):
    """Most recently updated first. `more` says that `limit` cut the list."""

    sessions: list[SessionRow]
    more: bool
    cursor: str | None = None


class Waiting(Struct):
    session_id: str
    agent: str | None
    prompt: str | None
    calls: list[PendingCall]


class Inbox(Struct):
    """The sessions that wait for an answer, longest first."""

    sessions: list[Waiting]
    more: bool
    cursor: str | None = None


class Report(Struct, kw_only=True):
    """What was learnt later about an attempt whose receipt says "unknown". No hash covers it."""

    sequence: int
    """The sequence number of that receipt."""
    status: Literal["passed", "failed"]
    by: str | None
    reported_at: datetime
    late: bool = False
    """True if no person reported it, and the tool itself ended after it had been given up on."""


class Chain(Struct):
    session_id: str
    verification: Verification
    receipts: list[Receipt]
    reports: list[Report] = []


class ReceiptRow(Struct):
    session_id: str
    position: int
    receipt: Receipt | None
    """None if the entry is damaged."""
    damage: str | None
    report: Report | None


class Receipts(Struct):
    receipts: list[ReceiptRow]
    more: bool
    cursor: str | None


class Delegation(Struct, kw_only=True):
    session_id: str
    parent_id: str
    tool_call_id: str | None
    """The id of the parent's call that started this delegation."""
    agent: str | None
    status: Status
    usage: Usage
    unpriced_requests: int


class TotalUsage(Struct):
    """The usage of a session and all its delegations, in total and for each session."""

    usage: Usage
    unpriced_requests: int
    delegations: list[Delegation]


class Chains(Struct):
    chains: list[Chain]
    more: bool
    cursor: str | None = None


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
    """An error that becomes an HTTP response with `status` and a `Problem` body."""

    def __init__(self, status: int, error: str, message: str, answered: Answered | None = None) -> None:
        super().__init__(message)
        self.status, self.problem = status, Problem(error, message, answered)

    def response(self) -> Response:
        wait = {"retry-after": "1"}
        headers = {
            401: {"www-authenticate": "Bearer"},
            408: {"connection": "close"},
            429: wait,
            503: wait,
        }.get(self.status)
        return reply(self.problem, self.status, headers)


def no_session(session_id: str) -> Refused:
    return Refused(404, "no_session", f"There is no session {session_id!r}.")


def describe(error: BaseException) -> str:
    """Describe an error for a client. Only the library's own messages are safe to show."""
    if isinstance(error, TurnbuckleError):
        return redact_text(str(error), limit=2000)
    return f"{type(error).__name__} was raised. The server's log has the details."
