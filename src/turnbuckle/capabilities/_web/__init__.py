"""Capabilities that reach the network: on the side of the provider where it can, and from here if not."""
