"""Turns with side effects on three workers, which are killed and paused at random. See scripts/chaos-test."""

import asyncio
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.store.postgres import PostgresServer
from tests.temporal import payouts
from tests.temporal.processes import Workers
from tests.temporal.server import TemporalServer
from turnbuckle import sessions
from turnbuckle.policy import verify
from turnbuckle.store import open_store
from turnbuckle.temporal import TemporalClient
from turnbuckle.turn.journal import LateOutcome, TurnResumed, TurnStarted
from turnbuckle.turn.pending import ToolApproved, ToolOutcome

LEASE = HEARTBEAT_TIMEOUT = 3
LETTERS = "".join(payouts.STEPS)


def paid(folder):
    """How often each payment has been made."""
    return Counter(line.split()[0] for line in (folder / "ledger").read_text().splitlines())


class Fleet:
    def __init__(self, workers, seed):
        self.up, self.faults = [], Counter()
        self._workers, self._random = workers, random.Random(seed)

    async def add(self):
        self.up.append(await self._workers.start())

    async def torment(self, folder, settled):
        """Strike each time that a few more payments are made, so that a slow machine gets as many faults."""
        due, kinds = self._random.randint(5, 10), []
        async with asyncio.TaskGroup() as strikes:
            while not settled.done():
                await asyncio.sleep(self._random.uniform(0.01, 0.1))
                if self.up and (made := paid(folder).total()) >= due:
                    due = made + self._random.randint(8, 24)
                    kinds = kinds or self._random.sample([self._kill, self._pause], 2)
                    strikes.create_task(kinds.pop()(self.up.pop(self._random.randrange(len(self.up)))))

    async def _kill(self, process):
        self.faults["killed"] += 1
        process.kill()
        await self.add()

    async def _pause(self, process):
        """Some pauses pass unnoticed. After the others, the worker wakes to find its turns taken."""
        self.faults["paused"] += 1
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(self._random.uniform(0.5, 2.5) * LEASE)
        process.send_signal(signal.SIGCONT)
        self.up.append(process)


async def check(store, name, outcome, made):
    """The journal, the outcome and the world must agree. Returns what the journal shows of the faults."""
    entries, receipts = await store.entries(name), await sessions.receipts(store, name)
    assert verify(receipts, payouts.RECEIPT_KEY).ok, name
    assert sum(isinstance(entry, TurnStarted) for entry in entries) == 1, name
    if outcome.status == "completed":
        assert outcome.output == "paid paid paid paid", (name, outcome)
    else:
        assert {call.kind for call in outcome.pending} == {"outcome_unknown"}, (name, outcome)
    for payment in (f"{name}/{letter}" for letter in LETTERS):
        statuses = [receipt.status for receipt in receipts if receipt.targets == (payment,)]
        assert made[payment] <= 1, f"{payment} was repeated"
        assert statuses or not made[payment], f"{payment} was made with no receipt"
        assert made[payment] or "passed" not in statuses, f"{payment} has a receipt, but was not made"
        assert made[payment] or outcome.status != "completed", f"{payment} was left out"
    return Counter(
        {
            outcome.status: 1,
            "resumed": any(isinstance(entry, TurnResumed) for entry in entries),
            "late outcomes": sum(isinstance(entry, LateOutcome) for entry in entries),
        }
    )


async def chaos(folder, address, database, *, turns, seed):
    """Raises `AssertionError` at any breach. Returns counts of what happened."""
    client = await TemporalClient.connect(address, task_queue="chaos", heartbeat_timeout=HEARTBEAT_TIMEOUT)
    store, names = open_store(database), [f"turn{number}" for number in range(turns)]
    (folder / "ledger").touch()
    arguments = [f"{payouts.__file__}:agent", f"--deps={payouts.__file__}:ledger", "--max-turns=3"]
    arguments += [f"--temporal={address}", "--task-queue=chaos", f"--store={database}?lease={LEASE}"]

    async def submit(name):
        return await client.wait(await client.submit("payouts", name, session_id=name, key=name))

    with Workers(folder, *arguments) as workers:
        fleet = Fleet(workers, seed)
        await asyncio.gather(*(fleet.add() for _ in range(3)))
        settled = asyncio.gather(*map(submit, names))
        await fleet.torment(folder, settled)
        outcomes = dict(zip(names, await settled, strict=True))
        assert all(process.poll() is None for process in fleet.up), "a worker died by itself"

    # Every worker is gone, so the ledger is final and can say what became of each call in doubt.
    made, counts = paid(folder), fleet.faults + Counter(payments=paid(folder).total())
    for name, outcome in outcomes.items():
        counts += await check(store, name, outcome, made)

    async def settle(name):
        if calls := outcomes[name].pending:
            truth = {c.id: ToolOutcome("paid") if made[c.args["payment"]] else ToolApproved() for c in calls}
            await client.answer(name, truth)
        return await submit(name)

    with Workers(folder, *arguments) as workers:
        await workers.start()
        for name, outcome in zip(names, await asyncio.gather(*map(settle, names)), strict=True):
            assert outcome.status == "completed", (name, outcome)
            await check(store, name, outcome, paid(folder))
    await store.close()
    return counts


def main(turns, seed):
    with tempfile.TemporaryDirectory() as folder, TemporalServer() as temporal, PostgresServer() as postgres:
        run = chaos(Path(folder), temporal.address, postgres.new_database(), turns=turns, seed=seed)
        counts = asyncio.run(run)
    print(f"{turns} turns, seed {seed}:", ", ".join(f"{count} {what}" for what, count in counts.items()))
    print("No payment was repeated or unrecorded. Once answered, every turn completed.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
