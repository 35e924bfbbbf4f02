"""A runner's matrix: how far it is trusted, and which effects it may have.

An unlisted effect needs a grant.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, get_args

import msgspec
from msgspec.structs import force_setattr

from turnbuckle._record import Record
from turnbuckle._text import to_json, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.policy import _check

SCHEMA = "turnbuckle.runner_capability_matrix"
VERSION = "0.1.0"

Support: TypeAlias = Literal["unsupported", "prompt-handoff", "supported"]
Mode: TypeAlias = Literal["fixture", "prompt-handoff", "live"]
Level: TypeAlias = Literal["low", "medium", "high"]
Posture: TypeAlias = Literal["deny-by-default", "prompt-for-approval", "allow-with-receipt"]


class _Part(Record, frozen=True, omit_defaults=False):
    @classmethod
    def _read(cls, data: object) -> Self:
        """The part itself, or the part that a mapping describes."""
        if isinstance(data, cls):
            return data
        required = [field.name for field in msgspec.structs.fields(cls) if field.required]
        return cls(**_check.keys(cls.__name__, data, cls.__struct_fields__, required))


class RunnerCapability(_Part, frozen=True):
    """A runner's support for one effect."""

    name: str
    support: Support
    grant_required: bool = True
    notes: str | None = None

    def __post_init__(self) -> None:
        _check.effect("RunnerCapability.name", self.name, exact=True, warns_of_dot=True)
        _check.choice(f"The support of {self.name!r}", self.support, get_args(Support))
        _check.instance(f"grant_required of {self.name!r}", self.grant_required, bool)
        if self.notes is not None:
            _check.instance(f"The notes of {self.name!r}", self.notes, str)


class RunnerMetadata(_Part, frozen=True, kw_only=True):
    """Identifies a runner. This is only descriptive: the matrix's entries and posture make the decisions."""

    id: str
    name: str
    adapter: str
    adapter_version: str = "unversioned"
    mode: Mode
    capabilities: Sequence[str] = ()
    metadata: Mapping[str, Any] = {}

    def __post_init__(self) -> None:
        for field in ("id", "name", "adapter", "adapter_version"):
            _check.text(f"RunnerMetadata.{field}", getattr(self, field))
        _check.choice("RunnerMetadata.mode", self.mode, get_args(Mode))
        force_setattr(self, "capabilities", _check.texts("RunnerMetadata.capabilities", self.capabilities))
        metadata = _check.instance("RunnerMetadata.metadata", to_plain(self.metadata), dict)
        force_setattr(self, "metadata", metadata)


class RunnerTrustProfile(_Part, frozen=True, kw_only=True):
    """How far a runner is trusted. The posture decides an effect that nothing else allows or denies."""

    level: Level
    boundary: str
    default_grant_posture: Posture = "deny-by-default"
    requires_receipts: bool = True
    requires_redaction: bool = True
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check.choice("RunnerTrustProfile.level", self.level, get_args(Level))
        _check.text("RunnerTrustProfile.boundary", self.boundary)
        _check.choice("default_grant_posture", self.default_grant_posture, get_args(Posture))
        _check.instance("requires_receipts", self.requires_receipts, bool)
        _check.instance("requires_redaction", self.requires_redaction, bool)
        force_setattr(self, "notes", _check.texts("RunnerTrustProfile.notes", self.notes or ()))


class RunnerCapabilityMatrix(_Part, frozen=True, kw_only=True, dict=True):
    """A runner, its trust profile and one entry for each effect that it declares."""

    schema: str = SCHEMA
    version: str = VERSION
    runner: RunnerMetadata
    trust: RunnerTrustProfile
    capabilities: Sequence[RunnerCapability] = ()
    policy_notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_format(self.schema, self.version)
        entries = _check.items("A matrix's capabilities", self.capabilities)
        force_setattr(self, "runner", RunnerMetadata._read(self.runner))
        force_setattr(self, "trust", RunnerTrustProfile._read(self.trust))
        force_setattr(self, "capabilities", tuple(map(RunnerCapability._read, entries)))
        force_setattr(self, "policy_notes", _check.texts("policy_notes", self.policy_notes or ()))
        seen = set()
        for entry in self.capabilities:
            if entry.name in seen:
                raise UserError(f"The matrix of {self.runner.id!r} lists {entry.name!r} twice. Keep one.")
            seen.add(entry.name)

    @cached_property
    def _entries(self) -> dict[str, RunnerCapability]:
        return {entry.name: entry for entry in self.capabilities}

    def entry(self, name: str) -> RunnerCapability | None:
        """The entry for an effect, or None if the matrix does not list it."""
        return self._entries.get(name)

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = to_plain(self)
        return data

    def to_json(self) -> str:
        return msgspec.json.format(to_json(self)).decode()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Read a matrix.

        Raises `UserError` for an unknown key, a bad value, another schema or a newer version.
        """
        # Check the version first, since a newer one may have keys that this one lacks.
        if isinstance(data, Mapping):
            _check_format(data.get("schema", SCHEMA), data.get("version", VERSION))
        return cls._read(data)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        import json

        try:
            data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"The matrix is not valid JSON: {error}") from None
        return cls.from_dict(data)


def _check_format(schema: object, version: object) -> None:
    if schema != SCHEMA:
        raise UserError(f"A matrix has the schema {SCHEMA!r}, not {schema!r:.80}.")
    if version == VERSION:
        return
    if not isinstance(version, str) or not re.fullmatch(r"\d{1,9}\.\d{1,9}\.\d{1,9}", version):
        raise UserError(f"A matrix's version looks like {VERSION!r}, not {version!r:.80}.")
    if [*map(int, version.split("."))] > [*map(int, VERSION.split("."))]:
        raise UserError(
            f"This matrix has version {version}, which is newer than {VERSION}. "
            "Upgrade turnbuckle to read it."
        )


def capability_supported(matrix: RunnerCapabilityMatrix, name: str) -> bool:
    """Whether the runner has the effect directly. The level "prompt-handoff" does not count."""
    entry = matrix.entry(name)
    return entry is not None and entry.support == "supported"


def capability_requires_grant(matrix: RunnerCapabilityMatrix, name: str) -> bool:
    """Whether the effect needs a grant, as every effect does that the matrix does not list."""
    entry = matrix.entry(name)
    return entry is None or entry.grant_required
