"""A support desk with something of everything in it, for the tests and for the manual's screenshots."""

from contextlib import suppress

from turnbuckle import Agent, tool
from turnbuckle.exceptions import ModelAPIError, ToolFailed
from turnbuckle.messages import ModelResponse, TextPart, ToolCallPart, UserPromptPart
from turnbuckle.models.function import FunctionModel
from turnbuckle.policy import Budget, Deny, Grant, Policy, Principal, Review
from turnbuckle.server import Token
from turnbuckle.turn.journal import Intent, MessageAdded
from turnbuckle.turn.pending import ToolApproved
from turnbuckle.usage import RequestUsage

ANN = Principal("ann", tenant="acme")
BO = Token("bo", "bo-secret-0123456789", ["run", "approve", "erase"], roles=["lead"], tenant="acme")
CY = Token("cy", "cy-secret-0123456789", ["run", "approve"], roles=["finance"], tenant="acme")
ROOT = Token("root", "root-secret-0123456789", ["run", "approve", "erase"])
TOKENS = [BO, CY, ROOT]

POLICY = Policy(
    grants=[Grant("payments.refund", when={"amount": {"min": 0, "max": 25}})],
    reviews=[
        Review("payments.refund", when={"amount": {"min": 500}}, roles=["lead", "finance"], approvers=2)
    ],
    budgets=[Budget("payments.refund", sum="amount", limit=5000, per="tenant", period="day")],
    deny=[
        "shell.*",
        Deny("payments.refund", when={"amount": {"min": 10_000}}, reason="Ask finance to pay it."),
    ],
    untrusted="ask",
)

REPORT = """## Refunds this week

Most were for **damage in transit**. See [the carrier's page](https://carrier.example/claims).

| Order | Reason | Carrier's reference | Amount |
|---|---|---|--:|
| A-17 | Arrived broken | 1Z999AA10123456784 | 40 |
| C-31 | Cracked lid | 1Z999AA10123456785 | 120 |

```sql
SELECT order_id, reason, amount FROM refunds WHERE paid_at > now() - interval '7 days' ORDER BY amount DESC;
```

![chart](https://tracker.example/pixel.png?who=ann)
"""

OLD_TERMS = (
    "## Returns\n\nYou may return an item within 14 days.\nYou pay for the postage.\n\nWrite to us first.\n"
)
NEW_TERMS = OLD_TERMS.replace("14 days", "30 days").replace("You pay for", "We pay for")


def refund_of(order_id, amount=40, reason="Arrived broken"):
    return ToolCallPart("refund", {"order_id": order_id, "amount": amount, "reason": reason})


class Desk:
    """`say(session_id, prompt, *steps)` runs a turn in which the model gives each step in order.

    A step is text, a call or an exception. `paid` lists the refunds. The bank refuses an order whose id
    begins with "BAD", and hangs up on one that begins with "LOST".
    """

    def __init__(self, store, policy=POLICY):
        self.paid, self._scripts = [], {}

        @tool(effects=["payments.refund"], target="order_id")
        def refund(order_id: str, amount: int, reason: str) -> str:
            if order_id.startswith("BAD"):
                raise ToolFailed("The card has expired.")
            self.paid.append((order_id, amount))
            if order_id.startswith("LOST"):
                raise ConnectionError("The bank hung up.")
            return f"Refunded {amount} on {order_id}."

        @tool(untrusted=True)
        def read_email(order_id: str) -> str:
            return "The machine leaks from its base. I want my money back."

        @tool(effects=["file.write"], target="path")
        def edit_file(path: str, old_text: str, new_text: str) -> str:
            return "Edited."

        tools = [refund, read_email, edit_file]
        self.agent = Agent(
            FunctionModel(self._respond), name="support", tools=tools, policy=policy, store=store
        )
        self.store = self.agent.store

    def _respond(self, messages, info):
        parts = [part for message in messages for part in message.parts]
        start = max(index for index, part in enumerate(parts) if isinstance(part, UserPromptPart))
        taken = sum(isinstance(part, ToolCallPart) for part in parts[start:])
        steps = self._scripts.get(parts[start].text, ())[taken:]
        step = steps[0] if steps else "That is done." if taken else "How can I help?"
        if isinstance(step, Exception):
            raise step
        part = TextPart(step) if isinstance(step, str) else ToolCallPart(step.tool_name, step.args)
        usage = RequestUsage(input_tokens=1000, output_tokens=100)
        return ModelResponse([part], usage=usage, model_name="gpt-4o", provider_name="openai")

    def script(self, prompt, *steps):
        self._scripts[prompt] = steps

    async def say(self, session_id, prompt, *steps, principal=ANN):
        self.script(prompt, *steps)
        return await self.agent.run(prompt, session_id=session_id, principal=principal)

    async def ask(self, order_id, amount=40):
        """A session named after the order, whose refund waits."""
        return await self.say(order_id, f"Please refund {order_id}.", refund_of(order_id, amount))

    async def approve(self, result, token=BO, **terms):
        answer = ToolApproved(principal=Principal(token.name, tenant="acme", roles=token.roles), **terms)
        return await self.agent.resume(result.session_id, {result.pending[0].id: answer})

    async def cut(self, session_id, after):
        """Leave a session as a kill would, just after its first entry of that type."""
        entries = await self.store.entries(session_id)
        await self.store.delete(session_id)
        journal = await self.store.open(session_id)
        await journal.append(entries[: 1 + [type(entry) for entry in entries].index(after)])
        await journal.close()

    async def fill(self):
        await self.say("report", "Sum up this week's refunds.", REPORT)
        await self.say("small", "The filter in B-02 was missing.", refund_of("B-02", 12, "Missing part"))
        await self.approve(await self.ask("B-08", 60), always=True)
        await self.approve(await self.ask("BAD-4", 75))

        prompt = "The espresso machine in order A-17 leaks. Can you read my email about it?"
        offer = "I have read it. I can refund the full **700**. Shall I?"
        await self.say("review", prompt, ToolCallPart("read_email", {"order_id": "A-17"}), offer)
        await self.approve(
            await self.say("review", "yes please", refund_of("A-17", 700, "Leaks from its base")), CY
        )

        edit = ToolCallPart(
            "edit_file", {"path": "site/terms.md", "old_text": OLD_TERMS, "new_text": NEW_TERMS}
        )
        await self.say("edit", "Make returns free for 30 days in our terms.", edit)
        await self.say("hindi", "मेरी केतली टूटी हुई आई है।", refund_of("D-40", 45, "केतली टूटी हुई है"))

        await self.approve(
            await self.say("doubt", "Order C-31 came with a cracked lid.", refund_of("C-31", 120))
        )
        await self.cut("doubt", Intent)
        await self.say("crashed", "Where is order E-55?", "It is on its way.")
        await self.cut("crashed", MessageAdded)
        with suppress(ModelAPIError):
            await self.say(
                "failed", "Cancel my subscription.", ModelAPIError("gpt-4o", "The provider is overloaded.")
            )
