"""The SQLite file: its format, how it is created, checked and migrated, and what its errors mean."""

from __future__ import annotations

import sqlite3
import threading
import time
from contextlib import suppress
from pathlib import Path

from turnbuckle.exceptions import StoreError

APPLICATION_ID = int.from_bytes(b"TnBk")
BUSY_SECONDS = 30.0

# Step N takes a file from format N to N + 1. A released step never changes.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        "CREATE TABLE store (id TEXT NOT NULL)",
        "INSERT INTO store VALUES (lower(hex(randomblob(16))))",
        """CREATE TABLE sessions (
            id TEXT PRIMARY KEY, parent_id TEXT, status TEXT NOT NULL, agent TEXT,
            message_count INTEGER NOT NULL, created_at INTEGER NOT NULL, updated_at INTEGER NOT NULL
        ) WITHOUT ROWID""",
        "CREATE INDEX sessions_by_time ON sessions (updated_at)",
        "CREATE INDEX sessions_by_status ON sessions (status, updated_at)",
        "CREATE INDEX sessions_by_parent ON sessions (parent_id) WHERE parent_id IS NOT NULL",
        """CREATE TABLE entries (
            session_id TEXT NOT NULL, position INTEGER NOT NULL, stamp INTEGER NOT NULL,
            kind TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (session_id, position)
        )""",
        """CREATE TABLE grant_uses (
            grant_id TEXT, origin TEXT, uses INTEGER NOT NULL, PRIMARY KEY (grant_id, origin)
        ) WITHOUT ROWID""",
        """CREATE TABLE notes (
            number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, namespace TEXT NOT NULL,
            created_at INTEGER NOT NULL, text TEXT NOT NULL, words TEXT NOT NULL
        )""",
        """CREATE VIRTUAL TABLE note_index USING fts5 (
            words, content=notes, content_rowid=number, tokenize=ascii
        )""",
        """CREATE TRIGGER note_added AFTER INSERT ON notes BEGIN
            INSERT INTO note_index (rowid, words) VALUES (new.number, new.words);
        END""",
        """CREATE TRIGGER note_removed AFTER DELETE ON notes BEGIN
            INSERT INTO note_index (note_index, rowid, words) VALUES ('delete', old.number, old.words);
        END""",
    ),
    (
        "ALTER TABLE sessions ADD COLUMN owner TEXT",
        "ALTER TABLE sessions ADD COLUMN tenant TEXT",
        "ALTER TABLE sessions ADD COLUMN standalone BOOLEAN NOT NULL DEFAULT FALSE",
        "CREATE INDEX sessions_by_owner ON sessions (owner, updated_at) WHERE owner IS NOT NULL",
        "CREATE INDEX sessions_by_tenant ON sessions (tenant, updated_at) WHERE tenant IS NOT NULL",
        """CREATE TABLE accounts (
            key TEXT PRIMARY KEY, budget_id TEXT NOT NULL, tenant TEXT NOT NULL, scope TEXT NOT NULL,
            period TEXT NOT NULL, shares BLOB NOT NULL
        )""",
        """CREATE TABLE claims (
            key TEXT PRIMARY KEY, holder_id TEXT NOT NULL, session_id TEXT NOT NULL, holder BLOB NOT NULL
        )""",
        """CREATE TABLE stored_grants (
            id TEXT PRIMARY KEY, tool_key TEXT NOT NULL, tenant TEXT NOT NULL, session_id TEXT,
            made_in TEXT NOT NULL, created_at BIGINT NOT NULL, ends_at BIGINT NOT NULL, data BLOB NOT NULL
        )""",
        "CREATE INDEX stored_grants_by_tool ON stored_grants (tool_key, session_id)",
    ),
]

_UNWRITABLE = "Check that the file and its folder can be written, or choose another path."
_ADVICE = {
    sqlite3.SQLITE_BUSY: "Another process has kept it locked. Close that one, or try again.",
    sqlite3.SQLITE_CANTOPEN: _UNWRITABLE,
    sqlite3.SQLITE_CORRUPT: "It is damaged. Restore it from a backup, or move it away to start afresh.",
    sqlite3.SQLITE_FULL: "The disk is full. Free some space and try again; what was committed is safe.",
    sqlite3.SQLITE_IOERR: "The disk is full, over a quota or failing. Free some space and try again.",
    sqlite3.SQLITE_NOTADB: "It is damaged, or is not a Turnbuckle store. Restore it, or choose another path.",
    sqlite3.SQLITE_READONLY: _UNWRITABLE,
}

# Creating the file opens and closes it, which would drop the locks of another thread's connection.
_creating = threading.Lock()


def explain(path: Path, error: sqlite3.Error | OSError) -> StoreError:
    if isinstance(error, OSError):
        return StoreError(f"Cannot use the store {path}: {error.strerror}. {_UNWRITABLE}")
    return StoreError(f"Cannot use the store {path}: {error}. {_ADVICE.get(_code(error), '')}".rstrip())


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def connect(path: Path, *, create: bool) -> sqlite3.Connection | None:
    """A connection to the store in today's format, or None if there is none and `create` is false."""
    with _creating:
        if not path.exists():
            if not create:
                return None
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(0o600)  # SQLite gives its side files the same mode.
    if not path.is_file():
        raise StoreError(f"The store {path} is not a file. Name one, such as {path / 'agent.db'}.")
    if path.stat().st_size == 1:  # SQLite would take this for an empty database, and write over it.
        raise StoreError(f"{path} is not a Turnbuckle store. Choose another path.")
    connection = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        version = check_format(connection, path)
        if version == 0:
            if not create:
                connection.close()
                return None
            with suppress(PermissionError):  # An empty file that someone else owns keeps its mode.
                path.chmod(0o600)
        _use_wal(connection)
        connection.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync stops at the drive's cache.
        if version < len(MIGRATIONS):
            _migrate(connection, path)
    except BaseException:
        connection.close()
        raise
    return connection


def empty_store() -> sqlite3.Connection:
    """Stands in for a file that does not exist, for work that must not create it."""
    connection = sqlite3.connect(":memory:", isolation_level=None)
    _migrate(connection, Path())
    return connection


def check_format(connection: sqlite3.Connection, path: Path) -> int:
    """The file's format version, which is 0 for an empty one."""
    [(application, version, tables)] = connection.execute(
        "SELECT application_id, user_version, EXISTS (SELECT 1 FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchall()
    if application != APPLICATION_ID and (application or version or tables):
        raise StoreError(
            f"{path} is another program's database, not a Turnbuckle store. Choose another path."
        )
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The store {path} has format {version}, and this Turnbuckle reads up to {len(MIGRATIONS)}. "
            "Upgrade it: pip install --upgrade turnbuckle"
        )
    return int(version)


def _use_wal(connection: sqlite3.Connection) -> None:
    # SQLite does not wait for the lock that this needs, so processes that start together must retry.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for step in MIGRATIONS[check_format(connection, path) :]:  # Another process may have got here first.
            for statement in step:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
