"""Taking a session's queued messages into its transcript.

Only the session's writer takes them, and each leaves the queue in the commit that stores it, so a crash
neither loses nor repeats one. None is ever put between a call and its result.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, cast, get_args

from msgspec.structs import replace

from turnbuckle._text import new_id
from turnbuckle.exceptions import GuardrailBlocked, StoreError, TurnbuckleError, UserError
from turnbuckle.gate._reviews import check_tenant
from turnbuckle.host._history import has_media, prompt_in, prompt_message
from turnbuckle.messages import ModelRequest, ModelResponse, QueuedMessageEvent, UserContent
from turnbuckle.policy import redact_text
from turnbuckle.store._queue import Dequeue, QueuedMessage, QueueStore
from turnbuckle.turn.envelope import Envelope, Priority, envelope_of, refusal_key
from turnbuckle.turn.journal import Entry, Labelled, MessageAdded, Store, ValueSet
from turnbuckle.turn.nodes import AgentNode, ModelRequestNode, UserPromptNode
from turnbuckle.turn.people import Principal
from turnbuckle.turn.session import SessionState

if TYPE_CHECKING:
    from turnbuckle.host._turn import Turn

_OUT_OF_ORDER = (
    "[That exchange took place while the calls before it were still waiting. Their results came later, "
    "so go by the results.]"
)


class Letter(NamedTuple):
    """A queued message. One that was queued and then answered is in the queue twice, under one id."""

    envelope: Envelope
    message: ModelRequest
    principal: Principal | None
    rows: tuple[str, ...]

    @property
    def prompt(self) -> str | Sequence[UserContent]:
        return prompt_in(self.message) or ""

    @property
    def exchange(self) -> tuple[ModelRequest, ModelResponse] | tuple[()]:
        """The message and its reply as they appear in the transcript, or nothing if it has no reply."""
        if (reply := self.envelope.reply) is None:
            return ()
        metadata = Envelope(self.envelope.id, is_aside=True).metadata
        return replace(self.message, metadata=metadata), replace(reply, metadata=metadata)


class Delivery(NamedTuple):
    """What must be committed together to deliver queued messages."""

    entries: Sequence[Entry] = ()
    spend: Sequence[Dequeue] = ()
    events: Sequence[QueuedMessageEvent] = ()


_NOTHING = Delivery()


def queue_of(store: Store) -> QueueStore:
    if not issubclass(type(store), QueueStore):
        raise UserError(
            "Talking to a turn that runs or waits needs a store that queues messages, and this one is not "
            "a QueueStore. Use one of the built-in stores."
        )
    return cast("QueueStore", store)


def addressed(prompt: str | Sequence[UserContent], envelope: Envelope) -> ModelRequest:
    if envelope.priority not in get_args(Priority):
        raise UserError(f"priority is 'asap' or 'when_idle', not {envelope.priority!r:.80}.")
    return replace(prompt_message(prompt, None), metadata=envelope.metadata)


def check_sender(state: SessionState, principal: Principal | None) -> None:
    """Refuse a sender who is not the turn's requester.

    They could steer the turn and then approve their own call.
    """
    check_tenant(state, principal)
    if state.turn and (state.turn.caller or state.turn.standalone):
        raise UserError("This session belongs to a delegation or a Gate, and takes no messages.")
    if principal and state.turn and not state.ended and not principal.is_same_person(state.turn.principal):
        raise UserError(
            f"Only the person who asked for this turn may talk to it, and that is not {principal.id!r}. "
            "Send the message when the turn has ended."
        )


def letters_in(queued: Iterable[QueuedMessage]) -> list[Letter]:
    letters: dict[str, Letter] = {}
    for row in queued:
        envelope = envelope_of(row.message) or Envelope(row.id)
        letter = Letter(envelope, row.message, row.principal, (row.id,))
        if earlier := letters.get(envelope.id):
            letter = (letter if envelope.reply else earlier)._replace(rows=(*earlier.rows, row.id))
        letters[envelope.id] = letter
    return list(letters.values())


async def deliver(turn: Turn) -> bool:
    """Add queued messages to the transcript, if the turn can take them now. Return whether any were added."""
    state, is_idle = turn.session.state, turn.end is not None
    if state.calls or not (is_idle or type(turn.latest) is ModelRequest):
        return False
    before = len(state.messages)
    if turn.queue_read_at == before and not turn.session.unsent:
        return False
    if not (queued := await turn.session.queued(as_of_last_commit=not is_idle)):
        turn.queue_read_at = before
        return False
    letters = letters_in(queued)
    if not is_idle:
        letters = [letter for letter in letters if letter.envelope.priority == "asap"]
    elif all(letter.envelope.reply for letter in letters):
        letters = []  # They already have replies, and can wait for the next prompt.
    if letters:
        delivery = await _delivery(turn, letters, "step")
        await turn.session.commit(*delivery.entries, spend=delivery.spend)
        announce(turn, delivery)
    turn.queue_read_at = len(state.messages)
    if len(state.messages) == before:
        return False
    turn.end = None
    await turn.catch_up()
    return True


async def before_prompt(turn: Turn) -> Delivery:
    """Collect what earlier turns left in the queue.

    If the turn has a queued message's id, that message is its prompt.
    """
    if not (turn.session.state.turn and (letters := letters_in(await turn.session.queued()))):
        return _NOTHING
    ids = [letter.envelope.id for letter in letters]
    if turn.ctx.run_id not in ids:
        return await _delivery(turn, letters, "prompt")
    place = ids.index(turn.ctx.run_id)
    earlier = await _delivery(turn, letters[:place], "prompt")
    return earlier._replace(spend=[*earlier.spend, Dequeue(letters[place].rows)])


def announce(turn: Turn, delivery: Delivery) -> None:
    if turn.events.listening:
        for event in delivery.events:
            turn.events.emit(event)


async def _delivery(turn: Turn, letters: Sequence[Letter], before: Literal["step", "prompt"]) -> Delivery:
    entries: list[Entry] = []
    events: list[QueuedMessageEvent] = []
    run_id = turn.ctx.run_id if before == "step" else None
    for letter, following in zip(letters, [*letters[1:], None], strict=False):
        message_id = letter.envelope.id
        if exchange := letter.exchange:
            asked, reply = replace(exchange[0], run_id=run_id), replace(exchange[1], run_id=run_id)
            entries += [MessageAdded(asked), MessageAdded(reply)]
            events.append(QueuedMessageEvent(message_id, asked, reply=reply))
            entries += [Labelled(letter.envelope.labels)] if letter.envelope.labels else []
            if following is None or not following.envelope.reply:
                note_id = new_id("message")
                note = replace(addressed(_OUT_OF_ORDER, Envelope(note_id, "host")), run_id=run_id)
                entries.append(MessageAdded(note))
                events.append(QueuedMessageEvent(note_id, note))
            continue
        try:
            if before == "step" and letter.principal:
                check_sender(turn.session.state, letter.principal)
            message = replace(await _screened(turn, letter), run_id=run_id)
        except StoreError:
            raise
        except Exception as error:
            # If the message stayed in the queue, it would fail this turn and every later one.
            entries.append(ValueSet(refusal_key(message_id), reason := _reason(error), "turnbuckle"))
            events.append(QueuedMessageEvent(message_id, refusal=reason))
        else:
            entries.append(MessageAdded(message))
            events.append(QueuedMessageEvent(message_id, message))
    return Delivery(entries, [Dequeue(tuple(row for letter in letters for row in letter.rows))], events)


async def _screened(turn: Turn, letter: Letter) -> ModelRequest:
    """Return the message after the prompt hooks, which include the input guardrails, have run on it."""
    accepted: list[ModelRequest] = []

    async def accept(node: AgentNode) -> ModelRequestNode:
        prompt = node.user_prompt if isinstance(node, UserPromptNode) else None
        accepted.append(addressed(prompt or "", letter.envelope))
        return ModelRequestNode(accepted[-1])

    node, chain = UserPromptNode(letter.prompt), turn.active.chains.node_run
    await (chain.run(accept, replace(turn.ctx, prompt=letter.prompt), node) if chain else accept(node))
    if not accepted:
        raise GuardrailBlocked("input", "A hook took the place of this message.")
    if has_media(accepted[-1]) and not turn.runner.features.multi_modal:
        raise UserError(f"The runtime {turn.runner.id!r} cannot take files.")
    return accepted[-1]


def _reason(error: Exception) -> str:
    """Return a refusal to show the sender.

    Only Turnbuckle's own errors have messages that are safe to show.
    """
    if isinstance(error, GuardrailBlocked):
        return error.reason
    if isinstance(error, TurnbuckleError):
        return redact_text(str(error), limit=2000)
    logging.getLogger("turnbuckle").error("A hook refused a queued message by raising.", exc_info=error)
    return f"A hook raised {type(error).__name__}."
