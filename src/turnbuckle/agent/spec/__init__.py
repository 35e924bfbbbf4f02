"""Loads agents from YAML or JSON specs, and from references such as `file.py:name`."""

from turnbuckle.agent.spec._build import agent_from_spec as agent_from_spec
from turnbuckle.agent.spec._build import load_agent
from turnbuckle.agent.spec._spec import AgentSpec

__all__ = ["AgentSpec", "load_agent"]
