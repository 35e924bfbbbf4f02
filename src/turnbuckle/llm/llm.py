"""`LLM`: one model at one endpoint, and the only layer that retries its requests."""

from __future__ import annotations

import asyncio
import math
import random
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin, get_type_hints

from msgspec.structs import replace

from turnbuckle._text import did_you_mean, to_json
from turnbuckle.exceptions import ModelAPIError, ModelTimeoutError, UserError
from turnbuckle.llm import _window
from turnbuckle.llm._failures import Failure
from turnbuckle.llm._negotiation import Negotiation, Route
from turnbuckle.llm._profiles import checked_profile
from turnbuckle.llm._providers import (
    COMPATIBLE,
    PROVIDERS,
    Provider,
    is_whole_name,
    provider_for,
    split_prefix,
)
from turnbuckle.llm._service import ApiKey, Draft, service_for
from turnbuckle.llm._tls import ClientCertOption, client_cert_from
from turnbuckle.llm._transport import Overdue, Patience
from turnbuckle.llm._wire import Wire
from turnbuckle.llm.dialect import ChatDialect
from turnbuckle.llm.profile import ModelProfile
from turnbuckle.messages import Emit, MessageList, ModelResponse, StreamResetEvent
from turnbuckle.models import Model, ModelRequestParameters, check_allow_model_requests
from turnbuckle.native_tools import AbstractNativeTool, MCPServerTool
from turnbuckle.settings import ModelSettings, merge_settings

if TYPE_CHECKING:
    from turnbuckle.llm._reader import Reader

__all__ = ["LLM"]

_DEFAULT_TIMEOUT = 1800.0
_DEFAULT_RETRIES = 2
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 8.0
_LONGEST_RETRY_AFTER = 60.0
_MAX_CONTINUATIONS = 32
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OPENAI_ADDRESS = re.compile(r"https://(\w+\.)?api\.openai\.com(/|$)")


class LLM(Model):
    """A model behind an HTTP API.

    The provider's environment variables are read once, when the model is constructed. Nothing is sent, and no
    key is needed, until the first request. `api_key` is the key, or a sync or async function that returns it
    and is called at each attempt. `settings` are defaults, which a request's own settings override.
    `idle_timeout` is the longest wait for more data. If a request is not streamed, it must cover writing the
    whole answer.
    """

    def __init__(
        self,
        model: str,
        *,
        api_base: str | None = None,
        api_key: ApiKey | None = None,
        headers: Mapping[str, str] | None = None,
        settings: ModelSettings | None = None,
        dialect: ChatDialect | None = None,
        profile: ModelProfile | None = None,
        context_window: int | None = None,
        connect_timeout: float | None = 10.0,
        idle_timeout: float | None = 600.0,
        client_cert: ClientCertOption | None = None,
    ) -> None:
        provider, self.model_name, address = _locate(model, api_base)
        self.model = model
        self.provider = provider.id
        self.runner_id = provider.runner_id
        self._provider = provider
        self._service = service_for(
            provider, self.model_name, address, api_key, client_cert_from(client_cert)
        )
        self._address = self._service.address
        self._headers = dict(headers) if headers else {}
        self._settings = merge_settings(settings) if settings else None
        overrides = provider.dialect + (_checked(dialect, provider) if dialect else ())
        overrides += checked_profile(profile) if profile else ()
        has_both_formats = provider.id in ("openai", "azure") and provider.format == "chat"
        chose_chat = bool(dialect) or model.startswith("openai-chat")
        self._route = Route(
            self._address,
            provider.format,
            provider.id,
            self.model_name,
            overrides,
            may_use_responses=has_both_formats and not chose_chat,
        )
        self._declared_window = context_window
        self._timeouts = (
            _seconds("connect_timeout", connect_timeout),
            _seconds("idle_timeout", idle_timeout),
        )

    def __repr__(self) -> str:
        return f"LLM({self.model!r})"

    @property
    def api_base(self) -> str:
        return self._address

    @property
    def context_window(self) -> int | None:
        return self._declared_window or _window.listed(self.provider, self.model_name)

    @property
    def profile(self) -> ModelProfile:
        """What the model supports: its built-in profile, updated by `profile=` and by refusals."""
        return self._wire.profile.copy()

    @property
    def _wire(self) -> Wire:
        return self._route.wire

    def supports_native_tool(self, tool: AbstractNativeTool) -> bool:
        return self._wire.supports(tool) and self._service.runs(tool)

    async def request(
        self,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        emit: Emit | None = None,
    ) -> ModelResponse:
        """Ask the model. Raises `UserError` before anything is sent, or a `ModelAPIError` after."""
        check_allow_model_requests()
        if self._settings:
            settings = merge_settings(self._settings, settings)
        seconds = _seconds("timeout", settings.get("timeout", _DEFAULT_TIMEOUT))
        patience = Patience(*self._timeouts, asyncio.get_running_loop().time() + seconds)
        if type(messages) is not MessageList:
            messages = MessageList(messages)
        try:
            return await self._ask(messages, settings, parameters, emit, patience)
        except Failure as caught:
            failure = caught
        except Overdue:
            failure = Failure(ModelTimeoutError, f"did not finish within its `timeout` of {seconds:g} s.")
        # Raise outside the `except` block so that the original error, which may hold a key, is not chained.
        raise self._error(failure, settings, parameters)

    async def _ask(
        self,
        messages: MessageList,
        settings: ModelSettings,
        parameters: ModelRequestParameters,
        emit: Emit | None,
        patience: Patience,
    ) -> ModelResponse:
        request = Negotiation(self._route, messages, settings, parameters, stream=emit is not None)
        retries = settings.get("max_retries", _DEFAULT_RETRIES) if request.repeatable else 0
        retried = 0
        while True:
            reader = request.wire.reader(emit)
            try:
                draft = self._draft(request)
                await self._service.send(draft, reader, patience)
                if reader.continuation:
                    await self._read_on(draft, reader, patience)
                break
            except Failure as failure:
                # Retry a transient error first, so that it never causes part of the request to be dropped.
                pause = _pause(failure, retried, patience.deadline) if retried < retries else None
                if pause is not None:
                    retried += 1
                elif request.repair(failure):
                    pause = 0
                elif failure.mistake and request.repeatable:
                    reader.note_mistake(failure.mistake)
                    break
                else:
                    raise
                if emit and reader.started:
                    emit(StreamResetEvent(str(self._error(failure, settings, parameters))))
            await asyncio.sleep(pause)
        response = reader.response()
        if not self._service.hosted:
            read = response.usage.input_tokens
            _window.warn_if_cut(self.model, read, len(request.body), request.messages, parameters)
        if response.finish_reason == "content_filter":
            request.note_withheld(reader.blames_request)
        return request.accepted(response)

    def _draft(self, request: Negotiation) -> Draft:
        if self._declared_window:
            _window.check_fits(self._declared_window, request.messages, request.parameters)
        headers = {}
        for name, value in (*self._headers.items(), *request.settings.get("extra_headers", {}).items()):
            # The name is not shown, since it may be a whole header line with a key.
            if not _HEADER_NAME.fullmatch(name):
                raise UserError(f"A header name for {self.model} is not valid. Write {{'Name': 'value'}}.")
            headers[name.lower()] = value
        return Draft(
            request.wire, request.parameters, request.stream, headers, request.body, request.repeatable
        )

    async def _read_on(self, draft: Draft, reader: Reader, patience: Patience) -> None:
        """Read the rest of a response that Gemini spreads over several requests."""
        for _ in range(_MAX_CONTINUATIONS):
            if not (token := reader.continuation):
                break
            reader.expect_continuation()
            body = b'{"continuationToken":%b,%b' % (to_json(token), draft.body[1:])
            await self._service.send(replace(draft, body=body), reader, patience)

    def _error(
        self, failure: Failure, settings: ModelSettings, parameters: ModelRequestParameters
    ) -> ModelAPIError:
        secrets = [*self._headers.values(), *settings.get("extra_headers", {}).values()]
        secrets += [pair.partition("=")[2] for pair in self._address.partition("?")[2].split("&")]
        for tool in parameters.native_tools:
            if isinstance(tool, MCPServerTool):
                secrets += [tool.authorization_token or "", *(tool.headers or {}).values()]
                failure.retryable = False
        return failure.public(self.model_name, secrets, self._service.advice)


def _seconds(name: str, value: float | None) -> float:
    """Validate a timeout. None or 0 means no limit."""
    if value is not None and not (isinstance(value, int | float) and value >= 0):
        raise UserError(f"{name} is a number of seconds, or None for no limit, not {value!r:.80}.")
    return value or math.inf


def _pause(failure: Failure, attempt: int, deadline: float) -> float | None:
    """Seconds to wait before trying again, or None if that is of no use."""
    pause = failure.retry_after
    if pause is None:
        pause = min(_FIRST_BACKOFF * 2 ** min(attempt, 8), _LONGEST_BACKOFF) * random.uniform(0.5, 1)
    late = asyncio.get_running_loop().time() + pause >= deadline
    return pause if failure.retryable and pause <= _LONGEST_RETRY_AFTER and not late else None


def _locate(ref: str, api_base: str | None) -> tuple[Provider, str, str]:
    """The provider, the model's name there, and the address."""
    if not isinstance(ref, str):
        raise UserError(f"A model is named by a string such as 'openai:gpt-5.4-mini', not {ref!r}.")
    prefix, name = split_prefix(ref)
    if not name.strip():
        raise UserError(f"{ref!r} names no model. Write it as '{prefix or 'PROVIDER'}:MODEL'.")
    if api_base and ((name == ref and prefix != "openai") or is_whole_name(ref, api_base)):
        return COMPATIBLE, ref, api_base
    if prefix is None:
        head = ref.replace("/", ":").partition(":")[0]
        hint = did_you_mean(head, [*PROVIDERS, "local", "test"])
        raise UserError(
            f"Unknown model {ref!r}: write it as 'PROVIDER:MODEL'. {hint} "
            f"For another OpenAI-compatible server, use LLM({ref!r}, api_base=...)."
        )
    provider = provider_for(prefix, name, api_base)
    address = (api_base or provider.configured_address()).rstrip("/")
    if prefix == "openai" and not _OPENAI_ADDRESS.match(address):
        provider = PROVIDERS["openai-chat"]
    return provider, name, address


def _checked(dialect: Mapping[str, Any], provider: Provider) -> tuple[tuple[str, Any], ...]:
    if provider.format != "chat":
        raise UserError("dialect= applies to Chat Completions only. Name the model 'openai-chat:MODEL'.")
    for name, value in dialect.items():
        if name not in _DIALECT_CHOICES:
            raise UserError(f"Unknown dialect setting {name!r}. {did_you_mean(name, _DIALECT_CHOICES)}")
        if value not in (choices := _DIALECT_CHOICES[name]):
            raise UserError(f"The dialect setting {name!r} is one of {choices}, not {value!r}.")
    return tuple(dialect.items())


_DIALECT_CHOICES = {
    name: get_args(hint) if get_origin(hint) is Literal else (True, False)
    for name, hint in get_type_hints(ChatDialect).items()
}
