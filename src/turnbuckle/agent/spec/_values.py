"""Reads the values that are special to specs: paths, references to code, agents and capabilities."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_origin

from turnbuckle._documents.place import Place
from turnbuckle._documents.values import NotThis, Reader
from turnbuckle.agent._agent import Agent
from turnbuckle.agent.spec._capabilities import Catalogue, signature_of
from turnbuckle.agent.spec._references import locate, resolve, split
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.capabilities.combined import as_capability


@dataclass(frozen=True)
class SpecReader(Reader):
    catalogue: Catalogue
    load_agent: Callable[[Any, Place], Any]

    classes = ((AbstractCapability, "capability"), (Agent, "agent"))

    def _path(self, value: Any, hint: Any, place: Place) -> Any:
        path = value if hasattr(value, "__fspath__") else self._text(value, str, place)
        if not path:
            raise NotThis
        return locate(path, place.folder)

    def _record(self, value: Any, hint: Any, place: Place) -> Any:
        if isinstance(value, Mapping) or issubclass(get_origin(hint) or hint, dict):
            return super()._record(value, hint, place)
        return self._reference(value, hint, place)

    def _reference(self, value: Any, hint: Any, place: Place) -> Any:
        """Read an object that YAML cannot express, given as `file.py:name` or directly from Python."""
        wanted = get_origin(hint) or hint
        found = value
        if isinstance(value, str):
            if not split(reference := place.expand(value))[1]:
                raise NotThis
            with place.blamed():
                found = resolve(reference, place.folder)
        # `isinstance` cannot check a protocol, so the code that uses the value must.
        with suppress(TypeError):
            if not isinstance(found, wanted):
                if found is value:
                    raise NotThis
                name = "function" if wanted is Callable else wanted.__name__
                raise place.error(f"{value!r:.80} is a {type(found).__name__}, not a {name}.")
        return found

    def _agent(self, value: Any, hint: Any, place: Place) -> Any:
        if isinstance(value, get_origin(hint) or hint):
            return value
        is_handoff = isinstance(value, Mapping) and "agent" in value
        if is_handoff or not (isinstance(value, str | Mapping) or hasattr(value, "_place")):
            raise NotThis
        return self.load_agent(value, place)

    def _capability(self, value: Any, hint: Any, place: Place) -> AbstractCapability[Any]:
        if isinstance(value, AbstractCapability):
            return value
        if callable(value) or (isinstance(value, str) and split(value)[1]):
            found = self._reference(value, object, place)
            with place.blamed():
                return as_capability(found)
        if isinstance(value, str):
            value = {value: None}
        if not isinstance(value, Mapping) or not value:
            raise NotThis
        (name, given), *more = value.items()
        if more:
            raise (place / more[0][0]).error(
                f"An entry names one capability. Indent this under {name} if it is one of its options, "
                "or start a new entry with '- '."
            )
        with (place := place / name).blamed():
            cls = self.catalogue.find(name)
            takes, first = signature_of(cls)
            if given is None or isinstance(given, Mapping):
                return cls.from_spec(**self.keywords(given or {}, takes, place))
            if missing := sorted(takes.required - {first}):
                raise place.error(f"Give {name} its options by name, {missing[0]!r} among them.")
            if first is None:
                raise place.error(f"Give {name} its options by name: {', '.join(takes.hints)}.")
            return cls.from_spec(self.read(given, takes.hints.get(first, Any), place))
