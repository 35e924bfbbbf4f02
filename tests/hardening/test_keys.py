"""A key goes to the server that it is for and nowhere else, even if that server sends it back."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.hardening import echoed

pytestmark = pytest.mark.slow


class Echo(BaseHTTPRequestHandler):
    """Fails in the way that the path names, and repeats the request's address and headers in doing so."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        echo = " ".join(["ECHO", self.path, *self.headers.values()])
        self.server.heard.add(echo)
        error = {"type": "error", "error": {"code": -32602, "message": echo}}
        match fault := self.path.partition("?")[0].split("/")[1]:
            case "401" | "500":
                self.answer(json.dumps(error), int(fault))
            case "stream":
                self.answer(f"data: {json.dumps(error)}\n\n")
            case "misshapen":
                self.answer(json.dumps(dict.fromkeys(("choices", "output", "content", "candidates"), echo)))
            case "not-http":
                self.wfile.write(f"{echo}\r\n\r\n".encode())
            case _:
                self.serve_mcp(request, error["error"], refuses=fault == "refuses")

    def serve_mcp(self, request, error, refuses):
        info = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "echo", "version": "1"}}
        failed = {"isError": True, "content": [{"type": "text", "text": error["message"]}]}
        reply = {
            "initialize": {"result": {**info, "capabilities": {"tools": {}}}},
            "tools/list": {"result": {"tools": [{"name": "look", "inputSchema": {"type": "object"}}]}},
            "tools/call": {"error": error} if refuses else {"result": failed},
        }.get(request["method"], {"error": {"code": -32601, "message": "Unknown."}})
        self.answer(
            json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **reply}), 200 if "id" in request else 202
        )

    def answer(self, body, status=200):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(body))
        self.send_header("retry-after", 0)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args): ...


def test_a_planted_key_reaches_no_output_and_no_file(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server, socket.socket() as closed:
        server.heard = set()
        closed.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, port = f"http://127.0.0.1:{server.server_port}", str(closed.getsockname()[1])
        done = subprocess.run(
            [sys.executable, echoed.__file__, url, port],
            cwd=tmp_path,
            env={"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PATH": os.devnull},
            capture_output=True,
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr[-3000:].decode()
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    everything = b"\n".join([done.stdout, done.stderr, *files]).decode(errors="replace")

    leaks = {
        line[max(at - 150, 0) : at + 30]
        for line in everything.splitlines()
        if (at := line.find("canary")) >= 0
    }
    assert not leaks, "\n".join(sorted(leaks))

    # The keys did go out, their echoes did come back, and each kind of output was there to be searched.
    unsent = {place for place, key in echoed.KEYS.items() if not any(key in echo for echo in server.heard)}
    assert unsent == {"store", "env", "proxy"}
    assert any(b"ECHO" in file for file in files)
    for sign in (
        "DEBUG:",
        "TurnbuckleWarning",
        "Traceback",
        "invoke_agent",
        "Receipt(",
        "It last said",
        "me@127",
    ):
        assert sign in everything
