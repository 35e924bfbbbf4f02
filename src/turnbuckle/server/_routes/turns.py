"""The routes that start, answer, resume and cancel turns."""

from typing import Annotated, Literal

from fastapi import Header, Request, Response
from pydantic import Field, JsonValue

from turnbuckle.runtime._builder import Prompt
from turnbuckle.server import _commands as commands
from turnbuckle.server import _replies as replies
from turnbuckle.server._attachments import from_base64
from turnbuckle.server._depends import (
    Approves,
    Body,
    Moment,
    Reads,
    Runs,
    Served,
    SessionId,
    gives,
    new_router,
)
from turnbuckle.server._replies import reply
from turnbuckle.turn.pending import AlwaysAllow, Answer, ToolApproved, ToolDenied, ToolOutcome

router = new_router()

Wait = Annotated[bool, Field(description="Reply only when the turn has ended or has to wait.")]
IdempotencyKey = Annotated[
    str | None,
    Header(pattern=r"^[ -~]{1,255}$", description="A request that is sent again with its key runs once."),
]


class Attachment(Body):
    data: Annotated[str, Field(description="The file's bytes, in base64.")]
    media_type: str | None = None
    name: str | None = None


class NewTurn(Body):
    prompt: Annotated[str, Field(min_length=1)]
    attachments: list[Attachment] = []
    agent: Annotated[str | None, Field(min_length=1, description="By default the session's.")] = None
    session_id: SessionId | None = None
    wait: Wait = False


class Always(Body):
    scope: Literal["session", "tenant"] = "session"
    expires_at: Moment | None = None


class Approve(Body):
    kind: Literal["approved"]
    override_args: Annotated[
        dict[str, JsonValue] | None, Field(description="Run the call with these in place of all its own.")
    ] = None
    always: Annotated[Always | None, Field(description="Also store a grant for the same call.")] = None

    def to_answer(self) -> Answer:
        always = AlwaysAllow(self.always.scope, self.always.expires_at) if self.always else False
        return ToolApproved(override_args=self.override_args, always=always)


class Deny(Body):
    kind: Literal["denied"]
    message: Annotated[str | None, Field(min_length=1, description="The model is told this.")] = None

    def to_answer(self) -> Answer:
        return ToolDenied(self.message) if self.message else ToolDenied()


class Report(Body):
    kind: Literal["outcome"]
    value: JsonValue
    failed: bool = False

    def to_answer(self) -> Answer:
        return ToolOutcome(self.value, failed=self.failed)


class Cancel(Body):
    session_id: SessionId


class Resume(Cancel):
    wait: Wait = False


class Answers(Resume):
    answers: Annotated[
        dict[str, Annotated[Approve | Deny | Report, Field(discriminator="kind")]],
        Field(min_length=1, description="By the id of each pending call."),
    ]


@router.post("/v1/turns", responses=gives(replies.Session))
async def start_turn(
    caller: Runs, body: NewTurn, request: Request, service: Served, idempotency_key: IdempotencyKey = None
) -> Response:
    """Start a turn, in a new session or after those that one has. It runs on if the client goes away."""
    files = [from_base64(each.data, each.media_type, each.name) for each in body.attachments]
    prompt: Prompt = [body.prompt, *files] if files else body.prompt
    rest = body.model_dump(exclude={"prompt", "attachments"})
    return reply(await commands.start(service, caller, request, prompt, **rest, key=idempotency_key))


@router.post("/v1/answers", responses=gives(replies.Session))
async def answer_calls(caller: Approves, body: Answers, request: Request, service: Served) -> Response:
    """Answer pending calls in the caller's name. The turn goes on when none is left."""
    answers = {id: answer.to_answer() for id, answer in body.answers.items()}
    return reply(await commands.answer(service, caller, request, body.session_id, answers, wait=body.wait))


@router.post("/v1/resume", responses=gives(replies.Session))
async def resume_turn(caller: Runs, body: Resume, request: Request, service: Served) -> Response:
    """Carry on a turn that crashed or failed, or was answered elsewhere."""
    return reply(await commands.resume(service, caller, request, body.session_id, wait=body.wait))


@router.post("/v1/cancel", responses=gives(replies.Session))
async def cancel_turn(caller: Runs, body: Cancel, service: Served) -> Response:
    """End the session's turn, whether it runs or waits."""
    return reply(await commands.cancel(service, caller, body.session_id))


@router.get("/v1/session", responses=gives(replies.Session))
async def get_session(caller: Reads, service: Served, session_id: SessionId) -> Response:
    """One session's status, output, pending calls and usage."""
    return reply(await service.show(caller, session_id))
