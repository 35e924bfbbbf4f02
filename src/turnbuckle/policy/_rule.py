"""What every kind of rule shares: an effect that it is for, and a form as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Self

from turnbuckle._text import to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.policy import _check
from turnbuckle.policy._glob import has_wildcard


def names_effect(pattern: str, effect: str) -> bool:
    return fnmatchcase(effect, pattern) if has_wildcard(pattern) else effect == pattern


@dataclass(frozen=True, init=False, eq=False, repr=False)  # Each kind of rule generates its own.
class Rule:
    """A rule about the effects that `effect` names. It may be a glob."""

    effect: str

    _noun: ClassVar[str]
    _required: ClassVar[tuple[str, ...]] = ("effect",)
    _may_be_blank: ClassVar[tuple[str, ...]] = ("reason", "id")

    def is_for(self, effect: str) -> bool:
        """Whether the rule applies to `effect`.

        A restricting rule ignores case, so that no spelling escapes it.
        """
        return names_effect(self.effect.lower(), effect.lower())

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_dict, (self.to_dict(),)

    def to_dict(self) -> dict[str, Any]:
        terms = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: to_plain(value) for name, value in terms.items() if value}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        terms = _check.keys(cls._noun, data, [field.name for field in fields(cls)], cls._required)
        for name, value in terms.items():
            if value is None and name not in cls._may_be_blank:  # a blank in YAML must not lift a limit
                with _check.inside(name):
                    raise UserError(f"{cls._noun}'s {name!r} is blank. Give it a value, or leave it out.")
        return cls(**terms)
