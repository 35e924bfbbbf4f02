"""An agent that queries from every place that it can."""

import json
import os
import threading

from django.db.backends.signals import connection_created
from django.dispatch import receiver

from shop.models import Customer, Order
from turnbuckle import Agent, RunContext

agent = Agent("test", deps_type=str, store=os.environ["SHOP"] + "/agent.db")
opened = []


@receiver(connection_created)
def note(connection, **_):
    if threading.current_thread().name.startswith("turnbuckle"):
        opened.append(connection)


@agent.instructions
def customers() -> str:
    return f"There are {Customer.objects.count()} customers."


@agent.tool
def totals(ctx: RunContext[str]):
    return Order.objects.filter(customer__name=ctx.deps).values("total")


@agent.tool_plain
def orders():
    return {"all": Order.objects.all()}


@agent.tool_plain
async def count():
    return await Order.objects.acount()


@agent.output_validator
def exists(ctx: RunContext[str], output: str) -> str:
    Customer.objects.get(name=ctx.deps)
    return output


def report(result):
    assert opened
    return {"output": json.loads(result.output), "left_open": sum(bool(each.connection) for each in opened)}
