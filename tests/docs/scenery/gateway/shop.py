from mcp.server import MCPServer

server = MCPServer("shop")


@server.tool()
def refund(order_id: str, amount: int) -> str:
    return "Refunded."


server.run()
