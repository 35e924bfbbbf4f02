"""A bank, and two callers that put the same calls to the gate: an agent, and a `Gate` with none."""

from dataclasses import dataclass
from datetime import datetime

from pydantic import Field

from tests.gate.shop import Crash, calling
from turnbuckle import Agent, PendingCall, RunContext, ToolFailed, ToolReturnPart, sessions, tool
from turnbuckle.exceptions import OutcomeUnknown
from turnbuckle.gate import CallDenied, CallWaiting, Gate

SESSION = "s"


@dataclass
class Ran:
    value: object


@dataclass
class Waits:
    question: PendingCall


@dataclass
class Refused:
    reason: str


@dataclass
class Failed:
    """The call ended with no result: it raised, timed out or crashed."""


class Bank:
    def __init__(self):
        self.paid, self.keys = [], []
        self.then = None
        """An error to raise, or a function to await, once after the next payment."""

        async def pay(ctx: RunContext, order: str, amount: float, memo: str = "") -> str:
            return await self._pay(ctx, order, amount)

        async def pay_now(ctx: RunContext, order: str, amount: float, at: datetime = NOW) -> str:
            return await self._pay(ctx, order, amount)

        self.functions = {"pay": pay, "pay_now": pay_now}

    async def _pay(self, ctx, order, amount):
        then, self.then = self.then, None
        if isinstance(then, ToolFailed):
            raise then
        self.paid.append((order, amount))
        self.keys.append(ctx.idempotency_key)
        if isinstance(then, BaseException):
            raise then
        if then:
            await then()
        return f"paid {amount:g}"


NOW = Field(default_factory=datetime.now)
TERMS = {"effects": ["payments.pay"], "target": "order"}


class Caller:
    def __init__(self, store, policy=None, function="pay", **terms):
        self.store, self.policy, self.bank = store, policy, Bank()
        self.function = self.bank.functions[function]
        self.terms = {"name": "pay", **TERMS, **terms}

    async def pay(self, order="A-17", amount=50, **more):
        self.args = {"order": order, "amount": amount, **more}
        return await self.call()

    async def answer(self, waits, answer):
        await sessions.answer(self.store, SESSION, {waits.question.id: answer})
        return await self.carry_on()

    async def receipts(self):
        return await sessions.receipts(self.store, SESSION)

    async def statuses(self):
        return [receipt.status for receipt in await self.receipts()]


class ThroughAnAgent(Caller):
    """Each call is a turn of its own."""

    def agent(self):
        tools = [tool(**self.terms)(self.function)]
        return Agent(calling(("pay", self.args)), tools=tools, policy=self.policy, store=self.store)

    async def call(self):
        return await self._outcome(self.agent().run("go", session_id=SESSION))

    async def carry_on(self):
        return await self._outcome(self.agent().resume(SESSION))

    async def _outcome(self, turn):
        try:
            result = await turn
        except (Crash, OSError):
            return Failed()
        if result.pending:
            return Waits(result.pending[0])
        part = result.messages[-2].parts[0]
        assert type(part) is ToolReturnPart
        if part.outcome == "success":
            return Ran(part.content)
        return (
            Refused(part.content) if part.outcome == "denied" or "not run again" in part.content else Failed()
        )


class ThroughTheBareGate(Caller):
    """Each call goes through a new `Gate`, as it would from another process."""

    async def call(self):
        gate = Gate(self.policy, store=self.store)
        guarded = gate.guard(**self.terms)(self.function)
        try:
            async with gate.session(SESSION):
                return Ran(await guarded(**self.args))
        except CallWaiting as waiting:
            return Waits(waiting.pending[0])
        except CallDenied as denied:
            return Refused(denied.reason)
        except (Crash, OSError, ToolFailed, OutcomeUnknown):
            return Failed()

    carry_on = call
