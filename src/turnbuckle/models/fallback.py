"""Where PydanticAI's programs look for `FallbackModel`. It is built on `turnbuckle.llm`, and lives there."""

from turnbuckle.llm.fallback import FallbackModel

__all__ = ["FallbackModel"]
