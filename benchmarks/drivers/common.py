"""What every driver shares: the five tools, and the loop that takes a sample for each line on stdin.

A driver gives `serve` a function `make()` that builds its agent and returns two coroutine functions:
one runs a turn and returns the answer, the other streams a turn and returns the length of its text.
"""

import asyncio
import gc
import json
import os
import signal
import sys
import time
from typing import Literal

MODEL = "gpt-4o-mini"
INSTRUCTIONS = "You look after a warehouse."
PROMPT = "How many K1 are there?"
MAX_STEPS = 10**6
OPTIONS = json.loads(os.environ.get("BENCHMARK_OPTIONS", "{}"))

result = "in-stock"


async def stock(sku: str, warehouse: int) -> str:
    """Count an item in a warehouse."""
    return sku[:20] + result  # results that begin alike are a stuck loop to praisonaiagents


async def price(sku: str, currency: Literal["EUR", "USD"] = "EUR") -> float:
    """Get an item's price."""
    return 1.0


async def reserve(sku: str, count: int, urgent: bool = False) -> bool:
    """Reserve some of an item."""
    return True


async def find(words: list[str], limit: int = 10) -> list[str]:
    """Search the catalogue."""
    return []


async def note(text: str, order: str | None = None) -> None:
    """Leave a note."""


TOOLS = [stock, price, reserve, find, note]


def megabytes(field):
    with open("/proc/self/status") as status:  # noqa: PTH123 - pathlib would add to the floor's start-up
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def serve(make):
    global result
    turn, stream = make()

    async def repeat(task):
        for _ in range(task["turns"]):
            if task["deltas"]:
                assert await stream() == 5 * task["deltas"]
            else:
                assert await turn() == "done"

    async def sample(task):
        if task["builds"]:
            for _ in range(task["builds"]):
                make()
        else:
            await asyncio.gather(*(repeat(task) for _ in range(task["concurrent"])))

    with asyncio.Runner() as runner:
        for line in sys.stdin:
            task = json.loads(line)
            result = "in-stock".ljust(task["result_bytes"], ".")
            if not task["cold"]:
                gc.collect()
            signal.alarm(task["patience"])
            began = time.process_time()
            runner.run(sample(task))
            used = {
                "cpu": time.process_time() - began,
                "peak": megabytes("VmHWM"),
                "memory": megabytes("VmRSS"),
            }
            used |= {name: len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")}  # noqa: PTH208
            used["fd"] -= 1  # the listing's own
            signal.alarm(0)
            print("\nsample", json.dumps(used), flush=True)
