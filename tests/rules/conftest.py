import pytest

from tests.rules.desk import Desk, documented_policy
from tests.runtimes.clis.rig import rig  # noqa: F401
from tests.store.conftest import address, connect, store  # noqa: F401
from tests.store.postgres import postgres_server, postgres_url  # noqa: F401
from tests.temporal.server import temporal, temporal_server  # noqa: F401


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def policy(tmp_path):
    return documented_policy(tmp_path)
