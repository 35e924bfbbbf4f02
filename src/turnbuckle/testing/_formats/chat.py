"""OpenAI Chat Completions. Reasoning goes in `reasoning_content`, as compatible servers send it."""

from collections.abc import Iterator

from turnbuckle.testing._formats.common import CREATED, Contents, data_event
from turnbuckle.testing._script import Call, Error, Json, Reply, Usage, words

_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


def read(body: Json) -> Contents:
    contents = Contents(
        tools={
            tool["function"]["name"]: tool["function"].get("parameters")
            for tool in body.get("tools") or ()
            if "function" in tool
        },
        tool_required=body.get("tool_choice") not in (None, "auto", "none"),
        output_schema=(body.get("response_format") or {}).get("json_schema", {}).get("schema"),
    )
    for message in body.get("messages", ()):
        if message["role"] == "tool":
            contents.add_result(message.get("tool_call_id"), message.get("content"))
        else:
            contents.add_text(message["role"], message.get("content"))
        for call in message.get("tool_calls") or ():
            contents.add_call(call["function"]["name"], call["function"]["arguments"], call.get("id"))
    return contents


def whole(reply: Reply, model: str, serial: int) -> Json:
    message: Json = {"role": "assistant", "content": "".join(reply.deltas) or None, "refusal": None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [_call(call, call.text) for call in reply.calls]
    choice = {"index": 0, "message": message, "finish_reason": reply.reason, "logprobs": None}
    return _head("chat.completion", model, serial) | {"choices": [choice], "usage": _usage(reply.usage)}


def stream(reply: Reply, model: str, serial: int, body: Json) -> Iterator[str]:
    head = _head("chat.completion.chunk", model, serial)

    def chunk(delta: Json, finish: str | None = None) -> str:
        return data_event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    yield chunk({"role": "assistant", "content": ""})
    for word in words(reply.reasoning):
        yield chunk({"reasoning_content": word})
    for delta in reply.deltas:
        yield chunk({"content": delta})
    for index, call in enumerate(reply.calls):
        yield chunk({"tool_calls": [{"index": index, **_call(call, "")}]})
        for fragment in call.fragments:
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": fragment}}]})
    if isinstance(reply.then, Error):
        yield data_event(error(reply.then))
    if reply.then:
        return
    yield chunk({}, reply.reason)
    if (body.get("stream_options") or {}).get("include_usage"):
        yield data_event(head | {"choices": [], "usage": _usage(reply.usage)})
    yield "data: [DONE]\n\n"


def error(error: Error) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {"message": error.message, "type": kind, "param": None, "code": _CODES.get(error.status)}
    }


def _head(kind: str, model: str, serial: int) -> Json:
    return {"id": f"chatcmpl-{serial}", "object": kind, "created": CREATED, "model": model}


def _call(call: Call, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
