from tests.store.postgres import postgres_server, postgres_url  # noqa: F401
from tests.temporal.server import temporal, temporal_server  # noqa: F401
