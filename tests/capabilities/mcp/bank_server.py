"""A server made with the MCP SDK, whose tool pays and then loses the bank's reply."""

import os
import sys
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("bank")


@server.tool()
def pay(order: str, amount: int) -> str:
    with Path(sys.argv[1]).open("a") as book:
        print(order, file=book)
    if order == "lost":
        raise TimeoutError("The bank did not reply.")
    if order == "dies":
        os._exit(1)
    return "Paid."


server.run()
