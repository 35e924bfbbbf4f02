"""Gemini's generateContent."""

import json
from collections.abc import Iterable, Iterator

from turnbuckle.testing._formats.common import Contents, data_event
from turnbuckle.testing._script import Error, Json, Reply, words

_FINISH_REASONS = {"stop": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


def read(body: Json) -> Contents:
    config = body.get("generationConfig") or {}
    contents = Contents(
        tool_required=(body.get("toolConfig") or {}).get("functionCallingConfig", {}).get("mode") == "ANY",
        output_schema=config.get("responseJsonSchema") or config.get("responseSchema"),
    )
    for tool in body.get("tools") or ():
        for function in tool.get("functionDeclarations", ()):
            spellings = ("parametersJsonSchema", "parameters_json_schema", "parameters")
            contents.tools[function["name"]] = next(filter(None, map(function.get, spellings)), None)
    contents.add_text("system", (body.get("systemInstruction") or {}).get("parts"))
    for message in body.get("contents", ()):
        contents.add_text("assistant" if message.get("role") == "model" else "user", message["parts"])
        for part in message["parts"]:
            if call := part.get("functionCall"):
                contents.add_call(call["name"], call.get("args", {}), call.get("id"))
            elif result := part.get("functionResponse"):
                contents.add_result(result.get("id"), _result_text(result["response"]))
    return contents


def whole(reply: Reply, model: str, serial: int) -> Json:
    text = "".join(reply.deltas)
    parts = _parts(reply, filter(None, [reply.reasoning]), filter(None, [text]))
    return _finished(reply, list(parts), model, serial)


def stream(reply: Reply, model: str, serial: int, body: Json) -> Iterator[str]:
    for part in _parts(reply, words(reply.reasoning), reply.deltas):
        yield data_event(_chunk([part], model, serial))
    if isinstance(reply.then, Error):
        yield data_event(error(reply.then))
    if not reply.then:
        yield data_event(_finished(reply, [{"text": ""}], model, serial))


def error(error: Error) -> Json:
    status = _STATUSES.get(error.status, "INTERNAL")
    return {"error": {"code": error.status, "message": error.message, "status": status}}


def _result_text(response: Json) -> str:
    """Results must be objects here, so clients wrap a plain one under a single key."""
    wrapped = len(response) == 1 and response.keys() <= {"output", "result", "error"}
    value = next(iter(response.values())) if wrapped else response
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _parts(reply: Reply, thoughts: Iterable[str], texts: Iterable[str]) -> Iterator[Json]:
    """Yield a reply's parts.

    The signature goes on the first call, or on the first text if there is no call.
    """
    seal = {"thoughtSignature": reply.signature} if reply.reasoning else {}
    for thought in thoughts:
        yield {"text": thought, "thought": True}
    for index, text in enumerate(texts):
        yield {"text": text, **({} if index or reply.calls else seal)}
    for index, call in enumerate(reply.calls):
        yield {
            "functionCall": {"id": call.id, "name": call.name, "args": call.value},
            **({} if index else seal),
        }


def _chunk(parts: list[Json], model: str, serial: int, **ending: str) -> Json:
    candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **ending}
    return {"candidates": [candidate], "modelVersion": model, "responseId": f"response-{serial}"}


def _finished(reply: Reply, parts: list[Json], model: str, serial: int) -> Json:
    usage = reply.usage
    return _chunk(parts, model, serial, finishReason=_FINISH_REASONS[reply.reason]) | {
        "usageMetadata": {
            "promptTokenCount": usage.input,
            "cachedContentTokenCount": usage.cache_read,
            "candidatesTokenCount": usage.output - usage.reasoning,
            "thoughtsTokenCount": usage.reasoning,
            "totalTokenCount": usage.input + usage.output,
        }
    }
