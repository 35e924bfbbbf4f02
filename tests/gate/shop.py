"""A shop whose refunds are written down, and a model that makes the calls that it is given."""

from turnbuckle import Agent, ModelResponse, RunContext, ToolCallPart, tool
from turnbuckle.models.function import FunctionModel


class Crash(BaseException):
    """Ends a turn with no clean-up, as the death of its process would."""


def refund(order_id="A-17", amount=50):
    return "refund", {"order_id": order_id, "amount": amount}


def calling(*calls):
    """Makes these calls for each prompt, then answers with the results that it was given."""

    async def model(messages, info):
        parts = messages[-1].parts
        if parts[0].part_kind == "user-prompt":
            return ModelResponse([ToolCallPart(name, args) for name, args in calls])
        return " | ".join(str(part.content) for part in parts)

    return FunctionModel(model)


class Shop:
    def __init__(self, **terms):
        self.refunds = []
        self.keys = []
        self.after_refund = None

        @tool(effects=["payments.refund"], target="order_id", **terms)
        async def refund(ctx: RunContext, order_id: str, amount: int) -> str:
            self.refunds.append((order_id, amount))
            self.keys.append(ctx.idempotency_key)
            if self.after_refund:
                await self.after_refund()
            return f"refunded {amount}"

        self.refund = refund

    def agent(self, *calls, tools=(), **options):
        return Agent(calling(*calls or [refund()]), tools=[self.refund, *tools], **options)

    def fail_once(self, error):
        async def fail():
            self.after_refund = None
            raise error

        self.after_refund = fail


def statuses(result):
    return [receipt.status for receipt in result.receipts]
