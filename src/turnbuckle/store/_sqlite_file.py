"""The SQLite file: its format, how it is created, checked and migrated, and what its errors mean."""

from __future__ import annotations

import shutil
import sqlite3
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from turnbuckle._install import how_to_install
from turnbuckle.exceptions import StoreError
from turnbuckle.store import _format_2 as format_2
from turnbuckle.store._search import SQLITE_INDEXES
from turnbuckle.store._sql import Step, run_steps

APPLICATION_ID = int.from_bytes(b"TnBk")
BUSY_SECONDS = 30.0
_MIGRATION_WAITS = 60
"""How many times `BUSY_SECONDS` a process waits while another one migrates a large store."""

# Step N takes a file from format N to N + 1. A released step never changes.
MIGRATIONS: list[tuple[Step, ...]] = [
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
        *format_2.tables(blob="BLOB", number="INTEGER", terms="TEXT"),
        *SQLITE_INDEXES,
        "CREATE INDEX notes_by_namespace ON notes (namespace)",
        format_2.index_sessions,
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
    """Connect to the store and migrate it. Return None if there is none and `create` is false."""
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
        # Some builds of SQLite would otherwise leave erased text in the file's free pages.
        connection.execute("PRAGMA secure_delete = ON")
        if version < len(MIGRATIONS):
            _migrate(connection, path)
    except BaseException:
        connection.close()
        raise
    return connection


def is_unwritable(error: sqlite3.Error) -> bool:
    return _code(error) in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)


def snapshot(path: Path) -> sqlite3.Connection:
    """Connect to a read-only view of a store whose folder cannot be written.

    SQLite must write beside a file to read its log, and a migration must write too. In either case, the store
    is read from a temporary copy.
    """
    log = path.with_name(f"{path.name}-wal")
    with ExitStack() as stack:
        if log.exists() and log.stat().st_size:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="turnbuckle-")))
            for file in (path, log):
                shutil.copyfile(file, folder / file.name)
            address, is_copy = (folder / path.name).as_uri(), True
        else:
            address, is_copy = f"{path.as_uri()}?immutable=1", False
        source = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
        stack.callback(source.close)
        if check_format(source, path) == len(MIGRATIONS) and not is_copy:
            stack.pop_all()
            return source
        # SQLite keeps a database with no name in a private file, which goes when it is closed.
        copy = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        source.backup(copy)
        _migrate(copy, path)
        return copy


def empty_store() -> sqlite3.Connection:
    """Return empty tables in memory, to replace a missing file for work that must not create it."""
    connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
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
            f"Upgrade to a newer version: {how_to_install()}"
        )
    return int(version)


def check_unchanged(connection: sqlite3.Connection, path: Path) -> None:
    """Raises `StoreError` if a newer release has migrated the file since it was opened."""
    if connection.execute("PRAGMA user_version").fetchall() != [(len(MIGRATIONS),)]:
        check_format(connection, path)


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


def _begin_migration(connection: sqlite3.Connection) -> None:
    for waits_left in reversed(range(_MIGRATION_WAITS)):
        try:
            connection.execute("BEGIN IMMEDIATE")
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or not waits_left:
                raise


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    with connection:
        _begin_migration(connection)
        # Another process may have got here first.
        run_steps(connection.execute, MIGRATIONS[check_format(connection, path) :])
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
