"""Turns per second on three workers, with Temporal's development server and PostgreSQL on the same machine.

A turn is two requests to a model that answers at once, and one tool call with an effect. Linux only, since
it reads /proc. Run: scripts/isolated python -m benchmarks.workers [TURNS]
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.store.postgres import PostgresServer, query
from tests.temporal.processes import Workers
from tests.temporal.server import TemporalServer
from turnbuckle.temporal import TemporalClient

WORKERS, IN_FLIGHT = 3, 20

AGENT = """
from turnbuckle import Agent, tool
from turnbuckle.policy import Grant, Policy

@tool(effects=["payments.refund"])
async def refund(order_id: str) -> str:
    return "refunded"

agent = Agent("test", tools=[refund], policy=Policy(grants=[Grant("payments.refund")]))
"""


def cpu_seconds(pids):
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


async def run_turns(client, count, in_flight):
    """How long each took, from submitting to its outcome."""
    room = asyncio.Semaphore(in_flight)

    async def turn():
        async with room:
            began = time.perf_counter()
            outcome = await client.wait(await client.submit("shop", "Refund it."))
            assert "refunded" in outcome.output, outcome
            return time.perf_counter() - began

    return await asyncio.gather(*(turn() for _ in range(count)))


def database_totals(url):
    [totals] = query(url, "SELECT txid_current(), pg_database_size(current_database())")
    return totals


async def measure(folder, temporal, url, turns):
    (folder / "shop.py").write_text(AGENT)
    client = await TemporalClient.connect(temporal.address)
    with Workers(folder, "shop.py:agent", f"--temporal={temporal.address}", f"--store={url}") as workers:
        processes = await asyncio.gather(*(workers.start() for _ in range(WORKERS)))
        await run_turns(client, 2 * IN_FLIGHT, IN_FLIGHT)
        others = "SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()"
        parts = {
            "Workers": [process.pid for process in processes],
            "Temporal": [temporal.process.pid],
            "PostgreSQL": [pid for (pid,) in query(url, f"{others} AND backend_type NOT LIKE '%worker'")],
            "Client": [os.getpid()],
        }
        cpu, totals = {name: cpu_seconds(pids) for name, pids in parts.items()}, database_totals(url)
        began = time.perf_counter()
        await run_turns(client, turns, IN_FLIGHT)
        print(f"Turns per second, {IN_FLIGHT} in flight: {turns / (time.perf_counter() - began):.1f}")
        for name, pids in parts.items():
            print(f"CPU per turn, {name}: {(cpu_seconds(pids) - cpu[name]) / turns * 1000:.1f} ms")
        writes, size = ((now - then) / turns for now, then in zip(database_totals(url), totals, strict=True))
        print(f"PostgreSQL per turn: {writes:.1f} write transactions, {size / 1000:.1f} kB")
        print(
            f"One turn at a time, median: {statistics.median(await run_turns(client, 30, 1)) * 1000:.0f} ms"
        )
        print(f"Cores: {os.cpu_count()}. Load average: {os.getloadavg()[0]:.1f}")


def main(turns=300):
    with (
        tempfile.TemporaryDirectory() as folder,
        TemporalServer() as temporal,
        PostgresServer(fsync=True) as db,
    ):
        asyncio.run(measure(Path(folder), temporal, db.new_database(), turns))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
