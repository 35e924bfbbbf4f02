"""The providers: where each lives, which format it speaks and which variables configure it."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from typing import Literal, NamedTuple

Format = Literal["chat", "responses", "anthropic", "gemini"]


class Provider(NamedTuple):
    id: str
    format: Format
    runner_id: str
    address: str = ""
    address_variables: tuple[str, ...] = ()
    key_variables: tuple[str, ...] = ()
    default_path: str = ""
    """Added to an address that is only a host."""

    def key(self) -> str:
        return _first_set(self.key_variables)

    def configured_address(self) -> str:
        return _first_set(self.address_variables) or self.address


def _first_set(variables: tuple[str, ...]) -> str:
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            return value
    return ""


def _provider(id: str, format: Format, runner: str, address: str, default_path: str = "") -> Provider:
    stem = id.upper()
    return Provider(
        id, format, f"provider_{runner}", address, (f"{stem}_BASE_URL",), (f"{stem}_API_KEY",), default_path
    )


_OPENAI = _provider("openai", "responses", "openai_responses", "https://api.openai.com/v1")
_AZURE = _provider("azure", "chat", "openai_chat", "", "/openai/v1")._replace(
    address_variables=("AZURE_OPENAI_ENDPOINT",), key_variables=("AZURE_OPENAI_API_KEY",)
)
_GOOGLE = _provider("google", "gemini", "gemini", "https://generativelanguage.googleapis.com")._replace(
    address_variables=("GOOGLE_GEMINI_BASE_URL",), key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY")
)
_OLLAMA = _provider("ollama", "chat", "local_ollama", "http://127.0.0.1:11434/v1", "/v1")._replace(
    address_variables=("OLLAMA_BASE_URL", "OLLAMA_HOST")
)

PROVIDERS = {
    "openai": _OPENAI,
    "openai-responses": _OPENAI,
    "openai-chat": _OPENAI._replace(format="chat", runner_id="provider_openai_chat"),
    "azure": _AZURE,
    "azure-responses": _AZURE._replace(format="responses", runner_id="provider_openai_responses"),
    "anthropic": _provider("anthropic", "anthropic", "anthropic_messages", "https://api.anthropic.com"),
    "google": _GOOGLE,
    "google-gla": _GOOGLE,
    "gemini": _GOOGLE,
    "xai": _provider("xai", "responses", "openai_responses", "https://api.x.ai/v1"),
    "openrouter": _provider("openrouter", "chat", "openai_chat", "https://openrouter.ai/api/v1"),
    "ollama": _OLLAMA,
    "lmstudio": _provider("lmstudio", "chat", "local_lm_studio", "http://127.0.0.1:1234/v1", "/v1"),
    "vllm": _provider("vllm", "chat", "local_vllm", "http://127.0.0.1:8000/v1", "/v1"),
}
# A server of no known provider is never sent a key from the environment.
COMPATIBLE = Provider("unknown", "chat", "provider_local_openai_compatible")

_PREFIXED = re.compile(r"([a-z-]+)[:/](.*)", re.DOTALL)
_FAMILY = re.compile(
    r"(?P<openai>gpt-(?!oss)|chatgpt-|o\d(?:-|$))|(?P<anthropic>claude-)|(?P<google>gemini-)"
)


@lru_cache(maxsize=1024)
def split_prefix(ref: str) -> tuple[str | None, str]:
    """The key in `PROVIDERS` that `ref` states or implies, and the model's name."""
    if (match := _PREFIXED.match(ref)) and match[1] in PROVIDERS:
        return match[1], match[2]
    family = _FAMILY.match(ref)
    return family.lastgroup if family else None, ref
