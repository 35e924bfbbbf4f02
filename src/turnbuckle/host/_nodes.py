"""A turn as nodes: the prompt, each request and each response, taken through the node hooks."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from turnbuckle.exceptions import UserError
from turnbuckle.gate._ledger import now
from turnbuckle.host import _queue
from turnbuckle.host._history import prompt_message, untrusted_in
from turnbuckle.messages import ModelRequest
from turnbuckle.turn.journal import Entry, Labelled, MessageAdded, TurnStarted
from turnbuckle.turn.nodes import AgentNode, CallToolsNode, End, ModelRequestNode, NodeResult, UserPromptNode
from turnbuckle.turn.protocols import Suspension

if TYPE_CHECKING:
    from turnbuckle.host._turn import Turn


async def advance(turn: Turn, node: AgentNode) -> NodeResult:
    """Take one node's step, and return the node that follows it."""
    chain = turn.active.chains.node_run
    try:
        following: NodeResult = await (
            chain.run(partial(_step, turn), turn.ctx, node, lambda: turn.ctx) if chain else _step(turn, node)
        )
    except Exception:
        if turn.phase != "suspended":
            raise
    if turn.phase == "suspended":
        raise Suspension
    if isinstance(following, End):
        turn.end = following
    elif turn.phase == "prompting":
        # The turn's start must be stored, so run this node even if a wrap hook skipped it.
        await _step(turn, node)
    return following


async def _step(turn: Turn, node: AgentNode) -> NodeResult:
    if isinstance(node, ModelRequestNode):
        if node.request is not turn.latest:
            await _accept(turn, node.request)
        return CallToolsNode(await turn.request_model())
    if isinstance(node, CallToolsNode):
        if node.model_response is not turn.latest:
            raise UserError("A node hook cannot replace a response. Use an after_model_request hook.")
        if end := await turn.respond():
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
