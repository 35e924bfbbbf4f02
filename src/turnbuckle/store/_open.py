"""Converts the values that `store=` accepts to stores."""

from __future__ import annotations

import os
import re
import threading
from weakref import WeakValueDictionary

from turnbuckle.exceptions import UserError
from turnbuckle.store._memory import MemoryStore
from turnbuckle.turn.journal import Store

_FORMS = (
    "Use 'memory', a file's path, 'sqlite:///relative.db', 'sqlite:////absolute.db' or 'postgresql://...'."
)
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+):/|(sqlite|postgres(?:ql)?):", re.IGNORECASE)
_CONNECTION_STRING = re.compile(r"(^|\s)(host|dbname|password)\s*=|://|^\w+:[^/\\]*@")

_shared: WeakValueDictionary[object, Store] = WeakValueDictionary()
_guard = threading.Lock()


def open_store(value: str | os.PathLike[str] | Store) -> Store:
    """The store that `value` names. Nothing is read, created or connected to until it is used.

    A file or database has one store in a process, however often it is named. Each "memory" is new.
    """
    if isinstance(value, os.PathLike):
        return _sqlite(value)
    if not isinstance(value, str):
        if isinstance(value, type) or not (hasattr(value, "durable") and hasattr(value, "record_late")):
            raise UserError(f"A {type(value).__name__} is not a store. {_FORMS}")
        return value
    text = value.strip()
    if text in ("memory", ":memory:", "sqlite:///:memory:"):
        return MemoryStore()
    if text.startswith(("postgresql://", "postgres://")):
        from turnbuckle.store._postgres import PostgresStore

        with _guard:
            return _shared.get(text) or _shared.setdefault(text, PostgresStore(text))
    if text.startswith("sqlite:///"):
        if "?" in text:
            raise UserError("A SQLite store's URL takes no options. Remove the '?' and what follows it.")
        return _sqlite(text.removeprefix("sqlite:///"))
    # The value may hold a password, so these messages never quote it.
    if scheme := _SCHEME.match(text):
        raise UserError(f"This '{scheme[1] or scheme[2]}:' address does not name a store. {_FORMS}")
    if not text or _CONNECTION_STRING.search(text):
        raise UserError(f"This does not name a store. {_FORMS}")
    return _sqlite(text)


def _sqlite(path: str | os.PathLike[str]) -> Store:
    from turnbuckle.store._sqlite import SQLiteStore

    store = SQLiteStore(path)
    with _guard:
        return _shared.setdefault(store.path, store)
