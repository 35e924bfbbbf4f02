"""Remembers calls and requests, so that one that arrives twice is carried out once.

A caller may give two ids. A request id identifies one sending of `admit`, and a retry gets the first reply. A
call id identifies the call itself, as a model's tool call id does. Once that call has a result or was denied,
making it again returns the same. Only the session's holder uses these records, so there are no races.
"""

from __future__ import annotations

from datetime import timedelta
from hashlib import sha256
from typing import Any

from turnbuckle._text import canonical_json, to_json, to_plain
from turnbuckle.exceptions import UserError
from turnbuckle.gate import _doubt as doubt
from turnbuckle.gate._ledger import Ledger
from turnbuckle.gate._request import Admission, Admitted, Denied, Reported, Waiting
from turnbuckle.store._requests import RequestKey, RequestStore

KEEP = timedelta(days=30)
MAX_RESULT_BYTES = 2**18

_TOO_LARGE = "This call already ran. Its result was too large to keep."
_NOT_JSON = "This call already ran. Its result could not be kept as JSON."
_OVER = Denied("This request was admitted before, and that attempt is over.")
_RUNNING = Reported(
    "This call was already started by another run, and is still running there. Its result is not known yet. "
    "Do not make it again."
)
"""Neither a denial nor a failure, since a model that read either might make the call a second time."""


def keepable(result: Any) -> Any:
    """A result as JSON of a bounded size."""
    try:
        return to_plain(result) if len(to_json(result)) <= MAX_RESULT_BYTES else _TOO_LARGE
    except Exception:  # The tool has acted, so its success must be recorded whatever it returned.
        return _NOT_JSON


class Repeats:
    """The records of one call.

    Their keys include its `call_prefix`, so an id reused for another call matches nothing.
    """

    def __init__(self, ledger: Ledger, prefix: str, call_id: str | None, request_id: str | None) -> None:
        self._ledger = ledger
        self.call_key = _key("call", prefix, call_id)
        self._request_key = _key("request", prefix, request_id)

    async def recall_request(self) -> Admission | None:
        """The reply that this request got before, if any."""
        return await self._recall(self._request_key)

    async def recall_call(self) -> Admission | None:
        """Return the call's earlier result or denial, if any. Call this after recovering crashed attempts."""
        if self.call_key is None:
            return None
        running = (call for call in self._ledger.state.calls.values() if call.phase == "running")
        if any(
            each.witness and each.call_key == self.call_key for call in running for each in call.unfinished
        ):
            return _RUNNING
        return await self._recall(self.call_key)

    async def remember(self, admission: Admission) -> None:
        """Record a reply for later repeats.

        A waiting call needs no record, since repeating it finds the same question.
        """
        if not isinstance(admission, Waiting):
            await remember(self._ledger, self._request_key, admission)
        if isinstance(admission, Denied | Reported):
            await remember(self._ledger, self.call_key, admission)

    async def _recall(self, key: str | None) -> Admission | None:
        record = key and await _store(self._ledger).find_request(key, scope=self._ledger.id)
        if not record:
            return None
        match record.value:
            case {"denied": reason, "by_policy": by_policy}:
                return Denied(reason, by_policy)
            case {"result": value, "failed": failed}:
                return Reported(value, failed)
            case {"attempt": attempt_id}:
                return self._still_running(attempt_id) or _OVER
        return _OVER

    def _still_running(self, attempt_id: str) -> Admitted | None:
        call = self._ledger.state.calls.get(attempt_id.rpartition(".")[0])
        if call is None or call.phase != "running" or Admitted.id_of(call.intents[-1]) != attempt_id:
            return None
        intent = call.intents[-1]
        key = doubt.idempotency_key(self._ledger.turn.turn_id, intent)
        return Admitted(intent, key, any(each.approval for each in call.intents), intent.args)


async def remember(ledger: Ledger, key: str | None, admission: Admitted | Denied | Reported) -> None:
    if key is None:
        return
    value: dict[str, Any]
    match admission:
        case Admitted():
            value = {"attempt": admission.id}
        case Denied():
            value = {"denied": admission.reason, "by_policy": admission.by_policy}
        case Reported():
            value = {"result": keepable(admission.value), "failed": admission.failed}
    record = RequestKey(key=key, scope=ledger.id, session_id=ledger.id, value=value, keep=KEEP)
    await _store(ledger).begin_request(record)


def _key(kind: str, prefix: str, id: str | None) -> str | None:
    return None if id is None else f"{kind}_{sha256(canonical_json([prefix, id])).hexdigest()[:32]}"


def _store(ledger: Ledger) -> RequestStore:
    if not isinstance(ledger.store, RequestStore):
        raise UserError(
            f"A call with an id needs a store that keeps request keys, and {type(ledger.store).__name__} "
            "does not. Use a built-in store, or give yours the methods of turnbuckle.store.RequestStore."
        )
    return ledger.store
