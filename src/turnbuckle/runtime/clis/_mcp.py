"""The host's tools as an MCP server, for the CLIs that take tools in no other way."""

from __future__ import annotations

import asyncio
import hmac
import json
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from turnbuckle._text import new_id, to_json
from turnbuckle.messages import ToolCallPart, ToolResultPart
from turnbuckle.runtime.clis._conversation import Called, images_in, is_failure
from turnbuckle.runtime.clis._process import Json
from turnbuckle.schema.cli_dialects import for_mcp
from turnbuckle.turn.definitions import ToolDefinition

SERVER = "host"
LONGEST_RESULT = 500_000
"""The longest result that Claude Code can be configured to pass to its model."""

_LONGEST_LINE = 128 << 20
_CLAUDE_HINTS = {"anthropic/maxResultSizeChars": LONGEST_RESULT, "anthropic/alwaysLoad": True}


class ToolServer:
    """Lists the host's tools to an MCP client and reports its calls. It runs no tool itself."""

    def __init__(self, tools: Mapping[str, ToolDefinition]) -> None:
        self._tools = tools
        self.listed = False

    def read(self, message: Json, send: Callable[[Json], None]) -> Iterator[Called]:
        """Answer one MCP request through `send`, or yield it as a call to be answered with its result."""

        def reply(**body: Json) -> None:
            send({"jsonrpc": "2.0", "id": message.get("id"), **body})

        params = message.get("params") or {}
        match message.get("method"):
            case "initialize":
                version, info = params["protocolVersion"], {"name": SERVER, "version": "1"}
                reply(result={"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info})
            case "tools/list":
                self.listed = True
                reply(result={"tools": [_listing(tool) for tool in self._tools.values()]})
            case "tools/call":
                call_id = params.get("_meta", {}).get("claudecode/toolUseId") or new_id("call")
                call = ToolCallPart(params["name"], params.get("arguments") or {}, call_id)
                yield Called(call, lambda result: reply(result=_result(result)))
            case method if method == "ping" or "id" not in message:
                reply(result={})
            case _:
                reply(error={"code": -32601, "message": "Method not found"})


def _listing(tool: ToolDefinition) -> Json:
    return {
        "name": tool.name,
        "description": tool.description or "",
        "inputSchema": for_mcp(tool.parameters_json_schema),
        "_meta": _CLAUDE_HINTS,
    }


def _result(result: ToolResultPart) -> Json:
    images = ({"type": "image", "data": i.base64, "mimeType": i.media_type} for i in images_in(result))
    text = {"type": "text", "text": result.model_response_str()}
    return {"content": [text, *images], "isError": is_failure(result)}


def _mended(reply: Json) -> Json:
    """Gemini CLI takes text that parses as JSON for structured content, which must be an object."""
    with suppress(KeyError, ValueError, RecursionError):
        result = reply["result"]
        if not isinstance(value := json.loads(result["content"][0]["text"]), dict):
            result["structuredContent"] = {"result": value}
    return reply


class Bridge:
    """Carries MCP from a relay, which the CLI starts as a stdio server, over loopback to the host.

    A connection must open with this launch's secret, which only the CLI is told.
    """

    def __init__(self, deliver: Callable[[Json, Callable[[Json], None]], None]) -> None:
        self._deliver = deliver
        self._secret = secrets.token_hex(32)
        self._server: asyncio.Server | None = None
        self._writers: list[asyncio.StreamWriter] = []

    async def open(self) -> Json:
        """Start listening, and return the server's entry for ACP."""
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, limit=_LONGEST_LINE)
        port = self._server.sockets[0].getsockname()[1]
        return {
            "name": SERVER,
            "command": sys.executable,
            "args": ["-I", "-S", str(Path(__file__).with_name("_relay.py")), str(port)],
            "env": [{"name": "TURNBUCKLE_BRIDGE", "value": self._secret}],
        }

    def close(self) -> None:
        if self._server:
            self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def send(reply: Json) -> None:
            if reply["id"] is not None:
                writer.write(to_json(_mended(reply)) + b"\n")

        self._writers.append(writer)
        with suppress(OSError, EOFError, ValueError, asyncio.CancelledError):
            if hmac.compare_digest(await reader.readexactly(len(self._secret)), self._secret.encode()):
                async for line in reader:
                    self._deliver(msgspec.json.decode(line, type=dict), send)
        writer.close()
