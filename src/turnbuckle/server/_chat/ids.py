"""Maps a browser's ids to session and turn ids, so that no other principal can produce the same ones."""

from __future__ import annotations

import re
from hashlib import sha256

from turnbuckle._text import to_json
from turnbuckle.turn.people import Principal

_PLAIN = "[A-Za-z0-9_-]{1,64}"
_STORED = re.compile(f"turn_({_PLAIN})_[0-9a-f]{{24}}")


def session_id_for(principal: Principal, agent: str, thread_id: str) -> str:
    return f"chat_{_digest(principal.tenant, principal.id, agent, thread_id)}"


def stored_id(session_id: str, message_id: str) -> str:
    """Return the id of the turn or the queued message. It is the same when the message is sent again."""
    shown = message_id if re.fullmatch(_PLAIN, message_id) else _digest(message_id)
    return f"turn_{shown}_{_digest(session_id, shown)}"


def shown_id(stored: str) -> str:
    """Return the id that the client gave the message, which it uses to recognise it in a history."""
    match = _STORED.fullmatch(stored)
    return match[1] if match else stored


def _digest(*names: str | None) -> str:
    return sha256(to_json(names)).hexdigest()[:24]
