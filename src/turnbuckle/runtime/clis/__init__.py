"""The agent CLIs as runtimes: one transport, one driver, and an adapter for each protocol."""
