"""Real workers, PostgreSQL and Temporal, and things going wrong with them."""

import asyncio
import subprocess
import sys

import pytest

from tests.store.postgres import PostgresServer
from tests.temporal import doomed, payouts
from tests.temporal.chaos import chaos, paid
from tests.temporal.processes import Workers
from tests.temporal.shop import Shop
from turnbuckle import sessions
from turnbuckle.temporal import TemporalClient, TemporalWorker

pytestmark = pytest.mark.slow

AGENT = f"{payouts.__file__}:agent"


async def test_no_effect_is_repeated_or_unrecorded(tmp_path, temporal_server, postgres_url):
    counts = await chaos(tmp_path, temporal_server.address, postgres_url, turns=18, seed=1)
    assert counts["completed"] + counts["suspended"] == 18
    assert min(counts["killed"], counts["paused"], counts["resumed"]) > 0, counts


@pytest.mark.usefixtures("postgres_server")
@pytest.mark.parametrize("outlasts_the_store", [False, True])
async def test_a_database_restart_mid_call_repeats_nothing(temporal, caplog, outlasts_the_store):
    """The store rides out a short outage. After a long one, only a person can say how the call ended."""
    with PostgresServer() as server:
        shop = Shop(server.new_database() + ("?retry=0.2&lease=2" if outlasts_the_store else ""))
        async with TemporalWorker(temporal, [shop.agent]):
            await temporal.submit("shop", "slow", session_id="s")
            await shop.running.wait()
            await asyncio.to_thread(server.crash)
            shop.release.set()
            while outlasts_the_store and "will be tried again" not in caplog.text:
                await asyncio.sleep(0.05)
            await asyncio.to_thread(server.start)
            outcome = await temporal.wait("s")
        receipts = [receipt.status for receipt in await sessions.receipts(shop.agent.store, "s")]
        await shop.agent.store.close()
    assert shop.refunds == ["slow"]
    if outlasts_the_store:
        assert ([call.kind for call in outcome.pending], receipts) == (["outcome_unknown"], ["unknown"])
    else:
        assert (outcome.output, receipts) == ("refunded slow", ["passed"])


async def test_sigterm_moves_turns_on_with_nothing_in_doubt(
    tmp_path, temporal, temporal_server, postgres_url
):
    arguments = [AGENT, f"--deps={payouts.__file__}:ledger", f"--store={postgres_url}?pool=1"]
    arguments += [f"--temporal={temporal_server.address}", f"--task-queue={temporal.task_queue}"]
    (tmp_path / "ledger").touch()
    # Temporal may hand a turn to a worker just as it stops polling, and then waits for its heartbeat.
    client = TemporalClient(temporal.temporal, task_queue=temporal.task_queue, heartbeat_timeout=4)
    names = [await client.submit("payouts", f"t{number}") for number in range(8)]
    with Workers(tmp_path, *arguments) as workers:
        first = await workers.start()
        while not paid(tmp_path):
            await asyncio.sleep(0.01)
        first.terminate()
        assert await asyncio.to_thread(first.wait) == 0
        await workers.start()
        assert {(await temporal.wait(name)).output for name in names} == {"paid paid paid paid"}
    assert list(paid(tmp_path).values()) == [1] * 32
    assert "Traceback" not in first.log.read_text()


async def test_a_session_deleted_after_its_worker_was_killed_is_not_started_again(
    tmp_path, temporal, temporal_server
):
    shop = Shop(tmp_path / "shop.db")
    arguments = [f"--temporal={temporal_server.address}", f"--task-queue={temporal.task_queue}"]
    client = TemporalClient(temporal.temporal, task_queue=temporal.task_queue, heartbeat_timeout=2)
    with Workers(tmp_path, f"{doomed.__file__}:agent", "--store=shop.db", *arguments) as workers:
        worker = await workers.start()
        await client.submit("shop", "o1", session_id="s")
        await asyncio.to_thread(worker.wait)
    assert await shop.agent.store.delete("s")
    async with TemporalWorker(temporal, [shop.agent]):
        outcome = await temporal.wait("s")
    assert (outcome.status, shop.refunds) == ("failed", [])
    assert "was deleted" in outcome.error


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "need a store that they all share"),
        (["--store=memory"], 2, "in memory"),
        (["--store=s.db", "--namespace=nowhere"], 1, "nowhere is not found"),
    ],
)
def test_a_worker_that_cannot_work_says_why(tmp_path, temporal_server, arguments, status, message):
    command = [sys.executable, "-m", "turnbuckle", "worker", AGENT, f"--temporal={temporal_server.address}"]
    done = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == status
    assert message in done.stderr
