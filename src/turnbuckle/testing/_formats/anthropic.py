"""Anthropic Messages."""

from collections.abc import Iterable, Iterator

from turnbuckle.testing._formats.common import Contents, named_event
from turnbuckle.testing._script import Error, Json, Reply, words

_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def read(body: Json) -> Contents:
    output_format = (body.get("output_config") or {}).get("format") or body.get("output_format") or {}
    contents = Contents(
        tools={
            tool["name"]: tool["input_schema"] for tool in body.get("tools") or () if "input_schema" in tool
        },
        tool_required=(body.get("tool_choice") or {}).get("type") in ("any", "tool"),
        output_schema=output_format.get("schema"),
    )
    contents.add_text("system", body.get("system"))
    for message in body.get("messages", ()):
        contents.add_text(message["role"], message["content"])
        for block in () if isinstance(message["content"], str) else message["content"]:
            if block["type"] == "tool_use":
                contents.add_call(block["name"], block["input"], block["id"])
            elif block["type"] == "tool_result":
                contents.add_result(block["tool_use_id"], block.get("content"))
    return contents


def whole(reply: Reply, model: str, serial: int) -> Json:
    content: list[Json] = []
    if reply.reasoning:
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": reply.signature})
    if reply.text:
        content.append({"type": "text", "text": "".join(reply.deltas)})
    content += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.value} for c in reply.calls]
    message = _message(reply, model, serial, reply.usage.output)
    return message | {"content": content, "stop_reason": _STOP_REASONS[reply.reason]}


def stream(reply: Reply, model: str, serial: int, body: Json) -> Iterator[str]:
    yield named_event("message_start", message=_message(reply, model, serial, output_tokens=1))
    yield named_event("ping")
    for index, (block, deltas) in enumerate(_blocks(reply)):
        yield named_event("content_block_start", index=index, content_block=block)
        for delta in deltas:
            yield named_event("content_block_delta", index=index, delta=delta)
        yield named_event("content_block_stop", index=index)
    if isinstance(reply.then, Error):
        yield named_event("error", error=error(reply.then)["error"])
    if reply.then:
        return
    stop = {"stop_reason": _STOP_REASONS[reply.reason], "stop_sequence": None}
    yield named_event("message_delta", delta=stop, usage={"output_tokens": reply.usage.output})
    yield named_event("message_stop")


def error(error: Error) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def _blocks(reply: Reply) -> Iterator[tuple[Json, Iterable[Json]]]:
    if reply.reasoning:
        thoughts = [{"type": "thinking_delta", "thinking": word} for word in words(reply.reasoning)]
        seal = {"type": "signature_delta", "signature": reply.signature}
        yield {"type": "thinking", "thinking": "", "signature": ""}, [*thoughts, seal]
    if reply.text:
        yield {"type": "text", "text": ""}, ({"type": "text_delta", "text": text} for text in reply.deltas)
    for call in reply.calls:
        fragments = [{"type": "input_json_delta", "partial_json": text} for text in ["", *call.fragments]]
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}, fragments


def _message(reply: Reply, model: str, serial: int, output_tokens: int) -> Json:
    usage = reply.usage
    return {
        "id": f"msg_{serial}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.input - usage.cache_read - usage.cache_write,
            "cache_read_input_tokens": usage.cache_read,
            "cache_creation_input_tokens": usage.cache_write,
            "output_tokens": output_tokens,
        },
    }
