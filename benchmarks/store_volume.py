"""What lists, searches and a check of every receipt cost in a store of 100,000 sessions.

One session in ten waits, and the others have a receipt. Run it as `store_volume.py [STORE] [SESSIONS]`,
with the URL of an empty PostgreSQL database or the path of a SQLite file. A store that has been filled
is used as it is.
"""

import asyncio
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from harness import show, table

from turnbuckle import ModelRequest, ModelResponse, TextPart
from turnbuckle.audit import verify_store
from turnbuckle.policy import Principal, Receipt, seal
from turnbuckle.store import ATTENTION, Filter, open_store
from turnbuckle.turn import journal
from turnbuckle.turn.pending import PendingCall

ROUNDS, KEY = 5, b"a-long-random-key"

FILTERS = {
    "none": {},
    "a tenant": {"tenant": "tenant-7"},
    "an owner": {"owner": "user-70", "tenant": "tenant-20"},
    "agent and tool": {"agent": "clerk", "tool": "refund"},
    "a target": {"target": "A-70"},
    "a person": {"person": "lead-1"},
    "a common word": {"text": "kettle"},
    "a rare word": {"text": "kettle 70"},
    "a word of the older half": {"text": "spring"},
    "two common words that never meet": {"text": "spring autumn"},
}


def entries(number, total):
    now, order, name = datetime.now(UTC), f"A-{number}", f"s{number}"
    principal = Principal(f"user-{number % 5000}", tenant=f"tenant-{number % 50}")
    memo = f"The kettle from the {'spring' if number < total / 2 else 'autumn'} sale leaks"
    args = {"order_id": order, "amount": 40, "memo": memo}
    call = {"tool_name": "refund", "tool_call_id": "c1", "args": args, "targets": (order,)}
    found = [
        journal.TurnStarted("t1", now, "native", "clerk", principal=principal),
        journal.MessageAdded(ModelRequest.user_text_prompt(f"{memo}. Please refund {order}.")),
        journal.MessageAdded(ModelResponse([TextPart("One moment.")])),
    ]
    if number % 10 == 0:
        question = PendingCall(id=f"ask_{number}", kind="approval", reason="No grant.", asked_at=now, **call)
        return [*found, journal.Asked("c1", (question,))]
    approval = f"approval:lead-{number % 7}"
    facts = {"session_id": name, "turn_id": "t1", "runtime": "native", "created_at": now, "agent": "clerk"}
    return [
        *found,
        journal.Intent("c1", 1, "refund", args, "digest", approval, "native"),
        journal.Outcome("c1", 1, "passed"),
        journal.Receipted(seal(Receipt(status="passed", allowed_by=approval, **facts, **call), None, KEY)),
        journal.MessageAdded(ModelResponse([TextPart("It is refunded.")])),
        journal.TurnEnded("completed"),
    ]


async def fill(store, total):
    async def write(number):
        writer = await store.open(f"s{number}")
        await writer.append(entries(number, total))
        await writer.close()

    for start in range(0, total, 200):
        await asyncio.gather(*map(write, range(start, min(start + 200, total))))


async def timed(read, *arguments, **options):
    taken = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        await read(*arguments, **options)
        taken.append(time.perf_counter() - began)
    return show(statistics.median(taken))


async def main(address, total):
    store = open_store(address)
    if not await store.sessions(limit=1):
        await fill(store, total)
    lists = store.list_sessions, store.list_waiting, store.list_receipts
    middle = (await store.list_sessions(Filter(session_id=f"s{total // 2}"))).items[0].updated_at
    filters = FILTERS | {"from the middle on": {"until": middle}}
    rows = [
        [name, *[await timed(read, Filter(**where)) for read in lists]] for name, where in filters.items()
    ]
    table(["A page of 50, filtered by", "Sessions", "Waiting calls", "Receipts"], rows)

    rows = [
        ["A page of what needs attention", await timed(store.list_sessions, Filter(attention=ATTENTION))],
        [f"Counting {await store.count_waiting()} waiting calls", await timed(store.count_waiting)],
    ]
    began, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found = await verify_store(store, KEY)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) >> 10
    assert found.ok, found.message
    rows.append([f"Verifying {found.count} receipts, in {grown} MB more", show(time.perf_counter() - began)])
    command = [sys.executable, "-m", "turnbuckle", "pending", "--store", address]
    rows.append(["`turnbuckle pending`", await timed(asyncio.to_thread, subprocess.check_output, command)])
    table(["Task", "Wall"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        given = [*sys.argv[1:], None, None]
        asyncio.run(main(given[0] or str(Path(folder, "store.db")), int(given[1] or 100_000)))
