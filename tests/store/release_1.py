"""Fills a store through the public API of the release that wrote format 1. It is run with that source."""

import asyncio
import json
import os
import sys

import msgspec

from turnbuckle import Agent, tool
from turnbuckle.exceptions import StoreError
from turnbuckle.policy import Grant, Policy
from turnbuckle.store import open_store
from turnbuckle.turn.journal import ValueSet

KEY = "a-long-random-key"


@tool(effects=["payments.refund"], target="order_id")
def refund(order_id: str) -> str:
    """Refund an order."""
    if "crash" in sys.argv:
        os._exit(0)
    return "refunded"


def clerk(store, *, granted):
    policy = Policy(grants=[Grant("payments.refund")] * granted, receipt_key=KEY)
    return Agent("test", name="clerk", tools=[refund], policy=policy, store=store)


async def fill(store):
    for number in range(6):
        await clerk(store, granted=True).run(
            f"Refund the kettle, number {number}", session_id=f"done{number}"
        )
    await clerk(store, granted=True).run("And again", session_id="done0")
    await clerk(store, granted=False).run("Refund the teapot", session_id="waits")
    policy = Policy(receipt_key=KEY)
    desk = Agent("test", name="desk", handoffs=[clerk(None, granted=False)], policy=policy, store=store)
    await desk.run("Pass it on", session_id="delegates")
    await store.remember("ann", "Likes green tea")


async def show(store):
    infos = await store.sessions()
    journals = {info.id: await store.entries(info.id) for info in infos}
    print(json.dumps(msgspec.to_builtins({"sessions": infos, "journals": journals})))


async def crash(store):
    await clerk(store, granted=True).run("Refund the cup", session_id="crashed")


async def outlive(store):
    """Holds a session until it is told to go on, and then writes to it."""
    journal = await store.open("done1")
    print(flush=True)
    input()
    try:
        await journal.append([ValueSet("late", 1)])
    except StoreError:
        print("refused")


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](open_store(sys.argv[2])))
