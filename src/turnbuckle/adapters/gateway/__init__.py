"""The gate as an MCP server in front of other MCP servers.

`_tools` lists their tools and passes each call through the gate. `_serving` speaks to the clients.
"""

from importlib.util import find_spec

from turnbuckle.exceptions import MissingExtraError

if find_spec("mcp") is None:
    raise MissingExtraError("The gateway", "mcp")
