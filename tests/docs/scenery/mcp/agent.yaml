model: test
capabilities:
  - MCP: {config: mcp.json}
