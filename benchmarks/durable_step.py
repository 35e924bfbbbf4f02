"""What a durable step costs early and late in a session, beside a bare SQLite commit.

A step is one response with a tool call, from the gate to the stored result. The model is a function, so
that nothing but the host and the store is measured. Short and long sessions take turns.
"""

import asyncio
import os
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path

from harness import show, table

from turnbuckle import Agent, BinaryContent, ModelRequest, ModelResponse, TextPart, ToolCallPart
from turnbuckle.models import Model

STEPS, ROUNDS = 5, 40


async def stock(sku: str) -> str:
    return "in-stock".ljust(1000, ".")


class Timed(Model):
    """Calls a tool `STEPS` times, and notes the wall and CPU time from each response to the next request."""

    model_name = provider = "timed"

    def __init__(self):
        self.steps, self.left, self.began = [], STEPS, None

    async def request(self, messages, settings, parameters, emit=None):
        if self.began:
            self.steps.append((time.perf_counter() - self.began[0], time.process_time() - self.began[1]))
        if not self.left:
            self.left, self.began = STEPS, None
            return ModelResponse([TextPart("done")])
        self.left, self.began = self.left - 1, (time.perf_counter(), time.process_time())
        return ModelResponse([ToolCallPart("stock", {"sku": "K1"})])


def bare_commit(database):
    began = time.perf_counter(), time.process_time()
    database.execute("INSERT INTO log VALUES (?)", ("." * 1000,))
    return time.perf_counter() - began[0], time.process_time() - began[1]


async def main(folder):
    database = sqlite3.connect(folder / "bare.db", isolation_level=None)
    database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE log (entry)")
    early, late, commits = Timed(), Timed(), []
    agent = Agent(tools=[stock], store=folder / "store.db")
    exchange = [ModelRequest.user_text_prompt("." * 200), ModelResponse([TextPart("." * 200)])]
    long = await agent.run("go", model=Timed(), message_history=exchange * 5000)
    for _ in range(ROUNDS):
        await agent.run("go", model=early, message_history=exchange * 2)
        await agent.run("go", model=late, session_id=long.session_id)
        commits += [bare_commit(database) for _ in range(STEPS)]
    photos = [BinaryContent(os.urandom(5 * 2**20), "image/png") for _ in range(12)]
    await agent.run(photos, model=Timed(), session_id="photos")
    turns = {"photos": [], "words": []}
    for _ in range(ROUNDS):
        for session, taken in turns.items():
            began = time.perf_counter(), time.process_time()
            await agent.run("go", model=Timed(), session_id=session)
            taken.append((time.perf_counter() - began[0], time.process_time() - began[1]))
    samples = {
        "A step near message 10": early.steps,
        "A step past message 10,000": late.steps,
        "A bare SQLite commit": commits,
        f"A {STEPS}-step turn in a session of text": turns["words"],
        "The same with 60 MB of images, as the two sessions take turns": turns["photos"],
    }
    rows = (
        [name, *(show(statistics.median(c)) for c in zip(*taken, strict=True))]
        for name, taken in samples.items()
    )
    table(["On SQLite", "Wall", "CPU"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        asyncio.run(main(Path(root)))
