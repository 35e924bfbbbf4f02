"""The MCP server that the `mcp_tools` probe starts, as a script."""

if __name__ == "__main__":
    from mcp.server import MCPServer

    server = MCPServer("conformance")

    @server.tool()
    def reverse(text: str) -> str:
        """Reverse a text."""
        return text[::-1]

    server.run()
