"""A process that spends each tenant's budget in turn, for as long as it is let."""

import asyncio
import itertools
import random
from contextlib import suppress

from tests.rules.desk import making
from turnbuckle import Agent, ToolFailed, tool
from turnbuckle.gate import CallDenied, Gate
from turnbuckle.policy import Budget, Grant, Policy, Principal

LIMIT = 100
TENANTS = 12
POLICY = Policy([Grant("pay")], budgets=[Budget("pay", sum="amount", limit=LIMIT, per="tenant")])


def race(address, bank, seed, first_tenant, progress):
    asyncio.run(_race(address, bank, seed, first_tenant, progress))


async def _race(address, bank, seed, first_tenant, progress):
    chance, numbers = random.Random(seed), itertools.count()

    @tool(effects=["pay"])
    async def pay(tenant: int, amount: int) -> None:
        progress.send(tenant)
        await asyncio.sleep(chance.random() / 200)
        if chance.random() < 0.2:
            raise ToolFailed("The bank declined.")
        with bank.open("a") as file:
            file.write(f"{tenant} {amount}\n")

    async def through_an_agent(session_id, principal, args):
        agent = Agent(making([("pay", args)]), tools=[pay], policy=POLICY, store=address)
        [receipt] = (await agent.run("Pay.", session_id=session_id, principal=principal)).receipts
        return receipt.status != "denied"

    async def through_a_gate(session_id, principal, args):
        try:
            with suppress(ToolFailed):
                await Gate(POLICY, store=address).session(session_id, principal=principal).call(pay, args)
        except CallDenied:
            return False
        return True

    is_admitted = through_an_agent if seed % 2 else through_a_gate
    for tenant in range(first_tenant, TENANTS):
        principal, most = Principal("clerk", tenant=str(tenant)), 20
        while most:  # after a denial it tries less, so that the last of each budget is fought over
            amount = chance.randint(1, most)
            if not await is_admitted(
                f"{seed}-{next(numbers)}", principal, {"tenant": tenant, "amount": amount}
            ):
                most = amount // 2
