"""The parts of the migration from format 1 to format 2 that SQLite and PostgreSQL share."""

from __future__ import annotations

from collections import defaultdict
from itertools import groupby

from turnbuckle.store import _index as index
from turnbuckle.store._codec import UNREADABLE, decode, unescape
from turnbuckle.store._sql import Sql, select_in
from turnbuckle.store._terms import List
from turnbuckle.turn.journal import Entry

_BATCH = 100


def tables(*, blob: str, number: str, terms: str) -> list[str]:
    """Return the schema changes, given the database's types for bytes, row numbers and search terms."""
    statements = [
        "ALTER TABLE sessions ADD COLUMN owner TEXT",
        "ALTER TABLE sessions ADD COLUMN tenant TEXT",
        "ALTER TABLE sessions ADD COLUMN standalone BOOLEAN NOT NULL DEFAULT FALSE",
        f"ALTER TABLE sessions ADD COLUMN details {blob}",
        "CREATE INDEX sessions_by_owner ON sessions (owner) WHERE owner IS NOT NULL",
        "CREATE INDEX sessions_by_tenant ON sessions (tenant, updated_at) WHERE tenant IS NOT NULL",
        f"""CREATE TABLE accounts (
            key TEXT PRIMARY KEY, budget_id TEXT NOT NULL, tenant TEXT NOT NULL, scope TEXT NOT NULL,
            period TEXT NOT NULL, shares {blob} NOT NULL
        )""",
        f"""CREATE TABLE claims (
            key TEXT PRIMARY KEY, holder_id TEXT NOT NULL, session_id TEXT NOT NULL, holder {blob} NOT NULL
        )""",
        "CREATE INDEX claims_by_session ON claims (session_id)",
        f"""CREATE TABLE stored_grants (
            id TEXT PRIMARY KEY, tool_key TEXT NOT NULL, tenant TEXT NOT NULL, session_id TEXT,
            made_in TEXT NOT NULL, created_at BIGINT NOT NULL, ends_at BIGINT NOT NULL, data {blob} NOT NULL
        )""",
        "CREATE INDEX stored_grants_by_tool ON stored_grants (tool_key, session_id)",
        "CREATE INDEX stored_grants_by_origin ON stored_grants (made_in)",
        "CREATE INDEX stored_grants_by_session ON stored_grants (session_id) WHERE session_id IS NOT NULL",
        """CREATE TABLE subscriptions (
            destination TEXT PRIMARY KEY, kinds TEXT NOT NULL, tenant TEXT, keep BIGINT NOT NULL
        )""",
        f"""CREATE TABLE deliveries (
            id TEXT PRIMARY KEY, destination TEXT NOT NULL, session_id TEXT NOT NULL, subject TEXT NOT NULL,
            place BIGINT NOT NULL, status TEXT NOT NULL DEFAULT 'pending', attempts BIGINT NOT NULL DEFAULT 0,
            note TEXT NOT NULL DEFAULT '', created_at BIGINT NOT NULL, due_at BIGINT NOT NULL,
            expires_at BIGINT NOT NULL, data {blob} NOT NULL
        )""",
        "CREATE INDEX deliveries_due ON deliveries (destination, due_at, place) WHERE status = 'pending'",
        "CREATE INDEX deliveries_by_session ON deliveries (session_id, subject)",
        "CREATE INDEX deliveries_by_expiry ON deliveries (expires_at)",
        f"""CREATE TABLE requests (
            id TEXT PRIMARY KEY, session_id TEXT, expires_at BIGINT NOT NULL, data {blob} NOT NULL,
            value {blob}
        )""",
        "CREATE INDEX requests_by_session ON requests (session_id) WHERE session_id IS NOT NULL",
        "CREATE INDEX requests_by_expiry ON requests (expires_at)",
        f"""CREATE TABLE queue (
            session_id TEXT NOT NULL, id TEXT NOT NULL, place BIGINT NOT NULL, data {blob} NOT NULL,
            PRIMARY KEY (session_id, id)
        )""",
    ]
    for table in List:
        statements += [
            f"""CREATE TABLE {table} (
                number {number} PRIMARY KEY, session_id TEXT NOT NULL, key TEXT NOT NULL,
                terms {terms} NOT NULL, data {blob}
            )""",
            f"CREATE INDEX {table}_by_session ON {table} (session_id, key)",
        ]
    return statements


def index_sessions(sql: Sql) -> None:
    """Add the sessions of format 1 to the lists. Their entries are only read, so no hash can change."""
    select = f"SELECT id, parent_id, updated_at FROM sessions WHERE id {{}} ? ORDER BY id LIMIT {_BATCH}"
    sessions = sql(select.format(">="), ("",)).fetchall()
    while sessions:
        listed: dict[List, list[index.ListRow]] = defaultdict(list)
        # Fetch long entries one by one later, or a hundred sessions with images would be in memory at once.
        found = select_in(
            sql,
            "SELECT session_id, position, CASE WHEN length(data) < 10000 THEN data END FROM entries"
            " WHERE session_id IN ({}) ORDER BY session_id, position",
            [key for key, _, _ in sessions],
        )
        journals = {key: list(rows) for key, rows in groupby(found, lambda row: row[0])}
        for key, parent_key, updated_at in sessions:
            entries, damage = _readable(sql, journals.get(key, []))
            update = index.whole(
                unescape(key), parent_key and unescape(parent_key), entries, updated_at, damage
            )
            update.write_details(sql)
            for table, rows in update.list_rows(0).items():
                listed[table] += rows
        for table, rows in listed.items():
            index.add_rows(sql, table, rows)
        sessions = sql(select.format(">"), (sessions[-1][0],)).fetchall()


def _readable(sql: Sql, rows: list[tuple[str, int, bytes | None]]) -> tuple[list[Entry], str | None]:
    """Return the entries before the first damaged one, and what is wrong with that one."""
    entries: list[Entry] = []
    for key, position, data in rows:
        try:
            if position != len(entries):
                raise ValueError("it is missing")
            whole = "SELECT data FROM entries WHERE session_id = ? AND position = ?"
            entries.append(decode(data or sql(whole, (key, position)).fetchall()[0][0]))
        except UNREADABLE as error:
            return entries, f"Entry {len(entries)} cannot be read: {error}."
    return entries, None
