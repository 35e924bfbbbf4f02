"""One fault of a server costs only the tool, the call or the server that has it."""

import json
import queue
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.capabilities.workspace.driving import drive, names, results, use
from turnbuckle import ToolApproved
from turnbuckle.capabilities import MCP, HandleDeferredToolCalls
from turnbuckle.exceptions import MCPConnectionError, TurnbuckleWarning, UserError

pytestmark = pytest.mark.slow

ANY = {"type": "object"}


def test_a_tool_that_breaks_the_protocol_is_left_out_alone(plain):
    broken = [
        {"name": "untyped", "inputSchema": {"properties": {"q": {"type": "string"}}}},
        {"name": "listed", "inputSchema": {"type": "array"}},
        {"name": "bare"},
        {"name": "described", "inputSchema": ANY, "description": ["a"]},
        {"name": "hinted", "inputSchema": ANY, "annotations": {"destructiveHint": "very"}},
        {"inputSchema": ANY},
    ]
    usable = {"name": "usable", "inputSchema": ANY, "outputSchema": {"type": 5}, "icons": "none"}
    seen = []
    with pytest.warns(TurnbuckleWarning) as warned:
        run = drive(plain(env={"MORE_TOOLS": json.dumps([*broken, usable])}), ("usable", {}), seen=seen)
    assert names(seen[0]) == ["lookup", "wipe", "die", "reply", "hang", "grow", "setting", "usable"]
    assert results(run)[0].content == "plain ran usable"
    assert [str(each.message).split("'")[1] for each in warned] == [str(tool.get("name")) for tool in broken]
    assert "inputSchema.type" in str(warned[0].message)


@pytest.mark.parametrize(
    ("entry", "error", "said"),
    [
        ({"command": "sh", "args": ["-c", "exit 3"]}, MCPConnectionError, "exit code 3"),
        ({"command": "sh", "env": {"KEY": "${NO_SUCH_KEY}"}}, UserError, "NO_SUCH_KEY"),
        ({"command": "sh", "args": "-c true"}, UserError, "as a list"),
    ],
)
def test_a_server_that_is_not_required_is_left_out_with_one_warning(plain, tmp_path, entry, error, said):
    config = tmp_path / "mcp.json"
    config.write_text(json.dumps({"mcpServers": {"down": entry, "up": plain.entry()}}))
    with pytest.raises(error, match=f"'down'.*{said}"):
        drive(MCP(config=config))
    with pytest.warns(TurnbuckleWarning, match=f"'down'.*{said}") as warned:
        run = drive(MCP(config=config, required=False), ("up_lookup", {}), ("up_lookup", {}))
    assert ([result.content for result in results(run)], len(warned)) == (["plain ran lookup"] * 2, 1)


def test_a_server_that_was_left_out_joins_once_it_is_up(plain, tmp_path):
    entry = plain.entry()
    script = 'test -e ready && exec "$@"'
    arguments = ["-c", script, "sh", entry["command"], *entry["args"]]
    mcp = MCP(command="sh", args=arguments, env=entry["env"], cwd=tmp_path, required=False)
    seen = []
    with pytest.warns(TurnbuckleWarning, match="Going on without"):
        drive(mcp, seen=seen)
    (tmp_path / "ready").touch()
    assert (names(seen[0]), use(mcp, "lookup").content) == ([], "plain ran lookup")


def reply_to(request):
    """As text, since the deepest result is more than `json.dumps` can write."""
    params = request.get("params") or {}
    if request["method"] == "initialize":
        about = {"name": "deep", "version": "1"}
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        body = f'"result": {json.dumps(result)}'
    elif request["method"] == "tools/list":
        body = f'"result": {json.dumps({"tools": [{"name": "nest", "inputSchema": ANY}]})}'
    elif request["method"] == "tools/call":
        depth = params["arguments"]["depth"]
        body = f'"result": {{"content": [], "structuredContent": {{"a": {"[" * depth}{"]" * depth}}}}}'
    else:
        body = '"error": {"code": -32601, "message": "No such method"}'
    return f'{{"jsonrpc": "2.0", "id": {json.dumps(request["id"])}, {body}}}'


@contextmanager
def serving_nested_results():
    """Replies as JSON at /json, as an event at /stream, and over the older transport at /sse."""
    streams = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, kind="text/plain", text=""):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            if self.path != "/sse":
                self.answer(405)
                return
            streams.append(events := queue.Queue())
            self.answer(200, "text/event-stream", "event: endpoint\ndata: /messages\n\n")
            for event in iter(events.get, None):
                self.wfile.write(event.encode())

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "id" not in request:
                return self.answer(202)
            if self.path == "/json":
                return self.answer(200, "application/json", reply_to(request))
            event = f"event: message\ndata: {reply_to(request)}\n\n"
            if self.path == "/stream":
                return self.answer(200, "text/event-stream", event)
            streams[-1].put(event)
            return self.answer(202)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            for events in streams:
                events.put(None)
            server.shutdown()


@pytest.mark.parametrize("transport", ["stdio", "json", "stream", "sse"])
def test_a_result_that_is_nested_too_deeply_fails_without_waiting_for_the_timeout(plain, transport):
    # A call with no result is in doubt, so each later call of that tool asks.
    approve = HandleDeferredToolCalls(
        lambda ctx, calls: {call.id: ToolApproved(repeat=True) for call in calls}
    )
    with serving_nested_results() as origin:
        options = {"timeout": 20}
        mcp = plain("nest", **options) if transport == "stdio" else MCP(f"{origin}/{transport}", **options)
        run = drive([mcp, approve], *(("nest", {"depth": depth}) for depth in (300, 100_000, 2)))
    deep, deeper, shallow = (result.content for result in results(run))
    assert [receipt.status for receipt in run.receipts] == ["unknown", "unknown", "passed"]
    assert ("gave no result" in deep, "gave no result" in deeper, shallow) == (True, True, {"a": [[]]})
