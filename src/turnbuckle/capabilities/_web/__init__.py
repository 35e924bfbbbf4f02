"""Capabilities that reach the web: through the provider where it can, and otherwise from this process."""
