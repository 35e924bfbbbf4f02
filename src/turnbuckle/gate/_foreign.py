"""Describes a tool that another program owns and runs, and that the gate knows only by name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from turnbuckle._text import to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.policy import Policy, ToolTerms

MAX_TOOL_NAME = 200

UNKNOWN = ToolTerms("tool.unknown")
"""The terms of a tool that nobody has described.

Its effect has no grant by default, so a call needs approval.
"""
_MCP = ToolTerms("mcp.call", untrusted=True)


@dataclass(frozen=True)
class ForeignTool:
    """Stands in for a `Tool` when an agent CLI, an MCP server or another framework runs the call.

    The policy's `tools:` entry for `name` says what the tool does. If there is none, `terms` does.
    """

    name: str
    terms: ToolTerms = UNKNOWN
    known_targets: tuple[str, ...] | None = None
    """What this one call acts on, if `terms.target` cannot say, as with the files that a patch changes."""
    folder: str | None = None
    """The absolute path that the call's relative paths start from."""

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and 0 < len(name) <= MAX_TOOL_NAME and name.isprintable()):
            raise UserError(f"A tool's name is 1 to {MAX_TOOL_NAME} printable characters, not {name!r:.80}.")

    @classmethod
    def of_mcp(cls, server: str, tool: str) -> ForeignTool:
        """A tool of an MCP server. A policy names it `mcp__SERVER__TOOL`, and a grant `SERVER/TOOL`."""
        target = f"{server.replace('%', '%25').replace('/', '%2F')}/{tool}"
        return cls(f"mcp__{server}__{tool}", _MCP, (target,))

    @property
    def is_unmapped_mcp(self) -> bool:
        return self.terms == _MCP and self.known_targets is not None

    @property
    def takes_changed_args(self) -> bool:
        """Whether the gate could tell what the call acts on, if an approver changed its arguments."""
        return self.known_targets is None or self.is_unmapped_mcp

    def under(self, policy: Policy) -> ForeignTool:
        """Return the tool as `policy` describes it. Naming a tool there does not make its results trusted."""
        if (terms := policy.tool(self.name)) is None:
            return self
        if self.untrusted or policy.distrusts(self.effects):
            terms = replace(terms, untrusted=True)
        return replace(self, terms=terms, known_targets=None)

    def validate(self, args: Mapping[str, Any], earlier: object = None) -> dict[str, Any]:
        """The gate has no schema for the tool, so it takes the arguments as they are."""
        plain: dict[str, Any] = to_plain(args)
        return plain

    def targets(self, args: Mapping[str, Any]) -> tuple[str, ...]:
        targets = self.terms.targets(args) if self.known_targets is None else self.known_targets
        if self.folder is None or not all(effect.startswith("file.") for effect in self.effects):
            return targets
        # Some tools expand "~" or take a URL. Those stay as written, so that no path pattern covers them.
        return tuple(
            each if each.startswith("~") or "://" in each else os.path.join(self.folder, each)  # noqa: PTH118
            for each in targets
        )

    @property
    def effects(self) -> tuple[str, ...]:
        return self.terms.effects

    @property
    def idempotent(self) -> bool:
        return self.terms.idempotent

    @property
    def untrusted(self) -> bool:
        return self.terms.untrusted
