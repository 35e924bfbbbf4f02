"""The model API that the benchmarks talk to, in a process of its own.

It prints its ports for HTTP and HTTPS, and writes its authority's certificate to the file that it is given.

POST /plan sets what a turn looks like and resets the counts; GET /counts returns them. A request is
answered with a tool call until it holds `steps` tool results, and then with text. Only Chat
Completions can stream a tool call.
"""

import asyncio
import itertools
import json
import socket
import ssl
import sys

import trustme
from aiohttp import web

MARKER = b"in-stock"
READ = 10**6  # input tokens: more than any request holds, or Turnbuckle would warn of a cut prompt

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
    usage = {"prompt_tokens": READ, "completion_tokens": 5, "total_tokens": READ + 5}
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
        "usage": {"input_tokens": READ},
    }


def anthropic(call):
    block = (
        {"type": "tool_use", "id": call, "name": "stock", "input": args(call)}
        if call
        else {"type": "text", "text": "done"}
    )
    stop, usage = "tool_use" if call else "end_turn", {"input_tokens": READ, "output_tokens": 5}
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
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": READ}}


def event(**fields):
    name = f"event: {fields['type']}\n" if "type" in fields else ""
    return f"{name}data: {json.dumps(fields)}\n\n".encode()


def chunk(delta, finish=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return event(id="c", object="chat.completion.chunk", created=1, model="m", choices=[choice])


def chat_stream(call):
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


def responses_stream(_):
    response = responses(None)
    response["output"][0]["content"][0]["text"] = "word " * plan["deltas"]
    delta = event(
        type="response.output_text.delta", item_id="m", output_index=0, content_index=0, delta="word "
    )
    yield from itertools.repeat(delta, plan["deltas"])
    yield event(type="response.output_item.done", output_index=0, item=response["output"][0])
    yield event(type="response.completed", response=response)


def anthropic_stream(_):
    delta = event(type="content_block_delta", index=0, delta={"type": "text_delta", "text": "word "})
    yield event(type="message_start", message={**anthropic(None), "content": [], "stop_reason": None})
    yield event(type="content_block_start", index=0, content_block={"type": "text", "text": ""})
    yield from itertools.repeat(delta, plan["deltas"])
    yield event(type="content_block_stop", index=0)
    yield event(type="message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 5})
    yield event(type="message_stop")


def gemini_stream(_):
    delta = event(
        candidates=[{"content": {"role": "model", "parts": [{"text": "word "}]}}],
        usageMetadata={"promptTokenCount": READ},
    )
    yield from itertools.repeat(delta, plan["deltas"])
    yield event(candidates=[{"finishReason": "STOP"}])


FORMATS = {
    "completions": (chat, chat_stream),
    "responses": (responses, responses_stream),
    "messages": (anthropic, anthropic_stream),
}


async def answer(request):
    body = await request.read()
    results = body.count(MARKER)
    call = f"call_{next(ids)}" if results < plan["steps"] else None
    counts["requests"] += 1
    counts["bytes"] += len(body)
    counts["results"] += 0 if call else results
    if plan["delay"]:
        await asyncio.sleep(plan["delay"])
    whole, stream = FORMATS.get(request.path.rpartition("/")[2], (gemini, gemini_stream))
    if not plan["deltas"]:
        return web.json_response(whole(call))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for piece in stream(call) if plan["pace"] else [b"".join(stream(call))]:
        await response.write(piece)
        await asyncio.sleep(plan["pace"])
    return response


async def set_plan(request):
    plan.update(await request.json())
    counts.update(requests=0, results=0, bytes=0)
    return web.json_response({})


async def get_counts(request):
    return web.json_response(counts)


async def main(authority_file):
    app = web.Application(client_max_size=2**30)
    app.add_routes(
        [web.post("/plan", set_plan), web.get("/counts", get_counts), web.post("/{path:.*}", answer)]
    )
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(authority_file)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    for context in (None, tls):
        listener = socket.create_server(("127.0.0.1", 0), backlog=8192)
        await web.SockSite(runner, listener, ssl_context=context, backlog=8192).start()
    print(*(port for _, port in runner.addresses), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
