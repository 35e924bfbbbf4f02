"""Agents described in YAML or JSON, and the one way to load an agent by reference."""

from turnbuckle.agent.spec._build import agent_from_spec as agent_from_spec
from turnbuckle.agent.spec._build import load_agent
from turnbuckle.agent.spec._spec import AgentSpec

__all__ = ["AgentSpec", "load_agent"]
