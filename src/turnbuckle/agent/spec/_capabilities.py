"""Finds a capability's class by the name that a spec gives it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from turnbuckle import capabilities
from turnbuckle._documents.hints import Parameters, parameters
from turnbuckle._text import did_you_mean
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.exceptions import MissingExtraError, UserError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "turnbuckle.capabilities"

CapabilityType: TypeAlias = type[AbstractCapability[Any]]


class Catalogue:
    """Looks up capability types by name: custom, then built-in, then installed. Each is imported on use."""

    def __init__(self, custom: Iterable[CapabilityType] = ()) -> None:
        self._custom: dict[str, CapabilityType] = {}
        for cls in custom:
            if not _is_capability(cls):
                raise UserError(
                    f"custom_capability_types takes subclasses of AbstractCapability, not {cls!r}."
                )
            if (name := cls.get_serialization_name()) is None:
                raise UserError(f"{cls.__name__} has no serialization name, so no spec can name it.")
            if self._custom.setdefault(name, cls) is not cls:
                raise UserError(f"Two of custom_capability_types are named {name!r}. Keep one.")

    @cached_property
    def installed(self) -> dict[str, EntryPoint]:
        from importlib.metadata import entry_points

        return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}

    def find(self, name: str) -> CapabilityType:
        if name in self._custom:
            return self._custom[name]
        if name in capabilities.__all__ and _is_capability(cls := getattr(capabilities, name)):
            if cls is AbstractCapability or cls.get_serialization_name() is None:
                raise UserError(f"{name} is made in Python. Make it there, and list it as 'file.py:name'.")
            return cls
        if name not in self.installed:
            raise UserError(
                f"Unknown capability. {did_you_mean(name, [*dict(self.known()), *self.installed])} "
                "Your own need custom_capability_types= or an entry point."
            )
        if not _is_capability(cls := self.installed[name].load()):
            raise UserError(f"Its entry point, {self.installed[name].value}, is not a capability's class.")
        return cls

    def known(self) -> Iterator[tuple[str, CapabilityType]]:
        """The built-in and custom types that a spec may name."""
        for name in capabilities.__all__:
            try:
                cls = getattr(capabilities, name)
            except MissingExtraError:
                continue
            if _is_capability(cls) and cls is not AbstractCapability and cls.get_serialization_name():
                yield name, cls
        yield from self._custom.items()


def signature_of(cls: CapabilityType) -> tuple[Parameters, str | None]:
    """Return the parameters of `cls.from_spec`, and the name of the one that takes a bare value."""
    overridden = inspect.getattr_static(cls, "from_spec") is not vars(AbstractCapability)["from_spec"]
    maker = cls.from_spec if overridden else cls
    declared = inspect.signature(maker).parameters.values()
    return parameters(maker), next((p.name for p in declared if p.kind <= p.VAR_POSITIONAL), None)


def _is_capability(value: object) -> TypeGuard[CapabilityType]:
    return isinstance(value, type) and issubclass(value, AbstractCapability)
