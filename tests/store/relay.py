"""A loopback relay to PostgreSQL that can fail once, at a chosen statement, or go silent."""

import asyncio
from contextlib import asynccontextmanager, suppress


class Relay:
    def __init__(self, port):
        self.port = port
        self.tripped = asyncio.Event()
        self.speaking = asyncio.Event()
        """While this is clear, connections stay open and nothing gets through."""
        self.speaking.set()
        self.held_back = asyncio.Event()
        self._trap = None
        self._tasks = set()

    def at(self, marker, fault):
        """`fault` is "lose request", "lose reply" or "stall", which sends part of the request and no more."""
        self._trap = marker, fault
        self.tripped.clear()

    async def _serve(self, from_client, to_client):
        self._tasks.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        fault = None

        async def requests():
            nonlocal fault
            while data := await from_client.read(2**16):
                if not self.speaking.is_set():
                    self.held_back.set()
                    await self.speaking.wait()
                if self._trap and self._trap[0] in data:
                    (marker, fault), self._trap = self._trap, None
                    self.tripped.set()
                    if fault == "lose request":
                        return
                    if fault == "stall":
                        to_server.write(data[: data.index(marker)])
                        await asyncio.Future()
                to_server.write(data)

        async def replies():
            while (data := await from_server.read(2**16)) and fault != "lose reply":
                to_client.write(data)

        pumps = [asyncio.create_task(pump()) for pump in (requests, replies)]
        with suppress(asyncio.CancelledError):
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for pump in pumps:
            pump.cancel()
        to_client.close()
        to_server.close()
        await asyncio.gather(*pumps, return_exceptions=True)


@asynccontextmanager
async def relayed(server, url):
    """Yields a relay, and `url` as reached through it."""
    relay = Relay(server.port)
    listener = await asyncio.start_server(relay._serve, "127.0.0.1", 0)
    try:
        yield relay, url.replace(f":{server.port}/", f":{listener.sockets[0].getsockname()[1]}/")
    finally:
        listener.close()
        for task in relay._tasks:
            task.cancel()
        await asyncio.gather(*relay._tasks, return_exceptions=True)
