"""A stdio MCP server without the SDK, so that it starts at once and can misbehave.

Its arguments are the names of more tools to offer. Each start and call is added to the file named by LOG.
"""

import json
import os
import re
import signal
import sys
from pathlib import Path

ANY = {"type": "object"}
tools = [
    {"name": "lookup", "inputSchema": {**ANY, "properties": {"n": {"type": "integer"}}}},
    {"name": "wipe", "inputSchema": ANY, "annotations": {"destructiveHint": True}},
    {"name": "die", "inputSchema": ANY, "annotations": {"readOnlyHint": True, "idempotentHint": True}},
    *({"name": name, "inputSchema": ANY} for name in ["reply", "hang", "grow", "setting", *sys.argv[1:]]),
]
if "BAD_SCHEMA" in os.environ:
    tools.append({"name": "bad", "inputSchema": {**ANY, "properties": {"x": {"$ref": "#/nowhere"}}}})
tools += json.loads(os.environ.get("MORE_TOOLS", "[]"))


def log(line):
    with Path(os.environ["LOG"]).open("a") as file:
        print(line, file=file)


def send(**message):
    line = json.dumps({"jsonrpc": "2.0", **message})
    print(re.sub(r'"nested (\d+)"', lambda n: "[" * int(n[1]) + "]" * int(n[1]), line), flush=True)


def text(value):
    return {"result": {"content": [{"type": "text", "text": value}]}}


def call(name, arguments):
    log(name)
    if name == "die":
        print("The disk is on fire.", file=sys.stderr)
        sys.exit(7)
    if name == "grow":
        tools.append({"name": "grown", "inputSchema": ANY})
        send(method="notifications/tools/list_changed")
    if name == "leave":  # It stops reading before it answers, and then stays until it is ended.
        os.close(0)
    if name == "pid":
        return text(str(os.getpid()))
    if name == "nest":
        return {"result": {"content": [], "structuredContent": {"a": f"nested {arguments['depth']}"}}}
    if name == "setting":
        return text(os.environ.get(arguments["name"], "unset"))
    return {"reply": arguments, "hang": None}.get(name, text(f"{os.environ.get('NAME', 'plain')} ran {name}"))


def answer(method, params):
    if method == "initialize":
        instructions = os.environ.get("INSTRUCTIONS", "Look before you leap.")
        about = {"serverInfo": {"name": "plain", "version": "1"}, "instructions": instructions}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, **about}}
    if method == "tools/list":
        start = int(params.get("cursor") or 0)
        more = {"nextCursor": str(start + 3)} if tools[start + 3 :] else {}
        return {"result": {"tools": tools[start : start + 3], **more}}
    if method == "tools/call":
        return call(params["name"], params.get("arguments"))
    return {"error": {"code": -32601, "message": "No such method"}}


log("start")
print("A banner on the wrong stream.", flush=True)
if "LIFELINE" in os.environ:
    os.write(os.open(os.environ["LIFELINE"], os.O_WRONLY), b"up")
if "STUBBORN" in os.environ:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request and (reply := answer(request["method"], request.get("params") or {})):
        send(id=request["id"], **reply)
    if (request.get("params") or {}).get("name") == "leave":
        signal.pause()
while "STUBBORN" in os.environ:
    signal.pause()
