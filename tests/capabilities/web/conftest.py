import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer


@pytest.fixture
async def serve():
    """Starts a loopback server. Each route is a handler, or the keywords of its response."""
    servers = []

    async def start(routes, host="127.0.0.1"):
        async def handle(request):
            server.seen.append((request, await request.read()))
            route = routes.get(request.path, {"status": 404})
            return await route(request) if callable(route) else web.Response(**route)

        server = RawTestServer(handle, host=host)
        server.seen = []
        await server.start_server()
        server.url = f"http://{host}:{server.port}"
        servers.append(server)
        return server

    yield start
    for server in servers:
        await server.close()
