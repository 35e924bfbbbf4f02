"""What Gemini's generateContent refuses."""

from collections.abc import Iterator
from itertools import dropwhile

from turnbuckle.testing._request import Request
from turnbuckle.testing._rules import common
from turnbuckle.testing._script import Json

_READABLE = ("image/", "audio/", "video/", "text/", "application/pdf", "application/json")


def generate_content(request: Request) -> Iterator[str]:
    body = request.body
    version = common.version_of(r"gemini-(\d+)(?:\.(\d+))?", request.model)
    if not body.get("contents"):
        yield "contents: at least one is required"
    tools = body.get("tools") or ()
    names = [function["name"] for tool in tools for function in tool.get("functionDeclarations", ())]
    yield from common.unique("tools: function names", names)
    for name in names:
        yield from common.fits("tools: a function's name", name, r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}")
    yield from _contents(body["contents"])
    config = body.get("generationConfig") or {}
    thinking = config.get("thinkingConfig") or {}
    if "thinkingLevel" in thinking and "thinkingBudget" in thinking:
        yield "thinkingConfig: only one of a thinking level and a thinking budget can be set"
    if version is None:
        return
    if version < (3, 0):
        if "thinkingLevel" in thinking:
            yield "thinkingConfig: a thinking level is not supported for this model"
        has_own_tools = any(tool.keys() - {"functionDeclarations"} for tool in tools)
        if names and (has_own_tools or config.get("responseMimeType") == "application/json"):
            yield "tools: this model cannot combine functions with built-in tools or a JSON response"
    else:
        yield from _signatures(body["contents"])
    is_pro = "-pro" in request.model
    if is_pro and thinking.get("thinkingBudget") == 0:
        yield "thinkingConfig: a budget of 0 is invalid, as this model only works in thinking mode"
    lacks_minimal = (is_pro or version >= (3, 7)) and "image" not in request.model
    if lacks_minimal and str(thinking.get("thinkingLevel")).upper() == "MINIMAL":
        yield "thinkingConfig: the thinking level MINIMAL is not supported for this model"
    if version >= (3, 6):
        yield from _endings(body["contents"])


def _count(kind: str, content: Json) -> int:
    return sum(kind in part for part in content["parts"])


def _contents(contents: list[Json]) -> Iterator[str]:
    asked = 0
    for index, content in enumerate(contents):
        where = f"contents[{index}]"
        if not content.get("parts"):
            yield f"{where}.parts: must not be empty"
        if (answered := _count("functionResponse", content)) != asked:
            yield f"{where}: has {answered} function responses, but follows {asked} function calls"
        asked = _count("functionCall", content)
        for place, part in enumerate(content["parts"]):
            if (result := part.get("functionResponse")) and not result.get("name"):
                yield f"{where}.parts[{place}].functionResponse.name: cannot be empty"
            if result and not isinstance(result["response"], dict):
                yield f"{where}.parts[{place}].functionResponse.response: must be an object"
            if (call := part.get("functionCall")) and not isinstance(call.get("args", {}), dict):
                yield f"{where}.parts[{place}].functionCall.args: must be an object"
            if (file := part.get("inlineData")) and not (
                file["data"] and file["mimeType"].startswith(_READABLE)
            ):
                yield f"{where}.parts[{place}].inlineData: is empty, or has an unsupported MIME type"
    if asked:
        yield f"contents[{len(contents) - 1}]: its function calls have no responses"


def _signatures(contents: list[Json]) -> Iterator[str]:
    """Only the calls since the user last spoke are checked, and only the first of each step."""
    for index, content in reversed(list(enumerate(contents))):
        if content.get("role") != "model" and not _count("functionResponse", content):
            return
        call = next((part for part in content["parts"] if "functionCall" in part), None)
        if call and not call.get("thoughtSignature"):
            yield f"contents[{index}]: a function call is missing its thought_signature"


def _endings(contents: list[Json]) -> Iterator[str]:
    last, where = contents[-1], f"contents[{len(contents) - 1}]"
    if last.get("role") == "model":
        yield f"{where}: a request cannot end with a model turn"
    rest = dropwhile(lambda part: "functionResponse" not in part, last["parts"])
    if any("functionResponse" not in part for part in rest):
        yield f"{where}: nothing else can follow a function response in its content"
