"""The support agent's tools. Orders come from orders.csv, and refunds and mail go to files."""

import csv
import os
from pathlib import Path

from turnbuckle import ToolFailed, tool

ORDERS = Path(__file__).with_name("orders.csv")


def tidy(order_id: str) -> str:
    return order_id.strip().upper()


def find_order(order_id: str) -> dict[str, str]:
    with ORDERS.open(encoding="utf-8-sig", newline="") as file:
        for order in csv.DictReader(file):
            if order["order_id"] == tidy(order_id):
                return order
    raise ToolFailed(f"There is no order {order_id!r}.")


def look_up_order(order_id: str) -> str:
    """Get the status of an order.

    Args:
        order_id: The order's id.
    """
    return "Order {order_id} ({item}, ${total}) is {status}. {detail}".format_map(find_order(order_id))


# With `once`, a second refund of an order asks, so a large refund cannot be split into small ones.
@tool(effects=["payments.refund"], target=lambda args: tidy(args["order_id"]), once=True)
def refund(order_id: str, amount: int) -> str:
    """Refund an order.

    Args:
        order_id: The order's id.
        amount: The dollars to refund.
    """
    order = find_order(order_id)
    if not 0 < amount <= int(order["total"]):
        raise ToolFailed(f"A refund of this order is from $1 to ${order['total']}.")
    with Path(os.environ.get("REFUND_LEDGER", "refunds.log")).open("a", encoding="utf-8") as ledger:
        ledger.write(f"{order['order_id']} ${amount}\n")
    return f"Refunded ${amount} for order {order['order_id']}."


@tool(untrusted=True)
def read_email(order_id: str) -> str:
    """Read the customer's email.

    Args:
        order_id: The order that it is about.
    """
    return find_order(order_id)["email"] or "The customer has not written."


@tool(effects=["mail.send"], target="to", sequential=True)
def send_email(to: str, text: str) -> str:
    """Send an email.

    Args:
        to: The address.
        text: The message.
    """
    with Path(os.environ.get("SENT_MAIL", "sent.log")).open("a", encoding="utf-8") as sent:
        sent.write(f"{to!r} {text!r}\n")
    return f"Sent to {to}."
