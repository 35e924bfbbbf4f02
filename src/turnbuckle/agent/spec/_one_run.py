"""Converts a spec that is given to one run into that run's keywords."""

from __future__ import annotations

from typing import Any

from turnbuckle.agent._agent import Agent
from turnbuckle.agent.spec._spec import AgentSpec
from turnbuckle.capabilities._capability import Capability
from turnbuckle.capabilities.abstract import as_instructions
from turnbuckle.exceptions import UserError
from turnbuckle.runtime._options import TurnOptions
from turnbuckle.settings import merge_settings

_LABELS = ("name", "description")
"""These keys only identify the spec. The agent keeps its own name and description."""
_ADDED = ("model", "llm", "instructions", "deps_schema", "tools", "capabilities", "model_settings", "retries")


def with_spec(options: TurnOptions) -> TurnOptions:
    spec = options["spec"]
    if not isinstance(spec, AgentSpec):
        spec = AgentSpec.from_dict(spec)
    for key in spec.to_dict():
        if key not in (*_LABELS, *_ADDED):
            raise UserError(f"A spec for one run cannot set {key!r}. Build an agent with Agent.from_spec.")
    parts = Agent.from_spec(spec)
    tools: list[Capability[Any]] = [Capability(tools=parts.tools)] if parts.tools else []
    retries = options.get("retries")
    if retries is None and spec.retries is not None:
        retries = parts.retries
    return {
        **options,
        "spec": None,
        "model": options.get("model") or parts.model,
        "instructions": parts._instructions + as_instructions(options.get("instructions")),
        "capabilities": [*tools, *parts.capabilities, *(options.get("capabilities") or ())],
        "model_settings": merge_settings(parts.model_settings, options.get("model_settings")),
        "retries": retries,
    }
