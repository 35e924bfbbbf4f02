"""Our own parsers as fuzz targets. Each takes any bytes, and raises only if the parser is at fault."""

import json
import sys
import tempfile
import urllib.request
import warnings
from collections import deque
from contextlib import AbstractAsyncContextManager, suppress
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Literal
from unittest import mock

from pydantic import BaseModel

from tests.hardening import seeds
from turnbuckle import Agent, AgentSpec, Tool, policy, tool
from turnbuckle._text import to_json, to_plain
from turnbuckle.capabilities._mcp.servers import read_servers
from turnbuckle.config import RuntimeConfig
from turnbuckle.exceptions import ModelRetry, TurnbuckleError, UserError
from turnbuckle.host._pasted import read_reply
from turnbuckle.llm import LLM
from turnbuckle.llm._failures import Failure, from_status
from turnbuckle.llm._sse import EventStream
from turnbuckle.messages import MessageList, ModelMessagesTypeAdapter, ModelRequest, UserPromptPart
from turnbuckle.models import ModelRequestParameters
from turnbuckle.runtime.clis._process import Exited, _decode
from turnbuckle.testing import Call, Reply, ScriptedAPI

PROMPT = ModelRequest([UserPromptPart("Hi")])


def pieces(data):
    size = data[-1] % 64 + 1 if data else 1
    return [data[start : start + size] for start in range(0, len(data), size)]


def stored(messages):
    return ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(messages))


def sse(data):
    stream = EventStream()
    assert [event for piece in pieces(data) for event in stream.feed(piece)] == EventStream().feed(data)


def error_body(data):
    str(from_status(400, {"retry-after": data[:40].decode("latin-1")}, data).public("m", [], "")).encode()


def reply(model, data):
    """A response must also survive a store, and go back in every format."""
    reader = LLM(model)._wire.reader(to_json)
    try:
        any(map(reader.feed, [*pieces(data), b""]))
        response = reader.response()
    except Failure as failure:
        str(failure.public("m", [], "")).encode()
        return
    messages = MessageList([PROMPT, *stored([response]), PROMPT])
    for other in seeds.FORMATS.values():
        json.loads(LLM(other)._wire.body(messages, {}, ModelRequestParameters(), False))


def replies(model):
    wire = LLM(model)._wire
    answer = Reply("<think>a</think> é", reasoning="why", calls=[Call("f", {"a": 1}), Call("g")])
    with ScriptedAPI(lambda request: answer) as api:
        for stream in (True, False):
            body = wire.body(MessageList([PROMPT]), {}, ModelRequestParameters(), stream)
            request = urllib.request.Request(api.url + wire.path(stream), body)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                yield response.read()


class Crate(BaseModel):
    weight: float = 0
    inner: list["Crate"] = []


def plain(
    sku: str, count: int = 1, unit: Literal["kg", 2] = "kg", tags: dict[str, set[float]] | None = None
): ...
def rich(sku: str, crate: Crate | None = None, price: Decimal = 0, due: date | None = None, note=None): ...


SCHEMA = {
    "type": "object",
    "properties": {"count": {"type": "number", "multipleOf": 0.5}, "crate": {"$ref": "#"}},
}
TOOLS = [Tool(plain), Tool(rich), Tool.from_schema(lambda **args: None, "raw", "Raw.", SCHEMA)]


def arguments(data):
    for each in TOOLS:
        try:
            to_json(each.validate(data.decode(errors="replace")))
        except ModelRetry as retry:
            retry.message.encode()


def spec(name, data):
    """A spec is built too, unless it could name code to import or a place to read."""
    with tempfile.TemporaryDirectory() as folder, suppress(UserError):
        (path := Path(folder, name)).write_bytes(data)
        loaded = AgentSpec.from_file(path)
        if not (loaded.tools or loaded.handoffs or loaded.store):
            Agent.from_spec(loaded)


def mcp_config(data):
    with tempfile.TemporaryDirectory() as folder, suppress(UserError):
        (path := Path(folder, "mcp.json")).write_bytes(data)
        for server in read_servers(path):
            server.resolved()


def pasted(data):
    with suppress(UserError):
        to_json(read_reply(data.decode(errors="replace"), "The prompt.", may_be_prose=True))


def receipts(data):
    with suppress(UserError):
        read = policy.from_json_lines(data)
        found = policy.verify(read)
        found.message.encode()
        assert policy.verify(policy.from_json_lines(policy.to_json_lines(read))).ok == found.ok


@tool(effects=["file.read"], target="sku")
async def stock(sku: str) -> int:
    return 7


def exports():
    yield policy.to_json_lines(Agent("test", tools=[stock]).run_sync("Hi").receipts)


class Replay(AbstractAsyncContextManager):
    """Stands in for a CLI's process, and says these lines whatever it is told."""

    noise, status = b"", 0

    def __init__(self, lines, *command):
        self._lines = lines

    def send(self, message):
        to_json(message)

    async def receive(self, seconds):
        while self._lines:
            with suppress(ValueError, RecursionError):
                if isinstance(message := _decode(self._lines.popleft()), dict):
                    return message
        raise Exited

    async def __aexit__(self, *exc_info): ...


def cli(runtime, data):
    metadata = {"command": sys.executable, "builtin_tools": True}
    agent = Agent(
        runtime=RuntimeConfig(preferred_runtime=runtime, fallback_allowed=False, metadata=metadata),
        tools=[stock] if runtime in ("claude-code", "codex") else [],
        policy=policy.Policy(grants=[policy.Grant("file.write"), policy.Grant("shell.execute")]),
    )
    process = mock.patch(
        "turnbuckle.runtime.clis._runtime.Process", partial(Replay, deque(data.splitlines()))
    )
    with process, warnings.catch_warnings(action="ignore"):
        try:
            result = agent.run_sync("Hi")
        except TurnbuckleError:
            return None
    stored(result.all_messages())
    assert policy.verify(policy.from_json_lines(policy.to_json_lines(result.receipts)))
    return to_plain(result.output)


def lines(messages):
    return ["\n".join(map(json.dumps, messages))]


TARGETS = {
    "sse": (sse, partial(replies, seeds.FORMATS["anthropic"])),
    "error-body": (error_body, lambda: seeds.ERRORS),
    **{name: (partial(reply, model), partial(replies, model)) for name, model in seeds.FORMATS.items()},
    "arguments": (arguments, lambda: seeds.ARGUMENTS),
    "yaml-spec": (partial(spec, "agent.yaml"), lambda: [seeds.YAML_SPEC, json.dumps(seeds.SPEC)]),
    "json-spec": (partial(spec, "agent.json"), lambda: [json.dumps(seeds.SPEC)]),
    "mcp-config": (mcp_config, lambda: [seeds.MCP_CONFIG, seeds.MCP_REMOTE]),
    "pasted": (pasted, lambda: seeds.PASTED),
    "receipts": (receipts, exports),
    **{name: (partial(cli, name), partial(lines, said)) for name, said in seeds.CLIS.items()},
}
"""For each name, the check and a function that gives valid inputs to start from."""


def seeds_of(name):
    return [seed.encode() if isinstance(seed, str) else seed for seed in TARGETS[name][1]()]
