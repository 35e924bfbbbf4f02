"""An agent whose model does what the prompt says: `refund A-17 B-2`, `say hello`, `hand refund A-17`."""

import asyncio
import json
import os
from pathlib import Path

from turnbuckle import Agent, RunContext, tool
from turnbuckle.exceptions import ModelAPIError
from turnbuckle.messages import ModelResponse, TextPart, ToolCallPart, UserPromptPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.usage import RequestUsage


def obey(messages, info):
    last = messages[-1].parts[-1]
    if not isinstance(last, UserPromptPart):
        return respond(TextPart(" ".join(str(part.content) for part in messages[-1].parts)))
    verb, _, rest = last.text.partition(" ")
    match verb:
        case "refund":
            return respond(*(ToolCallPart(verb, {"order_id": id, "amount": 40}) for id in rest.split()))
        case "ship" | "whoami":
            return respond(ToolCallPart(verb, {}))
        case "note":
            return respond(ToolCallPart(verb, json.loads(rest)))
        case "hand" if "transfer_to_billing" in [tool.name for tool in info.function_tools]:
            return respond(ToolCallPart("transfer_to_billing", {}))
        case "hand":
            return respond(ToolCallPart("refund", {"order_id": rest, "amount": 40}))
        case "fail":
            raise ModelAPIError("shop", "The model is down.")
        case "crash":
            raise RuntimeError("password=hunter2")
    return respond(TextPart(rest))


def respond(*parts):
    usage = RequestUsage(input_tokens=1000, output_tokens=100)
    return ModelResponse(parts, usage=usage, model_name="gpt-4o", provider_name="openai")


class Shop:
    """`done` lists the effects. `ship` sets `shipping`, and then runs until `shipped` is set."""

    def __init__(self, **options):
        self.done = []
        self.shipping, self.shipped = asyncio.Event(), asyncio.Event()

        @tool(effects=["payments.refund"], target="order_id")
        def refund(order_id: str, amount: int) -> str:
            self.done.append(order_id)
            return f"Refunded {order_id}."

        @tool(effects=["notes.write"])
        def note(text: str, number: int = 0) -> str:
            return text

        async def ship() -> str:
            self.shipping.set()
            await self.shipped.wait()
            self.done.append("shipment")
            return "Shipped."

        def whoami(ctx: RunContext) -> str:
            return str(ctx.deps)

        billing = Agent(FunctionModel(obey), name="billing", tools=[refund])
        options = {"name": "shop", "tools": [refund, note, ship, whoami], "handoffs": [billing], **options}
        self.agent = Agent(options.pop("model", FunctionModel(obey)), **options)


async def ship() -> str:
    """For a server in another process: the test is at the other end of a socket in the working folder."""
    reader, writer = await asyncio.open_unix_connection("warehouse")
    writer.write(os.environ.get("TURNBUCKLE_TOKENS", "no tokens").encode() + b"\n")
    await reader.readline()
    with Path("shipments").open("a") as ledger:
        ledger.write("shipped\n")
    return "Shipped."


def caller(request):
    return request.caller


agent = Shop().agent
agent.tools[2] = ship
