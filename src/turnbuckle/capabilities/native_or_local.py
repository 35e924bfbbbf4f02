"""Capabilities for native tools, which the provider runs, with an optional local fallback."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, Self, TypeAlias

import msgspec

from turnbuckle._text import did_you_mean
from turnbuckle.capabilities.abstract import AbstractCapability, NativeToolSource
from turnbuckle.config import RuntimeCapability
from turnbuckle.exceptions import UserError
from turnbuckle.native_tools import AbstractNativeTool, MCPServerTool
from turnbuckle.tools import Tool
from turnbuckle.toolsets import AbstractToolset, FunctionToolset
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.run_context import AgentDepsT, RunContext

__all__ = ["NativeOrLocalTool", "NativeTool"]

Local: TypeAlias = Callable[..., Any] | AbstractToolset[Any]


@dataclass(eq=False)
class NativeTool(AbstractCapability[AgentDepsT]):
    """Adds a provider-side tool, or a function of `ctx` that returns one or None at each step."""

    tool: NativeToolSource

    def __post_init__(self) -> None:
        _check_source(self.tool)

    @classmethod
    def from_spec(
        cls,
        tool: str | Mapping[str, Any] | None = None,
        *,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool = False,
        **fields: Any,
    ) -> Self:
        """Build from a tool's kind, or from its `kind` and fields, given directly or under `tool`."""
        if fields.get("kind") == MCPServerTool.kind and id:
            fields["id"] = id
        given = {**({"kind": tool} if isinstance(tool, str) else tool or {}), **fields}
        return cls(_from_plain(given), id=id, description=description, defer_loading=defer_loading)

    def get_native_tools(self) -> Sequence[NativeToolSource]:
        return (self.tool,)

    def get_required_features(self) -> Sequence[RuntimeCapability]:
        return _features(self.tool)


class NativeOrLocalTool(AbstractCapability[AgentDepsT]):
    """Offers `native` to a model that supports it and `local` to any other, choosing at each step.

    A runtime that calls its model itself, such as an agent CLI, gets `local`. With no `local`, a model or
    runtime that lacks the native tool is refused.
    """

    def __init__(
        self,
        *,
        native: NativeToolSource | bool = False,
        local: Local | bool | None = None,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        if native is False and not local:
            raise UserError(f"{type(self).__name__} has no native tool, so it needs local=.")
        if local and not (callable(local) or isinstance(local, AbstractToolset)):
            raise UserError(f"local= is a function, a tool or a toolset, not {local!r:.80}.")
        self.native = None if native is False else _check_source(native)
        self.local = None if isinstance(local, bool) else local

    @classmethod
    def from_spec(
        cls,
        *,
        native: str | Mapping[str, Any],
        local: Callable[..., Any] | None = None,
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool | None = None,
    ) -> Self:
        tool = _from_plain({"kind": native} if isinstance(native, str) else native)
        return cls(native=tool, local=local, id=id, description=description, defer_loading=defer_loading)

    def get_native_tools(self) -> Sequence[NativeToolSource]:
        if self.native is None:
            return ()
        return (self.native if self.local is None else self._chosen,)

    def get_required_features(self) -> Sequence[RuntimeCapability]:
        return _features(self.native) if self.local is None else ()

    def get_toolset(self) -> AbstractToolset[AgentDepsT] | None:
        if isinstance(self.local, AbstractToolset):
            return _Standby(self.local, self._standby)
        return None if self.local is None else FunctionToolset([self._standby(Tool.of(self.local))])

    async def _chosen(self, ctx: RunContext[Any]) -> AbstractNativeTool | None:
        """Return the native tool if this step should use it.

        After untrusted text the local tool is used, since only its calls can be held for approval.
        """
        if ctx.model is None or ctx.turn.after_untrusted:
            return None
        tool = await _settled(self.native(ctx)) if callable(self.native) else self.native
        return tool if tool is not None and ctx.model.supports_native_tool(tool) else None

    def _standby(self, tool: Tool) -> Tool:
        """Wrap a local tool so that it is left out of each step that uses the native tool."""

        async def prepare(ctx: RunContext[Any], definition: ToolDefinition) -> Any:
            if await self._chosen(ctx) is not None:
                return None
            return await _settled(tool.prepare(ctx, definition)) if tool.prepare else definition

        return tool if self.native is None else tool.replace(prepare=prepare)


class _Standby(AbstractToolset[Any]):
    def __init__(self, inner: AbstractToolset[Any], convert: Callable[[Tool], Tool]) -> None:
        self._inner = inner
        self._convert = convert

    async def __aenter__(self) -> Self:
        await self._inner.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._inner.__aexit__(*exc_info)

    async def get_tools(self, ctx: RunContext[Any]) -> Sequence[Tool]:
        return [self._convert(tool) for tool in await self._inner.get_tools(ctx)]


def _features(source: NativeToolSource | None) -> tuple[RuntimeCapability, ...]:
    """Return the features that a function source needs. For a fixed tool, the host infers them."""
    return (RuntimeCapability.NATIVE_HOOKS,) if callable(source) else ()


async def _settled(value: Any) -> Any:
    return await value if isawaitable(value) else value


def _check_source(source: Any) -> NativeToolSource:
    if isinstance(source, type) or not (isinstance(source, AbstractNativeTool) or callable(source)):
        raise UserError(f"A native tool is an instance such as WebSearchTool(), not {source!r:.80}.")
    checked: NativeToolSource = source
    return checked


def _from_plain(given: Mapping[str, Any]) -> AbstractNativeTool:
    kinds = {cls.kind: cls for cls in AbstractNativeTool.__subclasses__() if hasattr(cls, "kind")}
    fields = dict(given)
    if not isinstance(kind := fields.pop("kind", None), str) or kind not in kinds:
        raise UserError(f"Unknown kind of native tool {kind!r}. {did_you_mean(kind, kinds)}")
    known = kinds[kind].__struct_fields__
    for name in fields.keys() - known:
        raise UserError(f"The native tool {kind} has no field {name!r}. {did_you_mean(name, known)}")
    try:
        return msgspec.convert(fields, kinds[kind])
    except msgspec.ValidationError as error:
        raise UserError(f"The native tool {kind} is not valid: {error}.") from None
