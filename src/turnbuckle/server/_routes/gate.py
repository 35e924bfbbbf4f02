"""The gate for tools that run elsewhere. Each route hands one request to a `GateSession`."""

import asyncio
import time
from typing import Annotated, Any

from fastapi import Response
from pydantic import Field, JsonValue

from turnbuckle.gate import ForeignTool, Gate, GateSession
from turnbuckle.gate import _wire as wire
from turnbuckle.gate._foreign import MAX_TOOL_NAME, UNKNOWN
from turnbuckle.gate._gate import POLL_SECONDS
from turnbuckle.policy import ToolTerms
from turnbuckle.server._callers import Caller
from turnbuckle.server._depends import Body, Name, Runs, Served, SessionId, gives, new_router
from turnbuckle.server._replies import Refused, reply
from turnbuckle.server._routes.turns import IdempotencyKey
from turnbuckle.server._service import Service

router = new_router()

ToolName = Annotated[str, Field(min_length=1, max_length=MAX_TOOL_NAME)]


class GateTerms(Body):
    """What the tool does, in the keys of a policy file's `tools:`."""

    effects: list[str]
    target: list[str] = []
    requires_approval: bool = False
    idempotent: bool = False
    once: bool = False
    untrusted: bool = False


class GateCall(Body):
    session_id: SessionId
    tool: ToolName
    args: dict[str, JsonValue] = {}
    terms: Annotated[
        GateTerms | None, Field(description="Used only if the policy does not name the tool.")
    ] = None
    targets: Annotated[list[str] | None, Field(description="What it acts on, if `terms` cannot say.")] = None
    folder: Annotated[str | None, Field(pattern="^/", description="Where its relative paths start.")] = None
    prompts: Annotated[list[str], Field(description="What the user wrote, for `from_user`.")] = []
    call_id: Annotated[Name | None, Field(description="A call that has ended gives that ending again.")] = (
        None
    )
    agent: Annotated[Name | None, Field(description="Shown in the inbox and on receipts.")] = None
    runtime: Name = "gate"

    def to_tool(self) -> ForeignTool:
        terms = ToolTerms(**dict(self.terms)) if self.terms else UNKNOWN
        return ForeignTool(
            self.tool, terms, None if self.targets is None else tuple(self.targets), self.folder
        )


class GateAdmit(GateCall):
    report_within: Annotated[
        float, Field(gt=0, le=wire.MAX_REPORT_WITHIN, description="Seconds until silence counts as a doubt.")
    ] = wire.REPORT_WITHIN


class GateReport(Body):
    """Name the attempt by its `attempt_id`, or else by the `tool` and the `args` that it ran with."""

    session_id: SessionId
    attempt_id: Name | None = None
    tool: ToolName | None = None
    args: dict[str, JsonValue] = {}
    outcome: Annotated[wire.Outcome, Field(description='"failed" and "unknown" leave the call in doubt.')]
    message: Annotated[str, Field(max_length=wire.MAX_MESSAGE)] = ""
    result: Annotated[JsonValue, Field(description="Kept only for a call that has a `call_id`.")] = None


class GateWait(Body):
    session_id: SessionId
    question_id: Name
    seconds: Annotated[float, Field(ge=0, le=wire.MAX_WAIT)] = wire.MAX_WAIT


class GateLabel(Body):
    session_id: SessionId
    source: Name


async def _session(
    service: Service, caller: Caller, session_id: str, call: GateCall | None = None, *, new: bool = True
) -> GateSession:
    if (policy := service.gate_policy) is None:
        fix = "Start it with --policy FILE, or AgentServer(policy=)."
        raise Refused(404, "no_gate", f"This server has no policy for calls that run elsewhere. {fix}")
    state = (await service.read(caller, session_id, new=new)).state
    principal = caller.acting_for(state.owner) if state.turn else caller.principal
    names: dict[str, Any] = {"name": state.agent, "runtime": state.runtime or "gate"}
    if call:
        names = {"name": call.agent, "runtime": call.runtime}
    gate = Gate(policy, store=service.store, **names)
    return gate.session(session_id, principal=principal, prompts=call.prompts if call else ())


@router.post("/v1/gate/admit", responses=gives(wire.GateDecision))
async def admit_call(
    caller: Runs,
    body: GateAdmit,
    service: Served,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Ask whether a call may run. If it is admitted, run it once and report how it ended."""
    session = await _session(service, caller, body.session_id, body)
    admission = await session.admit(
        body.to_tool(),
        body.args,
        report_within=body.report_within,
        call_id=body.call_id,
        request_id=idempotency_key,
    )
    return reply(wire.GateDecision.of(admission))


@router.post("/v1/gate/report", responses=gives(wire.GateRecorded))
async def report_call(caller: Runs, body: GateReport, service: Served) -> Response:
    """Say how an admitted call ended. A second report changes nothing."""
    session = await _session(service, caller, body.session_id, new=False)
    error = wire.error_for(body.outcome, body.message)
    if body.attempt_id and not body.tool:
        await session.report(body.attempt_id, error, result=body.result)
        return reply(wire.GateRecorded(True))
    if body.tool and not body.attempt_id:
        return reply(wire.GateRecorded(await session.report_call(body.tool, body.args, error)))
    raise Refused(422, "invalid_request", "Give either attempt_id, or tool and args.")


@router.post("/v1/gate/wait", responses=gives(wire.GateAnswered))
async def wait_for_answer(caller: Runs, body: GateWait, service: Served) -> Response:
    """Wait until a question is answered or expires. This admits nothing: send the call again afterwards."""
    deadline = time.monotonic() + body.seconds
    with service.streaming():
        while True:
            waits = (await service.read(caller, body.session_id)).state.waits_on(body.question_id)
            if not waits or time.monotonic() >= deadline:
                return reply(wire.GateAnswered(not waits))
            service.check_open()
            await asyncio.sleep(POLL_SECONDS)


@router.post("/v1/gate/ask", responses=gives(wire.GateQuestions))
async def ask_about_call(caller: Runs, body: GateCall, service: Served) -> Response:
    """Put a call in the inbox if it needs an answer. Nothing is admitted, denied or spent."""
    session = await _session(service, caller, body.session_id, body)
    waiting = await session.ask(body.to_tool(), body.args, call_id=body.call_id)
    return reply(wire.GateQuestions(waiting.questions if waiting else ()))


@router.post("/v1/gate/label", responses=gives(wire.GateRecorded))
async def label_session(caller: Runs, body: GateLabel, service: Served) -> Response:
    """Record that the session has read untrusted text that no call brought, such as a ticket."""
    await (await _session(service, caller, body.session_id)).label(body.source)
    return reply(wire.GateRecorded(True))
