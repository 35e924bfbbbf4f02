"""What OpenAI's two APIs refuse. Other makers' models mostly get the rules that all servers share."""

import re
from collections.abc import Iterator
from typing import Any

from turnbuckle.testing._request import Request
from turnbuckle.testing._rules import common
from turnbuckle.testing._script import Json

_NAME = r"[a-zA-Z0-9_-]{1,64}"
# Lookaround, and the Unicode classes that Python lacks. An escaped character starts neither.
_REFUSED_IN_PATTERNS = r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[pP]\{)"


def chat(request: Request) -> Iterator[str]:
    body = request.body
    if not body.get("messages"):
        yield "messages: at least one message is required"
    functions = [tool["function"] for tool in body.get("tools") or () if "function" in tool]
    yield from _functions(request, functions, (body.get("response_format") or {}).get("json_schema"))
    yield from _chat_history(request)
    if not _is_openai(request):
        yield from _forced_tools(request)
        return
    if len(functions) > 128:
        yield f"tools: at most 128 are allowed, but there are {len(functions)}"
    for name in ("tool_choice", "parallel_tool_calls"):
        if name in body and not body.get("tools"):
            yield f"{name}: is only allowed when tools are specified"
    if "stream_options" in body and not body.get("stream"):
        yield "stream_options: is only allowed when stream is true"
    if "max_tokens" in body and _can_reason(request):
        yield "max_tokens: is not supported with this model. Use max_completion_tokens"
    effort = body.get("reasoning_effort")
    yield from _reasoning(request, effort)
    if functions and _version(request) >= (5, 4) and _reasons(request, effort):
        yield "Function tools cannot be used with reasoning_effort here. Use /v1/responses"


def responses(request: Request) -> Iterator[str]:
    body = request.body
    if not body.get("input"):
        yield "input: at least one item is required"
    functions = [tool for tool in body.get("tools") or () if tool.get("type") == "function"]
    output = (body.get("text") or {}).get("format") or {}
    yield from _functions(request, functions, output if output.get("type") == "json_schema" else None)
    yield from _items(request, [] if isinstance(body["input"], str) else body["input"])
    if _is_openai(request):
        if "reasoning.encrypted_content" in body.get("include", ()) and not _can_reason(request):
            yield "include: encrypted content is not supported with this model"
        yield from _reasoning(request, (body.get("reasoning") or {}).get("effort"))


def _forced_tools(request: Request) -> Iterator[str]:
    """The other makers' models that refuse a forced tool, whoever serves them."""
    body, model = request.body, request.model
    effort = body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort")
    thinks = effort != "none" and (body.get("thinking") or {}).get("type") != "disabled"
    claude = common.version_of(r"^anthropic/claude-(?:opus|sonnet)-(\d+)(?:\.(\d+))?", model) or (0, 0)
    if request.tool_required and claude >= (5, 5):
        yield "tool_choice: a forced tool is not supported for this model"
    if request.tool_required and thinks and re.match(r"(deepseek/)?deepseek-v4", model):
        yield "tool_choice: a forced tool is not supported in thinking mode"


def _is_openai(request: Request) -> bool:
    return bool(re.match(r"gpt-\d|o\d", request.model))


def _version(request: Request) -> tuple[int, int]:
    return common.version_of(r"^gpt-(\d)(?:\.(\d+))?", request.model) or (0, 0)


def _can_reason(request: Request) -> bool:
    return request.model.startswith("o") or (
        _version(request) >= (5, 0) and "gpt-5-chat" not in request.model
    )


def _reasons(request: Request, effort: str | None) -> bool:
    if effort:
        return effort != "none"
    return _can_reason(request) and not (5, 1) <= _version(request) < (5, 5)


def _reasoning(request: Request, effort: str | None) -> Iterator[str]:
    version = _version(request)
    if effort and not _can_reason(request):
        yield "reasoning effort: is not supported with this model"
    lacking = {"none": version < (5, 1), "minimal": version != (5, 0), "xhigh": version < (5, 1)}
    if effort and lacking.get(effort):
        yield f"reasoning effort: {effort!r} is not supported with this model"
    for name in ("temperature", "top_p"):
        if request.body.get(name, 1) != 1 and _reasons(request, effort):
            yield f"{name}: is not supported with this model"


def _functions(request: Request, functions: list[Json], output: Json | None) -> Iterator[str]:
    yield from common.unique("tools: names", (function["name"] for function in functions))
    for index, function in enumerate(functions):
        yield from common.fits(f"tools[{index}].name", function["name"], _NAME)
        if _is_openai(request) and (schema := function.get("parameters")):
            yield from _schema(f"tools[{index}].parameters", schema, function.get("strict"))
    if output and _is_openai(request):
        yield from common.fits("the output format's name", output["name"], _NAME)
        yield from _schema("the output format", output["schema"], output.get("strict"))


def _schema(where: str, schema: Json, strict: bool | None) -> Iterator[str]:
    yield from common.object_at_root(where, schema, ("oneOf", "anyOf", "allOf", "enum", "not"))
    for node in common.subschemas(schema):
        kinds = node.get("type")
        if "array" in (kinds if isinstance(kinds, list) else [kinds]) and "items" not in node:
            yield f"{where}: an array's schema is missing items"
        if re.search(_REFUSED_IN_PATTERNS, node.get("pattern", "")):
            yield f"{where}: a pattern cannot have lookaround or a Unicode class"
        if strict and (optional := node.get("properties", {}).keys() - node.get("required", ())):
            yield f"{where}: a strict schema must require every property, and not leave out {min(optional)!r}"
        if strict and (refused := node.keys() & {"oneOf", "allOf", "not", "if"}):
            yield f"{where}: a strict schema cannot have {min(refused)}"
    if strict:
        yield from common.closed_objects(where, schema)


def _chat_history(request: Request) -> Iterator[str]:
    ids = r"(?s).{1,40}" if _is_openai(request) else r"(?s).+"
    ids = r"[a-zA-Z0-9]{9}" if request.model.startswith(("mistral-", "ministral-", "codestral-")) else ids
    waiting: dict[str, str] = {}
    for index, message in enumerate(request.body["messages"]):
        where, calls = f"messages[{index}]", message.get("tool_calls") or ()
        yield from _files(request, where, message["role"], message.get("content"))
        if message["role"] == "tool":
            if waiting.pop(message["tool_call_id"], None) is None:
                yield f"{where}: a tool message must answer a call of the assistant message before it"
            continue
        yield from _unanswered(waiting)
        if message.get("content") is None and not calls:
            yield f"{where}.content: is required in a message without tool_calls"
        yield from common.unique(f"{where}.tool_calls: ids", (call["id"] for call in calls))
        for call in calls:
            yield from common.fits(f"{where}.tool_calls.id", call["id"], ids)
            yield from common.fits(f"{where}.tool_calls.function.name", call["function"]["name"], _NAME)
            if not isinstance(call["function"]["arguments"], str):
                yield f"{where}.tool_calls.function.arguments: must be a string"
        waiting = {call["id"]: where for call in calls}
    yield from _unanswered(waiting)


def _items(request: Request, items: list[Json]) -> Iterator[str]:
    waiting: dict[str, str] = {}
    is_whole = not request.body.get("previous_response_id") and not request.body.get("conversation")
    yield from common.unique("input: ids", (item["id"] for item in items if item.get("id")))
    for index, (item, after) in enumerate(zip(items, [*items[1:], {"role": "user"}], strict=False)):
        where = f"input[{index}]"
        match item.get("type", "message"):
            case "message":
                yield from _files(request, where, item["role"], item["content"])
            case "function_call" | "custom_tool_call":
                yield from common.fits(f"{where}.call_id", item["call_id"], r"(?s).{1,64}")
                yield from common.fits(f"{where}.name", item["name"], r"[a-zA-Z0-9_-]{1,128}")
                waiting[item["call_id"]] = where
            case "function_call_output" | "custom_tool_call_output":
                if waiting.pop(item["call_id"], None) is None and is_whole:
                    yield f"{where}: no call was found for the output {item['call_id']}"
            case "reasoning":
                if (
                    item.get("id")
                    and request.body.get("store") is False
                    and not item.get("encrypted_content")
                ):
                    yield f"{where}: the item with id '{item['id']}' was not stored, and has no content"
                if item.get("id") and after.get("role") in ("user", "system", "developer"):
                    yield f"{where}: a reasoning item was provided without its required following item"
    yield from _unanswered(waiting)


def _unanswered(waiting: dict[str, str]) -> Iterator[str]:
    for call, where in waiting.items():
        yield f"{where}: the call {call} has no result after it"


def _files(request: Request, where: str, role: str, content: Any) -> Iterator[str]:
    for part in content if isinstance(content, list) and _is_openai(request) else ():
        if part["type"] == "input_audio" and part["input_audio"]["format"] not in ("wav", "mp3"):
            yield f"{where}: audio must be wav or mp3"
        if part["type"] not in ("image_url", "input_image"):
            continue
        if role != "user":
            yield f"{where}: images are only allowed in messages with the role user"
        url = part.get("image_url") or ""
        inline = re.match(r"data:(.*?);base64,(.?)", url["url"] if isinstance(url, dict) else url)
        if inline and (inline[1] not in common.WEB_IMAGES or not inline[2]):
            yield f"{where}: an image must not be empty, and must be one of {', '.join(common.WEB_IMAGES)}"
