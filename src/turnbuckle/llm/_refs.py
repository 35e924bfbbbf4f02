"""Model references: which provider and model a string such as "anthropic:claude-haiku-4-5" names."""

from __future__ import annotations

import os
from functools import lru_cache
from importlib.util import find_spec

from turnbuckle._install import how_to_install
from turnbuckle.exceptions import UserError
from turnbuckle.llm._providers import PROVIDERS, split_prefix

_DEFAULTS = {
    "openai": "gpt-5.4-mini",
    "anthropic": "claude-haiku-4-5",
    "google": "gemini-flash-latest",
    "openrouter": "openrouter/auto",
    "xai": "grok-4.3",
}


@lru_cache(maxsize=1024)
def split_ref(ref: str) -> tuple[str, str]:
    """The provider's id and its own name for the model. The id is "unknown" if `ref` does not say."""
    if ref == "test":
        return "test", "test"
    if ref == "local" or ref.startswith("local:"):
        return "local", ref[len("local:") :]
    prefix, name = split_prefix(ref)
    return PROVIDERS[prefix].id if prefix else "unknown", name


def default_model_ref() -> str:
    """The model for an agent that names none."""
    if ref := os.environ.get("TURNBUCKLE_MODEL", "").strip():
        return ref
    for prefix, name in _DEFAULTS.items():
        if PROVIDERS[prefix].key():
            return f"{prefix}:{name}"
    if find_spec("xllamacpp"):
        return "local"
    keys = ", ".join(PROVIDERS[prefix].key_variables[0] for prefix in _DEFAULTS)
    raise UserError(
        "No model was named, and there is no default. Do one of these:\n"
        "  - name one, as in Agent('ollama:qwen3') or --model ollama:qwen3\n"
        "  - set TURNBUCKLE_MODEL to such a name\n"
        f"  - set one of {keys}\n"
        f"  - run a model on this machine: {how_to_install('local')}"
    )
