"""Reading package metadata is slow, so nothing on the way to a turn imports this."""

from importlib.metadata import version

__version__ = version("turnbuckle")
