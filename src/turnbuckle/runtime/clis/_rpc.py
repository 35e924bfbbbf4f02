"""JSON-RPC, as Codex's app server and ACP agents speak it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable
from itertools import count

from turnbuckle.runtime.clis._conversation import Conversation, Event, Launch
from turnbuckle.runtime.clis._process import Broken, Json

Then = Callable[[Json], Iterable[Event] | None]


class RpcConversation(Conversation):
    """A conversation over JSON-RPC, which matches each response to the request that is waiting for it."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._ids = count(1)
        self._waiting: dict[int, tuple[str, Then | None]] = {}

    def request(self, method: str, params: Json, then: Then | None = None) -> None:
        id = next(self._ids)
        self._waiting[id] = method, then
        self.process.send({"jsonrpc": "2.0", "id": id, "method": method, "params": params})

    def read(self, message: Json) -> Iterable[Event]:
        if "method" not in message:
            method, then = self._waiting.pop(message["id"])
            if error := message.get("error"):
                raise self.failure(method, error)
            return (then and then(message.get("result") or {})) or ()
        method, params = message["method"], message.get("params") or {}
        if "id" not in message:
            return self.notified(method, params)
        reply = {"jsonrpc": "2.0", "id": message["id"]}
        events = self.requested(method, params, lambda result: self.process.send({**reply, "result": result}))
        if events is None:
            self.process.send(
                {**reply, "error": {"code": -32601, "message": "The host does not allow this."}}
            )
            self.note_refusal(method)
        return events or ()

    def failure(self, method: str, error: Json) -> Exception:
        return Broken(f"refused {method}: {error.get('message')} {error.get('data') or ''}")

    @abstractmethod
    def notified(self, method: str, params: Json) -> Iterable[Event]: ...

    @abstractmethod
    def requested(self, method: str, params: Json, reply: Callable[[Json], None]) -> list[Event] | None:
        """Handle a request from the CLI. Return None to reject it as an unknown method."""
