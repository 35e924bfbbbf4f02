"""Servers stay up for as long as their capability is entered."""

import asyncio
import json
import os
import signal
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from uuid import uuid4

import pytest

from tests.capabilities.mcp.test_faulty_servers import reply_to
from tests.capabilities.workspace.driving import Lifeline, calling, drive, results, use
from turnbuckle import Agent
from turnbuckle.capabilities import MCP
from turnbuckle.exceptions import MCPConnectionError

pytestmark = pytest.mark.slow


async def last_result(mcp, *calls):
    return results(await Agent(calling(*calls), capabilities=[mcp]).run("Go."))[-1].content


async def test_a_server_stops_only_when_its_last_holder_leaves_and_can_be_held_again(plain, tmp_path):
    line = Lifeline(tmp_path / "line")
    mcp = plain(env={"LIFELINE": line.path})
    for _ in range(2):
        async with mcp:
            async with mcp:
                await last_result(mcp, ("lookup", {}))
            await last_result(mcp, ("lookup", {}))
        assert (line.read(), line.read(patience=0)) == (b"up", b"")
    line.wait_for_end()
    assert plain.log == ["start", "lookup", "lookup"] * 2


async def test_an_agent_holds_its_servers_for_all_the_turns_in_its_block(plain, tmp_path):
    line = Lifeline(tmp_path / "line")
    mcp = plain(env={"LIFELINE": line.path})
    async with Agent(capabilities=[mcp.prefix_tools("shop")]) as agent:
        assert plain.log == ["start"]
        for _ in range(2):
            await agent.run("Go.", model=calling(("shop_lookup", {})))
    line.wait_for_end()
    assert plain.log == ["start", "lookup", "lookup"]


async def test_a_held_server_that_is_killed_between_turns_is_started_again(plain, tmp_path):
    line = Lifeline(tmp_path / "line")
    async with plain("pid", env={"LIFELINE": line.path}) as mcp:
        os.kill(int(await last_result(mcp, ("pid", {}))), signal.SIGKILL)
        while await asyncio.to_thread(line.read):
            pass
        for _ in range(2):
            assert await last_result(mcp, ("lookup", {})) == "plain ran lookup"
    line.wait_for_end()
    assert plain.log == ["start", "pid", "start", "lookup", "lookup"]


def test_a_call_that_a_dying_program_cannot_have_read_runs_once_on_the_next(plain):
    run = drive(plain("leave"), ("leave", {}), ("lookup", {}))
    assert [receipt.status for receipt in run.receipts] == ["passed", "passed"]
    assert plain.log == ["start", "leave", "start", "lookup"]


async def test_a_deferred_server_that_is_held_starts_when_it_is_first_loaded_and_stays(plain):
    async with plain(description="Looks up.", defer_loading=True) as mcp:
        assert plain.log == []
        for _ in range(2):
            await last_result(mcp, ("load_capability", {"id": "plain"}), ("lookup", {}))
    assert plain.log == ["start", "lookup", "lookup"]


async def test_an_entry_that_fails_holds_nothing(plain, tmp_path):
    mcp = plain(cwd=tmp_path / "later")
    with pytest.raises(MCPConnectionError):
        await mcp.__aenter__()
    (tmp_path / "later").mkdir()
    for _ in range(2):
        await last_result(mcp, ("lookup", {}))
    assert plain.log == ["start", "lookup"] * 2


@contextmanager
def serving_one_session(calls, port=0):
    """An HTTP server that knows no session but its own. `calls` gets each call that it runs."""
    session = uuid4().hex

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_known = self.headers.get("Mcp-Session-Id", session) == session
            self.send_response(404 if not is_known else 200 if "id" in request else 202)
            self.send_header("Content-Type", "application/json")
            self.send_header("Mcp-Session-Id", session)
            self.end_headers()
            if is_known and "id" in request:
                calls.extend(["ran"] * (request["method"] == "tools/call"))
                self.wfile.write(reply_to(request).encode())

    with HTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def test_a_held_http_server_that_restarts_or_goes_down_leaves_no_call_in_doubt():
    def status():
        return drive(mcp, ("nest", {"depth": 1})).receipts[0].status

    calls = []
    with ExitStack() as holding:
        with serving_one_session(calls) as port:
            mcp = holding.enter_context(MCP(f"http://127.0.0.1:{port}/mcp"))
            assert status() == "passed"
        with serving_one_session(calls, port):
            assert status() == "passed"
        assert status() == "failed"
        assert "All connection attempts failed" in use(mcp, "nest", depth=1).content
        with serving_one_session(calls, port):
            assert status() == "passed"
    assert len(calls) == 3
