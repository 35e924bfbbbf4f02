"""Defines the points where hooks fire, and compiles a list of hooks into the chains that a turn runs."""
