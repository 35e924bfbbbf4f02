"""Calls models over HTTP, in four wire formats: Chat Completions, Responses, Anthropic and Gemini."""

from turnbuckle.llm.dialect import ChatDialect
from turnbuckle.llm.fallback import FallbackModel
from turnbuckle.llm.llm import LLM
from turnbuckle.llm.profile import ModelProfile

__all__ = ["LLM", "ChatDialect", "FallbackModel", "ModelProfile"]
