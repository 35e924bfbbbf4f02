"""Guarded calls a second on each store, beside bare commits to the same kind of database.

A granted call is two commits: its intent, and its outcome with its receipt. The kinds take turns.
"""

import asyncio
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path

import psycopg
from harness import table

from tests.store.postgres import PostgresServer
from turnbuckle.gate import Gate
from turnbuckle.policy import Grant, Policy

CALLS, ROUNDS, SESSIONS = 200, 7, 20


def guarded(store, sessions):
    gate = Gate(Policy(grants=[Grant("payments.refund", when={"amount": {"max": 50}})]), store=store)

    @gate.guard(effects=["payments.refund"], target="order")
    async def refund(order: str, amount: int) -> None: ...

    async def in_one_session(name):
        async with gate.session(name):
            for number in range(CALLS // sessions):
                await refund(f"A-{number}", 50)

    return lambda: asyncio.gather(*(in_one_session(f"s{number}") for number in range(sessions)))


def bare(connection):
    connection.execute("CREATE TABLE log (entry TEXT)")

    async def commit():
        for _ in range(CALLS):
            connection.execute("INSERT INTO log VALUES ('an entry')")

    return commit


async def main(folder, server):
    sqlite = sqlite3.connect(folder / "bare.db", isolation_level=None)
    sqlite.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
    stores = {
        "Memory": ("memory", None),
        "SQLite": (folder / "store.db", sqlite),
        "PostgreSQL": (server.new_database(), psycopg.connect(server.new_database(), autocommit=True)),
    }
    rows = []
    for name, (store, connection) in stores.items():
        kinds = [guarded(store, 1), guarded(store, SESSIONS), *([bare(connection)] if connection else [])]
        rates = [[] for _ in kinds]
        for _ in range(ROUNDS):
            for run, taken in zip(kinds, rates, strict=True):
                began = time.perf_counter()
                await run()
                taken.append(CALLS / (time.perf_counter() - began))
        rows.append(
            [name, *(f"{statistics.median(taken):,.0f}" for taken in rates), *[""] * (not connection)]
        )
    table(["Each second", "Calls in one session", f"Calls in {SESSIONS} at once", "Bare commits"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, PostgresServer(fsync=True) as postgres:
        asyncio.run(main(Path(root), postgres))
