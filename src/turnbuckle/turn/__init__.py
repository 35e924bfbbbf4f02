"""Defines a turn's immutable data, and the protocols between host, runtime and store. It does no I/O."""
