"""The agent that worker processes run. A turn makes four payments: one, two at once, then one more.

Each payment is a line in the file `ledger`, which is the outside world: nothing can take one back.
"""

import asyncio
import os
import random
import time
from pathlib import Path

from turnbuckle import Agent, RunContext, tool
from turnbuckle.messages import ModelResponse, ToolCallPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import Grant, Policy

RECEIPT_KEY = b"payouts" * 5
STEPS = ("a", "bc", "d")


def ledger(agent_name, session_id):
    return Path("ledger")


@tool(effects=["payments.send"], target="payment")
def pay(ctx: RunContext[Path], payment: str) -> str:
    """Make a payment."""
    time.sleep(random.uniform(0, 0.15))
    with ctx.deps.open("a") as file:
        file.write(f"{payment} {os.getpid()}\n")
    time.sleep(random.uniform(0, 0.15))
    return "paid"


async def reply(messages, info):
    await asyncio.sleep(random.uniform(0, 0.1))
    name, step = messages[0].parts[0].content, len(messages) // 2
    if step == len(STEPS):
        return " ".join(part.content for message in messages[2::2] for part in message.parts)
    return ModelResponse([ToolCallPart("pay", {"payment": f"{name}/{letter}"}) for letter in STEPS[step]])


agent = Agent(
    FunctionModel(reply), tools=[pay], policy=Policy(grants=[Grant("payments.send")], receipt_key=RECEIPT_KEY)
)
