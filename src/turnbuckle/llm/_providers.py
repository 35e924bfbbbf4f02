"""The providers: where each lives, which format it speaks and which variables configure it."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from typing import Any, Literal, NamedTuple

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
    dialect: tuple[tuple[str, Any], ...] = ()
    """The items of a default `ChatDialect`. The user's dialect overrides them."""
    domain: str = ""
    """A pattern for the provider's own hosts, if its prefix also starts the names of models elsewhere."""

    def key(self) -> str:
        return first_set(self.key_variables)

    def configured_address(self) -> str:
        return first_set(self.address_variables) or self.address


def first_set(variables: tuple[str, ...]) -> str:
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            return value
    return ""


def _provider(id: str, format: Format, runner: str, address: str, default_path: str = "") -> Provider:
    stem = id.upper()
    return Provider(
        id, format, f"provider_{runner}", address, (f"{stem}_BASE_URL",), (f"{stem}_API_KEY",), default_path
    )


def _vendor(id: str, host: str, path: str, domain: str, **dialect: Any) -> Provider:
    provider = _provider(id, "chat", "openai_chat", f"https://{host}{path}", path)
    return provider._replace(dialect=tuple(dialect.items()), domain=domain)


def _speaking(format: Format, provider: Provider) -> Provider:
    runner = {"anthropic": "anthropic_messages", "gemini": "gemini"}.get(format, f"openai_{format}")
    return provider._replace(format=format, runner_id=f"provider_{runner}")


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
_BEDROCK = _provider("bedrock", "chat", "openai_chat", "")._replace(
    address_variables=("AWS_BEDROCK_BASE_URL",),
    key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
    domain=r"amazonaws\.(com|eu)|api\.aws",
)
_VERTEX = _provider("vertex", "gemini", "gemini", "")._replace(
    address_variables=("GOOGLE_VERTEX_BASE_URL",), key_variables=(), domain=r"googleapis\.com"
)
_CLAUDE_ON_VERTEX = _speaking("anthropic", _VERTEX)._replace(
    address_variables=("ANTHROPIC_VERTEX_BASE_URL", *_VERTEX.address_variables)
)
# Other names under these domains, such as cloudapp.azure.com, belong to anyone who rents a machine.
_AZURE_DOMAIN = r"(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)|api\.cognitive\.microsoft\.com"
_SENDS_REASONING_BACK = {"echo_reasoning": "reasoning_content"}

PROVIDERS = {
    "openai": _OPENAI,
    "openai-responses": _OPENAI,
    "openai-chat": _speaking("chat", _OPENAI),
    "azure": _AZURE,
    "azure-responses": _speaking("responses", _AZURE),
    "azure-anthropic": _speaking("anthropic", _AZURE)._replace(default_path=""),
    "bedrock": _BEDROCK,
    "bedrock-anthropic": _speaking("anthropic", _BEDROCK)._replace(domain=""),
    "bedrock-responses": _speaking("responses", _BEDROCK)._replace(domain=""),
    "vertex": _VERTEX,
    "anthropic": _provider("anthropic", "anthropic", "anthropic_messages", "https://api.anthropic.com"),
    "google": _GOOGLE,
    "google-gla": _GOOGLE,
    "gemini": _GOOGLE,
    "xai": _provider("xai", "responses", "openai_responses", "https://api.x.ai/v1"),
    "openrouter": _provider("openrouter", "chat", "openai_chat", "https://openrouter.ai/api/v1"),
    "groq": _vendor("groq", "api.groq.com", "/openai/v1", r"groq\.com"),
    "mistral": _vendor(
        "mistral", "api.mistral.ai", "/v1", r"mistral\.ai", call_ids="mistral", stream_usage=False
    ),
    "deepseek": _vendor("deepseek", "api.deepseek.com", "", r"deepseek\.com", **_SENDS_REASONING_BACK),
    "together": _vendor("together", "api.together.xyz", "/v1", r"together\.(xyz|ai)"),
    "fireworks": _vendor("fireworks", "api.fireworks.ai", "/inference/v1", r"fireworks\.ai"),
    "cerebras": _vendor("cerebras", "api.cerebras.ai", "/v1", r"cerebras\.ai"),
    "moonshot": _vendor("moonshot", "api.moonshot.ai", "/v1", r"moonshot\.(ai|cn)", **_SENDS_REASONING_BACK),
    "ollama": _OLLAMA,
    "lmstudio": _provider("lmstudio", "chat", "local_lm_studio", "http://127.0.0.1:1234/v1", "/v1"),
    "vllm": _provider("vllm", "chat", "local_vllm", "http://127.0.0.1:8000/v1", "/v1"),
}
CLOUDS = ("azure", "bedrock", "vertex")
"""The ids of the providers that have a module in `_clouds`."""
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


def is_whole_name(ref: str, address: str = "") -> bool:
    """Whether what looks like a prefix is part of the model's name at a server that the user chose.

    Ollama has "mistral:7b", and gateways have "deepseek/deepseek-chat" and "bedrock/...".
    """
    prefix = split_prefix(ref)[0]
    domain = PROVIDERS[prefix].domain if prefix else ""
    return bool(domain) and not (ref.startswith(f"{prefix}:") and _is_under(domain, address))


def provider_for(prefix: str, model: str, api_base: str | None) -> Provider:
    """A cloud serves several makers' models, each in its maker's format."""
    provider, is_claude = PROVIDERS[prefix], "claude" in model.lower()
    if prefix == "bedrock" and is_claude:
        return PROVIDERS["bedrock-anthropic"]
    if prefix == "bedrock" and re.search(r"openai\.gpt-\d", model):
        return PROVIDERS["bedrock-responses"]
    if prefix == "vertex" and is_claude:
        return _CLAUDE_ON_VERTEX
    if prefix == "azure" and is_claude and is_azure(api_base or provider.configured_address()):
        return PROVIDERS["azure-anthropic"]
    return provider


def is_azure(address: str) -> bool:
    return _is_under(_AZURE_DOMAIN, address)


def _is_under(domain: str, address: str) -> bool:
    return bool(re.match(rf"https://([\w-]+\.)*({domain})(:443)?([/?]|$)", address, re.IGNORECASE))
