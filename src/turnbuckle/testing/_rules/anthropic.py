"""What Anthropic's Messages API refuses."""

from collections.abc import Iterator
from itertools import groupby

from turnbuckle.testing._request import Request
from turnbuckle.testing._rules import common
from turnbuckle.testing._script import Json

_MAX_IMAGE_BASE64 = 10 * 2**20
_THOUGHTS = ("thinking", "redacted_thinking")

_Blocks = list[tuple[str, Json]]
"""Content blocks, each with its path in the request."""


def messages(request: Request) -> Iterator[str]:
    body = request.body
    if not body.get("messages"):
        yield "messages: at least one message is required"
    if "max_tokens" not in body:
        yield "max_tokens: this field is required"
    yield from _tools(body)
    turns = _turns(body["messages"])
    blocks = [block for _, found in turns for block in found]
    for index, message in enumerate(body["messages"][:-1]):
        if not message["content"] and message["role"] != "system":
            yield f"messages.{index}: all messages must have non-empty content"
    for where, block in blocks:
        yield from _block(where, block)
    yield from _pairing(turns)
    system = body.get("system") if isinstance(body.get("system"), list) else []
    marked = [body, *body.get("tools", ()), *(system or ()), *(block for _, block in blocks)]
    if (count := sum(bool(each.get("cache_control")) for each in marked)) > 4:
        yield f"cache_control: at most 4 blocks may have it, but {count} do"
    yield from _thinking(request)


def _tools(body: Json) -> Iterator[str]:
    tools = body.get("tools") or ()
    yield from common.unique("tools: names", (tool["name"] for tool in tools if "name" in tool))
    for index, tool in enumerate(tools):
        if (schema := tool.get("input_schema")) is None:
            continue
        where = f"tools.{index}.input_schema"
        yield from common.fits(f"tools.{index}.name", tool["name"], r"[a-zA-Z0-9_-]{1,128}")
        yield from common.object_at_root(where, schema, ("oneOf", "anyOf", "allOf"))
        for name in schema.get("properties", ()):
            yield from common.fits(f"{where}.properties", name, r"[a-zA-Z0-9_.-]{1,64}")
        if tool.get("strict"):
            yield from common.closed_objects(where, schema)
    if output := (body.get("output_config") or {}).get("format"):
        yield from common.closed_objects("output_config.format.schema", output["schema"])


def _turns(messages: list[Json]) -> list[tuple[str, _Blocks]]:
    """The API joins neighbouring messages of one role."""
    turns = []
    for role, run in groupby(enumerate(messages), lambda numbered: numbered[1]["role"]):
        blocks: _Blocks = []
        for index, message in run:
            content = message["content"]
            content = [{"type": "text", "text": content}] if isinstance(content, str) else content
            blocks += [(f"messages.{index}.content.{place}", block) for place, block in enumerate(content)]
        turns.append((role, blocks))
    return turns


def _block(where: str, block: Json) -> Iterator[str]:
    match block["type"]:
        case "text" if not block["text"].strip():
            yield f"{where}: text content blocks must contain non-whitespace text"
        case "thinking" if not block.get("signature"):
            yield f"{where}.thinking.signature: this field is required"
        case "tool_use":
            yield from common.fits(f"{where}.tool_use.id", block["id"], r"[a-zA-Z0-9_-]+")
            yield from common.fits(f"{where}.tool_use.name", block["name"], r"(?s).{1,200}")
            if not isinstance(block["input"], dict):
                yield f"{where}.tool_use.input: must be an object"
        case "tool_result":
            content = block.get("content")
            if block.get("is_error") and not content:
                yield f"{where}.tool_result: content cannot be empty if is_error is true"
            for index, inner in enumerate(content if isinstance(content, list) else ()):
                yield from _block(f"{where}.tool_result.content.{index}", inner)
        case "image" if block["source"]["type"] == "base64":
            yield from _image(f"{where}.image.source.base64", block["source"])
        case "document" if block["source"]["type"] == "base64":
            if block["source"]["media_type"] != "application/pdf":
                yield f"{where}.document.source.base64.media_type: must be application/pdf"


def _image(where: str, source: Json) -> Iterator[str]:
    label, data = source["media_type"], source["data"]
    if label not in common.WEB_IMAGES:
        yield f"{where}.media_type: must be one of {', '.join(common.WEB_IMAGES)}"
    if not data:
        yield f"{where}: the image cannot be empty"
    if len(data) > _MAX_IMAGE_BASE64:
        yield f"{where}: the image exceeds the maximum of {_MAX_IMAGE_BASE64} bytes"
    if (found := common.image_type(data)) and found != label:
        yield f"{where}: the image is labelled {label}, but appears to be {found}"


def _pairing(turns: list[tuple[str, _Blocks]]) -> Iterator[str]:
    calls = (block["id"] for _, blocks in turns for _, block in blocks if block["type"] == "tool_use")
    yield from common.unique("messages: tool_use ids", calls)
    waiting: dict[str, str] = {}
    running: dict[str, str] = {}
    """Calls of the provider's own tools, which a paused turn may leave open."""
    for role, blocks in turns:
        for where, block in blocks:
            kind = block["type"]
            if kind == "tool_result":
                if waiting.pop(block["tool_use_id"], None) is None:
                    yield f"{where}: a tool_result has no tool_use in the previous message"
            elif role == "user" and (unanswered := waiting | running):
                call, place = next(iter(unanswered.items()))
                yield f"{place}: the call {call} has no result immediately after it"
            elif kind.endswith("_tool_result") and running.pop(block["tool_use_id"], None) is None:
                yield f"{where}: the {kind} of {block['tool_use_id']} has no call before it"
            elif kind in ("server_tool_use", "mcp_tool_use"):
                running[block["id"]] = where
        for call, place in waiting.items():
            yield f"{place}: the call {call} has no result immediately after it"
        waiting = {block["id"]: where for where, block in blocks if block["type"] == "tool_use"}
        if role == "assistant" and blocks and blocks[-1][1]["type"] in _THOUGHTS:
            yield f"{blocks[-1][0]}: the final block of an assistant message cannot be thinking"
    for call, place in waiting.items():
        yield f"{place}: the call {call} has no result immediately after it"


def _thinking(request: Request) -> Iterator[str]:
    body, model = request.body, request.model
    thinking = body.get("thinking") or {}
    kind = thinking.get("type")
    if kind == "enabled":
        if not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
            yield "thinking.budget_tokens: must be at least 1024, and less than max_tokens"
        if request.tool_required:
            yield "tool_choice: thinking may not be enabled when tool_choice forces tool use"
    if kind in ("enabled", "adaptive") and (body.get("temperature", 1) != 1 or "top_k" in body):
        yield "temperature and top_k cannot be set while thinking"
    version = common.version_of(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d\d?)(?!\d))?", model)
    if version is None:
        return
    if kind == ("enabled" if version >= (4, 7) else "adaptive" if version < (4, 6) else "neither"):
        yield f"thinking.type: {kind} is not supported for this model"
    if version >= (5, 5) and "haiku" not in model:
        if kind == "disabled":
            yield "thinking.type: disabled is not supported for this model"
        if request.tool_required:
            yield "tool_choice: the types tool and any are not supported for this model"
    if version >= (4, 7) and (body.get("temperature", 1) != 1 or body.keys() & {"top_p", "top_k"}):
        yield "temperature, top_p and top_k are not supported for this model"
    if version >= (4, 1) and "temperature" in body and "top_p" in body:
        yield "temperature and top_p cannot both be specified for this model"
    if version < (4, 6) and body["max_tokens"] > 64_000:
        yield f"max_tokens: {body['max_tokens']} > 64000, the most that this model can write"
