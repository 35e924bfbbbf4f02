"""`AgentSpec`: an agent as plain data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from turnbuckle._documents.file import read
from turnbuckle._documents.place import Origin, Place
from turnbuckle._documents.values import refuse_unknown, without_notes
from turnbuckle._ported import SPEC_KEYS
from turnbuckle.agent.spec._capabilities import CapabilityType, Catalogue
from turnbuckle.agent.spec._json_schema import json_schema
from turnbuckle.agent.spec._shapes import SpecEntry


@dataclass(kw_only=True)
class AgentSpec:
    """An agent as plain data. None is the same as leaving a key out.

    A spec holds its values as they were written. They are validated, `${VARIABLES}` are expanded and files
    are imported only when `Agent.from_spec` builds the agent.
    """

    model: str | None = None
    llm: str | None = None
    name: str | None = None
    description: str | None = None
    """The description that other agents see when they may hand off to this one."""
    instructions: str | Sequence[str] | None = None
    tools: Sequence[Any] | None = None
    capabilities: Sequence[Any] | None = None
    handoffs: Sequence[Any] | None = None
    runtime: str | bool | Sequence[str] | Mapping[str, Any] | None = None
    models: Mapping[str, Mapping[str, str]] | None = None
    providers: Mapping[str, Mapping[str, str]] | None = None
    model_settings: Mapping[str, Any] | None = None
    retries: int | Mapping[str, int] | None = None
    usage_limits: Mapping[str, int | None] | None = None
    deps_schema: Mapping[str, Any] | None = None
    """The JSON Schema of `deps`. With it, `{{name}}` in the instructions is filled in from them."""
    output_schema: Mapping[str, Any] | None = None
    policy: Mapping[str, Any] | None = None
    store: str | None = None
    _place: Place = field(default_factory=lambda: Place(Origin()), compare=False)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file: JSON if its name ends in `.json`, else YAML. Raises `SpecError`."""
        data, origin = read(path)
        return cls._at(data, Place(origin))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls._at(data, Place(Origin()))

    @classmethod
    def _at(cls, data: Any, place: Place) -> Self:
        if not isinstance(data, Mapping):
            found = "is empty" if data is None else f"is {'text' if isinstance(data, str) else 'not one'}"
            raise place.error(f"A spec is a mapping with keys such as 'model: test', but this {found}.")
        keys = without_notes(data)
        for key in keys:
            if key in SPEC_KEYS:
                raise (place / key).error(f"Unknown key. {SPEC_KEYS[key]}")
        refuse_unknown(keys, list(SpecEntry.__annotations__), place)
        return cls(**keys, _place=place)

    def __repr__(self) -> str:  # the values may hold API keys, so show only their names
        return f"AgentSpec({', '.join(f'{key}=...' for key in self.to_dict())})"

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key in SpecEntry.__annotations__ if (value := getattr(self, key)) is not None}

    def to_file(
        self,
        path: str | os.PathLike[str],
        fmt: Literal["yaml", "json"] | None = None,
        schema_path: str | os.PathLike[str] | None = "./{stem}_schema.json",
        custom_capability_types: Sequence[CapabilityType] = (),
    ) -> None:
        """Write the spec, as JSON if the name ends in `.json` or else as YAML, and its schema for editors.

        `schema_path` is relative to the file. Values are written as they are, so `${VARIABLES}` are not
        expanded.
        """
        from turnbuckle.agent.spec._writing import write_spec

        schema = None if schema_path is None else (schema_path, self.json_schema(custom_capability_types))
        write_spec(self.to_dict(), path, fmt, schema)

    @staticmethod
    def json_schema(custom_capability_types: Sequence[CapabilityType] = ()) -> dict[str, Any]:
        """A JSON Schema of spec files, for editors. Installed capabilities are named but not imported."""
        return json_schema(Catalogue(custom_capability_types))

    model_json_schema_with_capabilities = json_schema
