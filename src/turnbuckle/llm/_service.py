"""Decides where an `LLM`'s requests go, and how they are authenticated.

The wire format writes a `Draft`. The service adds the address and the credential, anew at each attempt, and
takes that credential out of any failure. Each cloud has a subclass in `_clouds`.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

from turnbuckle.exceptions import (
    ModelAuthenticationError,
    ModelConnectionError,
    ModelTimeoutError,
    UserError,
)
from turnbuckle.llm._addresses import Endpoint, endpoint_at
from turnbuckle.llm._failures import Failure, without
from turnbuckle.llm._providers import CLOUDS, Provider
from turnbuckle.llm._tls import ClientCert
from turnbuckle.llm._transport import Overdue, Patience, Request, Sink, post
from turnbuckle.llm._wire import Wire
from turnbuckle.models import ModelRequestParameters
from turnbuckle.native_tools import AbstractNativeTool

if TYPE_CHECKING:
    from turnbuckle.llm._reader import Reader

ApiKey: TypeAlias = str | Callable[[], str | Awaitable[str]]


class Draft(Struct, frozen=True):
    """A request with no address or credential yet.

    `headers` are the user's own, with valid names in lower case.
    """

    wire: Wire
    parameters: ModelRequestParameters
    stream: bool
    headers: dict[str, str]
    body: bytes
    repeatable: bool


class Service:
    """An API that takes a key in the header that its wire format names."""

    def __init__(
        self,
        provider: Provider,
        model: str,
        address: str,
        api_key: ApiKey | None,
        client_cert: ClientCert | None,
    ) -> None:
        if not (isinstance(api_key, str | None) or callable(api_key)):
            kind = type(api_key).__name__
            raise UserError(f"api_key= takes the key as text, or a function that returns it, not a {kind}.")
        self.provider, self.model, self.address = provider, model, address
        self._api_key = api_key.strip() if isinstance(api_key, str) else api_key or provider.key() or None
        """The key, or None if neither the caller nor the environment gave one.

        An empty key means "send none".
        """
        self._client_cert = client_cert
        self.hosted = address == provider.address and address.startswith("https:")
        """Whether this is the vendor's own service, and not a local server or a gateway."""
        self._configure()

    def _configure(self) -> None:
        """Read the rest of a cloud's variables."""

    @property
    def advice(self) -> str:
        """What to do when the service refuses the credential."""
        if callable(self._api_key):
            return "Check the function that was passed as api_key."
        return f"{'Check the key' if self._api_key else 'No key was sent'}: {self._ways_to_give_a_key}."

    @property
    def _ways_to_give_a_key(self) -> str:
        # With "=" after "api_key", the redaction of logs would take what follows for a key.
        variables = [f"set {name}" for name in self.provider.key_variables[:1]]
        return " or ".join([*variables, "pass api_key to LLM"])

    def runs(self, tool: AbstractNativeTool) -> bool:
        """Whether the service has this provider-side tool, given that its wire format does."""
        return True

    async def send(self, draft: Draft, reader: Reader, patience: Patience) -> None:
        """Make one attempt. If the credential is refused and a different one is available, try that too."""
        secrets: set[str] = set()
        try:
            request = await self._prepare_in_time(draft, secrets, patience)
            sink = self._sink(draft, reader)
            refusal = await post(request, sink, patience)
            if refusal and refusal.kind is ModelAuthenticationError:
                refused = secrets.copy()
                request = await self._prepare_in_time(draft, secrets, patience)
                if secrets != refused:
                    refusal = await post(request, sink, patience)
            if refusal:
                raise refusal
        except Failure as failure:
            failure.detail, failure.body = without(secrets, failure.detail), without(secrets, failure.body)
            failure.mistake = without(secrets, failure.mistake)
            raise

    async def _prepare_in_time(self, draft: Draft, secrets: set[str], patience: Patience) -> Request:
        if not (callable(self._api_key) or self.provider.id in CLOUDS):  # there is nothing to wait for
            return await self._prepare(draft, secrets)
        due = min(asyncio.get_running_loop().time() + patience.idle, patience.deadline)
        try:
            async with asyncio.timeout_at(due):
                return await self._prepare(draft, secrets)
        except TimeoutError:
            if due == patience.deadline:
                raise Overdue from None
            message = f"was not asked: getting its credential took over {patience.idle:g} s (idle_timeout)."
            raise Failure(ModelTimeoutError, message) from None

    async def _prepare(self, draft: Draft, secrets: set[str]) -> Request:
        """Build the request to send.

        `secrets` holds those already refused, and this request's are added to it.
        """
        if self.hosted and not self._api_key and not draft.headers and not self._client_cert:
            raise UserError(f"{self._name} needs a key: {self._ways_to_give_a_key}.")
        endpoint = self._endpoint(draft.wire.path(draft.stream))
        return self._request(draft, endpoint, draft.wire.headers(await self._key(secrets), draft.parameters))

    def _sink(self, draft: Draft, reader: Reader) -> Sink:
        return reader

    @property
    def _name(self) -> str:
        return self.model if self.provider.id == "unknown" else f"{self.provider.id}:{self.model}"

    def _endpoint(self, path: str) -> Endpoint:
        if not self.address:
            variable = self.provider.address_variables[0]
            raise UserError(f"{self._name} needs an address: set {variable} or api_base=.")
        return endpoint_at(self.address, self.provider, path)

    async def _key(self, secrets: set[str]) -> str:
        key = await _ask_for_key(self._api_key) if callable(self._api_key) else self._api_key or ""
        secrets.add(key)
        return key

    def _request(self, draft: Draft, endpoint: Endpoint, headers: dict[str, str]) -> Request:
        headers |= draft.headers
        for name, value in headers.items():
            if not (isinstance(value, str) and value.isprintable() and value.isascii()):
                raise UserError(
                    f"The {name!r} header for {self._name} is not one line of ASCII text. "
                    "If it carries the key, copy the key again."
                )
        return Request(endpoint, headers, draft.body, self._client_cert, draft.repeatable)


def service_for(
    provider: Provider, model: str, address: str, api_key: ApiKey | None, client_cert: ClientCert | None
) -> Service:
    kind = Service
    if provider.id in CLOUDS:
        kind = getattr(
            import_module(f"turnbuckle.llm._clouds.{provider.id}"), f"{provider.id.title()}Service"
        )
    return kind(provider, model, address, api_key, client_cert)


def bearer(token: str) -> dict[str, str]:
    return {"authorization": f"Bearer {token}"} if token else {}


async def _ask_for_key(function: Callable[[], str | Awaitable[str]]) -> str:
    try:
        # A sync function runs in a thread, because one that renews a token blocks while it does.
        key = function() if inspect.iscoroutinefunction(function) else await asyncio.to_thread(function)
        if inspect.isawaitable(key):
            key = await key
    except Exception as error:
        passing = isinstance(error, ConnectionError | TimeoutError)
        raise no_credential("its api_key function", error, passing=passing) from None
    if not (isinstance(key, str) and key.strip()):
        returned = "empty text" if isinstance(key, str) else f"a {type(key).__name__}"
        raise UserError(f"The api_key function must return the key as text, but it returned {returned}.")
    return key.strip()


def no_credential(source: str, error: Exception, *, passing: bool) -> Failure:
    """Return the failure for a credential that `source` could not supply. It is retried only if `passing`."""
    detail = f"was not asked, because {source} raised {type(error).__name__}: {error}"
    if passing:
        return Failure(ModelConnectionError, detail)
    return Failure(ModelAuthenticationError, detail, status=401, retryable=False)
