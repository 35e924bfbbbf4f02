"""Azure OpenAI and Microsoft Foundry: a key, or else a token from Entra ID."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from turnbuckle.exceptions import MissingExtraError
from turnbuckle.llm._addresses import endpoint_at
from turnbuckle.llm._clouds.login import credential
from turnbuckle.llm._providers import is_azure
from turnbuckle.llm._service import Draft, Service, bearer
from turnbuckle.llm._transport import Request

_KEY_HEADERS = frozenset({"authorization", "api-key", "x-api-key", "ocp-apim-subscription-key"})


class Token(NamedTuple):
    text: str

    @property
    def secrets(self) -> set[str]:
        return {self.text}


@dataclass(frozen=True)
class AzureIdentity:
    scope: str
    name = "azure-identity"
    variables = ("AZURE_",)

    def log_in(self) -> Callable[[], Token]:
        try:
            from azure.identity import DefaultAzureCredential, get_bearer_token_provider
        except ImportError:
            raise MissingExtraError(
                "Azure with no AZURE_OPENAI_API_KEY, through Entra ID,", "azure"
            ) from None
        current = get_bearer_token_provider(DefaultAzureCredential(), self.scope)
        return lambda: Token(current())

    def is_passing(self, error: Exception) -> bool:
        return False  # the library has already retried, and reports every failure as the same error


class AzureService(Service):
    def _configure(self) -> None:
        # A token works for every resource that its user has a role on, so by default only Azure hosts are
        # sent one.
        logs_in = self._api_key is None and is_azure(self.address) and "key=" not in self.address
        self._identity = AzureIdentity(_scope_of(self.address)) if logs_in else None

    @property
    def advice(self) -> str:
        if self._identity:
            return "Run `az login`, and check your role on the resource. For a key, set AZURE_OPENAI_API_KEY."
        return super().advice

    async def _prepare(self, draft: Draft, secrets: set[str]) -> Request:
        wire = draft.wire
        if self.provider.format == "anthropic" and self.address:  # one variable serves both APIs
            address = self.address.removesuffix("/v1").removesuffix("/openai")
            endpoint = endpoint_at(address, self.provider, f"/anthropic{wire.path(draft.stream)}")
        else:
            endpoint = self._endpoint(wire.path(draft.stream))
        if self._identity and _KEY_HEADERS.isdisjoint(draft.headers):
            token = (await credential(self._identity, secrets)).text
        elif callable(self._api_key):
            token = await self._key(secrets)
        else:
            return self._request(draft, endpoint, wire.headers(await self._key(secrets), draft.parameters))
        return self._request(draft, endpoint, wire.headers("", draft.parameters) | bearer(token))


def _scope_of(address: str) -> str:
    if national := re.match(r"https://[^/]*\.azure\.(us|cn)\b", address):
        return f"https://cognitiveservices.azure.{national[1]}/.default"
    return f"https://{'cognitiveservices' if '/deployments/' in address else 'ai'}.azure.com/.default"
