"""Turn-time resolution: from an agent's model reference to the thing that answers."""

from __future__ import annotations

import os
import threading
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from turnbuckle._sync import run_sync
from turnbuckle.exceptions import UserError
from turnbuckle.llm._refs import split_ref
from turnbuckle.llm.llm import LLM
from turnbuckle.messages import MessageList, ModelRequest
from turnbuckle.models import Model, ModelRequestParameters
from turnbuckle.settings import merge_settings

__all__ = [
    "AgentRuntimeProtocol",
    "DefaultRuntimeResolver",
    "LLMRuntimeWrapper",
    "RuntimeProtocol",
    "RuntimeResolver",
    "SessionContext",
    "clear_runtime_cache",
    "get_runtime_cache",
    "resolve_runtime",
    "set_global_resolver",
]

_cache_ttl_seconds = 300
_cleanup_interval = 600
_cache_size = 4096


@dataclass
class SessionContext:
    """The session that a resolved runtime is cached for. With an empty `session_id`, nothing is cached."""

    session_id: str
    timestamp: float = 0.0
    parent_agent_id: str | None = None
    handoff_depth: int = 0
    owner: object = field(default=None, kw_only=True, repr=False, compare=False)
    """Distinguishes agents that use the same name and session id in different stores."""

    def __post_init__(self) -> None:
        if self.timestamp <= 0:
            self.timestamp = time.time()


@runtime_checkable
class RuntimeProtocol(Protocol):
    def execute(self, prompt: str, **kwargs: Any) -> Any: ...

    async def aexecute(self, prompt: str, **kwargs: Any) -> Any: ...

    @property
    def model_ref(self) -> str: ...

    @property
    def provider(self) -> str: ...


@runtime_checkable
class AgentRuntimeProtocol(RuntimeProtocol, Protocol):
    @property
    def supports_streaming(self) -> bool: ...

    @property
    def supports_tools(self) -> bool: ...


@dataclass(eq=False)
class LLMRuntimeWrapper:
    """Wraps a model for a resolver to return.

    The native loop uses `llm` directly, with tools and streaming.
    """

    llm: Model
    model_ref: str
    agent_id: str = ""
    supports_streaming = True
    supports_tools = True

    @property
    def provider(self) -> str:
        return self.llm.provider

    def execute(self, prompt: str, **kwargs: Any) -> str:
        return run_sync(self.aexecute(prompt, **kwargs))

    async def aexecute(self, prompt: str, *, system_prompt: str | None = None, **kwargs: Any) -> str:
        """One request with no tools. Other keywords are model settings."""
        messages = MessageList([ModelRequest.user_text_prompt(prompt)])
        parameters = ModelRequestParameters(instructions=system_prompt)
        return (await self.llm.request(messages, merge_settings(kwargs), parameters)).text or ""


class RuntimeResolver(ABC):
    @abstractmethod
    def supports_model(self, model_ref: str) -> bool:
        """Return False to leave a model to `DefaultRuntimeResolver`."""

    @abstractmethod
    def resolve(self, agent_id: str, model_ref: str, session_ctx: SessionContext, **kwargs: Any) -> Any:
        """Return an `LLMRuntimeWrapper`. Any other `RuntimeProtocol` serves only agents without tools."""


class DefaultRuntimeResolver(RuntimeResolver):
    def supports_model(self, model_ref: str) -> bool:
        return True

    def resolve(
        self, agent_id: str, model_ref: str, session_ctx: SessionContext, **kwargs: Any
    ) -> LLMRuntimeWrapper:
        return LLMRuntimeWrapper(_model(model_ref, kwargs), model_ref, agent_id)


def _model(ref: str, options: dict[str, Any]) -> Model:
    provider, name = split_ref(ref)
    if provider == "test":
        from turnbuckle.models.test import TestModel

        return TestModel()
    if provider == "local":
        from turnbuckle.llm.local import LocalModel

        return LocalModel(name)
    return LLM(ref, **options)


class _Cache:
    """The cache of resolved runtimes, which evicts the oldest first.

    Keys are tuples, so ids cannot collide.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entries: OrderedDict[tuple[str, str, str], tuple[float, object, Any]] = OrderedDict()
        self.generation = 0
        self._sweeping = False

    def get(self, key: tuple[str, str, str], owner: object = None) -> Any:
        made, made_for, runtime = self.entries.get(key, (0.0, None, None))
        fresh = time.monotonic() - made < _cache_ttl_seconds
        return runtime if fresh and owner in (None, made_for) else None

    def put(self, key: tuple[str, str, str], owner: object, runtime: Any, generation: int) -> Any:
        with self.lock:
            # The cache was cleared meanwhile, so this runtime may hold an old key.
            if generation != self.generation:
                return runtime
            if (other := self.get(key, owner)) is not None:
                return other
            self.entries.pop(key, None)
            self.entries[key] = time.monotonic(), owner, runtime
            if len(self.entries) > _cache_size:
                self.entries.popitem(last=False)
            if not self._sweeping:
                self._sweeping = True
                threading.Thread(target=self._sweep, name="turnbuckle-runtime-cache", daemon=True).start()
        return runtime

    def _sweep(self) -> None:
        while True:
            time.sleep(_cleanup_interval)
            with self.lock:
                for key in [key for key in self.entries if self.get(key) is None]:
                    del self.entries[key]
                if not self.entries:
                    self._sweeping = False
                    return


_cache = _Cache()
_default = DefaultRuntimeResolver()
_resolver: RuntimeResolver = _default

if hasattr(os, "register_at_fork"):  # the child has no sweeper, and its lock may be held
    os.register_at_fork(after_in_child=lambda: _Cache.__init__(_cache))


def resolve_runtime(
    agent_id: str, model_ref: str, session_ctx: SessionContext, **kwargs: Any
) -> AgentRuntimeProtocol:
    """The cached runtime for this session, agent and model, or a new one if none is fresh."""
    key, generation = (session_ctx.session_id, agent_id, model_ref), _cache.generation
    runtime: AgentRuntimeProtocol | None = (
        _cache.get(key, session_ctx.owner) if session_ctx.session_id else None
    )
    if runtime is None:
        resolver = _resolver if _resolver.supports_model(model_ref) else _default
        runtime = resolver.resolve(agent_id, model_ref, session_ctx, **kwargs)
        if runtime is None or not hasattr(runtime, "aexecute"):
            raise UserError(
                f"{type(resolver).__name__}.resolve returned {type(runtime).__name__} for {model_ref!r}. "
                "Return an LLMRuntimeWrapper, or another RuntimeProtocol."
            )
        if session_ctx.session_id:
            return _cache.put(key, session_ctx.owner, runtime, generation)  # type: ignore[no-any-return]
    return runtime


def is_resolvable(model_ref: str) -> bool:
    """Whether the name says which provider serves it, or a custom resolver takes it."""
    is_custom = _resolver is not _default and _resolver.supports_model(model_ref)
    return is_custom or split_ref(model_ref)[0] != "unknown"


def set_global_resolver(resolver: RuntimeResolver | None) -> None:
    """Ask `resolver` first from the next turn on. None restores the default."""
    global _resolver
    if isinstance(resolver, type) or not (resolver is None or hasattr(resolver, "supports_model")):
        raise UserError(f"set_global_resolver takes an instance of a RuntimeResolver, not {resolver!r:.80}.")
    _resolver = resolver or _default
    clear_runtime_cache()


def get_runtime_cache() -> dict[str, dict[str, AgentRuntimeProtocol]]:
    """A snapshot, by session and then by "{session_id}:{agent_id}:{model_ref}". A ":" in an id is "%3A"."""
    snapshot: dict[str, dict[str, AgentRuntimeProtocol]] = {}
    with _cache.lock:
        for (session_id, agent_id, model_ref), (_, _, runtime) in _cache.entries.items():
            ids = (id.replace("%", "%25").replace(":", "%3A") for id in (session_id, agent_id))
            snapshot.setdefault(session_id, {})[":".join((*ids, model_ref))] = runtime
    return snapshot


def clear_runtime_cache(session_id: str | None = None) -> None:
    """Resolve afresh from the next turn on, in one session or all. Turns under way keep what they have."""
    with _cache.lock:
        _cache.generation += 1
        for key in [key for key in _cache.entries if session_id in (None, key[0])]:
            del _cache.entries[key]
