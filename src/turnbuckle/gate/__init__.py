"""The gate: it decides whether a call runs, and records the call so that nothing silently happens twice.

It knows nothing of agents, models or hooks. An agent's host calls it, and so does `Gate`, which guards
plain functions. To read it, start with the phases of a call in `_state.py`, then the order of the rules in
`_decide.py`, and then `_call.py`, which acts on them.

Terms used throughout:

  - A call is one request to run a tool, and an attempt is one run of it. A call may have several attempts.
  - An intent is the journal entry that is committed before an attempt runs.
  - A question is a `PendingCall`: something that a person must answer before its call can continue.
  - A doubt is an attempt that may have taken effect, though its caller was not told that it succeeded.
  Repeating it needs approval. A doubt is settled when a repeat succeeds or someone reports the outcome.
  - A label names a source of untrusted text that the session has read.
"""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports

if TYPE_CHECKING:
    from turnbuckle.gate._foreign import ForeignTool
    from turnbuckle.gate._gate import Gate, GateSession
    from turnbuckle.gate._guard import CallDenied, CallWaiting
    from turnbuckle.gate._remote import GateUnavailableError, RemoteGate
    from turnbuckle.gate._request import Admitted, Denied, Reported, Waiting
    from turnbuckle.turn.pending import AlwaysAllow, EarlierAttempt
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "turnbuckle.gate._foreign": "ForeignTool",
            "turnbuckle.gate._gate": "Gate GateSession",
            "turnbuckle.gate._guard": "CallDenied CallWaiting",
            "turnbuckle.gate._remote": "GateUnavailableError RemoteGate",
            "turnbuckle.gate._request": "Admitted Denied Reported Waiting",
            "turnbuckle.turn.pending": "AlwaysAllow EarlierAttempt",
        },
    )

__all__ = [
    "Admitted",
    "AlwaysAllow",
    "CallDenied",
    "CallWaiting",
    "Denied",
    "EarlierAttempt",
    "ForeignTool",
    "Gate",
    "GateSession",
    "GateUnavailableError",
    "RemoteGate",
    "Reported",
    "Waiting",
]
