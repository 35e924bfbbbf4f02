"""Declares the effects and targets of other programs' tools, which declare none themselves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any, Self

from turnbuckle._text import to_json, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.policy import _check
from turnbuckle.policy._arguments import check_path, follow
from turnbuckle.policy._glob import has_wildcard


@dataclass(frozen=True, init=False)
class ToolTerms:
    """The options that `@tool` would declare, for a tool that is not yours.

    `effects=[]` says that it has no effects.

    `target` names the argument that says what a call acts on. It may be a dotted path, or a list of arguments
    such as `["to", "cc"]`.
    """

    effects: tuple[str, ...]
    target: tuple[str, ...]
    requires_approval: bool
    idempotent: bool
    once: bool
    untrusted: bool

    def __init__(
        self,
        effects: str | Iterable[str],
        *,
        target: str | Iterable[str] = (),
        requires_approval: bool = False,
        idempotent: bool = False,
        once: bool = False,
        untrusted: bool = False,
    ) -> None:
        with _check.inside("effects"):
            effects = tuple(dict.fromkeys(map(_exact_effect, _check.texts("a tool's effects", effects))))
        with _check.inside("target"):
            target = tuple(check_path("A tool's target", path) for path in _check.texts("target", target))
        flags = {"requires_approval": requires_approval, "idempotent": idempotent}
        for name, value in (flags | {"once": once, "untrusted": untrusted}).items():
            with _check.inside(name):
                vars(self)[name] = _check.instance(name, value, bool)
        if once and not (target and effects):
            with _check.inside("once"):
                raise UserError(
                    "`once` remembers what a tool has acted on, so it needs effects and a target."
                )
        vars(self).update(effects=effects, target=target)

    def targets(self, args: Mapping[str, Any]) -> tuple[str, ...]:
        """What a call with these arguments acts on. An argument that is absent or null adds nothing."""
        values = (to_plain(value) for path in self.target for value in follow(args, path.split(".")))
        return tuple(
            value if isinstance(value, str) else to_json(value).decode()
            for value in values
            if value is not None
        )

    def to_dict(self) -> dict[str, Any]:
        terms = {field.name: to_plain(getattr(self, field.name)) for field in fields(self)}
        return {name: value for name, value in terms.items() if value or name == "effects"}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls(**_check.keys("A tool", data, [field.name for field in fields(cls)], ["effects"]))


def _exact_effect(name: str) -> str:
    return _check.effect("Each of a tool's effects", name, exact=True)


def check_tools_map(tools: object) -> dict[str, ToolTerms]:
    with _check.inside("tools"):
        if not isinstance(tools, Mapping):
            raise UserError(f"`tools` maps each tool's name to its terms. It is not {tools!r:.80}.")
        for name, terms in tools.items():
            with _check.inside(name):
                if "," in _check.text("A tool's name", name) or "|" in name or name != name.strip():
                    raise UserError(f"{name!r:.80} is not one tool's name or glob. Give each its own entry.")
                _check.instance(f"The entry for the tool {name!r:.80}", terms, ToolTerms)
    return dict(tools)


def look_up(tools: Mapping[str, ToolTerms], name: str) -> ToolTerms | None:
    if name in tools:
        return tools[name]
    matching = [pattern for pattern in tools if has_wildcard(pattern) and fnmatchcase(name, pattern)]
    return tools[max(matching, key=lambda glob: len(glob.replace("*", "")))] if matching else None
