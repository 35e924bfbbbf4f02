"""Renaming a capability's tools."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from turnbuckle.capabilities._composite import WrapperCapability
from turnbuckle.capabilities.abstract import AbstractCapability, Contribution
from turnbuckle.exceptions import UserError
from turnbuckle.hooks._hook import Hook
from turnbuckle.turn.run_context import AgentDepsT


@dataclass(eq=False)
class PrefixTools(WrapperCapability[AgentDepsT]):
    """Offers the tools of `wrapped` as `<prefix>_<name>`. Its hooks' `tools=` filters follow them."""

    prefix: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.prefix, str) and re.fullmatch(r"[A-Za-z0-9_-]+", self.prefix)):
            raise UserError(
                f"A prefix is ASCII letters, digits, underscores or hyphens, not {self.prefix!r}."
            )

    @classmethod
    def from_spec(
        cls,
        *,
        prefix: str,
        capability: AbstractCapability[Any],
        id: str | None = None,
        description: str | None = None,
        defer_loading: bool = False,
    ) -> PrefixTools[Any]:
        return cls(capability, prefix, id=id, description=description, defer_loading=defer_loading)

    def _wrapped_parts(self) -> list[Contribution]:
        parts, prefix = super()._wrapped_parts(), f"{self.prefix}_"
        own = {part.prefix + tool.name for part in parts for tool in part.fixed_tools}
        more_to_come = any(part.changing_toolsets for part in parts)

        def following(hook: Hook) -> Hook:
            if hook.tools is None:
                return hook
            # A name that is not known yet may be the agent's tool or a toolset's, so it guards both.
            renamed = hook.tools if more_to_come else hook.tools & own
            return replace(hook, tools=(hook.tools - own) | {prefix + name for name in renamed})

        return [
            replace(part, prefix=prefix + part.prefix, hooks=tuple(map(following, part.hooks)))
            for part in parts
        ]
