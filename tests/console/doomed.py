"""A shop whose process is killed just after its first refund is paid. It notes refunds in the file `paid`."""

import os
import signal
from pathlib import Path

from tests.server.shop import Shop
from turnbuckle import tool


@tool(effects=["payments.refund"], target="order_id")
def refund(order_id: str, amount: int) -> str:
    is_first = not Path("paid").exists()
    with Path("paid").open("a") as ledger:
        ledger.write(f"{order_id}\n")
    if is_first:
        os.kill(os.getpid(), signal.SIGKILL)
    return f"Refunded {order_id}."


agent = Shop(tools=[refund]).agent
