from functools import partial

import pytest

from tests.gate.callers import ThroughAnAgent, ThroughTheBareGate
from tests.store.conftest import address, connect, statements, store  # noqa: F401
from tests.store.postgres import postgres_server, postgres_url  # noqa: F401
from turnbuckle.store import MemoryStore


@pytest.fixture(params=[ThroughAnAgent, ThroughTheBareGate], ids=["agent", "bare gate"])
def way(request):
    return request.param


@pytest.fixture
def new_caller(way):
    return partial(way, MemoryStore())
