"""The `guard` decorator.

It admits, runs and reports each call, and turns the gate's verdicts into exceptions.
"""

from __future__ import annotations

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Self, TypeVar, Unpack, overload

from turnbuckle._sync import run_sync
from turnbuckle.exceptions import ToolFailed, TurnbuckleError, UserError
from turnbuckle.gate._execute import execute, refuse_if_lazy
from turnbuckle.gate._foreign import ForeignTool
from turnbuckle.gate._request import Admission, Admitted, Denied, Reported, Waiting
from turnbuckle.tools import Tool, ToolOptions
from turnbuckle.turn.journal import Intent
from turnbuckle.turn.pending import DeferredToolRequests, PendingCall
from turnbuckle.turn.people import Principal
from turnbuckle.turn.run_context import RunContext

F = TypeVar("F", bound=Callable[..., Any])

_REPORTED = (Exception, asyncio.CancelledError, KeyboardInterrupt)
"""The errors that are reported to the gate. Any other, such as `SystemExit`, is treated as a crash."""

_entered: ContextVar[tuple[GuardedSession, ...]] = ContextVar("gate_sessions", default=())


class CallDenied(TurnbuckleError):
    """A rule or a person refused a guarded call, so it did not run."""

    def __init__(self, tool_name: str, reason: str) -> None:
        super().__init__(f"The call of {tool_name} was denied. {reason}")
        self.tool_name = tool_name
        self.reason = reason


class CallWaiting(TurnbuckleError):
    """A guarded call has not run, and waits on `pending`. Make the same call again once that is answered."""

    def __init__(self, session_id: str, pending: DeferredToolRequests) -> None:
        question = pending[0]
        super().__init__(
            f"The call of {question.tool_name} waits in session {session_id!r} ({question.kind}, id "
            f"{question.id}). {question.reason} Once it is answered, make the same call again."
        )
        self.session_id = session_id
        self.pending = pending

    @property
    def question(self) -> PendingCall:
        """The one item of `pending`."""
        return self.pending[0]


class GuardedSession(ABC):
    """What a guarded function needs of a session, wherever its gate is."""

    def __init__(self, guards: Guards, id: str, principal: Principal | None) -> None:
        self.id = id
        self.principal = principal
        self._guards = guards

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    @abstractmethod
    async def admit(
        self,
        tool: Tool | ForeignTool,
        args: Mapping[str, Any],
        *,
        report_within: float | None = None,
        call_id: str | None = None,
    ) -> Admission: ...

    @abstractmethod
    async def ask(
        self, tool: ForeignTool, args: Mapping[str, Any], *, call_id: str | None = None
    ) -> Waiting | None: ...

    @abstractmethod
    async def wait(self, question_id: str, seconds: float) -> bool: ...

    @abstractmethod
    async def report(
        self, attempt_id: str, error: BaseException | None = None, *, result: Any = None
    ) -> Waiting | None: ...

    @abstractmethod
    async def report_call(
        self, tool_name: str, args: Mapping[str, Any], error: BaseException | None = None
    ) -> bool: ...

    @abstractmethod
    async def label(self, source: str) -> None: ...

    @abstractmethod
    async def report_late(self, intent: Intent, *, passed: bool) -> None:
        """Record the real outcome of an attempt that was already reported as unknown."""

    @abstractmethod
    async def abandon(self, attempt_id: str) -> None:
        """Give up on an attempt without reporting it, which the gate treats as a crash."""

    async def call(self, tool: Tool, args: Mapping[str, Any]) -> Any:
        """Admit, run and report one call, as a guarded function does."""
        admission = await self.admit(tool, args)
        if not isinstance(admission, Admitted):
            return self._without_running(tool, admission)

        async def record_late(passed: bool) -> None:
            await self.report_late(admission.intent, passed=passed)

        try:
            result = await execute(tool, self._context(admission), admission.values, record_late)
            refuse_if_lazy(tool, result)
        except BaseException as error:
            await self._report_error(tool, admission, error)
            raise
        await self.report(admission.id)
        return result

    def call_sync(self, tool: Tool, args: Mapping[str, Any]) -> Any:
        """`call` for sync code. The function runs on the caller's thread, unless it has a timeout."""
        if tool.timeout is not None or tool.is_async:
            return run_sync(self.call(tool, args))
        admission = run_sync(self.admit(tool, args))
        if not isinstance(admission, Admitted):
            return self._without_running(tool, admission)
        try:
            result = tool.invoke(self._context(admission), admission.values)
            refuse_if_lazy(tool, result)
        except BaseException as error:
            run_sync(self._report_error(tool, admission, error))
            raise
        run_sync(self.report(admission.id))
        return result

    async def _report_error(self, tool: Tool, admitted: Admitted, error: BaseException) -> None:
        if not isinstance(error, _REPORTED):
            await self.abandon(admitted.id)
        elif waiting := await self.report(admitted.id, error):
            self._without_running(tool, waiting)

    def _without_running(self, tool: Tool, admission: Denied | Waiting | Reported) -> Any:
        if isinstance(admission, Denied):
            raise CallDenied(tool.name, admission.reason)
        if isinstance(admission, Waiting):
            raise CallWaiting(self.id, DeferredToolRequests(admission.questions)) from None
        if admission.failed:
            raise ToolFailed(str(admission.value))
        return admission.value

    def _context(self, admitted: Admitted) -> RunContext[None]:
        intent = admitted.intent
        return RunContext(
            deps=None,
            runtime=intent.runtime,
            session_id=self.id,
            principal=intent.requester,
            tool_name=intent.tool_name,
            tool_call_id=intent.tool_call_id,
            tool_call_approved=admitted.approved,
            idempotency_key=admitted.idempotency_key,
        )


class Guards(ABC):
    """Gives a gate its `guard` decorator."""

    @abstractmethod
    def session(self, id: str, *, prompts: Iterable[str] = ()) -> GuardedSession: ...

    @abstractmethod
    def _register(self, tool: Tool) -> None:
        """Take note of a guarded function. Raises `UserError` if this gate cannot work with it."""

    @abstractmethod
    def _check_arguments(self, tool_name: str, arguments: Callable[[], Iterable[str]]) -> None:
        """Warn, once for each tool of another framework, of arguments that only the policy names."""

    @overload
    def guard(self, function: F, /, **options: Unpack[ToolOptions]) -> F: ...
    @overload
    def guard(self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
    def guard(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Put a function or method, sync or async, behind the gate. It takes the options of `@tool`.

        Inside `with gate.session(...)`, a call returns its value, or raises `CallDenied` or `CallWaiting`.
        A function whose first parameter is a `RunContext` is given one, and its caller leaves that out.
        """
        if function is None:
            return partial(self.guard, **options)
        tool = Tool(function, **options)
        self._register(tool)
        signature = _without_context(inspect.signature(function), tool)

        def bind(*args: Any, **kwargs: Any) -> tuple[Tool, dict[str, Any]]:
            named = dict(signature.bind(*args, **kwargs).arguments)
            for name, parameter in signature.parameters.items():
                if parameter.kind is parameter.VAR_KEYWORD:
                    named |= named.pop(name, {})
            return (tool.__get__(named.pop(next(iter(named)))) if tool.is_method else tool), named

        async def guarded_async(*args: Any, **kwargs: Any) -> Any:
            return await self._current_session(tool).call(*bind(*args, **kwargs))

        def guarded_sync(*args: Any, **kwargs: Any) -> Any:
            return self._current_session(tool).call_sync(*bind(*args, **kwargs))

        guarded: Any = wraps(function, updated=())(guarded_async if tool.is_async else guarded_sync)
        guarded.__signature__ = signature
        return guarded

    def _current_session(self, tool: Tool) -> GuardedSession:
        for session in reversed(_entered.get()):
            if session._guards is self:
                return session
        raise UserError(
            f"{tool.name} is guarded, so call it inside `with gate.session(id):`. "
            "A new thread needs a `with` of its own."
        )


def refuse_agent_checks(tool: Tool | ForeignTool) -> None:
    if isinstance(tool, Tool) and (tool.args_validator or tool.asks_when):
        raise UserError(f"Only an agent runs the checks of {tool.name!r}. Check inside the function.")


def _without_context(signature: inspect.Signature, tool: Tool) -> inspect.Signature:
    parameters = list(signature.parameters.values())
    if tool.takes_ctx:
        del parameters[1 if tool.is_method else 0]
    return signature.replace(parameters=parameters)
