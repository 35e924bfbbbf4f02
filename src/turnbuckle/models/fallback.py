"""Exports `FallbackModel` from `turnbuckle.llm` at the import path that PydanticAI uses."""

from turnbuckle.llm.fallback import FallbackModel

__all__ = ["FallbackModel"]
