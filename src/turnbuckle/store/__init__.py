"""Stores sessions and the state that they share, in memory, SQLite or PostgreSQL.

Each session is a journal that only grows, with one writer at a time. An append commits its entries together
with the changes that go with them: grant uses, budgets, the lists and the outbox.
"""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports

if TYPE_CHECKING:
    from turnbuckle.store._audit import AuditStore, Remains
    from turnbuckle.store._batches import BatchStore
    from turnbuckle.store._copy import copy_store
    from turnbuckle.store._lists import (
        ATTENTION,
        Filter,
        ListedCall,
        ListedReceipt,
        ListedSession,
        ListStore,
        ModelUsage,
        Page,
        RuleListStore,
        SessionUsage,
    )
    from turnbuckle.store._memory import MemoryStore
    from turnbuckle.store._open import open_store
    from turnbuckle.store._outbox import Delivery, DeliveryStatus, OutboxEvent, OutboxStore
    from turnbuckle.store._postgres import PostgresStore
    from turnbuckle.store._queue import Dequeue, QueuedMessage, QueueStore
    from turnbuckle.store._requests import RequestKey, RequestRepeated, RequestStore
    from turnbuckle.store._sqlite import SQLiteStore
    from turnbuckle.turn.journal import Entry, Journal, LateOutcome, Note, SessionInfo, Store
    from turnbuckle.turn.shared import (
        Account,
        Change,
        Charge,
        Claim,
        Conflict,
        GrantSpent,
        GrantUse,
        RuleStore,
        StoredGrant,
    )
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "turnbuckle.store._audit": "AuditStore Remains",
            "turnbuckle.store._batches": "BatchStore",
            "turnbuckle.store._copy": "copy_store",
            "turnbuckle.store._lists": (
                "ATTENTION Filter ListStore ListedCall ListedReceipt ListedSession "
                "ModelUsage Page RuleListStore SessionUsage"
            ),
            "turnbuckle.store._memory": "MemoryStore",
            "turnbuckle.store._open": "open_store",
            "turnbuckle.store._outbox": "Delivery DeliveryStatus OutboxEvent OutboxStore",
            "turnbuckle.store._postgres": "PostgresStore",
            "turnbuckle.store._queue": "Dequeue QueueStore QueuedMessage",
            "turnbuckle.store._requests": "RequestKey RequestRepeated RequestStore",
            "turnbuckle.store._sqlite": "SQLiteStore",
            "turnbuckle.turn.journal": "Entry Journal LateOutcome Note SessionInfo Store",
            "turnbuckle.turn.shared": (
                "Account Change Charge Claim Conflict GrantSpent GrantUse RuleStore StoredGrant"
            ),
        },
    )

__all__ = [
    "ATTENTION",
    "Account",
    "AuditStore",
    "BatchStore",
    "Change",
    "Charge",
    "Claim",
    "Conflict",
    "Delivery",
    "DeliveryStatus",
    "Dequeue",
    "Entry",
    "Filter",
    "GrantSpent",
    "GrantUse",
    "Journal",
    "LateOutcome",
    "ListStore",
    "ListedCall",
    "ListedReceipt",
    "ListedSession",
    "MemoryStore",
    "ModelUsage",
    "Note",
    "OutboxEvent",
    "OutboxStore",
    "Page",
    "PostgresStore",
    "QueueStore",
    "QueuedMessage",
    "Remains",
    "RequestKey",
    "RequestRepeated",
    "RequestStore",
    "RuleListStore",
    "RuleStore",
    "SQLiteStore",
    "SessionInfo",
    "SessionUsage",
    "Store",
    "StoredGrant",
    "copy_store",
    "open_store",
]
