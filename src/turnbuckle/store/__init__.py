"""Where sessions, grant uses and notes are kept."""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports

if TYPE_CHECKING:
    from turnbuckle.store._copy import copy_store
    from turnbuckle.store._memory import MemoryStore
    from turnbuckle.store._open import open_store
    from turnbuckle.store._postgres import PostgresStore
    from turnbuckle.store._sqlite import SQLiteStore
    from turnbuckle.turn.journal import Journal, SessionInfo, Store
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
            "turnbuckle.store._copy": "copy_store",
            "turnbuckle.store._memory": "MemoryStore",
            "turnbuckle.store._open": "open_store",
            "turnbuckle.store._postgres": "PostgresStore",
            "turnbuckle.store._sqlite": "SQLiteStore",
            "turnbuckle.turn.journal": "Journal SessionInfo Store",
            "turnbuckle.turn.shared": (
                "Account Change Charge Claim Conflict GrantSpent GrantUse RuleStore StoredGrant"
            ),
        },
    )

__all__ = [
    "Account",
    "Change",
    "Charge",
    "Claim",
    "Conflict",
    "GrantSpent",
    "GrantUse",
    "Journal",
    "MemoryStore",
    "PostgresStore",
    "RuleStore",
    "SQLiteStore",
    "SessionInfo",
    "Store",
    "StoredGrant",
    "copy_store",
    "open_store",
]
