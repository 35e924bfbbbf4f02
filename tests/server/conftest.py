from contextlib import AsyncExitStack

import pytest

from tests.server.people import People, authenticate
from tests.server.provider import provider  # noqa: F401
from tests.server.receiver import receiver  # noqa: F401
from tests.server.shop import Shop
from tests.server.support import TOKENS, listening
from tests.store.postgres import postgres_server, postgres_url  # noqa: F401
from tests.temporal.server import temporal, temporal_server  # noqa: F401
from turnbuckle.server import AgentServer


@pytest.fixture
def shop(tmp_path):
    return Shop(store=tmp_path / "shop.db")


async def stop_notifying(app):
    if app._notifier:
        await app._notifier.stop()


@pytest.fixture
async def serve():
    """`await serve(agent, ...)` gives a client, which has the server as `app`."""
    async with AsyncExitStack() as stack:

        async def start(*agents, **options):
            app = AgentServer(agents, **{"tokens": TOKENS.values(), **options})
            client = await stack.enter_async_context(listening(app))
            stack.push_async_callback(stop_notifying, app)
            client.app = app
            return client

        yield start


@pytest.fixture
async def client(serve, shop):
    return await serve(shop.agent)


@pytest.fixture
def serve_people(serve):
    """As `serve`, with the callers of `people.py`."""

    async def start(*agents, **options):
        client = await serve(*agents, authenticate=authenticate, **options)
        people = People(client.http, client.url)
        people.app = client.app
        return people

    return start


@pytest.fixture
async def people(serve_people, shop):
    return await serve_people(shop.agent)
