"""What the server's lists cost at 100,000 sessions, and one more turn at turn 10 and at turn 10,000.

Run it as `server_volume.py [STORE] [SESSIONS]`, on Linux. It fills the store as `store_volume.py` does,
and adds a budget account and a stored grant for each session.
"""

import asyncio
import os
import re
import statistics
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import aiohttp
from harness import show, table
from store_volume import FILTERS, fill

from turnbuckle import Agent, ModelRequest, ModelResponse, TextPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import Budget, Policy
from turnbuckle.store import Account, Charge, StoredGrant, open_store
from turnbuckle.turn import journal

ROUNDS, SECRET = 7, "a-token-for-the-benchmark"
LISTS = ("sessions", "attention", "calls", "pending", "receipts/search", "receipts")
RULE_LISTS = ("budgets", "grants")
RULE_FILTERS = {
    "none": {},
    "a tenant": {"tenant": "tenant-7"},
    "a common word": {"text": "order"},
    "a rare word": {"text": "order 70"},
    "a word of the older half": {"text": "spring"},
    "two common words that never meet": {"text": "spring autumn"},
}
BUDGET = Budget("payments.refund", sum="amount", limit=100, per="target")


async def say_hello(messages, info):
    return ModelResponse([TextPart("Hello.")])


clerk = Agent(FunctionModel(say_hello), name="clerk", policy=Policy(budgets=[BUDGET]))


async def write_rules(store, total):
    def changes(number):
        now, tenant = datetime.now(UTC), f"tenant-{number % 50}"
        target = f"{'spring' if number < total / 2 else 'autumn'} order {number}"
        yield Charge(Account(BUDGET.id, tenant, target), Decimal(40))
        terms = {"tool_name": "refund", "effects": (BUDGET.effect,), "tenant": tenant, "targets": (target,)}
        yield StoredGrant(id=f"always_{number}", created_at=now, expires_at=now + timedelta(days=30), **terms)

    writer = await store.open("rules")
    for start in range(0, total, 500):
        numbers = range(start, min(start + 500, total))
        await writer.append([], [change for number in numbers for change in changes(number)])
    await writer.close()


async def write_turns(store, session_id, count):
    await store.delete(session_id)
    writer = await store.open(session_id)
    for start in range(0, count, 500):
        entries = []
        for number in range(start, min(start + 500, count)):
            entries += [
                journal.TurnStarted(f"turn_{number}", datetime.now(UTC), "native", "clerk"),
                journal.MessageAdded(ModelRequest.user_text_prompt("Hello?")),
                journal.MessageAdded(ModelResponse([TextPart("Hello.")])),
                journal.TurnEnded("completed", "Hello."),
            ]
        await writer.append(entries)
    await writer.close()


class Server:
    def __init__(self, process, http):
        self._process, self._http = process, http

    def _cpu(self):
        threads = Path(f"/proc/{self._process.pid}/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[0]) for each in threads) / 1e9

    async def request(self, method, path, **options):
        """The wall time, the server's CPU time, and the reply."""
        began, cpu = time.perf_counter(), self._cpu()
        async with self._http.request(method, f"/v1/{path}", **options) as response:
            await response.read()
            taken = time.perf_counter() - began, self._cpu() - cpu
            assert response.status == 200, await response.text()
            return *taken, await response.json()

    async def pages(self, path, where):
        """The medians over successive pages, each of which is new unless the list is short."""
        walls, cpus, cursor = [], [], {}
        for _ in range(ROUNDS):
            wall, cpu, page = await self.request("GET", path, params={"limit": 50, **where, **cursor})
            walls, cpus = [*walls, wall], [*cpus, cpu]
            cursor = {"cursor": page["cursor"]} if page["cursor"] else {}
        return f"{show(statistics.median(walls))} ({show(statistics.median(cpus))})"


async def measure(server):
    for paths, filters in ((LISTS, FILTERS), (RULE_LISTS, RULE_FILTERS)):
        rows = [
            [name, *[await server.pages(path, where) for path in paths]] for name, where in filters.items()
        ]
        table(["A page of 50: wall (server CPU)", *(f"`{path}`" for path in paths)], rows)

    taken = {"10": [], "10,000": []}
    for _ in range(5 * ROUNDS):
        for length, samples in taken.items():
            body = {"session_id": f"turns {length}", "prompt": "Hello?", "wait": True}
            wall, cpu, session = await server.request("POST", "turns", json=body)
            assert session["output"] == "Hello."
            samples.append((wall, cpu))
    rows = [
        [length, *(show(statistics.median(each)) for each in zip(*later, strict=True)), show(first[1])]
        for length, (first, *later) in taken.items()
    ]
    table(["One more turn after", "Wall", "Server CPU", "CPU of the first after a restart"], rows)


async def main(address, total):
    store = open_store(address)
    if not await store.sessions(limit=1):
        await fill(store, total)
    if not (await store.list_grants(limit=1)).items:
        await write_rules(store, total)
    await write_turns(store, "turns 10", 10)
    await write_turns(store, "turns 10,000", 10_000)
    await store.close()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "turnbuckle", "serve", "server_volume:clerk", "--port=0", "--store", address),
        cwd=Path(__file__).parent,
        env=os.environ | {"TURNBUCKLE_TOKENS": f"benchmark:run:{SECRET}"},
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        said = (await process.stderr.readline()).decode()
        url = re.search(r"http://\S+", said)
        assert url, said
        async with aiohttp.ClientSession(url[0], headers={"Authorization": f"Bearer {SECRET}"}) as http:
            await measure(Server(process, http))
    finally:
        process.terminate()
        await process.communicate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        given = [*sys.argv[1:], None, None]
        asyncio.run(main(given[0] or str(Path(folder, "store.db")), int(given[1] or 100_000)))
