"""The SQLite file: its modes, its format, and what can go wrong with it."""

import asyncio
import resource
import shutil
import sqlite3
import stat
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.store.samples import ENDED, EVERY_KIND, LATE, STARTED, answered, intent, said, texts, write
from turnbuckle.exceptions import StoreError
from turnbuckle.store import _rule_rows, _sqlite_file
from turnbuckle.turn.journal import GrantSpent, GrantUse, Outcome

FORMAT_1 = Path(__file__).with_name("format-1.db")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.db"


def run(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


async def test_only_a_write_creates_anything(tmp_path, connect):
    store = connect(tmp_path / "new/folder/agent.db")
    assert await store.sessions() == await store.entries("s") == await store.search("n", "tea") == []
    assert not await store.delete("s")
    assert not await store.forget("n", "x")
    await store.record_late("s", LATE)
    assert list(tmp_path.iterdir()) == []
    await write(connect(store.path), "s", STARTED)
    assert await store.entries("s") == [STARTED]


@pytest.mark.parametrize("already_there", [False, True])
async def test_the_files_are_the_owners_alone(path, connect, already_there):
    if already_there:
        path.touch(0o644)
    await write(connect(path), "s", STARTED)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
    assert modes == {f"agent.db{side}": 0o600 for side in ("", "-wal", "-shm", "-lock")}


async def test_what_a_tool_or_a_person_relies_on_is_synced(path, connect, statements):
    journal = await connect(path).open("s")

    async def mode(entries, spend=()):
        await journal.append(entries, spend)
        return [line for line in statements if line.startswith("PRAGMA synchronous")][-1].split()[-1]

    for entry in (intent(), Outcome("c1", 1, "passed"), answered(), ENDED):
        assert await mode([STARTED, said("x")]) == "NORMAL"
        assert await mode([said("x"), entry]) == "FULL"
    assert await mode([said("x")], [GrantUse("g", 1)]) == "FULL"
    await journal.close()


async def test_a_locked_file_holds_up_no_loop_and_waiting_writes_share_a_commit(path, connect, statements):
    store = connect(path)
    journals = [await store.open(str(number)) for number in range(30)]
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        statements.clear()
        appends = asyncio.gather(*(journal.append([intent()]) for journal in journals))
        await asyncio.sleep(0)
        assert not appends.done()
    await appends
    assert statements.count("COMMIT") <= 2
    assert len(await store.sessions()) == 30
    for journal in journals:
        await journal.close()


async def test_a_file_that_stays_locked_gives_an_error(path, connect, monkeypatch):
    monkeypatch.setattr(_sqlite_file, "BUSY_SECONDS", 0.01)
    store = connect(path)
    await write(store, "s", STARTED)
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        journal = await store.open("s")  # Opening only reads, so it does not wait.
        with pytest.raises(StoreError, match="Another process has kept it locked"):
            await journal.append([ENDED])
        await journal.close()
    await write(store, "s", ENDED)


async def test_a_write_that_fails_once_is_tried_again(path, connect, monkeypatch):
    store, faults, charge = connect(path), [sqlite3.OperationalError("disk I/O error")], _rule_rows.apply

    def charge_then_fail(*arguments):
        charge(*arguments)
        if faults:
            raise faults.pop()

    monkeypatch.setattr(_rule_rows, "apply", charge_then_fail)
    await write(store, "s", intent(), spend=[GrantUse("g", 1)])
    assert (faults, await store.entries("s")) == ([], [intent()])


async def test_a_writer_whose_lock_was_lost_is_still_fenced(path, connect):
    first = await connect(path).open("s")
    await first.append([said("first")])
    path.with_name("agent.db-lock").unlink()
    await write(connect(path), "s", said("second"))
    with pytest.raises(StoreError, match="in use by another run"):
        await first.append([intent()], [GrantUse("g", 1)])
    await first.close()
    assert texts(await write(connect(path), "s", spend=[GrantUse("g", 1)])) == ["first", "second"]


async def test_a_link_to_the_file_shares_its_locks(path, connect):
    journal = await connect(path).open("s")
    path.with_name("link.db").symlink_to(path)
    with pytest.raises(StoreError, match="in use by another run"):
        await connect(path.with_name("link.db")).open("s")
    await journal.close()


async def test_a_deleted_file_is_not_written_to(path, connect):
    store = connect(path)
    journal = await store.open("s")
    await journal.append([said("old")])
    for file in path.parent.iterdir():
        file.unlink()
    with pytest.raises(StoreError, match="deleted or replaced"):
        await journal.append([intent()])
    await journal.close()
    await write(store, "s", said("new"))
    assert await connect(path).entries("s") == [said("new")]


def newer(path):
    shutil.copy(FORMAT_1, path)
    run(path, "PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (newer, "has format 99.*Upgrade"),
        (lambda path: run(path, "CREATE TABLE theirs (a)"), "another program's database"),
        (lambda path: path.write_text("name: agent\n" * 20), "not a Turnbuckle store"),
        (lambda path: path.write_text("\n"), "not a Turnbuckle store"),
        (lambda path: path.write_bytes(FORMAT_1.read_bytes()[:5000]), "damaged. Restore"),
    ],
)
async def test_a_file_that_is_not_ours_to_use_is_refused_and_left_alone(path, connect, make, message):
    make(path)
    before, store = path.read_bytes(), connect(path)
    for call in (store.open, store.entries):
        with pytest.raises(StoreError, match=message):
            await call("s")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


async def test_a_path_that_cannot_be_a_file(path, connect):
    with pytest.raises(StoreError, match="is not a file"):
        await connect(path.parent).open("s")
    path.touch()
    with pytest.raises(StoreError, match="choose another path"):
        await connect(path / "inside.db").open("s")


async def test_format_1_opens_whole(path, connect):
    """The file never changes. `write_format_1` in samples.py is how it was made."""
    store = connect(shutil.copy(FORMAT_1, path))
    assert await store.entries("s1") == EVERY_KIND
    listed = [(i.id, i.status, i.parent_id, i.message_count) for i in await store.sessions()]
    assert listed == [("s1/child", "suspended", "s1", 0), ("s1", "completed", None, 3)]
    assert [note.text for note in await store.search("ann", "CAFÉS")] == ["Likes the café in 東京"]
    with pytest.raises(GrantSpent):
        await write(store, "s1", intent(), spend=[GrantUse("g1", 1)])
    assert len((await write(store, "s1", said("on"))).messages) == 4


async def test_a_migration_is_all_or_nothing_and_stops_older_writers(path, connect, monkeypatch):
    older = connect(shutil.copy(FORMAT_1, path))
    journal = await older.open("s1")
    today, step = _sqlite_file.MIGRATIONS, "ALTER TABLE sessions ADD COLUMN label TEXT DEFAULT 'x'"
    with monkeypatch.context() as patch:
        patch.setattr(_sqlite_file, "MIGRATIONS", [*today, (step, "NONSENSE")])
        with pytest.raises(StoreError, match="NONSENSE"):
            await connect(path).sessions()
        assert run(path, "PRAGMA user_version") == [(len(today),)]
        patch.setattr(_sqlite_file, "MIGRATIONS", [*today, (step,)])
        assert await connect(path).entries("s1") == EVERY_KIND
    assert run(path, "SELECT DISTINCT label FROM sessions") == [("x",)]
    with pytest.raises(StoreError, match="Upgrade"):
        await journal.append([intent()])
    await journal.close()
    with pytest.raises(StoreError, match="Upgrade"):  # It would take the newer entries for damage.
        await older.open("s1")


@pytest.mark.slow
async def test_a_file_that_cannot_grow_fails_only_the_write_that_is_too_big(path, spawn):
    writer = spawn(path)
    assert {writer("open", name) for name in "abc"} == {"ok"}
    writer("limit_files", 1_000_000)
    a, b, c = writer("say_together", {"a": 10, "b": 3_000_000, "c": 10})
    assert (a, c) == ("ok", "ok")
    assert b.startswith(f"StoreError: Cannot use the store {path}")
    assert "Free some space" in b
    assert [writer("count", name) for name in "abc"] == [[1, 1], [0, 0], [1, 1]]
    writer("limit_files", resource.RLIM_INFINITY)
    assert [writer("say", "b", "x", 3_000_000), writer("count", "b")] == ["ok", [1, 1]]


@pytest.mark.slow
async def test_a_full_disk(path, spawn):
    mount = f'mount -t tmpfs -o size=512k none "{path.parent}" && exec "$@"'
    small_disk = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"], capture_output=True).returncode:
        pytest.skip("Mounting a small disk needs Linux and root.")
    writer = spawn(path, *small_disk)
    assert [writer("open", "s"), writer("say", "s", "fits")] == ["ok", "ok"]
    assert "The disk is full. Free some space" in writer("say", "s", "x", 1_000_000)
    assert writer("count", "s") == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("existing", [False, True])
async def test_a_read_only_folder(spawn, existing):
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "agent.db")
        if existing:
            shutil.copy(FORMAT_1, path)
            path.chmod(0o666)
        path.parent.chmod(0o555)
        writer = spawn(path)
        writer("drop_root")
        answer = writer("open", "s")
        assert answer.startswith(f"StoreError: Cannot use the store {path}")
        assert "its folder can be written" in answer
