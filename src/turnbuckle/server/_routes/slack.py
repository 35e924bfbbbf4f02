"""The route at which Slack reports a click. Slack's signature takes the place of a token."""

from fastapi import BackgroundTasks, Request, Response

from turnbuckle.exceptions import TurnbuckleError
from turnbuckle.notify import Slack
from turnbuckle.notify._slack import Click
from turnbuckle.server import _commands as commands
from turnbuckle.server._callers import Caller
from turnbuckle.server._depends import Served, new_router
from turnbuckle.server._replies import Refused, log
from turnbuckle.server._service import Service, refusal

router = new_router()


@router.post("/slack/actions", include_in_schema=False)
async def take_click(request: Request, service: Served, afterwards: BackgroundTasks) -> Response:
    """Record a click's answer before acknowledging the click to Slack."""
    body = await request.body()
    channels: list[Slack] = request.app.state.slack_channels
    if not (signers := [slack for slack in channels if slack._has_signed(body, request.headers)]):
        raise Refused(401, "unauthorized", "This request does not have Slack's signature, or is too old.")
    for slack in signers:
        if (click := await slack._click(body)) and (text := await _answer(service, request, click)):
            afterwards.add_task(_tell, slack, click, text)
    return Response()


async def _answer(service: Service, request: Request, click: Click) -> str | None:
    """Record the answer. Return a note for the person, unless the updated message is enough."""
    if click.principal is None:
        return "Your Slack account is not mapped to an approver, so nothing was recorded."
    caller = Caller(click.principal, ["approve"], sees="tenant")
    try:
        await commands.answer(service, caller, request, click.session_id, {click.question_id: click.answer})
        first = (await service.read(caller, click.session_id)).answered.get(click.question_id)
    except (Refused, TurnbuckleError) as error:
        return (error if isinstance(error, Refused) else refusal(error)).problem.message
    if first is None:
        return "Your approval is recorded. The call waits for more people."
    return None if first.answer.by == caller.name else f"{first.answer.by} gave the same answer first."


async def _tell(slack: Slack, click: Click, text: str) -> None:
    try:
        await slack._tell(click, text)
    except Exception as error:  # The click has already been acknowledged, so only log this.
        log.warning("Slack's user %s could not be told %r: %s", click.user, text, error)
