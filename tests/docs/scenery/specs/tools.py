def look_up_order(order_id: str) -> str:
    return "shipped"


def refund(order_id: str) -> str:
    return "refunded"
