"""The lists, the outbox, request keys and queues. Every built-in store keeps these in the same tables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, get_args

from turnbuckle._text import did_you_mean, new_id
from turnbuckle.exceptions import UserError
from turnbuckle.messages import ModelRequest
from turnbuckle.store import _list_rows as list_rows
from turnbuckle.store import _outbox_rows as outbox_rows
from turnbuckle.store import _request_rows as request_rows
from turnbuckle.store import _rule_lists as rule_lists
from turnbuckle.store._base import Access, check_name, now, to_datetime
from turnbuckle.store._codec import encode
from turnbuckle.store._lists import MAX_PAGE, Filter, ListedCall, ListedReceipt, ListedSession, Page
from turnbuckle.store._outbox import EVENT_KINDS, HOLD_DELIVERY, KEEP_EVENTS, Delivery, DeliveryStatus
from turnbuckle.store._queue import QueuedMessage
from turnbuckle.store._requests import RequestKey
from turnbuckle.store._search import Search
from turnbuckle.store._sql import Sql
from turnbuckle.store._terms import List, Query, query
from turnbuckle.turn.journal import MessageAdded
from turnbuckle.turn.people import Principal
from turnbuckle.turn.shared import Account, StoredGrant

T = TypeVar("T")


class Tables(ABC):
    """Implements the lists, `OutboxStore`, `RequestStore`, `QueueStore` and the reading in `AuditStore`."""

    _search: Search

    @abstractmethod
    async def _read(self, work: Callable[[Sql], T]) -> T: ...

    @abstractmethod
    async def _scan(self, work: Callable[[Sql], T]) -> T:
        """Run a read that may be slow, without making any write wait for it."""

    @abstractmethod
    async def _write(self, work: Callable[[Sql], T], access: Access = Access.WRITE) -> T: ...

    @abstractmethod
    def _in_use(self, sql: Sql, session_ids: Sequence[str]) -> set[str]:
        """Return the sessions that a live writer holds, without taking any lease."""

    async def list_sessions(
        self,
        where: Filter | None = None,
        *,
        cursor: str | None = None,
        limit: int = 50,
        oldest_first: bool = False,
    ) -> Page[ListedSession]:
        where = where or Filter()
        attention = [where.attention] if isinstance(where.attention, str) else where.attention
        return await self._page(
            query(List.SESSIONS, where, cursor, oldest_first),
            limit,
            lambda sql, rows: list_rows.sessions(sql, self._in_use, attention, rows),
        )

    async def list_waiting(
        self,
        where: Filter | None = None,
        *,
        cursor: str | None = None,
        limit: int = 50,
        oldest_first: bool = False,
    ) -> Page[ListedCall]:
        wanted = query(List.WAITING, where or Filter(), cursor, oldest_first)
        return await self._page(wanted, limit, lambda sql, rows: list_rows.waiting(sql, self._in_use, rows))

    async def list_receipts(
        self,
        where: Filter | None = None,
        *,
        cursor: str | None = None,
        limit: int = 50,
        oldest_first: bool = False,
    ) -> Page[ListedReceipt]:
        wanted = query(List.RECEIPTS, where or Filter(), cursor, oldest_first)
        return await self._page(wanted, limit, list_rows.receipts)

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
        wanted = rule_lists.accounts_query(budget_id, period, tenant, text).from_cursor(cursor)
        return await self._page(wanted, limit, partial(rule_lists.read, List.ACCOUNTS, Account))

    async def list_grants(
        self,
        *,
        grant_id: str | None = None,
        tenant: str | None = None,
        text: str = "",
        cursor: str | None = None,
        limit: int = 50,
    ) -> Page[StoredGrant]:
        wanted = rule_lists.grants_query(grant_id, tenant, text).from_cursor(cursor)
        return await self._page(wanted, limit, partial(rule_lists.read, List.GRANTS, StoredGrant))

    async def _page(
        self, wanted: Query, limit: int, read: Callable[[Sql, list[Any]], dict[int, T]]
    ) -> Page[T]:
        _check_limit(limit)
        return await self._scan(
            lambda sql: list_rows.page(sql, self._search, wanted, limit, partial(read, sql))
        )

    async def count_waiting(self, where: Filter | None = None) -> int:
        return await self._count(query(List.WAITING, where or Filter()))

    async def count_receipts(self, where: Filter | None = None) -> int:
        return await self._count(query(List.RECEIPTS, where or Filter()))

    async def _count(self, wanted: Query) -> int:
        return await self._scan(lambda sql: self._search.count(sql, wanted)) if all(wanted.clauses) else 0

    async def in_use(self, session_ids: Sequence[str]) -> set[str]:
        if isinstance(session_ids, str):
            raise UserError(f"in_use takes a list of ids, such as [{session_ids!r:.80}].")
        return await self._read(lambda sql: self._in_use(sql, session_ids))

    async def read_chains(
        self, *, tenant: str | None = None, cursor: str | None = None, limit: int = 1000
    ) -> Page[ListedReceipt]:
        _check_limit(limit)
        return await self._scan(lambda sql: list_rows.chains(sql, tenant, cursor, limit))

    async def purge_indexes(self) -> None:
        await self._write(self._search.purge, Access.EDIT)

    async def subscribe(
        self,
        destination: str,
        kinds: Sequence[str] = EVENT_KINDS,
        *,
        tenant: str | None = None,
        keep: timedelta = KEEP_EVENTS,
    ) -> None:
        check_name("destination", destination)
        wanted = [kinds] if isinstance(kinds, str) else list(kinds)
        for kind in wanted:
            _check_choice("kind of event", kind, EVENT_KINDS)
        await self._write(lambda sql: outbox_rows.subscribe(sql, destination, wanted, tenant, keep))

    async def unsubscribe(self, destination: str) -> bool:
        return await self._write(lambda sql: outbox_rows.unsubscribe(sql, destination), Access.EDIT)

    async def subscriptions(self) -> list[str]:
        return await self._read(outbox_rows.subscriptions)

    async def claim_deliveries(
        self, destination: str, *, limit: int = 10, hold: timedelta = HOLD_DELIVERY
    ) -> list[Delivery]:
        _check_limit(limit)
        # Most polls find nothing, so check with a read before taking the write lock.
        if not await self._scan(lambda sql: outbox_rows.due(sql, destination, 1)):
            return []
        return await self._write(lambda sql: outbox_rows.claim(sql, destination, limit, hold), Access.EDIT)

    async def settle_delivery(
        self, delivery: Delivery, status: DeliveryStatus, *, note: str = "", retry_in: timedelta = timedelta()
    ) -> bool:
        _check_choice("delivery's status", status, get_args(DeliveryStatus))
        return await self._write(
            lambda sql: outbox_rows.settle(sql, delivery, status, note, retry_in), Access.EDIT
        )

    async def deliveries(
        self,
        destination: str,
        *,
        session_id: str | None = None,
        subject: str | None = None,
        status: DeliveryStatus | None = None,
        limit: int = 50,
    ) -> list[Delivery]:
        _check_limit(limit)
        if status is not None:
            _check_choice("delivery's status", status, get_args(DeliveryStatus))
        return await self._scan(
            lambda sql: outbox_rows.deliveries(sql, destination, session_id, subject, status, limit)
        )

    async def begin_request(self, request: RequestKey) -> RequestKey | None:
        check_name("session id", request.session_id or "")
        return await self._write(lambda sql: request_rows.begin(sql, request))

    async def find_request(self, key: str, *, scope: str = "") -> RequestKey | None:
        return await self._read(lambda sql: request_rows.find(sql, scope, key))

    async def finish_request(self, key: str, value: Any, *, scope: str = "") -> bool:
        return await self._write(lambda sql: request_rows.finish(sql, scope, key, value), Access.EDIT)

    async def drop_request(self, key: str, *, scope: str = "") -> bool:
        return await self._write(lambda sql: request_rows.drop(sql, scope, key), Access.EDIT)

    async def enqueue(
        self,
        session_id: str,
        message: ModelRequest,
        *,
        principal: Principal | None = None,
        request: RequestKey | None = None,
    ) -> QueuedMessage:
        if not isinstance(message, ModelRequest):
            raise UserError(f"A queued message is a ModelRequest, not a {type(message).__name__}.")
        encode(MessageAdded(message))  # Check that it can be stored, or it would block the queue for good.
        queued = QueuedMessage(
            id=new_id("message"), message=message, queued_at=to_datetime(now()), principal=principal
        )
        await self._write(lambda sql: request_rows.enqueue(sql, session_id, queued, request), Access.EDIT)
        return queued

    async def queued(self, session_id: str) -> list[QueuedMessage]:
        return await self._read(lambda sql: request_rows.queued(sql, session_id))


def _check_limit(limit: object) -> None:
    if not (isinstance(limit, int) and 1 <= limit <= MAX_PAGE):
        raise UserError(f"limit is a number from 1 to {MAX_PAGE}, not {limit!r:.80}.")


def _check_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"{value!r:.80} is not a {what}. {did_you_mean(value, choices)}")
