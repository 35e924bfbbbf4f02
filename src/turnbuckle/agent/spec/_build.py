"""Building agents from specs and from references."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from turnbuckle.agent._agent import Agent
from turnbuckle.agent.spec import _references
from turnbuckle.agent.spec._capabilities import CapabilityType, Catalogue
from turnbuckle.agent.spec._hints import parameters
from turnbuckle.agent.spec._place import Origin, Place
from turnbuckle.agent.spec._shapes import SpecEntry, handoff_options
from turnbuckle.agent.spec._spec import AgentSpec
from turnbuckle.agent.spec._values import Reader
from turnbuckle.config import RuntimeConfig
from turnbuckle.exceptions import UserError
from turnbuckle.output import StructuredDict
from turnbuckle.policy import Grant, Policy
from turnbuckle.policy._targets import anchor
from turnbuckle.runtime._options import retry_limits
from turnbuckle.runtime._selection import RuntimeChoice, normalise
from turnbuckle.store import SQLiteStore, Store, open_store
from turnbuckle.tools import Tool

AnyAgent: TypeAlias = Agent[Any, Any]

_OVERRIDES = {
    "model": ("llm",),
    "llm": ("model",),
    "runtime": ("models", "providers"),
    "output_type": ("output_schema",),
}
"""The keys that a constructor keyword replaces, besides its own."""


def agent_from_spec(
    cls: type[AnyAgent],
    spec: AgentSpec | Mapping[str, Any],
    custom_capability_types: Sequence[CapabilityType],
    overrides: Mapping[str, Any],
) -> AnyAgent:
    """What `Agent.from_spec` does. A key that `overrides` replaces is not read at all."""
    if isinstance(spec, str | os.PathLike):
        raise UserError("from_spec takes an AgentSpec or a mapping. For a file, use Agent.from_file(path).")
    spec = spec if isinstance(spec, AgentSpec) else AgentSpec.from_dict(spec)
    return _Builder(custom_capability_types).build(spec, cls, overrides)


def load_agent(
    reference: str | os.PathLike[str], *, model: str | None = None, runtime: str | None = None
) -> AnyAgent:
    """The agent in a spec file, at `file.py:name` or `package.module:name`, or the only one in `file.py`.

    `model` and `runtime` replace the agent's own. A runtime named here keeps the agent's required features
    and metadata, and never falls back. Raises `SpecError`.
    """
    reference, place = os.fspath(reference), Place(Origin())
    if path := _spec_path(reference, place.folder):
        spec = AgentSpec.from_file(path)
        spec.runtime = _preferring(runtime, spec.runtime) if runtime else spec.runtime
        return Agent.from_spec(spec, **({"model": model} if model else {}))
    with place.blamed():
        agent = _python_agent(reference, place.folder)
    if model or runtime:
        choice = normalise(_preferring(runtime, agent.runtime)) if runtime else agent.runtime
        agent._reconfigure(model or agent.model, choice)
    return agent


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
    """Builds one spec and those that it hands off to. Each file gives one agent, so files may form cycles."""

    def __init__(self, custom_capability_types: Sequence[CapabilityType]) -> None:
        self._reader = Reader(Catalogue(custom_capability_types))
        self._by_file: dict[Path, AnyAgent] = {}
        self._descriptions: dict[AnyAgent, str] = {}

    def build(self, spec: AgentSpec, cls: type[AnyAgent], overrides: Mapping[str, Any]) -> AnyAgent:
        place = spec._place
        replaced = {*overrides, *(key for name in overrides for key in _OVERRIDES.get(name, ()))}
        given = {key: value for key, value in spec.to_dict().items() if key not in replaced}
        handoffs = given.pop("handoffs", ())
        values = self._reader.keywords(given, parameters(SpecEntry), place)
        description = values.pop("description", None)
        keywords = _keywords(values, place)
        with place.blamed():
            agent = cls(**{**keywords, **overrides})
        if description:
            self._descriptions[agent] = description
        if place.origin.file and not place.keys:
            agent.source = str(place.origin.file)
            self._by_file[place.origin.file.resolve()] = agent
        if handoffs:
            entries = handoffs if isinstance(handoffs, list | tuple) else [handoffs]
            agent.handoffs = [
                self._handoff(entry, place / "handoffs" / at) for at, entry in enumerate(entries)
            ]
            with (place / "handoffs").blamed():
                agent._reconfigure(agent.model, agent.runtime)
        return agent

    def _handoff(self, entry: Any, place: Place) -> Any:
        from turnbuckle.agent._handoff import Handoff

        if isinstance(entry, Handoff):
            return entry
        options: dict[str, Any] = {}
        if isinstance(entry, Mapping) and "agent" in entry:
            given = {key: value for key, value in entry.items() if key != "agent"}
            options = self._reader.keywords(given, handoff_options(), place)
            entry, place = entry["agent"], place / "agent"
        target = self._target(entry, place)
        if target in self._descriptions:
            options.setdefault("tool_description_override", self._descriptions[target])
        with place.blamed():
            return Handoff(target, **options)

    def _target(self, entry: Any, place: Place) -> AnyAgent:
        if isinstance(entry, Agent):
            return entry
        if not isinstance(entry, str):
            return self.build(
                entry if isinstance(entry, AgentSpec) else AgentSpec._at(entry, place), Agent, {}
            )
        with place.blamed():
            reference = place.expand(entry)
            if not (path := _spec_path(reference, place.folder)):
                return _python_agent(reference, place.folder)
            _references.require(path)
        agent = self._by_file.get(path.resolve()) or self.build(AgentSpec.from_file(path), Agent, {})
        agent.name = agent.name or path.stem
        return agent


def _keywords(values: dict[str, Any], place: Place) -> dict[str, Any]:
    """A spec's checked values as the keywords of `Agent`."""
    with (place / "runtime").blamed():
        values["runtime"] = _runtime(
            values.get("runtime"), values.pop("models", {}), values.pop("providers", {})
        )
    for key, make in _MAKERS.items():
        if key in values:
            with (place / key).blamed():
                values[key] = make(values[key], place / key)
    if "output_schema" in values:
        values["output_type"] = values.pop("output_schema")
    return values


def _runtime(given: Any, models: Mapping[str, Any], providers: Mapping[str, Any]) -> RuntimeChoice:
    if isinstance(given, str):  # from a variable, or quoted: no runtime has one of these names
        given = {"true": True, "yes": True, "on": True, "": None}.get(word := given.strip().lower(), given)
        given = None if word in ("false", "no", "off") else given
    choice = normalise(given)
    if not (models or providers):
        return choice
    config = choice if isinstance(choice, RuntimeConfig) else RuntimeConfig()
    config.models = {name: rule["runtime"] for name, rule in models.items()} | {**config.models}
    config.providers = {name: rule["runtime_default"] for name, rule in providers.items()} | {
        **config.providers
    }
    return config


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
    retry_limits(retries)  # here, so that the error has a line
    return retries


def _output(schema: dict[str, Any], place: Place) -> StructuredDict:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for

    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        with Place(place.origin, (*place.keys, *error.absolute_path)).blamed():
            raise UserError(f"This is not valid in a JSON Schema: {error.message:.200}.") from None
    return StructuredDict(schema, schema.get("title"), schema.get("description"))


def _policy(terms: dict[str, Any], place: Place) -> Policy:
    for index, grant in enumerate(terms.get("grants") or ()):
        with (place / "grants" / index).blamed():
            if Grant.from_dict(grant).effect.lower().partition(".")[0] == "file":
                _anchor(grant, place.folder)
    return Policy.from_dict(terms)


def _anchor(grant: dict[str, Any], folder: Path) -> None:
    """Start a grant's paths at the spec, so that it means the same wherever the command is run."""
    for key in ("targets", "exclude"):
        if key in grant:
            grant[key] = [anchor(pattern, excluding=key == "exclude", start=folder) for pattern in grant[key]]


def _store(given: str | Store, place: Place) -> Store | None:
    if not isinstance(given, str):
        return given
    if not (text := given.strip()):  # as `${STORE:-}` gives
        return None
    store = open_store(text)
    if isinstance(store, SQLiteStore):
        return open_store(_references.locate(text.removeprefix("sqlite:///"), place.folder))
    return store


_MAKERS: dict[str, Callable[[Any, Place], Any]] = {
    "tools": _tools,
    "retries": _retries,
    "output_schema": _output,
    "policy": _policy,
    "store": _store,
}
