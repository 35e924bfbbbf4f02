"""A support desk under the policy that opens docs/rules.md, and the people who work there."""

import re
from pathlib import Path

from turnbuckle import ModelResponse, ToolCallPart, tool
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import Policy, Principal

ANN = Principal("ann", tenant="acme", roles=["lead"])
BO = Principal("bo", tenant="acme", roles=["lead"])
CY = Principal("cy", tenant="acme", roles=["finance"])
DI = Principal("di", tenant="acme")
ZED = Principal("zed", tenant="zenith", roles=["lead", "finance"])


def documented_policy(folder):
    page = (Path(__file__).parents[2] / "docs/rules.md").read_text(encoding="utf-8")
    (file := folder / "policy.yaml").write_text(re.search(r"```yaml[^\n]*\n(.*?)```", page, re.DOTALL)[1])
    return Policy.from_file(file)


def refund(order_id, amount):
    return "refund", {"order_id": order_id, "amount": amount}


def send(to):
    return "send_mail", {"to": to}


READ = "read_mail", {}


class Desk:
    """`done` lists the calls that really took effect."""

    def __init__(self):
        self.done = []

        @tool(effects=["payments.refund"], target="order_id", once=True)
        def refund(order_id: str, amount: int) -> str:
            """Refund an order."""
            self.done.append(("refund", {"order_id": order_id, "amount": amount}))
            return "Refunded."

        @tool(untrusted=True)
        def read_mail() -> str:
            """Read the customer's email."""
            return "My kettle leaks."

        @tool(effects=["mail.send"], target="to")
        def send_mail(to: str) -> str:
            """Send an email."""
            self.done.append(send(to))
            return "Sent."

        self.tools = [refund, read_mail, send_mail]


def making(calls):
    """A model that takes one call from this list for each response, and answers when the list is empty."""

    async def model(messages, info):
        return ModelResponse([ToolCallPart(*calls.pop(0))]) if calls else "Done."

    return FunctionModel(model)
