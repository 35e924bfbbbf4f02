"""A support desk on the scripted API, whose customers use the makers' own clients in Node."""

import asyncio
import json
import threading
from uuid import uuid4

from turnbuckle import Agent, tool
from turnbuckle.policy import Policy, Review
from turnbuckle.testing import Call

REFUND = Call("refund", {"order_id": "A-17"})
REFUND_SHOWN = 'call: refund {"order_id":"A-17"}'
BY_A_LEAD = Policy(reviews=[Review("payments.refund", roles=["lead"])])


class Desk:
    def __init__(self):
        self.paid, self.looking, self.found = [], asyncio.Event(), asyncio.Event()
        self.go_on = threading.Event()

    def agent(self, model="claude-haiku-4-5", name="desk", **options):
        @tool(effects=["payments.refund"], target="order_id")
        async def refund(order_id: str) -> str:
            self.paid.append(order_id)
            return "refunded"

        async def look_up() -> str:
            self.looking.set()
            await self.found.wait()
            return "in Leeds"

        return Agent(model, name=name, tools=[refund, look_up], **options)

    def halting(self, first, rest):
        """A reply's pieces, of which the second waits for `go_on`."""
        yield first
        assert self.go_on.wait(60)
        yield rest


class Page:
    """One open page. Its view is the conversation as lines, the same for each client."""

    def __init__(self, node, client):
        self._node, self._name, self.client, self.error = node, uuid4().hex, client, None

    async def do(self, action, *given):
        self._node.stdin.write(json.dumps([self._name, action, *given]) + "\n")
        self._node.stdin.flush()
        said = json.loads(await asyncio.to_thread(self._node.stdout.readline))
        assert said["warnings"] == [], said["warnings"]
        self.error = said["error"]
        return said["view"]

    async def finish(self, action, *given, error=None):
        await self.do(action, *given)
        return await self.settled(error)

    async def settled(self, error=None):
        view = await self.do("settled")
        assert error in self.error if error else self.error is None, (self.error, view)
        return view
