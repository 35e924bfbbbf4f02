"""What the first release stored keeps working."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from tests.store import release_1
from tests.store.postgres import query
from tests.store.release_1 import KEY, clerk
from tests.store.test_durable import tamper
from tests.store.test_sqlite import FORMAT_1, run
from turnbuckle import sessions
from turnbuckle.audit import erase, verify_store
from turnbuckle.store import ATTENTION, Filter


@pytest.fixture(scope="module")
def released(released_source):
    """Starts `release_1.py` with the released source."""
    script = shutil.copy(release_1.__file__, released_source)
    return lambda *arguments: subprocess.Popen(
        [sys.executable, script, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


@pytest.fixture
def stored(released, address):
    """What the released code wrote to `address`, as it reads it back."""
    for command in ("fill", "crash", "show"):
        process = released(command, address)
        output, _ = process.communicate()
        assert process.returncode == 0
    assert format_of(address) == 1
    return json.loads(output)


def format_of(address):
    if address.startswith("postgres"):
        return query(address, "SELECT format FROM turnbuckle.store")[0][0]
    return run(address, "PRAGMA user_version")[0][0]


def hashes(stored):
    return {
        session_id: chain
        for session_id, entries in stored["journals"].items()
        if (chain := [entry["receipt"]["hash"] for entry in entries if entry["entry"] == "receipt"])
    }


def plain(value):
    return json.loads(json.dumps(msgspec.to_builtins(value)))


@pytest.mark.slow
async def test_a_released_store_migrates_whole_despite_a_kill_and_a_crowd(
    address, stored, released, connect, spawn
):
    with released("outlive", address) as older:
        older.stdout.readline()
        doomed = spawn(address)
        doomed.send("die_while_migrating", 5)
        assert (doomed.process.wait(), format_of(address)) == (-signal.SIGKILL, 1)
        # The next one dies with the others queued behind it, so they all start to migrate at that moment.
        doomed, *crowd = [spawn(address) for _ in range(5)]
        assert [worker("ready") for worker in crowd] == ["ok"] * 4
        assert doomed("die_while_migrating", 5, True) == "half way"
        assert [worker("announce_and_count") for worker in crowd] == ["starting"] * 4
        assert format_of(address) == 1
        doomed.send("now")
        assert doomed.process.wait() == -signal.SIGKILL
        receipts = sum(map(len, hashes(stored).values()))
        assert [worker.receive() for worker in crowd] == [[2, receipts]] * 4
        assert older.communicate("\n")[0] == "refused\n"

    store = connect(address)
    assert plain(await store.sessions()) == stored["sessions"]
    assert plain({name: await store.entries(name) for name in stored["journals"]}) == stored["journals"]
    heads = {name: chain[-1] for name, chain in hashes(stored).items()}
    assert (await verify_store(store, KEY, heads=heads)).count == receipts >= 6
    needy = {
        s.id: (s.title, s.attention) for s in (await store.list_sessions(Filter(attention=ATTENTION))).items
    }
    assert needy == {
        "crashed": ("Refund the cup", ("crashed",)),
        "delegates": ("Pass it on", ("waiting",)),
        "waits": ("Refund the teapot", ("waiting",)),
    }
    kettles = (await store.list_sessions(Filter(text="kettle"))).items
    assert [session.id for session in kettles] == [f"done{number}" for number in (0, 5, 4, 3, 2, 1)]
    assert kettles[-1].usage.requests == 2
    assert len(await store.search("ann", "tea")) == 1

    waiting = {name: await sessions.pending(store, name) for name in ("crashed", "waits")}
    assert [call.kind for call in waiting["crashed"]] == ["outcome_unknown"]
    result = await clerk(store, granted=False).resume("waits", {waiting["waits"][0].id: True})
    assert [receipt.status for receipt in result.receipts] == ["passed"]
    assert (await erase(store, "done0", receipt_key=KEY)).count == 1
    assert await verify_store(store, KEY, heads=heads)


async def test_a_damaged_session_does_not_stop_a_migration(tmp_path, connect):
    address = str(shutil.copy(FORMAT_1, tmp_path / "agent.db"))
    tamper(address, "UPDATE entries SET data = '{]' WHERE session_id = 's1' AND position = 2")
    sound, damaged = (await connect(address).list_sessions(Filter(session_id=["s1", "s1/child"]))).items
    assert (sound.damage, damaged.damage[:23]) == (None, "Entry 2 cannot be read:")
    assert (damaged.status, damaged.message_count) == ("completed", 3)


@pytest.mark.slow
@pytest.mark.parametrize("address", ["sqlite"], indirect=True)
@pytest.mark.parametrize("state", ["format 1", "closed", "with its log alone"])
async def test_a_store_on_a_read_only_mount_verifies(address, stored, connect, spawn, state):
    folder = Path(address).parent
    mount = f'mount --bind "{folder}" "{folder}" && mount -o remount,bind,ro "{folder}" && exec "$@"'
    read_only = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*read_only, "true"], capture_output=True).returncode:
        pytest.skip("A read-only mount needs Linux and root.")
    receipts = sum(map(len, hashes(stored).values()))
    if state == "closed":
        await (store := connect(address)).sessions()
        await store.close()
    elif state == "with its log alone":
        writer = spawn(address)
        assert writer("count_listed") == [2, receipts]
        writer.kill()
        Path(f"{address}-shm").unlink()
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    reader = spawn(address, *read_only)
    assert reader("verify", KEY).startswith(f"Verified {receipts} receipts")
    assert reader("count_listed") == [2, receipts]
    assert "its folder can be written" in reader("open", "s")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before
