"""The `MCP` capability. Only `connection` and `transports` import the SDK, and they load on first use."""
