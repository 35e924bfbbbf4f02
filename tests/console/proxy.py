"""A reverse proxy on loopback that strips a path prefix, and can misbehave as a network does."""

import asyncio
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL

PREFIX = "/ops/agents"


class Proxy:
    """`posts` lists the paths posted to. A path in `hung` gets no reply, and one in `lost` loses its next."""

    def __init__(self, http, upstream):
        self._http, self.upstream = http, upstream
        self.posts, self.hung, self.lost = [], set(), set()

    async def forward(self, request):
        path = request.path.removeprefix(PREFIX)
        self.posts += [path] if request.method == "POST" else []
        if path in self.hung:
            await asyncio.Future()
        url = URL(self.upstream + request.raw_path.removeprefix(PREFIX), encoded=True)
        response = web.StreamResponse(status=502)
        with suppress(aiohttp.ClientError, ConnectionError):
            body = await request.read() or None
            async with self._http.request(request.method, url, headers=request.headers, data=body) as reply:
                if path in self.lost:
                    self.lost.remove(path)
                    return response
                response = web.StreamResponse(status=reply.status, headers=reply.headers)
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
        return response


@asynccontextmanager
async def proxy_to(upstream):
    async with aiohttp.ClientSession(auto_decompress=False) as http:
        proxy, app = Proxy(http, upstream), web.Application()
        app.router.add_route("*", f"{PREFIX}/{{rest:.*}}", proxy.forward)
        async with TestServer(app, host="127.0.0.1") as server:
            proxy.url = str(server.make_url(PREFIX))
            yield proxy
