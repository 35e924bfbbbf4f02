"""What a caller can do to a session, by any route: start, answer, resume and cancel."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from functools import partial
from hashlib import sha256

from msgspec.structs import replace
from starlette.requests import Request

from turnbuckle import sessions
from turnbuckle._text import new_id, to_json
from turnbuckle.exceptions import SessionBusyError, UserError
from turnbuckle.gate._answers import contradicts, find_question
from turnbuckle.host._answers import check_approvals, take_answers
from turnbuckle.runtime._builder import Prompt
from turnbuckle.server._callers import Caller, for_staff
from turnbuckle.server._reader import Reader
from turnbuckle.server._replies import Refused, Session
from turnbuckle.server._service import Service, TurnRequest
from turnbuckle.server._turns import AlreadyStarted, Job
from turnbuckle.store import RequestKey, RequestStore
from turnbuckle.turn.pending import AlwaysAllow, Answer, ToolApproved, ToolDenied, ToolOutcome

_BUSY_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1)
"""Seconds between tries at a session that another process holds, perhaps only to record an answer."""

_VERBS = {ToolApproved: "approved", ToolDenied: "denied", ToolOutcome: "reported the outcome of"}


async def start(
    service: Service,
    caller: Caller,
    request: Request,
    prompt: Prompt,
    *,
    agent: str | None = None,
    session_id: str | None = None,
    turn_id: str | None = None,
    key: str | None = None,
    wait: bool = False,
) -> Session:
    """Start a turn. A repeat with the same `key` or `turn_id` is given the first request's turn."""
    ids = [session_id or new_id("session"), turn_id or new_id("turn")]
    if key is not None:
        ids = await _ids_for_key(service, caller, key, [prompt, agent, session_id], ids)
    session_id, turn_id = ids

    async def admit() -> str:
        """Check again as the session's writer, since another process may have started the turn."""
        if turn_id in (await service.read(caller, session_id, new=True)).turns:
            raise AlreadyStarted
        return turn_id

    async with service.arrival(session_id):
        reader = await service.read(caller, session_id, new=True)
        if turn_id not in reader.turns and service.starting(session_id) != turn_id:
            asked = turn_request(caller, request, reader, service.agent_for(reader, agent))
            work = partial(service.turns.start, prompt=prompt, admit=admit)
            await service.launch(asked, reader, work, turn_id=turn_id)
    return await service.show(caller, session_id, turn_id=turn_id, wait=wait)


async def _ids_for_key(
    service: Service, caller: Caller, key: str, content: object, fresh: list[str]
) -> list[str]:
    """Return the session id and turn id that the first request with this key chose.

    The key only names the turn, and the journal says whether it began. So a crash between the two loses
    nothing, and a request that was refused can be sent again.
    """
    if not isinstance(service.store, RequestStore):
        raise UserError("This store keeps no Idempotency-Key, since it is not a RequestStore.")
    scope, fingerprint = _digest([caller.principal.tenant, caller.name]), _digest(content)
    request = RequestKey(key=key, scope=scope, fingerprint=fingerprint, session_id=fresh[0], value=fresh)
    first = await service.store.begin_request(request) or request
    if first.fingerprint != fingerprint:
        raise Refused(422, "key_reused", "This Idempotency-Key came with another request. Use a new one.")
    if first.value is None:
        raise Refused(410, "gone", "The session of this Idempotency-Key has been erased or deleted.")
    return list(first.value)


def _digest(value: object) -> str:
    return sha256(to_json(value)).hexdigest()


async def answer(
    service: Service,
    caller: Caller,
    request: Request,
    session_id: str,
    answers: Mapping[str, Answer],
    *,
    wait: bool = False,
) -> Session:
    """Record answers in the caller's name, and resume the turn if it has nothing left to wait for."""
    async with service.arrival(session_id):
        for pause in (*_BUSY_PAUSES, None):
            reader = await service.read(caller, session_id)
            try:
                await _take_answers(service, caller, request, reader, answers)
                break
            except SessionBusyError:
                # The session may be busy only because a question is published a moment before its turn stops.
                task = service.running.get(session_id)
                if pause is None or (task and not reader.state.pending):
                    raise
                if task and not service.turns.local:
                    # The task only watches Temporal, which learns of the question late if a worker has died.
                    task.cancel()
                await asyncio.sleep(pause)
        turn_id = reader.turn_id
    return await service.show(caller, session_id, turn_id=turn_id, wait=wait)


async def _take_answers(
    service: Service, caller: Caller, request: Request, reader: Reader, answers: Mapping[str, Answer]
) -> None:
    who = caller.acting_for(reader.state.owner)
    name_says_all = not (who.tenant or who.roles or any(call.reviews for call in reader.state.pending))
    signature = {"by": who.id, "principal": None if name_says_all else who}
    signed = {key: replace(each, **signature) for key, each in answers.items()}
    asked = None if reader.standalone else turn_request(caller, request, reader, service.agent_for(reader))
    is_news = _check_answers(reader, signed)
    approvals = [each for each in signed.values() if isinstance(each, ToolApproved)]
    if any(isinstance(each.always, AlwaysAllow) and each.always.scope == "tenant" for each in approvals):
        for_staff(caller)
    if asked and any(each.override_args is not None for each in approvals):
        # Validate edited arguments first, since a recorded answer cannot be changed.
        compiled = service.agents[asked.agent]._compiled()
        check_approvals(reader.state, take_answers(reader.state, signed), compiled)
    try:
        if asked is None:
            await sessions.answer(service.store, reader.session_id, signed)
        else:
            await service.launch(asked, reader, partial(_answer_and_go_on, service, caller, signed))
    except SessionBusyError:
        if is_news:  # Otherwise the turn is already running with these same answers.
            raise
    except (UserError, Refused):
        # Someone else may just have answered first.
        _check_answers(await service.read(caller, reader.session_id), signed)
        raise


def _check_answers(reader: Reader, answers: Mapping[str, Answer]) -> bool:
    """Refuse an answer that comes too late, naming who was first. Return whether any answer is new."""
    is_news = False
    for key, given in answers.items():
        question = find_question(reader.state, key)
        first = reader.answered.get(question.id) if question else None
        if question and first and contradicts(first.answer, given):
            who, verb = first.answer.by or "Someone", _VERBS[type(first.answer)]
            message = f"{who} {verb} {question.tool_name} first. It already has its answer, which stands."
            raise Refused(422, "refused", message, answered=first)
        if question and not first and question.expired and isinstance(given, ToolApproved):
            message = f"It is too late to approve {question.tool_name}. Deny it, and the turn goes on."
            raise Refused(422, "refused", message)
        is_news |= first is None
    return is_news


async def _answer_and_go_on(
    service: Service, caller: Caller, answers: Mapping[str, Answer], job: Job
) -> None:
    """Record the answers, and resume the turn if it was waiting and no question remains.

    Resuming sooner would lock out the next answer. Sending an old answer again does not resume a crashed or
    failed turn, since that needs the scope `run`.
    """
    await sessions.answer(service.store, job.session_id, answers)
    state = (await service.read(caller, job.session_id)).state
    if state.status == "open" and state.waiting:
        # With Temporal, accept only once it has the request, or the turn might never wake.
        if service.turns.local:
            job.accepted.set()
        await service.turns.resume(job)


async def resume(
    service: Service, caller: Caller, request: Request, session_id: str, *, wait: bool = False
) -> Session:
    async with service.arrival(session_id):
        reader = await service.read(caller, session_id)
        asked, turn_id = turn_request(caller, request, reader, service.agent_for(reader)), reader.turn_id
        await service.launch(asked, reader, service.turns.resume)
    return await service.show(caller, session_id, turn_id=turn_id, wait=wait)


async def cancel(service: Service, caller: Caller, session_id: str) -> Session:
    reader = await service.read(caller, session_id)
    if not reader.standalone:
        if session_id not in service.running:
            service.agent_for(reader)  # raises if this server does not serve the session's agent
        await service.turns.cancel(session_id)
    if task := service.running.get(session_id):
        task.cancel()
        await asyncio.wait([task])
    if (session := await service.show(caller, session_id)).status not in ("open", "suspended"):
        return session
    key = service.receipt_key((await service.read(caller, session_id)).state.turn)
    await sessions.cancel(service.store, session_id, receipt_key=key)
    return await service.show(caller, session_id)


def turn_request(caller: Caller, request: Request, reader: Reader, agent: str) -> TurnRequest:
    owner = reader.state.owner if reader.state.turn else caller.principal
    principal = caller.acting_for(owner)
    return TurnRequest(agent, reader.session_id, caller.name, request, principal, owner)
