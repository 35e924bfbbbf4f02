"""Turns on Temporal's workers."""
