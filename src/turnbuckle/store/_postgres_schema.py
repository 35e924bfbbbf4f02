"""The PostgreSQL tables, and how they are created, checked and migrated."""

from __future__ import annotations

from turnbuckle._install import how_to_install
from turnbuckle.exceptions import StoreError
from turnbuckle.store import _format_2 as format_2
from turnbuckle.store._sql import Sql, Step, run_steps
from turnbuckle.store._terms import List

_MIGRATION_LOCK = int.from_bytes(b"TnBk")

# The first statement to touch the schema names it. The search path skips a schema that the user may not
# use, which would report a missing right as a missing table.
# Step N takes a database from format N to N + 1. A released step never changes.
MIGRATIONS: list[tuple[Step, ...]] = [
    (
        "CREATE TABLE turnbuckle.store (id text NOT NULL, format integer NOT NULL)",
        "INSERT INTO store VALUES (CAST(gen_random_uuid() AS text), 0)",
        """CREATE TABLE sessions (
            id text PRIMARY KEY, parent_id text, status text NOT NULL, agent text,
            message_count bigint NOT NULL, created_at bigint NOT NULL, updated_at bigint NOT NULL
        )""",
        "CREATE INDEX sessions_by_time ON sessions (updated_at)",
        "CREATE INDEX sessions_by_status ON sessions (status, updated_at)",
        "CREATE INDEX sessions_by_parent ON sessions (parent_id) WHERE parent_id IS NOT NULL",
        """CREATE TABLE entries (
            session_id text, position bigint, stamp bigint NOT NULL,
            kind text NOT NULL, data bytea NOT NULL, PRIMARY KEY (session_id, position)
        )""",
        """CREATE TABLE grant_uses (
            grant_id text, origin text, uses bigint NOT NULL, PRIMARY KEY (grant_id, origin)
        )""",
        """CREATE TABLE notes (
            id text PRIMARY KEY, namespace text NOT NULL, created_at bigint NOT NULL,
            text text NOT NULL, words text NOT NULL,
            vector tsvector GENERATED ALWAYS AS (array_to_tsvector(string_to_array(words, ' '))) STORED
        )""",
        "CREATE INDEX notes_by_namespace ON notes (namespace)",
        "CREATE INDEX notes_by_word ON notes USING gin (vector)",
        "CREATE TABLE workers (id bigint PRIMARY KEY, seen_at timestamptz NOT NULL, lease interval NOT NULL)",
        "CREATE TABLE leases (session_id text PRIMARY KEY, worker bigint NOT NULL, token bigint NOT NULL)",
        "CREATE INDEX leases_by_worker ON leases (worker)",
        "CREATE TABLE commits (writer text PRIMARY KEY, token bigint NOT NULL, made_at timestamptz NOT NULL)",
    ),
    (
        *format_2.tables(blob="bytea", number="bigint", terms="tsvector"),
        format_2.index_sessions,
        # A worker of format 1 that is still connected now fails to append, and cannot leave the lists stale.
        "ALTER TABLE sessions ALTER COLUMN details SET NOT NULL",
        # Every search scans the entries that wait to be merged into the index, so keep that list short.
        *(
            f"CREATE INDEX {table}_index ON {table} USING gin (terms) WITH (gin_pending_list_limit = 256)"
            for table in List
        ),
        f"ANALYZE {', '.join(List)}",
    ),
]


def check_format(sql: Sql, name: str) -> int:
    """The database's format version, which is 0 before the first use."""
    found = sql(
        "SELECT relname, attname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace"
        " LEFT JOIN pg_attribute ON attrelid = pg_class.oid AND attname = 'format'"
        " WHERE nspname = 'turnbuckle'"
    ).fetchall()
    if not found:
        return 0
    versions = sql("SELECT format FROM turnbuckle.store").fetchall() if ("store", "format") in found else []
    if len(versions) != 1:
        raise StoreError(
            f"The schema 'turnbuckle' in {name} is damaged, or is not a Turnbuckle store. "
            "Restore it, or choose another database."
        )
    [(version,)] = versions
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The store {name} has format {version}, and this Turnbuckle reads up to {len(MIGRATIONS)}. "
            f"Upgrade to a newer version: {how_to_install()}"
        )
    return int(version)


def migrate(sql: Sql, name: str) -> None:
    """Migrate, in the caller's transaction. If workers start together, one migrates and the rest wait."""
    [(encoding,)] = sql("SELECT current_setting('server_encoding')").fetchall()
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(
            f"The database {name} has the encoding {encoding}, which cannot hold all text. "
            "Create one with ENCODING 'UTF8'."
        )
    # A large store takes longer to migrate than a lock is usually waited for.
    sql("SET LOCAL lock_timeout = 0")
    sql("SELECT pg_advisory_xact_lock(?, 0)", (_MIGRATION_LOCK,))
    sql("SET LOCAL lock_timeout TO '1s'")
    # IF NOT EXISTS would need the right to create schemas even where an administrator has made this one.
    if not sql("SELECT 1 FROM pg_namespace WHERE nspname = 'turnbuckle'").fetchall():
        sql("CREATE SCHEMA turnbuckle")
    run_steps(sql, MIGRATIONS[check_format(sql, name) :])
    sql("UPDATE store SET format = ?", (len(MIGRATIONS),))
