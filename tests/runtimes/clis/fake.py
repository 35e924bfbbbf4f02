"""A CLI that misbehaves on request: `fake.py PROTOCOL STEP...`. Its answer says what it was told."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

protocol, *steps = [arg for arg in sys.argv[1:] if not arg.startswith("-") and arg != "app-server"]
told = []


def send(message):
    data = json.dumps(message).encode() + b"\n"
    for start in range(0, len(data), 4096):
        os.write(1, data[start : start + 4096])


def receive():
    return json.loads(sys.stdin.readline())


def ask(method, **params):
    send({"id": "q", "method": method, "params": params})
    told.append(receive())


def answer(result):
    while "id" not in (request := receive()):
        pass
    send({"id": request["id"], "result": result})
    return request


def control(**request):
    send({"type": "control_request", "request_id": "q", "request": request})
    told.append(receive()["response"])


def linger():
    """Ignore TERM and the end of input, and start a process in another group that does the same."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with Path("pids").open("a") as pids:
        print(os.getpid(), child.pid, file=pids)


def crash():
    sys.exit(f"\x1b[31mpanic\x1b[0m: bad key {os.environ['ANTHROPIC_API_KEY']}")


def claude():
    receive()
    asking = receive()["shouldQuery"]
    tools = [step[5:] for step in steps if step.startswith("tool:")]
    version = "9.9.9" if "newer" in steps else "2.1.358"
    send({"type": "system", "subtype": "init", "tools": tools, "claude_code_version": version})
    while not asking:
        send({"type": "result", "subtype": "success"})
        receive()
        asking = receive()["shouldQuery"]
    if "write" in steps:
        control(subtype="can_use_tool", tool_name="Write", input={"file_path": "made"}, tool_use_id="w")
        if told[-1]["response"]["behavior"] == "allow":
            Path("made").touch()
            if "crash" not in steps:
                done = {"tool_name": "Write", "tool_use_id": "w", "tool_response": {"filePath": "made"}}
                control(subtype="hook_callback", callback_id="PostToolUse", input=done)
    if "unknown" in steps:
        control(subtype="approve_everything")
    if "crash" in steps:
        crash()
    if "malformed" in steps:
        send({"type": "stream_event"})
    text = json.dumps(dict(os.environ) if "env" in steps else told)
    if "huge" in steps:
        text = "x" * 3_000_000 + "\ud83d"
    send({"type": "assistant", "message": {"content": [{"type": "text", "text": text}]}})
    send({"type": "result", "subtype": "success"})


def codex():
    answer({"userAgent": "t/0.177.3"})
    policy = "never" if "overruled" in steps else "untrusted"
    answer({"thread": {"id": "t"}, "approvalPolicy": policy, "approvalsReviewer": "user"})
    answer({}), answer({})
    if "unknown" in steps:
        ask("mcpServer/elicitation/request")
    if "write" in steps:
        ask("item/commandExecution/requestApproval", itemId="c", command="touch made")
    if "unasked" in steps:
        send({"method": "item/started", "params": {"item": {"type": "imageView", "id": "v"}}})
    send({"method": "item/agentMessage/delta", "params": {"itemId": "m", "delta": json.dumps(told)}})
    send({"method": "turn/completed", "params": {"turn": {"status": "completed"}}})


def acp():
    def update(kind, /, **fields):
        send({"method": "session/update", "params": {"update": {"sessionUpdate": kind, **fields}}})

    def mcp(secret, *requests):
        with socket.create_connection(("127.0.0.1", int(server["args"][-1]))) as bridge:
            bridge.sendall(secret.encode())
            replies = bridge.makefile()
            for request in requests:
                try:
                    bridge.sendall(json.dumps({"id": 1, **request}).encode() + b"\n")
                    told.append(replies.readline())
                except ConnectionError:
                    told.append("")

    answer({"protocolVersion": 1})
    session = answer({"sessionId": "s"})
    if "model" in steps:
        told.append(answer({})["params"])
    prompt = receive()
    if "scrap" in steps:
        [server] = session["params"]["mcpServers"]
        secret = "0" * 64 if "stranger" in steps else server["env"][0]["value"]
        mcp(secret, {"method": "tools/list"}, {"method": "tools/call", "params": {"name": "scrap"}})
    if "unknown" in steps:
        ask("fs/write_text_file", path="made", content="")
    if "write" in steps:
        call = {
            "toolCallId": "c",
            "kind": "execute",
            "title": "mcp__host__scrap",
            "rawInput": {"command": "touch made"},
        }
        options = [{"optionId": kind, "kind": kind} for kind in ("allow_always", "allow_once", "reject_once")]
        ask("session/request_permission", toolCall=call, options=options)
        if told[-1]["result"]["outcome"]["optionId"] == "allow_once":
            Path("made").touch()
            update("tool_call_update", toolCallId="c", status="completed")
    while "nag" in steps:
        ask("session/request_permission", toolCall={"toolCallId": "n"}, options=[])
    if "unasked" in steps:
        update("tool_call", toolCallId="u", kind="edit", title="Edit notes", status="completed")
    if "echo" in steps:
        told.append(prompt["params"]["prompt"][0]["text"])
    update("agent_message_chunk", content={"type": "text", "text": json.dumps(told)})
    send({"id": prompt["id"], "result": {"stopReason": "end_turn"}})


if __name__ == "__main__":
    print("A banner, which is not JSON.", flush=True)
    if "linger" in steps:
        linger()
    {"claude-code": claude, "codex": codex, "acp": acp}[protocol]()
    time.sleep(600 if "linger" in steps else 0)
