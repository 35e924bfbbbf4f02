"""`RemoteGate`: a gate whose policy and store are a server's. It decides nothing itself."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import aiohttp
import msgspec
from msgspec.structs import replace
from yarl import URL

from turnbuckle._cancellation import finish
from turnbuckle._text import new_id, to_json, to_plain
from turnbuckle.exceptions import ModelRetry, StoreError, ToolFailed, UserError
from turnbuckle.gate import _wire as wire
from turnbuckle.gate._foreign import ForeignTool
from turnbuckle.gate._guard import GuardedSession, Guards, refuse_agent_checks
from turnbuckle.gate._ledger import check_session_id
from turnbuckle.gate._repeats import keepable
from turnbuckle.gate._request import Admission, Admitted, Denied, Reported, Waiting
from turnbuckle.policy import ToolTerms
from turnbuckle.tools import Tool
from turnbuckle.turn.journal import Intent

T = TypeVar("T")

_PAUSES = (0, 0.2, 0.8)
"""The seconds to wait before each try of a request. Every request is safe to send again."""
_TIMEOUT = 10.0


class GateUnavailableError(StoreError):
    """A remote gate could not be reached.

    No call is admitted, and an attempt whose report was lost is left in doubt.
    """


class _Problem(msgspec.Struct):
    message: str


class RemoteGate(Guards):
    """A client for a server's gate, as returned by `Gate.connect`.

    Constructing it does no I/O, and it serves many threads and tasks. Its token identifies the caller, so its
    sessions take no principal.
    """

    def __init__(self, url: str, *, token: str, name: str | None = None, runtime: str = "gate") -> None:
        if not re.fullmatch(r"https?://[^\s@?#/]+(/[^\s?#]*)?", url):
            raise UserError(
                "A gate's address looks like https://gate.example.com, with no password or query."
            )
        if not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise UserError("A token is ASCII text with no space. Pass the secret alone.")
        self.url = url
        self.name = name
        self.runtime = runtime
        self._token = token

    def _register(self, tool: Tool) -> None:
        if tool.once and not isinstance(tool.target, str):
            raise UserError(
                f"With a remote gate, the once tool {tool.name!r} needs an argument as its target."
            )

    def _check_arguments(self, tool_name: str, arguments: Callable[[], Iterable[str]]) -> None:
        """Do nothing. Only the server has the policy."""

    def session(self, id: str, *, prompts: Iterable[str] = ()) -> RemoteSession:
        """Return a session for guarded calls, as `Gate.session` does."""
        check_session_id(id)
        return RemoteSession(self, id, (prompts,) if isinstance(prompts, str) else tuple(prompts))

    async def _post(self, route: str, body: Mapping[str, Any], shape: type[T], *, wait: float = 0) -> T:
        headers = {
            "authorization": f"Bearer {self._token}",
            "content-type": "application/json",
            "idempotency-key": new_id("request"),
        }
        url, data = URL(self.url) / "v1/gate" / route, to_json(body)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT + wait)) as http:
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                try:
                    async with http.post(url, data=data, headers=headers, allow_redirects=False) as response:
                        status, content = response.status, await response.read()
                    if status == 200:
                        return msgspec.json.decode(content, type=shape)
                except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
                    problem = str(error) or "It did not reply in time."
                    continue
                problem = _explanation(status, content)
                if status < 500 and status != 429:
                    raise UserError(f"The gate at {self.url} refused the request. {problem}")
        raise GateUnavailableError(f"The gate at {self.url} is not available. {problem}")


def _explanation(status: int, content: bytes) -> str:
    try:
        return msgspec.json.decode(content, type=_Problem).message
    except msgspec.DecodeError:
        return f"Its reply had the status {status}, and did not come from `turnbuckle serve`."


class RemoteSession(GuardedSession):
    """The methods of `GateSession`, each as one request."""

    def __init__(self, gate: RemoteGate, id: str, prompts: tuple[str, ...]) -> None:
        super().__init__(gate, id, None)
        self._gate = gate
        self._prompts = prompts

    async def admit(
        self,
        tool: Tool | ForeignTool,
        args: Mapping[str, Any],
        *,
        report_within: float | None = None,
        call_id: str | None = None,
    ) -> Admission:
        if isinstance(tool, ForeignTool):
            return await self._admit(tool, args, report_within, call_id)
        refuse_agent_checks(tool)
        try:
            valid = tool.validate(args)
            targets = tool.targets(valid)
        except ModelRetry as invalid:
            raise UserError(f"{tool.name} cannot take these arguments. {invalid.message}") from None
        except ToolFailed as refusal:
            return Denied(refusal.message, by_policy=True)
        sent = to_plain(tool.as_in_schema(valid))
        report_within = report_within or wire.REPORT_WITHIN + (tool.timeout or 0)
        admission = await self._admit(_described(tool, sent, targets), sent, report_within, call_id)
        if not isinstance(admission, Admitted):
            return admission
        try:
            return replace(
                admission, values=valid if admission.args == sent else tool.validate(admission.args)
            )
        except ModelRetry as invalid:
            reason = f"The arguments that its approver gave are not valid. {invalid.message}"
            await self.report(admission.id, ToolFailed(reason))
            return Denied(reason)

    async def _admit(
        self, tool: ForeignTool, args: Mapping[str, Any], report_within: float | None, call_id: str | None
    ) -> Admission:
        body = self._call(tool, args, call_id) | {"report_within": report_within or wire.REPORT_WITHIN}
        decision = await self._post("admit", body, wire.GateDecision)
        match decision.status:
            case "denied":
                return Denied(decision.reason, decision.by_policy)
            case "waiting":
                return Waiting(decision.pending)
            case "reported":
                return Reported(decision.result, decision.failed)
        call, _, attempt = decision.attempt_id.rpartition(".")
        admitted, runtime = decision.args or {}, self._gate.runtime
        intent = Intent(
            call, int(attempt), tool.name, admitted, "", "", runtime, requester=decision.requester
        )
        return Admitted(intent, decision.idempotency_key, decision.approved, admitted)

    def _call(self, tool: ForeignTool, args: Mapping[str, Any], call_id: str | None) -> dict[str, Any]:
        return {
            "tool": tool.name,
            "args": args,
            "call_id": call_id,
            "terms": tool.terms.to_dict(),
            "targets": tool.known_targets,
            "folder": tool.folder,
            "prompts": self._prompts,
            "agent": self._gate.name,
            "runtime": self._gate.runtime,
        }

    async def ask(
        self, tool: ForeignTool, args: Mapping[str, Any], *, call_id: str | None = None
    ) -> Waiting | None:
        questions = await self._post("ask", self._call(tool, args, call_id), wire.GateQuestions)
        return Waiting(questions.pending) if questions.pending else None

    async def wait(self, question_id: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            part = min(max(deadline - time.monotonic(), 0), wire.MAX_WAIT)
            body = {"question_id": question_id, "seconds": part}
            answered = (await self._post("wait", body, wire.GateAnswered, wait=part)).answered
            if answered or time.monotonic() >= deadline:
                return answered

    async def report(
        self, attempt_id: str, error: BaseException | None = None, *, result: Any = None
    ) -> None:
        await self._report({"attempt_id": attempt_id, "result": keepable(result)}, error)

    async def report_call(
        self, tool_name: str, args: Mapping[str, Any], error: BaseException | None = None
    ) -> bool:
        return await self._report({"tool": tool_name, "args": args}, error)

    async def _report(self, attempt: dict[str, Any], error: BaseException | None) -> bool:
        outcome, message = wire.outcome_of(error)
        sending = self._post("report", attempt | {"outcome": outcome, "message": message}, wire.GateRecorded)
        return (await finish(asyncio.create_task(sending))).found

    async def report_late(self, intent: Intent, *, passed: bool) -> None:
        """Do nothing. The server has closed the call, so its doubt stays until a person answers."""

    async def abandon(self, attempt_id: str) -> None:
        """Do nothing. The attempt's deadline will pass, which the server treats as a crash."""

    async def label(self, source: str) -> None:
        await self._post("label", {"source": source}, wire.GateRecorded)

    async def _post(self, route: str, body: Mapping[str, Any], shape: type[T], *, wait: float = 0) -> T:
        return await self._gate._post(route, {"session_id": self.id, **body}, shape, wait=wait)


def _described(tool: Tool, sent: Mapping[str, Any], targets: tuple[str, ...]) -> ForeignTool:
    """The server finds the targets itself where it can, so that it can decide on changed arguments too."""
    terms = ToolTerms(
        tool.effects,
        target=tool.target if isinstance(tool.target, str) else (),
        requires_approval=tool.requires_approval,
        idempotent=tool.idempotent,
        once=tool.once,
        untrusted=tool.untrusted,
    )
    is_named = not callable(tool.target) and terms.targets(sent) == targets
    return ForeignTool(tool.name, terms, None if is_named else targets)
