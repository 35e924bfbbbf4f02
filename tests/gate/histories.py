"""Prints the journals of ordinary turns. It keeps to the first release's API, to run with either source."""

import asyncio
import json
import sys
from contextlib import suppress

import msgspec

from turnbuckle import (
    Agent,
    CallDeferred,
    Grant,
    ModelResponse,
    Policy,
    ToolApproved,
    ToolCallPart,
    ToolDenied,
    ToolFailed,
    ToolOutcome,
    tool,
)
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import Receipt, verify
from turnbuckle.store import MemoryStore

KEY = b"a-long-random-key"


class Crash(BaseException):
    pass


@tool(effects=["payments.refund"], target="order")
async def refund(order: str, amount: int = 50) -> str:
    if error := {"fails": ToolFailed("No."), "crashes": Crash(), "defers": CallDeferred()}.get(order):
        raise error
    return f"refunded {amount}"


def calling(name, args):
    async def model(messages, info):
        prompted = messages[-1].parts[-1].part_kind == "user-prompt"
        return ModelResponse([ToolCallPart(name, args, name)]) if prompted else "done"

    return FunctionModel(model)


GRANTED = {"grants": [Grant("payments.refund", max_uses=2)]}
HISTORIES = {
    "granted": ("A-1", GRANTED, None),
    "denied by the policy": ("A-1", {"deny": ["payments.*"]}, None),
    "approved": ("A-1", {}, ToolApproved(by="bo")),
    "approved with other arguments": ("A-1", {}, ToolApproved(override_args={"order": "A-2"}, by="bo")),
    "denied by a person": ("A-1", {}, ToolDenied("Too much.", by="bo")),
    "failed": ("fails", GRANTED, None),
    "deferred": ("defers", GRANTED, ToolOutcome("It went through.", by="bo")),
    "crashed and denied": ("crashes", GRANTED, ToolDenied("Leave it.", by="bo")),
    "delegated": ("A-1", {}, ToolApproved(by="bo")),
}


async def journals(name, order, rules, answer):
    options = {"policy": Policy(**rules, receipt_key=KEY), "store": MemoryStore()}
    agent = Agent(calling("refund", {"order": order}), name="clerk", tools=[refund], **options)
    if name == "delegated":
        agent = Agent(calling("transfer_to_clerk", {"task": "Refund."}), handoffs=[agent], **options)
    with suppress(Crash):
        await agent.run("Refund.", session_id="s")
    if answer:
        await agent.resume("s", {(await agent.resume("s")).pending[0].id: answer})
    infos = sorted(await agent.store.sessions(), key=lambda info: info.created_at)
    return [await agent.store.entries(info.id) for info in infos]


async def write():
    found = {name: await journals(name, *terms) for name, terms in HISTORIES.items()}
    print(json.dumps(msgspec.to_builtins(found)))


def check():
    """Prints whether each journal on standard input holds a sound chain of receipts."""
    chains = (
        [msgspec.convert(entry["receipt"], Receipt) for entry in entries if "receipt" in entry]
        for sessions in json.load(sys.stdin).values()
        for entries in sessions
    )
    print(json.dumps([bool(verify(chain, key=KEY)) for chain in chains if chain]))


if __name__ == "__main__":
    check() if "check" in sys.argv else asyncio.run(write())
