"""Serves agents to chat front ends, in the AG-UI protocol and the AI SDK's message stream.

Each protocol's module parses its request into a `Posted`, and writes `Item`s as its own events. The rest is
shared: `Thread` acts on what was posted, `Follower` watches a turn, and `Narrator` turns the journal and the
live events into items.
"""
