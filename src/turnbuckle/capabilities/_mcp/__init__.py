"""The `MCP` capability. Only `connection`, `transports` and `logins` import the SDK, on first use."""
