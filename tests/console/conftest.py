from contextlib import AsyncExitStack

import pytest

from tests.console.browser import DESKTOP, chromium, sign_in
from tests.console.desk import TOKENS, Desk
from tests.console.proxy import proxy_to
from tests.server.provider import provider  # noqa: F401
from tests.server.support import listening
from tests.store.postgres import postgres_server, postgres_url  # noqa: F401
from tests.temporal.server import temporal, temporal_server  # noqa: F401
from turnbuckle.server import AgentServer


@pytest.fixture
async def desk(tmp_path):
    desk = Desk(tmp_path / "desk.db")
    yield desk
    await desk.store.close()


@pytest.fixture
async def serve():
    """`await serve(agent, ...)` gives the proxy that the server is behind, under a path prefix."""
    async with AsyncExitStack() as stack:

        async def start(*agents, **options):
            app = AgentServer(agents, **{"tokens": TOKENS, **options})
            client = await stack.enter_async_context(listening(app))
            stack.push_async_callback(app.shutdown)
            return await stack.enter_async_context(proxy_to(client.url))

        yield start


@pytest.fixture
async def site(serve, desk):
    return await serve(desk.agent)


@pytest.fixture
async def new_page(serve):
    """Takes `serve` so that the browsers close before the servers do."""
    async with chromium() as new_page:
        yield new_page


@pytest.fixture
def visit(new_page, site):
    """`await visit(token, "#sessions")` gives the page of someone who has signed in."""

    async def visit(token, at="", device=DESKTOP):
        page = await new_page(device)
        await sign_in(page, site.url, token, at)
        return page

    return visit
