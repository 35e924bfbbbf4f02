"""Runs the agent CLIs as runtimes, with one transport, one driver, and an adapter for each protocol."""
