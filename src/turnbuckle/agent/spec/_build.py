"""Builds agents from specs and from references."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from turnbuckle._documents.hints import parameters
from turnbuckle._documents.place import Origin, Place
from turnbuckle.agent._agent import Agent
from turnbuckle.agent.spec import _references
from turnbuckle.agent.spec._capabilities import CapabilityType, Catalogue
from turnbuckle.agent.spec._shapes import SpecEntry
from turnbuckle.agent.spec._spec import AgentSpec
from turnbuckle.agent.spec._templates import apply_templates
from turnbuckle.agent.spec._values import SpecReader
from turnbuckle.config import RuntimeConfig
from turnbuckle.exceptions import UserError
from turnbuckle.models import Model
from turnbuckle.output import StructuredDict
from turnbuckle.policy import Policy
from turnbuckle.policy._file import build_policy
from turnbuckle.runtime._options import retry_limits
from turnbuckle.runtime._selection import RuntimeChoice, normalise
from turnbuckle.store import SQLiteStore, Store, open_store
from turnbuckle.tools import Tool
from turnbuckle.usage import UsageLimits

AnyAgent: TypeAlias = Agent[Any, Any]

_OVERRIDES = {
    "model": ("llm",),
    "llm": ("model",),
    "runtime": ("models", "providers"),
    "output_type": ("output_schema",),
}
"""For each constructor keyword, the other spec keys that it overrides."""


def agent_from_spec(
    cls: type[AnyAgent],
    spec: AgentSpec | Mapping[str, Any],
    custom_capability_types: Sequence[CapabilityType],
    overrides: Mapping[str, Any],
) -> AnyAgent:
    """Implement `Agent.from_spec`. A key that `overrides` replaces is not read at all."""
    if isinstance(spec, str | os.PathLike):
        raise UserError("from_spec takes an AgentSpec or a mapping. For a file, use Agent.from_file(path).")
    spec = spec if isinstance(spec, AgentSpec) else AgentSpec.from_dict(spec)
    return _Builder(custom_capability_types).build(spec, cls, **overrides)


def load_agent(
    reference: str | os.PathLike[str], *, model: str | None = None, runtime: str | None = None
) -> AnyAgent:
    """Load the agent in a spec file, at `file.py:name` or `package.module:name`, or alone in `file.py`.

    `model` and `runtime` replace the agent's own. A runtime named here keeps the agent's required features
    and metadata, and never falls back. Raises `SpecError`.
    """
    reference, place = os.fspath(reference), Place(Origin())
    if path := _spec_path(reference, place.folder):
        spec = AgentSpec.from_file(path)
        spec.runtime = _preferring(runtime, spec.runtime) if runtime else spec.runtime
        agent = _Builder().build(spec, **({"model": model} if model else {}))
        if model:
            _check_may_switch(agent)
        return agent
    with place.blamed():
        agent = _python_agent(reference, place.folder)
    if model or runtime:
        switch(agent, model or agent.model, runtime)
    return agent


def switch(agent: AnyAgent, model: Model | str | None, runtime: str | None) -> None:
    """Give the agent this model, and this runtime if one is named, with the same rules as `load_agent`."""
    if model is not agent.model:
        _check_may_switch(agent)
    agent._reconfigure(model, normalise(_preferring(runtime, agent.runtime)) if runtime else agent.runtime)


def _check_may_switch(agent: AnyAgent) -> None:
    if choosers := agent._compiled().model_choosers:
        raise UserError(f"The capability {choosers[-1]} chooses this agent's model, so change it there.")


def _preferring(name: str, runtime: Any) -> dict[str, Any]:
    if isinstance(runtime, RuntimeConfig):
        runtime = vars(runtime)
    elif not isinstance(runtime, Mapping):
        runtime = {"required_capabilities": runtime} if isinstance(runtime, list) else {}
    return {**runtime, "preferred_runtime": name, "fallback_allowed": False}


def _spec_path(reference: str, folder: Path) -> Path | None:
    home, name = _references.split(reference)
    return None if name or _references.is_python(home) else _references.locate(reference, folder)


def _python_agent(reference: str, folder: Path) -> AnyAgent:
    home, name = _references.split(reference)
    if not name:
        held = vars(_references.module(home, folder))
        names = list({id(value): key for key, value in held.items() if isinstance(value, Agent)}.values())
        if len(names) != 1:
            found = f"several: {', '.join(names)}" if names else "none at its top level"
            raise UserError(f"Name the agent, as in {home}:agent. That file has {found}.")
        (name,) = names
    agent = _references.resolve(f"{home}:{name}", folder)
    if not isinstance(agent, Agent):
        raise UserError(f"{home}:{name} is a {type(agent).__name__}, not an Agent.")
    agent.source = f"{_references.locate(home, folder) if _references.is_python(home) else home}:{name}"
    return agent


class _Builder:
    """Builds a spec and those that it refers to. Each file is built once, so handoffs may form cycles."""

    def __init__(self, custom_capability_types: Sequence[CapabilityType] = ()) -> None:
        self._reader = SpecReader(Catalogue(custom_capability_types), self._named_agent)
        self._by_file: dict[Path, AnyAgent | None] = {}
        """Each file's agent, or None while that agent is being built."""

    def build(self, spec: AgentSpec, cls: type[AnyAgent] = Agent, /, **overrides: Any) -> AnyAgent:
        place, takes = spec._place, parameters(SpecEntry)
        file = None if place.keys else place.origin.file
        if file:
            self._by_file[file.resolve()] = None
        replaced = {*overrides, *(key for name in overrides for key in _OVERRIDES.get(name, ()))}
        given = {key: value for key, value in spec.to_dict().items() if key not in replaced}
        handoffs = given.pop("handoffs", None)
        values = self._reader.keywords(given, takes, place)
        if "deps_schema" in values:
            _check_schema(values["deps_schema"], place / "deps_schema")
        apply_templates(given, values, place)
        description = values.pop("description", None)
        keywords = _keywords(values, place)
        with place.blamed():
            agent = cls(**{**keywords, **overrides})
        agent.description = description or agent.description
        if file:
            agent.source, self._by_file[file.resolve()] = str(file), agent
        if handoffs:
            agent.handoffs = self._reader.read(handoffs, takes.hints["handoffs"], place / "handoffs")
            with (place / "handoffs").blamed():
                agent._reconfigure(agent.model, agent.runtime)
        return agent

    def _named_agent(self, entry: str | AgentSpec | Mapping[str, Any], place: Place) -> AnyAgent:
        if not isinstance(entry, str):
            return self.build(entry if isinstance(entry, AgentSpec) else AgentSpec._at(entry, place))
        with place.blamed():
            reference = place.expand(entry)
            if not (path := _spec_path(reference, place.folder)):
                return _python_agent(reference, place.folder)
            _references.require(path)
        if path.resolve() not in self._by_file:
            self.build(AgentSpec.from_file(path))
        if (agent := self._by_file[path.resolve()]) is None:
            raise place.error(
                f"{entry} leads back here through a capability. Only handoffs may form a cycle."
            )
        agent.name = agent.name or path.stem
        return agent


def _keywords(values: dict[str, Any], place: Place) -> dict[str, Any]:
    """Convert a spec's validated values to keywords for `Agent`."""
    with (place / "runtime").blamed():
        values["runtime"] = _runtime(
            values.get("runtime"), values.pop("models", {}), values.pop("providers", {})
        )
        if isinstance(config := values["runtime"], RuntimeConfig):
            values["runtime"] = replace(config, metadata=_located(config.metadata, place.folder))
    for key, make in _MAKERS.items():
        if key in values:
            with (place / key).blamed():
                values[key] = make(values[key], place / key)
    if "output_schema" in values:
        values["output_type"] = values.pop("output_schema")
    return values


def _runtime(given: Any, models: Mapping[str, Any], providers: Mapping[str, Any]) -> RuntimeChoice:
    choice = normalise(None if given == "" else given)
    if not (models or providers):
        return choice
    config = choice if isinstance(choice, RuntimeConfig) else RuntimeConfig()
    config.models = {name: rule["runtime"] for name, rule in models.items()} | {**config.models}
    config.providers = {name: rule["runtime_default"] for name, rule in providers.items()} | {
        **config.providers
    }
    return config


def _located(metadata: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Resolve an agent CLI's `cwd` and `command` against the spec's folder. The runtime validates them."""
    located = dict(metadata)
    if isinstance(cwd := metadata.get("cwd"), str):
        located["cwd"] = str(_references.locate(cwd, folder))
    command = metadata.get("command")
    with suppress(ValueError):
        match shlex.split(command) if isinstance(command, str) else command:
            case [str(program), *arguments] if "/" in program and not program.startswith(("/", "~")):
                located["command"] = [str(_references.locate(program, folder)), *arguments]
    return located


def _tools(entries: Sequence[Any], place: Place) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(entries):
        with (place / index).blamed():
            tool = Tool(entry.pop("function"), **entry) if isinstance(entry, dict) else Tool.of(entry)
            if tool.name in tools:
                raise UserError(f"There is already a tool named {tool.name!r}. Give one another 'name'.")
        tools[tool.name] = tool
    return list(tools.values())


def _retries(retries: Any, place: Place) -> Any:
    retry_limits(retries)  # validate here, so that the error names the spec's line
    return retries


def _usage_limits(limits: dict[str, int | None], place: Place) -> UsageLimits:
    for name, limit in limits.items():
        if limit is not None and limit < 0:
            raise (place / name).error(f"{name} cannot be negative. For no limit, write null.")
    return UsageLimits(**limits)


def _output(schema: dict[str, Any], place: Place) -> StructuredDict:
    _check_schema(schema, place)
    return StructuredDict(schema, schema.get("title"), schema.get("description"))


def _check_schema(schema: dict[str, Any], place: Place) -> None:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for

    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        with Place(place.origin, (*place.keys, *error.absolute_path)).blamed():
            raise UserError(f"This is not valid in a JSON Schema: {error.message:.200}.") from None


def _policy(terms: dict[str, Any], place: Place) -> Policy:
    return build_policy(Policy, terms, place)


def _store(given: str | Store, place: Place) -> Store | None:
    if not isinstance(given, str):
        return given
    if not (text := given.strip()):  # an unset `${STORE:-}` expands to nothing
        return None
    store = open_store(text)
    if isinstance(store, SQLiteStore):
        return open_store(_references.locate(text.removeprefix("sqlite:///"), place.folder))
    return store


_MAKERS: dict[str, Callable[[Any, Place], Any]] = {
    "tools": _tools,
    "retries": _retries,
    "usage_limits": _usage_limits,
    "output_schema": _output,
    "policy": _policy,
    "store": _store,
}
