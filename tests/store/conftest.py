import sqlite3

import pytest

from tests.store.postgres import postgres_server, postgres_url  # noqa: F401
from tests.store.writer import Writer
from turnbuckle.store import MemoryStore, PostgresStore, SQLiteStore

DURABLE = ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)]


def _address(request):
    if request.param == "sqlite":
        return str(request.getfixturevalue("tmp_path") / "agent.db")
    return request.getfixturevalue("postgres_url")


@pytest.fixture
async def connect():
    """Makes stores that share nothing in this process, as those of two workers would."""
    made = []

    def connect(address):
        made.append((PostgresStore if str(address).startswith("postgres") else SQLiteStore)(address))
        return made[-1]

    yield connect
    for store in made:
        await store.close()


@pytest.fixture(params=["memory", *DURABLE])
def store(request, connect):
    return MemoryStore() if request.param == "memory" else connect(_address(request))


@pytest.fixture(params=DURABLE)
def address(request):
    return _address(request)


@pytest.fixture
def statements(monkeypatch):
    """The SQL that SQLite stores run from here on."""
    seen, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(seen.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    return seen


@pytest.fixture
def spawn():
    """Starts processes that use a store, and ends them with the test."""
    started = []

    def spawn(address, *prefix):
        started.append(Writer(address, *prefix))
        return started[-1]

    yield spawn
    for writer in started:
        writer.kill()
