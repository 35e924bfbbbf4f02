"""The agent that these tests run. Its model refunds each order that the prompt names, then reports back."""

import asyncio

from turnbuckle import Agent, tool
from turnbuckle.messages import ModelResponse, ToolCallPart, UserPromptPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import Grant, Policy


class Shop:
    """Orders that begin with "ask" need approval. Those with "slow" in them run until `release` is set."""

    def __init__(self, store, **policy):
        self.refunds = []
        self.faults = []
        self.running, self.release = asyncio.Event(), asyncio.Event()

        @tool(effects=["payments.refund"], target="order")
        async def refund(order: str) -> str:
            """Refund an order."""
            self.refunds.append(order)
            if "slow" in order:
                self.running.set()
                await self.release.wait()
            return f"refunded {order}"

        grants = [Grant("payments.refund", targets=["o*", "slow*"])]
        self.agent = Agent(
            FunctionModel(self.reply),
            name="shop",
            tools=[refund],
            store=store,
            policy=Policy(grants=grants, receipt_key=b"k" * 32, **policy),
        )

    async def reply(self, messages, info):
        parts = messages[-1].parts
        if isinstance(parts[-1], UserPromptPart):
            return ModelResponse([ToolCallPart("refund", {"order": o}) for o in parts[-1].content.split()])
        if self.faults:
            raise self.faults.pop(0)
        return "; ".join(part.content for part in parts)
