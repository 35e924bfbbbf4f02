"""Runs an agent's turn for a runtime: makes model requests, fires hooks, and passes tool calls to
the gate.
"""
