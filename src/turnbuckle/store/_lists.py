"""Lists of sessions, waiting calls, receipts, accounts and grants, and how to ask for a page of one."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Generic, Literal, Protocol, TypeAlias, TypeVar, runtime_checkable

from turnbuckle._record import Record
from turnbuckle.turn.journal import SessionInfo
from turnbuckle.turn.pending import PendingCall
from turnbuckle.turn.receipt import Receipt
from turnbuckle.turn.shared import Account, StoredGrant
from turnbuckle.usage import RequestUsage, request_cost

T = TypeVar("T")

Attention: TypeAlias = Literal["in_doubt", "crashed", "waiting", "answered", "failed"]
OneOf: TypeAlias = str | Sequence[str] | None

MAX_PAGE = 1000

ATTENTION: tuple[Attention, ...] = ("in_doubt", "crashed", "waiting", "answered", "failed")
"""Every reason why a session needs a person, the most urgent first."""


class Filter(Record, frozen=True, kw_only=True):
    """Which rows a list shows. Every field that is given must match, and a list of values means any of them.

    An empty string matches rows that have no agent, owner or tenant.
    """

    agent: OneOf = None
    owner: OneOf = None
    tenant: OneOf = None
    tool: OneOf = None
    target: OneOf = None
    person: OneOf = None
    """Someone who asked, voted or answered."""
    status: OneOf = None
    """A session's or a receipt's status, or a waiting call's kind. The last two also take "in_doubt"."""
    session_id: OneOf = None
    text: str | None = None
    """Words that must all be in the row's title, ids, tool, targets, arguments or reason."""
    since: datetime | None = None
    until: datetime | None = None
    """Rows from this moment on are left out."""
    attention: OneOf = None
    """Why a session needs a person. Pass `ATTENTION` for any reason. This applies only to sessions."""
    parent_id: OneOf = None
    """The parent of the sessions to list. Delegations are listed only with this or `session_id`."""
    erased: bool | None = None
    """Whether a session has been erased. This applies only to sessions."""
    question_id: OneOf = None
    """The id of a waiting call's question. This applies only to waiting calls."""
    served_by: OneOf = None
    """Sessions and waiting calls of these agents, and those of any `Gate`, which need no agent."""


class Page(Record, Generic[T], frozen=True, omit_defaults=False):
    """Part of a list. Pass `cursor` with the same filter for the next part. It is None on the last page."""

    items: list[T]
    cursor: str | None = None


async def every_row(read: Callable[..., Awaitable[Page[T]]], where: Filter) -> AsyncIterator[T]:
    """Yield a whole list, oldest first, as in `every_row(store.list_waiting, where)`."""
    cursor = None
    while True:
        page = await read(where, cursor=cursor, limit=MAX_PAGE, oldest_first=True)
        for item in page.items:
            yield item
        if (cursor := page.cursor) is None:
            return


class ModelUsage(Record, frozen=True, gc=False):
    """The sum of requests to one model that were of a similar size, and so had the same prices."""

    provider: str | None
    model: str | None
    requests: int
    usage: RequestUsage

    @property
    def cost(self) -> Decimal | None:
        """The cost in US dollars, accurate to one token per request, or None if the price is unknown."""
        used, count = self.usage, self.requests
        if used.reported_cost is not None:
            return used.reported_cost
        mean = RequestUsage(
            input_tokens=used.input_tokens // count,
            output_tokens=used.output_tokens // count,
            cache_read_tokens=used.cache_read_tokens // count,
            cache_write_tokens=used.cache_write_tokens // count,
        )
        cost = request_cost(self.provider, self.model, mean)
        return None if cost is None else cost * count


class SessionUsage(Record, frozen=True):
    """The model requests of all a session's turns. Each of its delegations has a total of its own."""

    by_model: tuple[ModelUsage, ...] = ()

    @property
    def requests(self) -> int:
        return sum(group.requests for group in self.by_model)

    @property
    def input_tokens(self) -> int:
        return sum(group.usage.input_tokens for group in self.by_model)

    @property
    def output_tokens(self) -> int:
        return sum(group.usage.output_tokens for group in self.by_model)

    @property
    def cost(self) -> Decimal | None:
        """US dollars for the requests whose price is known, or None if none is."""
        known = [cost for group in self.by_model if (cost := group.cost) is not None]
        return sum(known, Decimal()) if known else None

    @property
    def unpriced_requests(self) -> int:
        return sum(group.requests for group in self.by_model if group.cost is None)


class ListedSession(SessionInfo, frozen=True, kw_only=True):
    """A session as a list shows it."""

    title: str | None = None
    """The start of its first prompt."""
    attention: tuple[Attention, ...] = ()
    """Why it needs a person, the most urgent reason first. "answered" waits only to be resumed."""
    running: bool = False
    """Whether a live process is working on its turn."""
    waiting: int = 0
    """How many calls wait for an answer."""
    reason: str = ""
    """Why its latest turn failed."""
    usage: SessionUsage = SessionUsage()
    erased_at: datetime | None = None
    damage: str | None = None
    """What is wrong with the stored row, if part of it could not be read."""


class ListedCall(Record, frozen=True, kw_only=True):
    """A call that waits. A delegation's call is listed once, under its top-level session."""

    session: ListedSession
    question_id: str
    call: PendingCall | None
    """None if the row is damaged."""
    damage: str | None = None


class ListedReceipt(Record, frozen=True, kw_only=True):
    """A receipt as it stands in its session's journal."""

    session_id: str
    position: int
    """Its index in `store.entries(session_id)`."""
    receipt: Receipt | None
    """None if the entry is damaged."""
    damage: str | None = None


@runtime_checkable
class ListStore(Protocol):
    """What inboxes and consoles need of a store, beyond `Store`.

    Lists are written with the journal, so they never lag behind it. Reading one takes no lease and holds
    up no writer. A page has at most 1,000 rows, and the latest come first unless `oldest_first` is set.
    """

    async def list_sessions(
        self,
        where: Filter | None = None,
        *,
        cursor: str | None = None,
        limit: int = 50,
        oldest_first: bool = False,
    ) -> Page[ListedSession]:
        """List sessions by when a turn last started, ended, began to wait or got its answers."""

    async def list_waiting(
        self,
        where: Filter | None = None,
        *,
        cursor: str | None = None,
        limit: int = 50,
        oldest_first: bool = False,
    ) -> Page[ListedCall]:
        """List waiting calls by when each one asked."""

    async def list_receipts(
        self,
        where: Filter | None = None,
        *,
        cursor: str | None = None,
        limit: int = 50,
        oldest_first: bool = False,
    ) -> Page[ListedReceipt]:
        """List receipts by the time on each."""

    async def count_waiting(self, where: Filter | None = None) -> int: ...

    async def count_receipts(self, where: Filter | None = None) -> int: ...

    async def in_use(self, session_ids: Sequence[str]) -> set[str]:
        """Return those of these sessions that a live writer holds, including empty ones."""


@runtime_checkable
class RuleListStore(Protocol):
    """What lets the server page a `RuleStore`'s accounts and grants without reading them all.

    A `tenant` of None means every tenant. Each word of `text` must be in the row.
    """

    async def list_accounts(
        self,
        budget_id: str,
        period: str,
        *,
        tenant: str | None = None,
        text: str = "",
        cursor: str | None = None,
        limit: int = 50,
    ) -> Page[Account]:
        """One budget's accounts for one period, the newest first.

        `text` is looked for in the tenant and the scope.
        """

    async def list_grants(
        self,
        *,
        grant_id: str | None = None,
        tenant: str | None = None,
        text: str = "",
        cursor: str | None = None,
        limit: int = 50,
    ) -> Page[StoredGrant]:
        """The grants in force, the last to expire first.

        `text` is looked for in the ids, the tool, the approver and the targets.
        """
