"""Connections that say nothing."""

import asyncio
import resource
from contextlib import suppress

import pytest
from yarl import URL

from tests.server.support import SHOP, command, status_is, until


@pytest.mark.slow
async def test_silent_connections_are_dropped_and_crowd_nobody_out(tmp_path):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    async with command(tmp_path, SHOP, "--store", "shop.db", preexec_fn=few_files) as client:
        await client.turn("say hi")
        async with client.stream(follow="true") as events:
            await until(events, status_is("completed"))
            silent = [await asyncio.open_connection("127.0.0.1", URL(client.url).port) for _ in range(300)]
            silent[-1][1].write(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\nGET /hea")
            await client.send("GET", "/health", headers={"Connection": "close"})
            assert not silent[-2][0].at_eof(), "The health check had to wait for their time to run out."

            for reader, writer in silent:
                with suppress(ConnectionError):
                    await reader.read()
                writer.close()
            await client.turn("refund A")
            await until(events, status_is("suspended"))
        client.process.terminate()
        assert len(await client.process.stderr.read()) < 1000
