"""The `mcp` command: logging in to the MCP servers that use OAuth."""

from __future__ import annotations

from typing import Annotated, Any

from cyclopts import App, Parameter

from turnbuckle._text import did_you_mean
from turnbuckle.capabilities import MCP
from turnbuckle.capabilities.combined import as_capability
from turnbuckle.cli._options import load
from turnbuckle.cli._terminal import exact, say
from turnbuckle.exceptions import UserError

ServerArgument = Annotated[
    str | None, Parameter(help="The server's URL, or with `--config` or `--agent`, its name.")
]
ConfigOption = Annotated[str | None, Parameter(help="The `mcpServers` file that has the server.")]
AgentOption = Annotated[str | None, Parameter(help="The agent that has the server.")]
TenantOption = Annotated[str | None, Parameter(help="The tenant whose turns use this login.")]

_LOGGED_OUT = {
    "revoked": "Logged out. The tokens are deleted and revoked.",
    "deleted": "Logged out. The tokens are deleted, but the authorization server did not revoke them.",
    "absent": "There was no login.",
}

app = App(help="Log in to an MCP server that uses OAuth, or log out.")


@app.command
async def login(
    server: ServerArgument = None,
    /,
    *,
    config: ConfigOption = None,
    agent: AgentOption = None,
    tenant: TenantOption = None,
    scope: list[str] | None = None,
    no_browser: bool = False,
) -> None:
    """Log in with a browser. Agents that run as you on this machine then use the login.

    Args:
        scope: Also ask for this scope. Repeat it for several.
        no_browser: Print the address to visit, and open no browser.
    """
    mcp, name = _find(server, config, agent)
    await mcp.login(name, tenant=tenant, scopes=scope or (), open_url=_show_address if no_browser else None)
    say("Logged in.")


@app.command
async def logout(
    server: ServerArgument = None,
    /,
    *,
    config: ConfigOption = None,
    agent: AgentOption = None,
    tenant: TenantOption = None,
) -> None:
    """Delete a login, and ask the authorization server to revoke it."""
    mcp, name = _find(server, config, agent)
    say(_LOGGED_OUT[await mcp.logout(name, tenant=tenant)])


def _show_address(url: str) -> None:
    say(f"To log in, open {exact(url)}")


def _find(server: str | None, config: str | None, agent: str | None) -> tuple[MCP[Any], str | None]:
    """Return the capability that has the server, and the server's name in it."""
    if config and agent:
        raise UserError("Give --config or --agent, not both.")
    if config:
        return MCP(config=config), server
    if agent:
        return _find_in_agent(server, agent)
    if not (server and "://" in server):
        raise UserError("Give the server's URL, or its name with --config FILE or --agent AGENT.")
    return MCP(server), None


def _find_in_agent(server: str | None, agent: str) -> tuple[MCP[Any], str]:
    parts = (part for each in load(agent).capabilities for part in as_capability(each)._contributions())
    sources = (source for part in parts for source in part.sources)
    found = {name: source for source in sources if isinstance(source, MCP) for name in source.server_names}
    if not found:
        raise UserError(f"{agent} has no MCP capability. For one that a function makes, give its URL.")
    if server is None and len(found) > 1:
        raise UserError(f"Name one of the MCP servers: {', '.join(found)}.")
    name = server or next(iter(found))
    if name not in found:
        raise UserError(f"There is no MCP server {name!r:.80}. {did_you_mean(name, found)}")
    return found[name], name
