"""HTTP for the scripted API: a thread for each connection, so one that waits holds up no other."""

import gzip
import json
import socket
import threading
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from itertools import count
from typing import Any

from turnbuckle.testing._formats import FORMATS, format_of
from turnbuckle.testing._request import Request
from turnbuckle.testing._script import Drop, Error, Hold, Raw, Reply

Outcome = Reply | Error | Raw | Drop | Hold

_DECODERS: dict[str, Callable[[bytes], bytes]] = {
    "identity": bytes,
    "gzip": gzip.decompress,
    "deflate": zlib.decompress,
}
_COUNTING_ROUTES = ("/count_tokens", "/input_tokens", ":countTokens")


class Server:
    """Listens on a free loopback port from construction until `close`."""

    def __init__(self, answer: Callable[[Request], Outcome]) -> None:
        self.answer = answer
        self.serials = count(1)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self.address: tuple[str, int] = self._listener.getsockname()
        self._connections: set[socket.socket] = set()
        self._closing = False
        self._acceptor = threading.Thread(target=self._accept, name="ScriptedAPI", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closing = True
        socket.create_connection(self.address).close()  # the portable way to wake accept()
        self._acceptor.join()
        self._listener.close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        for number in count(1):
            connection, _ = self._listener.accept()
            if self._closing:
                connection.close()
                return
            self._connections.add(connection)
            threading.Thread(target=self._serve, args=(connection, number), daemon=True).start()

    def _serve(self, connection: socket.socket, number: int) -> None:
        with connection, suppress(OSError):  # a client may leave at any moment
            _Handler(connection, self, number)
        self._connections.discard(connection)


class _Handler(BaseHTTPRequestHandler):
    """Serves the requests of one connection."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, connection: socket.socket, owner: Server, number: int) -> None:
        self.owner = owner
        self.number = number
        super().__init__(connection, owner.address, None)  # type: ignore[arg-type]

    def log_message(self, format: str, *args: Any) -> None:
        """Stay out of the test's output."""

    def do_GET(self) -> None:
        # Agent CLIs probe the address and list models; 426 tells them to do without a WebSocket.
        self._send(426 if "Upgrade" in self.headers else 200, {"object": "list", "data": [], "models": []})

    do_HEAD = do_GET

    def do_POST(self) -> None:
        data, route = self._read_body(), self.path.partition("?")[0]
        if route.endswith(_COUNTING_ROUTES):
            return self._send(200, dict.fromkeys(("input_tokens", "totalTokens"), len(data) // 4))
        if not (name := format_of(route)):
            return self._send(404, {"error": {"message": f"ScriptedAPI has no endpoint {route}"}})
        encoding = self.headers.get("Content-Encoding", "identity")
        if encoding not in _DECODERS:
            return self._send(415, {"error": {"message": f"ScriptedAPI cannot decode {encoding}"}})
        try:
            body = json.loads(_DECODERS[encoding](data))
        except ValueError as error:
            return self._send(400, FORMATS[name].error(Error(400, f"The body is not JSON: {error}")))
        headers = {key.lower(): value for key, value in self.headers.items()}
        request = Request(name, self.path, headers, body, self.number)
        return self._perform(self.owner.answer(request), request)

    def _perform(self, outcome: Outcome, request: Request) -> None:
        wire = FORMATS[request.format]
        match outcome:
            case Reply() if request.stream:
                events = wire.stream(outcome, request.model, next(self.owner.serials), request.body)
                ending = None if isinstance(outcome.then, Error) else outcome.then
                self._perform(Raw(events, then=ending), request)
            case Reply(then=None):
                self._send(200, wire.whole(outcome, request.model, next(self.owner.serials)))
            case Reply(then=Error() | Drop() | Hold() as failure):
                self._perform(failure, request)
            case Error(status=status, body=body, headers=headers):
                self._send(status, wire.error(outcome) if body is None else body, headers.items())
            case Raw():
                framing = {"Content-Type": outcome.content_type, "Transfer-Encoding": "chunked"}
                self._begin(outcome.status, {**framing, **outcome.headers})
                for data in filter(None, outcome.writes):  # an empty chunk would end the body
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
                if outcome.then:
                    self._perform(outcome.then, request)
                else:
                    self.wfile.write(b"0\r\n\r\n")
            case Hold():
                self.rfile.read()
                self.close_connection = True
            case Drop():
                self.close_connection = True

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def _send(self, status: int, body: Any, headers: Iterable[tuple[str, str]] = ()) -> None:
        is_text = isinstance(body, str | bytes)
        text = body if is_text else json.dumps(body)
        data = text.encode() if isinstance(text, str) else text
        framing = {"Content-Type": "text/plain" if is_text else "application/json"}
        self._begin(status, {**framing, "Content-Length": str(len(data)), **dict(headers)})
        if self.command != "HEAD":
            self.wfile.write(data)

    def _begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.send_response_only(status)
        for name, value in {name.lower(): value for name, value in headers.items()}.items():
            self.send_header(name, value)
        self.end_headers()
