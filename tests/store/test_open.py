"""Naming a store, and copying one."""

import gc
import subprocess
import sys
import traceback
import weakref
from pathlib import Path

import pytest

from tests.store.samples import ENDED, EVERY_KIND, STARTED, asked, intent, said, write
from turnbuckle.exceptions import SessionBusyError, StoreError, UserError
from turnbuckle.store import MemoryStore, PostgresStore, SQLiteStore, copy_store, open_store
from turnbuckle.turn.journal import GrantSpent, GrantUse

SECRET = "hunter2"


def test_the_ways_to_name_a_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_store("a b.db")
    assert store.path == tmp_path / "a b.db"
    for value in ("sqlite:///a b.db", f"sqlite:///{store.path}", store.path, "./a b.db", store):
        assert open_store(value) is store
    assert open_store("~/a.db").path == Path.home() / "a.db"
    assert isinstance(open_store(Path("memory")), SQLiteStore)
    assert isinstance(open_store("memory"), MemoryStore)
    assert open_store("memory") is not open_store("memory")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("scheme", ["postgres", "postgresql"])
def test_a_postgres_url_connects_to_nothing_and_shows_no_password(scheme):
    url = f"{scheme}://ann:{SECRET}@127.0.0.1:1/agents?lease=5&sslmode=require&sslpassword={SECRET}"
    store = open_store(url)
    assert isinstance(store, PostgresStore)
    assert open_store(url) is store
    assert repr(store) == "PostgresStore('postgresql://ann@127.0.0.1:1/agents')"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("", "does not name a store"),
        (7, "int is not a store"),
        (MemoryStore, "is not a store"),
        ("sqlite://a.db", "sqlite:///relative.db"),
        ("sqlite:a.db", "sqlite:///relative.db"),
        ("sqlite:///", "needs a file's path"),
        ("sqlite:///a.db?mode=ro", "takes no options"),
        ("a\0.db", "needs a file's path"),
        (f"mysql://ann:{SECRET}@127.0.0.1/db", "'mysql:' address"),
        (f"postgresql+asyncpg://ann:{SECRET}@127.0.0.1/db", "'postgresql://...'"),
        (f"host=127.0.0.1 password={SECRET}", "does not name a store"),
        (f"ann:{SECRET}@127.0.0.1:5432/db", "does not name a store"),
        (f"postgresql://ann:x@{SECRET}@127.0.0.1/db", "write @ as %40"),
        (f"postgresql://ann:{SECRET}/x@127.0.0.1/db", "/ as %2F"),
        (f"postgresql://ann:{SECRET}%zz@127.0.0.1/db", "% as %25"),
        (f"postgresql://ann:{SECRET}/db", "cannot be read"),
        (f"postgresql://127.0.0.1/db?password=x&{SECRET}", "cannot be read"),
        (f"postgresql://ann:{SECRET}@127.0.0.1/db?lease=soon", "lease must be a number from"),
        ("postgresql://127.0.0.1/db?pool=0", "pool must be a number from"),
    ],
)
def test_what_names_no_store(value, message):
    with pytest.raises(UserError, match=message) as raised:
        open_store(value)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.slow
def test_psycopg_is_needed_only_for_postgres():
    program = "import sys; sys.modules['psycopg'] = None; from turnbuckle.store import *; print('imported')"
    program += "; open_store('postgresql://127.0.0.1:1/db')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert "MissingExtraError: The PostgreSQL store needs the 'postgres' extra" in done.stderr


async def test_memory_keeps_nothing_of_a_discarded_session():
    class Payload:
        pass

    store, entry = MemoryStore(), said("x")
    entry.message.__dict__["payload"] = Payload()
    payload = weakref.ref(entry.message.__dict__["payload"])
    journal = await store.open("s", parent_id="p")
    await journal.append([entry])
    gc.disable()
    try:
        await journal.close(discard=True)
        del journal, entry
        assert payload() is None
    finally:
        gc.enable()
    assert store._sessions == store._children == {}


@pytest.fixture
def source(tmp_path, connect):
    return connect(tmp_path / "source.db")


async def test_a_copy_is_whole_and_safe_to_repeat(source, store):
    grant = [GrantUse("g", 4)]
    await write(source, "s", *EVERY_KIND, spend=grant)
    await write(source, "child", STARTED, asked(), parent_id="s", spend=grant)
    note = await source.remember("n", "green tea")
    await write(store, "own", intent(), spend=grant)
    assert [await copy_store(source, store) for _ in range(2)] == [2, 0]
    assert (await store.sessions())[1:] == await source.sessions()
    assert await store.entries("s") == EVERY_KIND
    assert await store.search("n", "tea") == [note]
    await write(store, "own", intent(), spend=grant)
    with pytest.raises(GrantSpent):
        await write(store, "own", intent(), spend=grant)

    back = MemoryStore()
    assert await copy_store(store, back) == 3
    assert (await back.sessions(), await back.search("n", "tea")) == (await store.sessions(), [note])
    with pytest.raises(GrantSpent):
        await write(back, "own", intent(), spend=grant)


async def test_a_copy_follows_either_side_until_they_disagree(source, store):
    await write(source, "s", STARTED)
    await copy_store(source, store)
    await write(source, "s", said("more"))
    assert await copy_store(source, store) == 1
    await write(store, "s", ENDED)
    moved_on = await store.sessions()
    assert await copy_store(source, store) == 0
    await write(source, "s", said("else"))
    with pytest.raises(StoreError, match="'s' differs between the two stores from entry 2"):
        await copy_store(source, store)
    assert (await store.entries("s"), await store.sessions()) == ([STARTED, said("more"), ENDED], moved_on)


async def test_a_session_in_use_is_not_copied(source, store):
    await write(source, "s", STARTED)
    for side in (source, store):
        journal = await side.open("s")
        with pytest.raises(SessionBusyError):
            await copy_store(source, store)
        await journal.close()
    assert await store.sessions() == []
    assert await copy_store(source, store) == 1


async def test_a_copy_needs_two_real_stores(tmp_path):
    with pytest.raises(UserError, match="no store at .*typo.db"):
        await copy_store(tmp_path / "typo.db", tmp_path / "new.db")
    with pytest.raises(UserError, match="the same store"):
        await copy_store(tmp_path / "a.db", f"sqlite:///{tmp_path}/a.db")
    assert list(tmp_path.iterdir()) == []
