"""`MCP`: the tools of Model Context Protocol servers, called through the gate or by the provider."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

from msgspec.structs import replace

from turnbuckle._sync import run_sync
from turnbuckle._text import did_you_mean
from turnbuckle.capabilities._bounded import MAX_OUTPUT, check_limits, check_lists, clip
from turnbuckle.capabilities._mcp.endpoint import Server, check_url, default_name
from turnbuckle.capabilities._mcp.link import Connector
from turnbuckle.capabilities._mcp.oauth import LoginStore, MCPOAuth
from turnbuckle.capabilities._mcp.servers import read_servers
from turnbuckle.capabilities._mcp.toolset import ServerTools
from turnbuckle.capabilities._mcp.translate import MAX_NAME, legal, prefixes
from turnbuckle.capabilities._prefix_tools import noting
from turnbuckle.capabilities.abstract import AbstractCapability, Instructions, NativeToolSource
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import MCPLoginRequiredError, MissingExtraError, UserError
from turnbuckle.native_tools import MCPServerTool
from turnbuckle.toolsets import AbstractToolset
from turnbuckle.turn.run_context import AgentDepsT, RunContext


class MCP(AbstractCapability[AgentDepsT]):
    """Adds the tools of the server at `url`, started by `command`, or listed in the file `config`.

    `config` is an `mcpServers` file. A call has the effect `mcp.call` on the target `server/tool`, where
    `server` is `id` or its key in the file. This capability grants that effect, except for tools that their
    server marks destructive.

    A call that fails may have acted first, so repeating it asks. `safe_to_repeat` names the tools that only
    read or do no harm twice, or is True for all of them.

    A server is connected while a turn uses it. To stay connected between turns, use `with` or `async with`.
    These blocks may nest or overlap, in any task or thread. A server that dies meanwhile is started again.

    A server that uses OAuth gets the token of a stored `login`, or of the service that `oauth` describes.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        command: str | None = None,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        cwd: Path | str | None = None,
        config: Path | str | None = None,
        required: bool = True,
        native: bool = False,
        local: bool | None = None,
        authorization_token: str | None = None,
        headers: Mapping[str, str] | None = None,
        oauth: MCPOAuth | bool = True,
        login_store: Path | str | LoginStore | None = None,
        allowed_tools: Sequence[str] | None = None,
        blocked_tools: Sequence[str] = (),
        safe_to_repeat: Sequence[str] | bool = False,
        tool_prefix: str | bool | None = None,
        include_instructions: bool = True,
        elicit: Callable[[str, dict[str, Any]], Mapping[str, Any] | None] | None = None,
        timeout: float = 300,
        startup_timeout: float = 60,
        max_output: int = MAX_OUTPUT,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        check_limits("MCP", timeout=timeout, startup_timeout=startup_timeout, max_output=max_output)
        check_lists("MCP", args=args, allowed_tools=allowed_tools, blocked_tools=blocked_tools)
        if not isinstance(safe_to_repeat, bool):
            check_lists("MCP", safe_to_repeat=safe_to_repeat)
            safe_to_repeat = tuple(safe_to_repeat or ())
        if sum(map(bool, (url, command, config))) != 1:
            raise UserError("MCP takes exactly one of url=, command= and config=.")
        _only_with("url=", url, native=native, headers=headers, authorization_token=authorization_token)
        _only_with("command=", command, args=args, env=env, cwd=cwd)
        _only_with("native=True", native, **{"local=False": local is False})
        _only_with("id=", self.id or config, **{"tool_prefix=True": tool_prefix is True})
        if native and blocked_tools:
            raise UserError("A provider cannot be given blocked_tools. With native=True, use allowed_tools.")
        if not isinstance(oauth, bool):
            _check_oauth(oauth, url, native, authorization_token, headers)
        if not native and find_spec("mcp") is None:
            raise MissingExtraError("MCP", "mcp")

        if config:
            servers = read_servers(Path(config).expanduser(), required=required)
            servers = servers if oauth else [replace(server, oauth=None) for server in servers]
        else:
            bearer = {"Authorization": f"Bearer {authorization_token}"} if authorization_token else {}
            words = tuple(map(str, args))
            url = url and check_url(url.strip(), "MCP")
            server = Server(
                name=self.id or default_name(url, command, words),
                url=url,
                headers={**_texts(headers), **bearer},
                oauth=MCPOAuth() if oauth is True else oauth or None,
                required=required,
                command=command and str(command),
                args=words,
                env=_texts(env),
                cwd=str(Path(cwd).expanduser()) if cwd else None,
            )
            servers = [server]
        if isinstance(login_store, Path | str):
            login_store = Path(login_store).expanduser().absolute()
        self._connectors = {
            server.name: Connector(
                server=server, startup_timeout=startup_timeout, elicit=elicit, login_store=login_store
            )
            for server in servers
        }
        self._native = native
        self._local = local is not False
        self._include_instructions = include_instructions
        self._tools = ServerTools(
            connectors=dict(zip(self._connectors.values(), _prefixes(servers, tool_prefix), strict=True)),
            allowed=None if allowed_tools is None else tuple(allowed_tools),
            blocked=tuple(blocked_tools),
            safe_to_repeat=safe_to_repeat,
            timeout=timeout,
            max_output=max_output,
            is_local=lambda ctx: self._provider_side(ctx) is None,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copied agent shares the connections."""
        return self

    def __repr__(self) -> str:
        return f"MCP({', '.join(map(repr, self._connectors))})"

    @property
    def server_names(self) -> tuple[str, ...]:
        return tuple(self._connectors)

    async def __aenter__(self) -> Self:
        await self._tools.__aenter__()
        try:
            if not (self._native or self.defer_loading):
                # Only tenants may have logins. A turn that lacks one raises later.
                with suppress(MCPLoginRequiredError):
                    await self._tools.list_tools()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._tools.__aexit__()

    def __enter__(self) -> Self:
        return run_sync(self.__aenter__())

    def __exit__(self, *exc_info: object) -> None:
        run_sync(self.__aexit__())

    async def login(
        self,
        server: str | None = None,
        *,
        tenant: str | None = None,
        scopes: Sequence[str] = (),
        open_url: Callable[[str], object] | None = None,
    ) -> None:
        """Have a person log in to the server in this machine's browser, and store the tokens.

        Args:
            server: Its name, if `config` has several.
            tenant: The tenant whose turns use this login. By default, the turns that have no tenant.
            scopes: Scopes to ask for besides the usual ones and those already granted.
            open_url: Called in a thread with the address to visit, in place of opening the browser.
        """
        check_lists("MCP.login", scopes=scopes)
        await self._connector(server).log_in(tenant, scopes, open_url)

    def login_sync(
        self,
        server: str | None = None,
        *,
        tenant: str | None = None,
        scopes: Sequence[str] = (),
        open_url: Callable[[str], object] | None = None,
    ) -> None:
        run_sync(self.login(server, tenant=tenant, scopes=scopes, open_url=open_url))

    async def logout(
        self, server: str | None = None, *, tenant: str | None = None
    ) -> Literal["revoked", "deleted", "absent"]:
        """Delete a stored login. "deleted" means that the authorization server did not also revoke it."""
        connector = self._connector(server)
        return await connector.logins.log_out(connector.server.resolved(), tenant)

    def logout_sync(
        self, server: str | None = None, *, tenant: str | None = None
    ) -> Literal["revoked", "deleted", "absent"]:
        return run_sync(self.logout(server, tenant=tenant))

    def _connector(self, name: str | None) -> Connector:
        if find_spec("mcp") is None:
            raise MissingExtraError("An MCP login", "mcp")
        if name is None and len(self._connectors) == 1:
            (name,) = self._connectors
        if name is None:
            raise UserError(f"Name one of the MCP servers: {', '.join(self._connectors)}.")
        if name not in self._connectors:
            raise UserError(f"There is no MCP server {name!r:.80}. {did_you_mean(name, self._connectors)}")
        return self._connectors[name]

    def get_toolset(self) -> AbstractToolset[AgentDepsT]:
        return self._tools

    def get_required_features(self) -> Iterable[RuntimeCapability]:
        return (RuntimeCapability.MCP_TOOLS,)

    def get_native_tools(self) -> Sequence[NativeToolSource]:
        return (self._provider_side,) if self._native else ()

    def get_instructions(self) -> Instructions:
        return self._instructions if self._include_instructions else None

    async def _instructions(self, ctx: RunContext[Any]) -> str | None:
        if self._provider_side(ctx):
            return None
        # A deferred capability is asked for instructions before tools, so connect now.
        await ctx.turn.enter(self._tools)
        texts = []
        for link, prefix in (await self._tools.links_for(ctx)).prefixes.items():
            if text := clip(await link.instructions() or "", self._tools.max_output):
                await ctx.turn.label(f"the instructions of the MCP server {link.server.name}")
                texts.append(noting(f"{prefix}_", text) if prefix else text)
        return "\n\n".join(texts)

    def _provider_side(self, ctx: RunContext[Any]) -> MCPServerTool | None:
        """Return the native tool that lets the provider call the server, if it was requested and can work."""
        if not self._native:
            return None
        server = next(iter(self._connectors.values())).server.resolved()
        headers = dict(server.headers)
        is_bearer = headers.get("Authorization", "").startswith("Bearer ")
        token = headers.pop("Authorization").removeprefix("Bearer ") if is_bearer else None
        tool = MCPServerTool(
            id=legal(server.name)[-MAX_NAME:],
            url=server.url or "",
            authorization_token=token,
            headers=headers or None,
            allowed_tools=self._tools.allowed,
            description=self.description if isinstance(self.description, str) else None,
        )
        if ctx.model is not None and ctx.model.supports_native_tool(tool):
            return tool
        if not self._local:
            raise UserError(
                f"This model's provider cannot call the MCP server {server.name!r}. "
                "Drop local=False, so that it is called from here."
            )
        if find_spec("mcp") is None:
            raise MissingExtraError("MCP, on a model whose provider cannot call the server,", "mcp")
        return None


def _only_with(needed: str, present: object, **options: object) -> None:
    for name, value in options.items():
        if value and not present:
            raise UserError(f"MCP takes {name} only with {needed}.")


def _check_oauth(
    oauth: object, url: str | None, native: bool, token: str | None, headers: Mapping[str, str] | None
) -> None:
    if not isinstance(oauth, MCPOAuth):
        raise UserError(f"MCP takes oauth=MCPOAuth(...) or oauth=False, not a {type(oauth).__name__}.")
    _only_with("url=", url, oauth=oauth)
    if native:
        raise UserError("A provider is never given OAuth tokens. With native=True, use authorization_token.")
    if token or "authorization" in map(str.lower, headers or ()):
        raise UserError("MCP takes oauth= or a token of your own, not both.")


def _texts(values: Mapping[str, object] | None) -> dict[str, str]:
    return {name: str(value) for name, value in (values or {}).items()}


def _prefixes(servers: Sequence[Server], given: str | bool | None) -> Sequence[str | None]:
    """Return each server's tool prefix. A file's servers are prefixed by name, even if it has only one."""
    named = given is True or (given is not False and any(server.file for server in servers))
    own = prefixes([server.name for server in servers]) if named else [""] * len(servers)
    if given is False and len(servers) > 1:
        raise UserError("The tools of several servers need prefixes. Drop tool_prefix=False.")
    outer = legal(given) if given and isinstance(given, str) else ""
    return ["_".join(filter(None, (outer, prefix))) or None for prefix in own]
