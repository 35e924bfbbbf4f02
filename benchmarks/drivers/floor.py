"""The floor: a hand-written loop that validates arguments and has no hooks, retries, events or records."""

import inspect
import os

import aiohttp
import msgspec
from common import INSTRUCTIONS, MODEL, PROMPT, TOOLS, serve

URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
HEADERS = {"Authorization": "Bearer dummy", "Content-Type": "application/json"}


def arguments_of(function):
    fields = [
        (p.name, p.annotation) if p.default is p.empty else (p.name, p.annotation, p.default)
        for p in inspect.signature(function).parameters.values()
    ]
    return msgspec.defstruct(function.__name__, fields)


def make():
    tools = {function.__name__: (function, arguments_of(function)) for function in TOOLS}
    offered = [
        {
            "type": "function",
            "function": {
                "name": name,
                "description": f.__doc__,
                "parameters": msgspec.json.schema(kind)["$defs"][name],
            },
        }
        for name, (f, kind) in tools.items()
    ]
    sessions = []

    def post(messages, **more):
        if not sessions:
            sessions.append(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        body = msgspec.json.encode({"model": MODEL, "messages": messages, "tools": offered, **more})
        return sessions[0].post(URL, data=body, headers=HEADERS)

    def opening():
        return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": PROMPT}]

    async def turn():
        messages = opening()
        while True:
            async with post(messages) as response:
                message = msgspec.json.decode(await response.read())["choices"][0]["message"]
            messages.append(message)
            if not message.get("tool_calls"):
                return message["content"]
            for call in message["tool_calls"]:
                function, kind = tools[call["function"]["name"]]
                args = msgspec.json.decode(call["function"]["arguments"], type=kind)
                content = await function(**msgspec.structs.asdict(args))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})

    async def stream():
        length, unread = 0, b""
        async with post(opening(), stream=True) as response:
            async for piece in response.content.iter_any():  # aiohttp's own lines cost more than decoding
                *lines, unread = (unread + piece).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        length += len(msgspec.json.decode(line[6:])["choices"][0]["delta"].get("content", ""))
        return length

    return turn, stream


serve(make)
