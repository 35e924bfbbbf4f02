"""A turn as nodes: the step that is taken for the prompt, each request and each response."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from turnbuckle.exceptions import UserError
from turnbuckle.gate._ledger import now
from turnbuckle.host import _queue
from turnbuckle.host._history import prompt_message, untrusted_in
from turnbuckle.host._responses import respond
from turnbuckle.messages import ModelRequest
from turnbuckle.turn.journal import Entry, Labelled, MessageAdded, TurnStarted
from turnbuckle.turn.nodes import AgentNode, CallToolsNode, ModelRequestNode, NodeResult, UserPromptNode

if TYPE_CHECKING:
    from turnbuckle.host._turn import Turn


async def step(turn: Turn, node: AgentNode) -> NodeResult:
    if isinstance(node, ModelRequestNode):
        if node.request is not turn.latest:
            await _accept(turn, node.request)
        return CallToolsNode(await turn.request_model())
    if isinstance(node, CallToolsNode):
        if node.model_response is not turn.latest:
            raise UserError("A node hook cannot replace a response. Use an after_model_request hook.")
        if end := await respond(turn):
            return end
    elif turn.phase == "prompting":
        await _commit_start(turn, node)
    return ModelRequestNode(turn.last_request)


async def _accept(turn: Turn, request: ModelRequest) -> None:
    """A node hook may answer a response with a request of its own, but not rewrite one."""
    if request is turn.last_request:
        return
    if isinstance(turn.latest, ModelRequest):
        raise UserError("A node hook cannot replace a request. Use a before_model_request hook.")
    turn.end = None
    await turn.add(request)


async def _commit_start(turn: Turn, node: UserPromptNode) -> None:
    """Commit any passed-in or queued history, the turn's start and its prompt together."""
    setup, session, planned = turn.setup, turn.session, turn.context.transcript.messages
    prompts = [planned[-1]] if setup.has_prompt else []
    history = [] if session.state.messages else list(islice(planned, len(planned) - len(prompts)))
    if node.user_prompt is not None and node.user_prompt is not turn.ctx.prompt:
        prompts = [prompt_message(node.user_prompt, turn.ctx.run_id)]
        turn.ctx = replace(turn.ctx, prompt=node.user_prompt)
    started = TurnStarted(
        turn.ctx.run_id or "",
        now(),
        turn.runner.id,
        setup.compiled.config.name,
        setup.compiled.names,
        setup.source,
        setup.parent.session_ids[-1] if setup.parent else None,
        _working_directory() if setup.source else None,
        turn.ctx.principal,
        keyed=session.has_key,
    )
    left = await _queue.before_prompt(turn)
    early: tuple[Entry, ...] = turn.model_step.early
    if (
        history
        and not session.parent
        and (sources := untrusted_in(history, turn.compiled, turn.gate.authority))
    ):
        early += (Labelled(sources),)
    turn.phase = "running"
    entries = (*map(MessageAdded, history), *left.entries, started, *map(MessageAdded, prompts), *early)
    await session.commit(*entries, spend=left.spend)
    turn.queue_read_at = 0 if left.spend else len(session.state.messages)
    _queue.announce(turn, left)
    await turn.catch_up()


def _working_directory() -> str | None:
    with suppress(OSError, UnicodeError):  # it was deleted, or its name is not text
        return bytes(Path.cwd()).decode()
    return None
