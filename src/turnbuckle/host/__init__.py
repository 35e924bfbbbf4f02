"""Runs an agent's turn for a runtime: makes model requests, fires hooks, and sends calls to the gate."""
