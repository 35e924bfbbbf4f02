"""Defines `ToolSearch`, which keeps tools out of the request until the model has searched for them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from msgspec.structs import replace

from turnbuckle.capabilities._calling import value_of
from turnbuckle.capabilities._deferred import SEARCHER
from turnbuckle.capabilities._prepare import ToolChoice, chooses
from turnbuckle.capabilities.abstract import AbstractCapability, Contribution
from turnbuckle.exceptions import ModelRetry, UserError
from turnbuckle.tools import Tool
from turnbuckle.turn.definitions import ToolDefinition
from turnbuckle.turn.run_context import AgentDepsT, RunContext

if TYPE_CHECKING:
    from turnbuckle.capabilities._ranking import Index

SearchFunc: TypeAlias = Callable[
    [RunContext[Any], Sequence[str], Sequence[ToolDefinition]], Sequence[str] | Awaitable[Sequence[str]]
]

_DESCRIPTION = "Find more tools. Many are hidden until you search, so search before you say that you cannot."
_QUERIES = "A few keywords for each thing that you need a tool to do."


@dataclass(eq=False)
class ToolSearch(AbstractCapability[AgentDepsT]):
    """Configures `search_tools`, which an agent has whenever one of its tools has `defer_loading=True`."""

    strategy: Literal["bm25", "keywords"] | SearchFunc | None = None
    """A function `(ctx, queries, tool_defs)` that returns names, best first. Both strings select BM25."""
    max_results: int = 10
    tool_description: str | None = None
    parameter_description: str | None = None
    _: KW_ONLY
    tools: ToolChoice = ()
    """More tools to hide, as if they had `defer_loading=True`."""

    _latest: _HiddenTools | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.strategy) and self.strategy not in (None, "bm25", "keywords"):
            raise UserError(f"ToolSearch's strategy is 'bm25' or a function, not {self.strategy!r}.")
        if type(self.max_results) is not int or self.max_results < 1:
            raise UserError(f"ToolSearch's max_results is a whole number from 1, not {self.max_results!r}.")
        if callable(self.tools):
            raise UserError(
                "ToolSearch's tools is 'all', names or metadata. "
                "To choose with a function, set defer_loading on the definitions in PrepareTools."
            )

    def _contributions(self) -> list[Contribution]:
        (own,) = super()._contributions()
        return [replace(own, search=self)]

    def _hides(self, definition: ToolDefinition) -> bool:
        return bool(self.tools) and chooses(self.tools, definition)

    def _tool_over(self, definitions: list[ToolDefinition]) -> Tool:
        hidden = self._latest  # kept so that the index is built once while the tools stay the same
        if hidden is None or hidden.definitions != definitions:
            hidden = self._latest = _HiddenTools(self, definitions)
        return hidden.tool


class _HiddenTools:
    """The hidden tools of one step, and the tool that searches them."""

    def __init__(self, options: ToolSearch[Any], definitions: list[ToolDefinition]) -> None:
        self.definitions = definitions
        self._options = options
        queries = {
            "type": "array",
            "items": {"type": "string"},
            "description": options.parameter_description or _QUERIES,
        }
        schema = {"type": "object", "properties": {"queries": queries}, "required": ["queries"]}
        description = options.tool_description or _DESCRIPTION
        tool = Tool.from_schema(self._search, SEARCHER, description, schema, takes_ctx=True, idempotent=True)
        self.tool = tool.replace(brings_grant=True)

    @cached_property
    def _index(self) -> Index:
        from turnbuckle.capabilities._ranking import Index  # its patterns are slow to compile

        return Index(self.definitions)

    async def _search(self, ctx: RunContext[Any], queries: list[str], **_: Any) -> str:
        if not any(query.strip() for query in queries):
            raise ModelRetry("Give at least one query with a keyword in it.")
        strategy, limit = self._options.strategy, self._options.max_results
        if callable(strategy):
            names = await value_of(strategy, ctx, queries, tuple(self.definitions))
        else:  # interleave the queries' results, so that a broad query cannot crowd out the others
            names = chain.from_iterable(zip_longest(*(self._index.best(query, limit) for query in queries)))
        known = {each.name: each.description or "" for each in self.definitions}
        found = [name for name in dict.fromkeys(names) if name in known][:limit]
        if not found:
            return "No tool matches. Try other words."
        lines = (f"- {name}: {' '.join(known[name].split()):.200}".rstrip(": ") for name in found)
        return "\n".join(["You can now call these tools:", *lines])
