"""The model API that the benchmarks talk to, in a process of its own. Prints its port.

POST /plan sets what a turn looks like and resets the counts; GET /counts returns them. A request is
answered with a tool call until it holds `steps` tool results, and then with text.
"""

import asyncio
import itertools
import json
import socket

from aiohttp import web

MARKER = b"in-stock"

plan = {}
counts = {}
ids = itertools.count()


def args(call):
    return {"sku": call, "warehouse": 3}  # never the same twice, which some libraries take for a stuck loop


def chat(call):
    message = {"role": "assistant", "content": None if call else "done"}
    if call:
        function = {"name": "stock", "arguments": json.dumps(args(call))}
        message["tool_calls"] = [{"id": call, "type": "function", "function": function}]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
    usage = {"prompt_tokens": 10**6, "completion_tokens": 5, "total_tokens": 10**6 + 5}
    return {
        "id": "c",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [choice],
        "usage": usage,
    }


def responses(call):
    item = {
        "type": "message",
        "id": "m",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "done"}],
    }
    if call:
        item = {
            "type": "function_call",
            "call_id": call,
            "name": "stock",
            "arguments": json.dumps(args(call)),
        }
    return {
        "id": "r",
        "model": "m",
        "status": "completed",
        "output": [item],
        "usage": {"input_tokens": 10**6},
    }


def anthropic(call):
    block = (
        {"type": "tool_use", "id": call, "name": "stock", "input": args(call)}
        if call
        else {"type": "text", "text": "done"}
    )
    stop, usage = "tool_use" if call else "end_turn", {"input_tokens": 10**6, "output_tokens": 5}
    return {
        "id": "m",
        "type": "message",
        "model": "m",
        "content": [block],
        "stop_reason": stop,
        "usage": usage,
    }


def gemini(call):
    part = {"functionCall": {"name": "stock", "args": args(call)}} if call else {"text": "done"}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 10**6}}


FORMATS = {"completions": chat, "responses": responses, "messages": anthropic}


def chunk(delta, finish=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    event = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    return f"data: {json.dumps(event)}\n\n".encode()


def chunks(call):
    yield chunk({"role": "assistant"})
    if call:
        arguments = json.dumps({**args(call), "sku": "K" * plan["argument_bytes"]})
        yield chunk(
            {"tool_calls": [{"index": 0, "id": call, "type": "function", "function": {"name": "stock"}}]}
        )
        for at in range(0, len(arguments), 16):
            yield chunk({"tool_calls": [{"index": 0, "function": {"arguments": arguments[at : at + 16]}}]})
    else:
        yield from itertools.repeat(chunk({"content": "word "}), plan["deltas"])
    yield chunk({}, "tool_calls" if call else "stop") + b"data: [DONE]\n\n"


async def answer(request):
    body = await request.read()
    results = body.count(MARKER)
    call = f"call_{next(ids)}" if results < plan["steps"] else None
    counts["requests"] += 1
    counts["results"] += 0 if call else results
    if plan["delay"]:
        await asyncio.sleep(plan["delay"])
    if not plan["deltas"]:
        return web.json_response(FORMATS.get(request.path.rpartition("/")[2], gemini)(call))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for piece in chunks(call) if plan["pace"] else [b"".join(chunks(call))]:
        await response.write(piece)
        await asyncio.sleep(plan["pace"])
    return response


async def set_plan(request):
    plan.update(await request.json())
    counts.update(requests=0, results=0)
    return web.json_response({})


async def get_counts(request):
    return web.json_response(counts)


if __name__ == "__main__":
    app = web.Application(client_max_size=2**30)
    app.add_routes(
        [web.post("/plan", set_plan), web.get("/counts", get_counts), web.post("/{path:.*}", answer)]
    )
    listener = socket.create_server(("127.0.0.1", 0), backlog=8192)
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None, access_log=None, backlog=8192)
