"""A client for the tests, and servers for it to talk to: in this process or in another."""

import asyncio
import json
import os
import re
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvicorn

from turnbuckle.server import Token

SHOP = f"{Path(__file__).with_name('shop.py')}:agent"
TOKENS = {
    "ops": Token("ops", "ops-secret-0123456789", ["run", "approve"]),
    "app": Token("app", "app-secret-0123456789", ["run"]),
    "lead": Token("lead", "lead-secret-0123456789", ["approve"]),
    "auditor": Token("auditor", "auditor-secret-0123456789"),
}
TOKENS_TEXT = " ".join(f"{t.name}:{','.join(t.scopes)}:{t.secret}" for t in TOKENS.values())
APPROVE = {"kind": "approved"}


class Event(NamedTuple):
    id: str
    kind: str
    data: dict


class Client:
    def __init__(self, http, url):
        self.http, self.url = http, url

    def request(self, method, path, by="ops", headers=(), **options):
        bearer = {"Authorization": f"Bearer {TOKENS[by].secret}"} if by else {}
        return self.http.request(method, f"{self.url}{path}", headers=bearer | dict(headers), **options)

    async def send(self, method, path, expect=200, **options):
        async with self.request(method, path, **options) as response:
            assert response.status == expect, await response.text()
            return await response.json()

    async def get(self, path, *, expect=200, by="ops", **query):
        return await self.send("GET", f"/v1/{path}", expect, by=by, params=query)

    async def post(self, path, *, expect=200, by="ops", **body):
        return await self.send("POST", f"/v1/{path}", expect, by=by, json=body)

    async def turn(self, prompt, session_id="s", **more):
        return await self.post("turns", **{"prompt": prompt, "session_id": session_id, "wait": True, **more})

    async def answer(self, call, answer=APPROVE, session_id="s", wait=True, **more):
        return await self.post(
            "answers", session_id=session_id, answers={call["id"]: answer}, wait=wait, **more
        )

    @asynccontextmanager
    async def stream(self, session_id="s", last_id=None, by="ops", **query):
        headers = {"Last-Event-ID": last_id} if last_id else {}
        params = {"session_id": session_id, **query}
        async with self.request("GET", "/v1/events", by, headers=headers, params=params) as response:
            assert response.status == 200, await response.text()
            yield _events(response)

    async def events(self, session_id="s", last_id=None):
        async with self.stream(session_id, last_id) as events:
            return [event async for event in events]


async def _events(response):
    unread = b""
    async for chunk in response.content.iter_any():
        *frames, unread = (unread + chunk).split(b"\n\n")
        for frame in frames:
            if frame != b":":
                id, kind, data = (line.split(": ", 1)[1] for line in frame.decode().splitlines())
                yield Event(id, kind, json.loads(data))


async def until(events, wanted):
    """The events up to and with the first that is `wanted`."""
    seen = []
    async for event in events:
        seen.append(event)
        if wanted(event):
            return seen
    raise AssertionError(f"The stream ended after {seen}.")


def status_is(status):
    return lambda event: event.kind == "session" and event.data["status"] == status


@asynccontextmanager
async def listening(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with aiohttp.ClientSession() as http:
                yield Client(http, f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            await serving


@asynccontextmanager
async def command(folder, *arguments, tokens=TOKENS_TEXT, **options):
    """Runs `turnbuckle serve`. The client has the `process`, and what it `said` as it started."""
    process = await asyncio.create_subprocess_exec(
        *(Path(sys.executable).with_name("turnbuckle"), "serve", "--port", "0", *arguments),
        cwd=folder,
        env=os.environ | ({"TURNBUCKLE_TOKENS": tokens} if tokens else {}),
        stderr=asyncio.subprocess.PIPE,
        **options,
    )
    try:
        said = ""
        while not (url := re.search(r"at (http://\S+)/\n", said)):
            line = await process.stderr.readline()
            assert line, said
            said += line.decode()
        async with aiohttp.ClientSession() as http:
            client = Client(http, url[1])
            client.process, client.said = process, said
            yield client
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()
