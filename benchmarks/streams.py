"""Holds many event streams open on one `turnbuckle serve` process, and checks that no event is dropped.

    python benchmarks/streams.py [--streams 1000] [--deltas 100] [--rate 5] [--reconnect 0.1]

Each stream follows a turn of its own, in SQLite. No model speaks until every stream is open. Then each sends
numbered, timed deltas. Some clients hang up half way and come back with Last-Event-ID. Exits with 1 unless
every client got every delta and journal entry, once and in order.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from turnbuckle import Agent
from turnbuckle.models.function import FunctionModel

ENTRIES = ["turn_started", "message", "message", "turn_ended"]

go = asyncio.Event()


async def count(messages, info):
    """The model, in the server. Its prompt is an offset, a number of deltas and a pause, or else "go"."""
    prompt = messages[-1].parts[0].content
    if prompt == "go":
        go.set()
        yield "gone"
        return
    offset, deltas, pause = json.loads(prompt)
    await go.wait()
    start = time.monotonic() + offset
    for number in range(deltas):
        due = start + number * pause
        await asyncio.sleep(due - time.monotonic())
        yield f"{number}@{due} "  # timed from when it was due, so that a server that lags cannot hide it


agent = Agent(FunctionModel(stream_function=count), name="counter")


async def events(response):
    unread = b""
    async for chunk in response.content.iter_any():
        *frames, unread = (unread + chunk).split(b"\n\n")
        for frame in frames:
            if frame != b":":
                id, kind, data = (line.split(": ", 1)[1] for line in frame.decode().split("\n"))
                yield id, kind, json.loads(data)


async def watch(http, session, deltas, hang_up_at, opened, delays):
    """Whether this client got exactly what it should have."""
    numbers, entries, headers, gaps, status = [], [], {}, 0, None
    for _ in range(2 if hang_up_at else 1):
        async with http.get("/v1/events", params={"session_id": session}, headers=headers) as response:
            opened.set()
            async for id, kind, data in events(response):
                headers = {"Last-Event-ID": id}
                if kind == "entry":
                    entries.append(data["entry"])
                elif kind == "session":
                    status = data["status"]
                elif kind != "live":
                    gaps += 1
                elif data["event_kind"] in ("part_start", "part_delta"):
                    text = data["delta"]["content_delta"] if "delta" in data else data["part"]["content"]
                    number, due = text.split("@")
                    numbers.append(int(number))
                    delays.append(time.monotonic() - float(due))
                    if len(numbers) == hang_up_at:
                        break
    return (numbers, entries, gaps, status) == (list(range(deltas)), ENTRIES, 0, "completed")


async def load(http, options):
    delays, clients, pause = [], [], 1 / options.rate
    returning = round(options.streams * options.reconnect)

    async def begin(index):
        prompt = json.dumps([pause * index / options.streams, options.deltas, pause])
        await (await http.post("/v1/turns", json={"prompt": prompt, "session_id": str(index)})).read()
        opened, hang_up_at = asyncio.Event(), options.deltas // 2 if index < returning else None
        clients.append(asyncio.create_task(watch(http, index, options.deltas, hang_up_at, opened, delays)))
        await opened.wait()

    began = time.monotonic()
    await asyncio.gather(*map(begin, range(options.streams)))
    print(f"turns started and streams opened: {options.streams} in {time.monotonic() - began:.1f} s")
    print(f"open at once: {sum(not client.done() for client in clients)}")
    began = time.monotonic()
    await (await http.post("/v1/turns", json={"prompt": "go"})).read()
    whole = sum(await asyncio.gather(*clients))
    cuts = statistics.quantiles(delays, n=100)
    print(f"deltas: {len(delays)} of {options.streams * options.deltas} in {time.monotonic() - began:.1f} s")
    print(f"delay: median {cuts[49] * 1000:.1f} ms, 99th percentile {cuts[98] * 1000:.0f} ms")
    print(
        f"clients with every event, once and in order: {whole} of {options.streams} ({returning} reconnected)"
    )
    return whole == options.streams


async def main(options):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * options.streams + 256), hard))
    secret, room = secrets.token_hex(16), str(2 * options.streams)
    with tempfile.TemporaryDirectory() as folder:
        server = await asyncio.create_subprocess_exec(
            *(Path(sys.executable).with_name("turnbuckle"), "serve", f"{__file__}:agent", "--port", "0"),
            *("--store", f"{folder}/streams.db", "--max-turns", room, "--max-streams", room, "--grace", "0"),
            env=os.environ | {"TURNBUCKLE_TOKENS": f"benchmark:run:{secret}"},
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            said = (await server.stderr.readline()).decode()
            if not (url := re.search(r"http://\S+", said)):
                sys.exit(f"The server did not start: {said}")
            async with aiohttp.ClientSession(
                url[0],
                headers={"Authorization": f"Bearer {secret}"},
                connector=aiohttp.TCPConnector(limit=0),
                raise_for_status=True,
            ) as http:
                whole = await load(http, options)
        finally:
            if server.returncode is None:
                server.terminate()
            sys.stderr.write((await server.communicate())[1].decode())
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    megabytes = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"server: {used.ru_utime + used.ru_stime:.1f} s of CPU, {megabytes:.0f} MB at most")
    return 0 if whole else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--deltas", type=int, default=100, help="in each turn")
    parser.add_argument("--rate", type=float, default=5, help="deltas a second in each turn")
    parser.add_argument("--reconnect", type=float, default=0.1, help="the share of clients that do")
    sys.exit(asyncio.run(main(parser.parse_args())))
