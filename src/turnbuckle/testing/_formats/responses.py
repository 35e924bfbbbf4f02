"""OpenAI Responses."""

from collections.abc import Iterable, Iterator

from turnbuckle.testing._formats import chat
from turnbuckle.testing._formats.common import CREATED, Contents, named_event
from turnbuckle.testing._script import Call, Error, Json, Reply, words

_FAILURES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def read(body: Json) -> Contents:
    contents = Contents(
        tool_required=body.get("tool_choice") not in (None, "auto", "none"),
        output_schema=((body.get("text") or {}).get("format") or {}).get("schema"),
    )
    contents.tools |= _named(body.get("tools") or ())
    contents.add_text("system", body.get("instructions"))
    items = body.get("input", ())
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for item in items:
        match item.get("type", "message"):
            case "message":
                contents.add_text(item["role"], item["content"])
            case "function_call" | "custom_tool_call":
                contents.add_call(item["name"], item.get("arguments", item.get("input")), item["call_id"])
            case "function_call_output" | "custom_tool_call_output":
                contents.add_result(item["call_id"], item["output"])
            case "additional_tools":
                contents.tools |= _named(item["tools"])
    return contents


def _named(offers: Iterable[Json]) -> Json:
    return {
        tool["name"]: tool.get("parameters")
        for offer in offers
        for tool in (offer["tools"] if offer.get("type") == "namespace" else [offer])
        if "name" in tool
    }


def whole(reply: Reply, model: str, serial: int) -> Json:
    output = [fields["item"] for kind, fields in _output(reply, serial) if kind == "output_item.done"]
    return _finished(reply, model, serial, output)


def stream(reply: Reply, model: str, serial: int, body: Json) -> Iterator[str]:
    for number, (kind, fields) in enumerate(_events(reply, model, serial)):
        yield named_event(f"response.{kind}", sequence_number=number, **fields)


def error(error: Error) -> Json:
    return chat.error(error)


def _events(reply: Reply, model: str, serial: int) -> Iterator[tuple[str, Json]]:
    started = _response(model, serial)
    yield "created", {"response": started}
    yield "in_progress", {"response": started}
    output = []
    for kind, fields in _output(reply, serial):
        if kind == "output_item.done":
            output.append(fields["item"])
        yield kind, fields
    if isinstance(reply.then, Error):
        code = _FAILURES.get(reply.then.status, "server_error")
        failure = {"code": code, "message": reply.then.message}
        yield "failed", {"response": started | {"status": "failed", "error": failure, "output": output}}
    if not reply.then:
        finished = _finished(reply, model, serial, output)
        yield finished["status"], {"response": finished}


def _output(reply: Reply, serial: int) -> Iterator[tuple[str, Json]]:
    items = []
    if reply.reasoning:
        items.append(("rs", _reasoning(reply)))
    if reply.text:
        items.append(("msg", _message(reply.deltas)))
    items += [("ctc" if call.custom else "fc", _call(call)) for call in reply.calls]
    for index, (prefix, events) in enumerate(items):
        item_id = f"{prefix}_{serial}_{index}"
        for kind, fields in events:
            identity = (
                {"item": {"id": item_id, **fields["item"]}} if "item" in fields else {"item_id": item_id}
            )
            yield kind, {**fields, **identity, "output_index": index}


def _reasoning(reply: Reply) -> Iterator[tuple[str, Json]]:
    part = {"type": "summary_text", "text": reply.reasoning}
    at = {"summary_index": 0}
    yield "output_item.added", {"item": {"type": "reasoning", "summary": []}}
    yield "reasoning_summary_part.added", {**at, "part": part | {"text": ""}}
    for word in words(reply.reasoning):
        yield "reasoning_summary_text.delta", {**at, "delta": word}
    yield "reasoning_summary_text.done", {**at, "text": reply.reasoning}
    yield "reasoning_summary_part.done", {**at, "part": part}
    item = {"type": "reasoning", "summary": [part], "encrypted_content": reply.signature}
    yield "output_item.done", {"item": item}


def _message(deltas: Iterable[str]) -> Iterator[tuple[str, Json]]:
    item = {"type": "message", "role": "assistant", "status": "in_progress", "content": []}
    part: Json = {"type": "output_text", "text": "", "annotations": []}
    at = {"content_index": 0}
    yield "output_item.added", {"item": item}
    yield "content_part.added", {**at, "part": part}
    sent = []
    for delta in deltas:
        sent.append(delta)
        yield "output_text.delta", {**at, "delta": delta, "logprobs": []}
    part = part | {"text": "".join(sent)}
    yield "output_text.done", {**at, "text": part["text"], "logprobs": []}
    yield "content_part.done", {**at, "part": part}
    yield "output_item.done", {"item": {**item, "status": "completed", "content": [part]}}


def _call(call: Call) -> Iterator[tuple[str, Json]]:
    kind, key = ("custom_tool_call", "input") if call.custom else ("function_call", "arguments")
    item = {"type": kind, "call_id": call.id, "name": call.name, key: "", "status": "in_progress"}
    if call.namespace:
        item["namespace"] = call.namespace
    yield "output_item.added", {"item": item}
    for fragment in call.fragments:
        yield f"{kind}_{key}.delta", {"delta": fragment}
    yield f"{kind}_{key}.done", {key: call.text, "name": call.name}
    yield "output_item.done", {"item": item | {key: call.text, "status": "completed"}}


def _response(model: str, serial: int) -> Json:
    return {
        "id": f"resp_{serial}",
        "object": "response",
        "created_at": CREATED,
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def _finished(reply: Reply, model: str, serial: int, output: list[Json]) -> Json:
    usage, cut_short = reply.usage, _INCOMPLETE.get(reply.reason)
    return _response(model, serial) | {
        "status": "incomplete" if cut_short else "completed",
        "incomplete_details": cut_short and {"reason": cut_short},
        "output": output,
        "usage": {
            "input_tokens": usage.input,
            "output_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "input_tokens_details": {
                "cached_tokens": usage.cache_read,
                "cache_write_tokens": usage.cache_write,
            },
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        },
    }
