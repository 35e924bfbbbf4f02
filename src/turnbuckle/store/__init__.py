"""Where sessions, grant uses and notes are kept."""

from turnbuckle.store._copy import copy_store
from turnbuckle.store._memory import MemoryStore
from turnbuckle.store._open import open_store
from turnbuckle.store._postgres import PostgresStore
from turnbuckle.store._sqlite import SQLiteStore
from turnbuckle.turn.journal import Journal, SessionInfo, Store

__all__ = [
    "Journal",
    "MemoryStore",
    "PostgresStore",
    "SQLiteStore",
    "SessionInfo",
    "Store",
    "copy_store",
    "open_store",
]
