"""Puts the gate in front of agents that are written with other frameworks.

Each module is named for its framework, and imports it. An adapter asks the gate about each tool call, runs
what is admitted, and pauses in its framework's own way. It has no rules of its own, and accepts answers only
through the gate's store.
"""
