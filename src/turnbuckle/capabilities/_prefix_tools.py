"""Defines `PrefixTools`, which renames a capability's tools."""

from __future__ import annotations

import re
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from turnbuckle.capabilities._calling import given_context, value_of
from turnbuckle.capabilities.abstract import AbstractCapability, Contribution, Instruction, Instructions
from turnbuckle.capabilities.wrapper import WrapperCapability
from turnbuckle.exceptions import UserError
from turnbuckle.hooks._hook import Hook
from turnbuckle.turn.run_context import AgentDepsT, RunContext

# Matches a tool's name in text. A plain word such as "search" may be prose, so it matches only in backticks.
# No part of a path matches.
_MENTION = re.compile(r"(?<=`)[\w-]+(?=[`(])|(?<![\w./-])(?=[\w-]*_)[\w-]++(?!/|\.\w)")


@dataclass(eq=False)
class PrefixTools(WrapperCapability[AgentDepsT]):
    """Offers the tools of `wrapped` as `<prefix>_<name>`.

    The `tools=` filters of its hooks are renamed to match. So are names in its instructions, if they contain
    an underscore or are in backticks.
    """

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

    def get_instructions(self) -> Instructions:
        return self._wrapped_parts()[0].instructions

    def _wrapped_parts(self) -> list[Contribution]:
        parts, prefix = super()._wrapped_parts(), f"{self.prefix}_"
        own = {part.prefix + tool.name for part in parts for tool in part.fixed_tools}
        more_to_come = any(part.changing_toolsets for part in parts)

        def following(hook: Hook) -> Hook:
            if hook.tools is None:
                return hook
            # An unknown name may be the agent's tool or one that a toolset adds later, so the hook matches
            # both the plain and the prefixed name.
            renamed = hook.tools if more_to_come else hook.tools & own
            return replace(hook, tools=(hook.tools - own) | {prefix + name for name in renamed})

        def prefixed(part: Contribution) -> Contribution:
            edit = partial(noting, prefix) if part.changing_toolsets else partial(_renaming, prefix, own)
            return replace(
                part,
                prefix=prefix + part.prefix,
                hooks=tuple(map(following, part.hooks)),
                instructions=tuple(_edited(each, edit) for each in part.instructions),
            )

        return list(map(prefixed, parts))


def noting(prefix: str, text: str) -> str:
    """Append a note about the prefix, for instructions about tools whose names are not known yet."""
    return f"{text}\n(Put `{prefix}` before the name of each of those tools.)"


def _renaming(prefix: str, names: Set[str], text: str) -> str:
    return _MENTION.sub(lambda word: prefix + word[0] if word[0] in names else word[0], text)


def _edited(instruction: Instruction, edit: Callable[[str], str]) -> Instruction:
    if isinstance(instruction, str):
        return instruction and edit(instruction)
    function = given_context(instruction)

    async def edited(ctx: RunContext[Any]) -> str | None:
        text = await value_of(function, ctx)
        return edit(str(text)) if text else None

    return edited
