"""A server on loopback that takes webhooks, and plays the part of Slack's Web API."""

import asyncio
import base64
import itertools

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from standardwebhooks import Webhook as Verifier

SECRET = "whsec_" + base64.b64encode(b"a dummy key for the tests' webhooks").decode()


class Receiver:
    """It answers with `refusals` until those are used up, and then with 200."""

    def __init__(self):
        self.refusals, self.requests = [], asyncio.Queue()
        self._timestamps = itertools.count(1)

    async def take(self, request):
        body = await request.read()
        self.requests.put_nowait((request, body))
        if self.refusals:
            status = self.refusals.pop(0)
            return web.json_response({"ok": False}, status=status, headers={"Location": "/elsewhere"})
        return web.json_response({"ok": True, "channel": "C1", "ts": f"{next(self._timestamps)}.0"})

    async def next_event(self, secret=SECRET):
        """The next webhook's id and payload, as the reference library verifies them."""
        request, body = await self.requests.get()
        return request.headers["webhook-id"], Verifier(secret).verify(body, dict(request.headers))

    async def next_slack_call(self):
        request, _ = await self.requests.get()
        assert request.headers["authorization"] == "Bearer xoxb-dummy"
        return request.path[1:], await request.json()


@pytest.fixture
async def receiver():
    receiver, app = Receiver(), web.Application()
    app.router.add_route("*", "/{path:.*}", receiver.take)
    async with TestServer(app) as server:
        receiver.url = str(server.make_url("/"))
        yield receiver
