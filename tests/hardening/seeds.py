"""Valid inputs for the fuzz targets to start from, and a way to bend them that keeps their JSON whole."""

import json
import re

FORMATS = {
    "chat": "vllm:qwen3",
    "responses": "openai-responses:gpt-5.4",
    "anthropic": "anthropic:claude-sonnet-4-5",
    "gemini": "google:gemini-3-flash-preview",
}
ERRORS = [
    '{"error": {"message": "a", "metadata": {"raw": "b"}, "retryDelay": "1s"}}',
    "Fri, 01 Jan 2100 00:00:00 +0100",
]
ARGUMENTS = [
    '{"sku": "K1", "count": 2, "unit": "kg", "tags": {"a": [1.5]}}',
    '{"sku": "K1", "crate": {"weight": 1, "inner": [{}]}, "price": "1.5", "due": "2030-01-31", "note": 1}',
]
PASTED = [
    'So:\n```json\n{"actions": [{"tool": "a", "args": {"b": [1]}}]}\n```',
    "{“answer”: “yes”,}",
    '{"answer": "a"}',
]
MCP_CONFIG = """\
{"mcpServers": {"a": {"command": "~/a b", "args": ["${A:-b}"], "env": {"A": 1}, "includeTools": ["a"]}}}
// A comment.
"""
MCP_REMOTE = '{"servers": {"b": {"type": "sse", "url": "http://me:pw@[::1]:1/?a=b", "headers": {"a": "b"}}}}'
YAML_SPEC = """\
x-a: &a {max_tokens: 9}
model: test
model_settings:
  <<: *a
instructions: |
  Be brief.
name: 'é'
"""
SPEC = {
    "model": "test",
    "name": "clerk",
    "instructions": ["Be brief."],
    "retries": {"tools": 2},
    "runtime": {"preferred_runtime": "native", "required_capabilities": ["tool_loop"], "metadata": {"a": 1}},
    "models": {"gpt-5.4": {"runtime": "native"}},
    "model_settings": {"max_tokens": 9, "timeout": 1.5, "thinking": "low"},
    "output_schema": {"type": "object", "properties": {"a": {"type": "string", "pattern": "a"}}},
    "policy": {
        "deny": ["shell.*"],
        "grants": [
            {"effect": "a.b", "targets": ["T-*"], "max_uses": 3, "expires_at": "2030-01-31T09:00:00Z"}
        ],
    },
    "capabilities": [
        {"Compaction": {"context_window": 32000, "keep": 0.5}},
        {"Guardrails": {"max_turn_cost": 1, "mask": ["email"], "prices": {"test": [0, 0]}}},
        {"Thinking": "low"},
        {"Memory": {"max_results": 3}},
    ],
}


def _control(**request):
    return {"type": "control_request", "request_id": "q", "request": request}


def _stream(kind, **fields):
    return {"type": "stream_event", "event": {"type": kind, **fields}}


def _rpc(method, id=None, /, **params):
    return {"method": method, "params": params} | ({"id": id} if id else {})


def _update(kind, /, **fields):
    return _rpc("session/update", update={"sessionUpdate": kind, **fields})


_SKU = {"sku": "K1"}
_WRITE = {"tool_name": "Write", "tool_use_id": "w"}
_USE = {"type": "tool_use", "name": "mcp__host__stock", "input": _SKU, "id": "a"}
_CALL = {"name": "stock", "arguments": _SKU, "_meta": {"claudecode/toolUseId": "a"}}
_CHANGE = {"type": "fileChange", "id": "p", "changes": [{"path": "/a", "kind": {"move_path": "/b"}}]}
_RAW_CALL = {"type": "function_call", "name": "stock", "arguments": '{"sku": "K1"}', "call_id": "a"}
_EDIT = {
    "toolCallId": "write_file__1",
    "kind": "edit",
    "title": "Edit",
    "locations": [{"path": "a"}],
    "content": [{"type": "diff", "path": "a", "newText": "b"}],
}
_ACP = [
    {"id": 1, "result": {"protocolVersion": 1, "agentInfo": {"version": "1"}}},
    {"id": 2, "result": {"sessionId": "s", "models": {"currentModelId": "m"}}},
    _update("agent_thought_chunk", content={"type": "text", "text": "Hm."}),
    _rpc(
        "session/request_permission", "q", toolCall=_EDIT, options=[{"optionId": "y", "kind": "allow_once"}]
    ),
    _update(
        "tool_call_update",
        toolCallId="write_file__1",
        status="completed",
        content=[{"content": {"text": "a"}}],
    ),
    _update("agent_message_chunk", content={"type": "text", "text": "Done."}),
    {"id": 3, "result": {"stopReason": "end_turn", "usage": {"inputTokens": 1, "cachedReadTokens": 1}}},
    {"id": 3, "error": {"code": 429, "message": "a"}},
]
CLIS = {
    "claude-code": [
        {
            "type": "system",
            "subtype": "init",
            "tools": [_USE["name"]],
            "model": "m",
            "claude_code_version": "1",
        },
        _stream("message_start", message={"usage": {"input_tokens": 1}}),
        _stream("content_block_delta", delta={"type": "thinking_delta", "thinking": "Hm."}),
        {"type": "assistant", "message": {"content": [_USE]}},
        _stream("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 1}),
        _stream("message_stop"),
        _control(subtype="mcp_message", message={"id": 1, "method": "tools/call", "params": _CALL}),
        _control(subtype="can_use_tool", input={"file_path": "a"}, **_WRITE),
        _control(subtype="hook_callback", callback_id="PostToolUseFailure", input={**_WRITE, "error": "No."}),
        _stream("content_block_delta", delta={"type": "text_delta", "text": "Done."}),
        {"type": "result", "subtype": "success", "usage": {"input_tokens": 2}},
        {"type": "result", "is_error": True, "result": "a", "api_error_status": 429},
    ],
    "codex": [
        {"id": 1, "result": {"userAgent": "t/1"}},
        {
            "id": 2,
            "result": {
                "thread": {"id": "t"},
                "model": "m",
                "approvalPolicy": "untrusted",
                "approvalsReviewer": "user",
            },
        },
        _rpc("turn/started"),
        _rpc("rawResponseItem/completed", item=_RAW_CALL),
        _rpc("rawResponse/completed", usage={"inputTokens": 1}),
        _rpc("item/tool/call", "q", tool="stock", arguments=_SKU, callId="a"),
        _rpc("item/commandExecution/requestApproval", "q", itemId="c", command="/bin/sh -c ls", cwd="/"),
        _rpc(
            "item/completed",
            item={"type": "commandExecution", "id": "c", "status": "completed", "aggregatedOutput": "a"},
        ),
        _rpc("item/started", item=_CHANGE),
        _rpc("item/fileChange/requestApproval", "q", itemId="p"),
        _rpc("item/completed", item={**_CHANGE, "status": "completed"}),
        _rpc("item/agentMessage/delta", itemId="m", delta="Done."),
        _rpc("turn/completed", turn={"status": "completed"}),
        _rpc(
            "turn/completed",
            turn={
                "status": "failed",
                "error": {"message": "a", "codexErrorInfo": {"a": {"httpStatusCode": 429}}},
            },
        ),
    ],
    "acp": _ACP,
    "gemini-cli": _ACP,
}
"""A whole turn of each protocol. The last message is the failure that may come in place of its end."""

_ODD = [
    *(None, True, 0, -1, 1.5, 10**30, 10**400, 1e308, float("nan")),
    *("", "é", "\0", "\ud83d", "~nobody/", "(", "1e999", "0001-01-01T00:00:00+23:00", "x" * 5000),
    *([], [None], [[]], ["a"], {}, {"a": None}, {"\ud83d": 1}, {"$ref": "#"}),
]
_JSON_LINE = re.compile(rb"^(?:data: )?(\{.*\})\r?$", re.MULTILINE)


def bent(data, rng):
    """`data` with one JSON value swapped, dropped or nested deep, or one line dropped or repeated."""
    found = list(_JSON_LINE.finditer(data))
    if not found or rng.random() < 0.2:
        lines = data.splitlines(keepends=True) or [b""]
        at = rng.randrange(len(lines))
        lines[at : at + 1] = rng.choice([[], [rng.choice(lines), lines[at]]])
        return b"".join(lines)
    line = rng.choice(found)
    try:
        value = json.loads(line[1])
        holder, key = rng.choice(list(_places(value)))
        holder[key] = rng.choice([*_ODD, "<deep>"])
        if rng.random() < 0.1:
            del holder[key]
        depth = rng.choice([90, 300, 900])
        text = json.dumps(value).replace('"<deep>"', "[" * depth + "]" * depth)
    except (ValueError, IndexError, RecursionError):
        return data
    return data[: line.start(1)] + text.encode() + data[line.end(1) :]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])
