"""What is known about a message that reaches the transcript through the session's queue.

It is kept in the message's `metadata`, both in the queue and in the transcript. No model is sent it.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import msgspec

from turnbuckle._record import Record
from turnbuckle._text import to_plain
from turnbuckle.messages import ModelMessage, ModelResponse

Priority: TypeAlias = Literal["asap", "when_idle"]

_KEY = "queued"


class Envelope(Record, frozen=True, omit_defaults=True):
    id: str
    sender: Literal["user", "agent", "host"] = "user"
    """Who wrote the message: "agent" for a tool or hook, and "host" for a note from Turnbuckle itself."""
    is_aside: bool = False
    """In the transcript: true of a message that came while a call waited, and of its reply."""
    priority: Priority = "asap"
    reply: ModelResponse | None = None
    """In the queue: what the agent answered while a call waited."""
    labels: tuple[str, ...] = ()
    """In the queue: the sources of untrusted text that the agent had read when it gave `reply`."""

    @property
    def metadata(self) -> dict[str, object]:
        return {_KEY: to_plain(self)}


def envelope_of(message: ModelMessage) -> Envelope | None:
    """Return a queued message's envelope, or None. A reply given while a call waited also has one."""
    plain = message.metadata and message.metadata.get(_KEY)
    try:
        return msgspec.convert(plain, Envelope) if plain else None
    except msgspec.ValidationError:  # An application has used the key for something of its own.
        return None


def queued_id(message: ModelMessage) -> str | None:
    envelope = envelope_of(message)
    return envelope.id if envelope else None


def is_from_user(request: ModelMessage) -> bool:
    envelope = envelope_of(request)
    return envelope is None or envelope.sender == "user"


def refusal_key(message_id: str) -> str:
    """Return the key of the session value that says why a queued message was refused."""
    return f"refused_message:{message_id}"
