"""The chat, the server and the worker each keep their agents' MCP servers up between turns."""

import io
import json
import os
import sys

import pytest

from tests.server.support import TOKENS, listening
from tests.temporal.server import temporal, temporal_server  # noqa: F401
from turnbuckle import Agent
from turnbuckle.capabilities import SubAgents
from turnbuckle.cli import main
from turnbuckle.server import AgentServer
from turnbuckle.temporal import TemporalWorker
from turnbuckle.testing import Call, ScriptedAPI

pytestmark = pytest.mark.slow


@pytest.fixture
def api(monkeypatch):
    with ScriptedAPI([]) as api:
        for name, value in api.env.items():
            monkeypatch.setenv(name, value)
        yield api


def check_one_server_served_both_turns_and_has_ended(api):
    pids = [result for request in api.requests for result in request.tool_results if result.isdigit()]
    assert (len(pids) >= 2, len(set(pids))) == (True, 1)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pids[0]), 0)


def test_the_chat(api, plain, tmp_path, monkeypatch):
    spec = {"model": "openai-chat:small", "capabilities": [{"MCP": plain.entry("pid")}]}
    (tmp_path / "agent.json").write_text(json.dumps(spec))
    api.add(*[Call("pid"), "Done."] * 2)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"one\ntwo\n")))
    assert main(["chat", str(tmp_path / "agent.json"), "--store", "memory"]) == 0
    check_one_server_served_both_turns_and_has_ended(api)


async def test_the_server_for_a_delegate_too(api, plain):
    team = SubAgents([Agent(name="clerk", capabilities=[plain("pid")])])
    app = AgentServer([Agent("openai-chat:small", name="desk", capabilities=[team])], tokens=TOKENS.values())
    api.add(*[Call("delegate_task", {"agent": "clerk", "task": "Look."}), Call("pid"), "Seen.", "Done."] * 2)
    await app.startup()
    assert plain.log == []
    async with listening(app) as client:
        for session in ("one", "two"):
            await client.turn("Go.", session)
    await app.shutdown()
    check_one_server_served_both_turns_and_has_ended(api)


async def test_the_worker(api, plain, temporal, tmp_path):  # noqa: F811
    agent = Agent("openai-chat:small", name="desk", capabilities=[plain("pid")], store=tmp_path / "s.db")
    api.add(*[Call("pid"), "Done."] * 2)
    async with TemporalWorker(temporal, [agent], grace=0):
        for _ in range(2):
            await temporal.wait(await temporal.submit("desk", "Go."))
    check_one_server_served_both_turns_and_has_ended(api)
