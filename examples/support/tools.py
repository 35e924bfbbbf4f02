"""The support agent's tools. Orders come from orders.csv, and refunds go to a ledger file."""

import csv
import os
from pathlib import Path

from turnbuckle import ToolFailed, tool

ORDERS = Path(__file__).with_name("orders.csv")


def find_order(order_id: str) -> dict[str, str]:
    with ORDERS.open(encoding="utf-8-sig", newline="") as file:
        for order in csv.DictReader(file):
            if order["order_id"] == order_id.strip().upper():
                return order
    raise ToolFailed(f"There is no order {order_id!r}.")


def look_up_order(order_id: str) -> str:
    """Get the status of an order.

    Args:
        order_id: The order's id.
    """
    return "Order {order_id} ({item}, ${total}) is {status}. {detail}".format_map(find_order(order_id))


@tool(effects=["payments.refund"], target="order_id")
def refund(order_id: str) -> str:
    """Refund an order.

    Args:
        order_id: The order's id.
    """
    order = find_order(order_id)
    with Path(os.environ.get("REFUND_LEDGER", "refunds.log")).open("a", encoding="utf-8") as ledger:
        ledger.write(f"{order['order_id']} ${order['total']}\n")
    return f"Refunded ${order['total']} for order {order['order_id']}."
