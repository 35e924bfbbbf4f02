"""Amazon Bedrock: a bearer token, or else a signature made with botocore's credentials.

Bedrock has two endpoints, which serve different models under different ids:

| Endpoint | Its ids | Claude | Other models |
|---|---|---|---|
| runtime | `us.anthropic.claude-...`, `...-v1:0`, ARNs | InvokeModel | `/openai/v1` |
| mantle | `anthropic.claude-haiku-4-5` | `/anthropic/v1/messages` | `/v1` or `/openai/v1` |

InvokeModel takes a Messages body. The runtime has a Messages path too, but not for every Claude model.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from turnbuckle.exceptions import MissingExtraError, UserError
from turnbuckle.llm._addresses import Endpoint, endpoint_at
from turnbuckle.llm._clouds import with_fields
from turnbuckle.llm._clouds.login import credential
from turnbuckle.llm._providers import first_set
from turnbuckle.llm._service import Draft, Service, bearer
from turnbuckle.llm._transport import Request, Sink
from turnbuckle.native_tools import AbstractNativeTool

if TYPE_CHECKING:
    from turnbuckle.llm._reader import Reader

_ANTHROPIC_VERSION = "bedrock-2023-05-31"  # InvokeModel's name for the version that AnthropicWire writes
_REGION = r"[a-z]{2,8}(?:-[a-z0-9]+)+-\d+"
_HOST = re.compile(rf"[/.]bedrock-(runtime|mantle)(?:-fips)?\.({_REGION})\.")
_ARN = re.compile(rf"arn:[a-z-]+:bedrock:({_REGION}):")
_RUNTIME_ID = re.compile(r"^(?:arn:|(?:global|apac|us-gov|[a-z]{2})\.[a-z]+\.)|:\d+$")
_UNDER_OPENAI_ON_MANTLE = re.compile(r"openai\.gpt-\d|xai\.|google\.gemma-[4-9]")
_NO_CREDENTIALS = (
    "Bedrock found no AWS credentials. Run `aws login` or `aws sso login`, set AWS_PROFILE, "
    "or set AWS_BEARER_TOKEN_BEDROCK to a Bedrock API key."
)


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None

    @property
    def secrets(self) -> set[str]:
        return {self.secret_key, self.token or ""}


@dataclass(frozen=True)
class Botocore:
    name = "botocore"
    variables = ("AWS_",)

    def log_in(self) -> Callable[[], Keys]:
        try:
            from botocore.session import Session
        except ImportError:
            raise MissingExtraError("Bedrock with no AWS_BEARER_TOKEN_BEDROCK", "bedrock") from None
        if (credentials := Session().get_credentials()) is None:
            raise UserError(_NO_CREDENTIALS)

        def current() -> Keys:
            frozen = credentials.get_frozen_credentials()
            return Keys(frozen.access_key, frozen.secret_key, frozen.token)

        return current

    def is_passing(self, error: Exception) -> bool:
        from botocore import exceptions

        return isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)


class BedrockService(Service):
    def _configure(self) -> None:
        self.hosted = True
        host, arn = _HOST.search(f"/{self.address}"), _ARN.match(self.model)
        self._on_runtime = host[1] == "runtime" if host else bool(_RUNTIME_ID.search(self.model))
        self._invokes = self._on_runtime and self.provider.format == "anthropic"
        if self._on_runtime and not self.address:  # where AWS's own tools look for a private endpoint
            self.address = first_set(("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",)).rstrip("/")
            host = _HOST.search(self.address)
        self._region = host[2] if host else arn[1] if arn else first_set(("AWS_REGION", "AWS_DEFAULT_REGION"))
        if not self.address and re.fullmatch(_REGION, self._region):
            self.address = self._default_address(self._region)

    @property
    def advice(self) -> str:
        if self._api_key is not None:
            return super().advice
        return "Check your AWS login, and that its IAM policy allows this model in this region."

    def runs(self, tool: AbstractNativeTool) -> bool:
        return False

    async def _prepare(self, draft: Draft, secrets: set[str]) -> Request:
        if self._invokes and draft.stream:
            await self._load_stream_reader()
        signs = self._api_key is None and "authorization" not in draft.headers
        keys = await credential(Botocore(), secrets) if signs else None
        region = await self._find_region() if signs or not self.address else ""
        headers = draft.wire.headers("", draft.parameters)
        if not signs:
            headers |= bearer(await self._key(secrets))
        request = self._request(draft, self._endpoint_in(region, draft), headers)
        if self._invokes:
            request = _as_invocation(request)
        if keys:
            request = _signed(request, keys, "bedrock" if self._on_runtime else "bedrock-mantle", region)
        return request

    def _sink(self, draft: Draft, reader: Reader) -> Sink:
        if not (self._invokes and draft.stream):
            return reader
        from turnbuckle.llm._clouds.bedrock_stream import EventStreamSink

        return EventStreamSink(reader)

    async def _load_stream_reader(self) -> None:
        try:
            await asyncio.to_thread(import_module, "botocore.eventstream")
        except ImportError:
            raise MissingExtraError(f"Streaming from {self._name}", "bedrock") from None

    async def _find_region(self) -> str:
        self._region = self._region or await asyncio.to_thread(_region_of_profile)
        if not re.fullmatch(_REGION, self._region):
            found = f", not {self._region!r:.80}" if self._region else ""
            raise UserError(f"{self._name} needs a region: set AWS_REGION to one such as 'us-east-1'{found}.")
        return self._region

    def _default_address(self, region: str) -> str:
        if not self._on_runtime:
            return f"https://bedrock-mantle.{region}.api.aws"
        return f"https://bedrock-runtime.{region}.amazonaws.{'eu' if region.startswith('eusc-') else 'com'}"

    def _endpoint_in(self, region: str, draft: Draft) -> Endpoint:
        # One address serves every model, whichever API's path the user left on it.
        root = re.sub(r"(/openai|/anthropic)?(/v1)?$", "", self.address, count=1) or self._default_address(
            region
        )
        path = draft.wire.path(draft.stream)
        if self._invokes:
            method = "invoke-with-response-stream" if draft.stream else "invoke"
            path = f"/model/{quote(self.model, safe=':')}/{method}"
        elif self.provider.format == "anthropic":
            path = f"/anthropic{path}"
        elif (
            self._on_runtime
            or _UNDER_OPENAI_ON_MANTLE.match(self.model)
            or self.address.endswith("/openai/v1")
        ):
            path = f"/openai/v1{path}"
        else:
            path = f"/v1{path}"
        return endpoint_at(root, self.provider, path)


def _region_of_profile() -> str:
    try:
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session
    except ImportError:
        return ""
    try:
        return Session().get_config_variable("region") or ""
    except BotoCoreError as error:
        raise UserError(f"Bedrock could not read a region from your AWS profile: {error}") from None


def _as_invocation(request: Request) -> Request:
    """InvokeModel takes the model and `stream` from the path, and Anthropic's headers from the body."""
    headers = request.headers.copy()
    del headers["anthropic-version"]
    defaults: dict[str, Any] = {"anthropic_version": _ANTHROPIC_VERSION}
    if betas := headers.pop("anthropic-beta", "").replace(",", " ").split():
        defaults["anthropic_beta"] = betas
    body = with_fields(request.body, removed=("model", "stream"), defaults=defaults)
    return replace(request, headers=headers, body=body)


def _signed(request: Request, keys: Keys, service: str, region: str) -> Request:
    """Sign the request. The signature covers only the headers that a proxy has no reason to change."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    signed = {
        name: value
        for name, value in request.headers.items()
        if name in ("content-type", "host") or name.startswith(("x-amz", "anthropic-"))
    }
    signing = AWSRequest("POST", str(request.endpoint.url), signed, request.body)
    SigV4Auth(Credentials(*keys), service, region).add_auth(signing)
    added = {name.lower(): value for name, value in signing.headers.items()}
    return replace(request, headers=request.headers | added)
