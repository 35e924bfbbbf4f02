"""Reads a provider's refusal, and proposes changes that may get the request accepted.

Providers say what they refuse only in prose, so each proposal is a guess. `Negotiation` takes the first that
changes the request, and makes each change at most once.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from turnbuckle._text import to_json
from turnbuckle.exceptions import ModelAuthenticationError, ModelContextWindowExceededError
from turnbuckle.llm._encoding import kind_of, nearest
from turnbuckle.llm._failures import MODERATED, NEEDS_RESPONSES, OUT_OF_CREDIT, Failure
from turnbuckle.llm._history import Removable, state_key
from turnbuckle.messages import (
    BinaryContent,
    FilePart,
    Media,
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    RetryPromptPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

if TYPE_CHECKING:
    from turnbuckle.llm._negotiation import Negotiation


class Repair(NamedTuple):
    name: str
    warning: str
    """The text of the warning, which is shown after the model's name."""
    overrides: Mapping[str, Any] = {}
    leave_out: frozenset[str] = frozenset()
    lasting: bool = True
    """Whether `overrides` apply to the model from now on, and not just to this request."""
    nothing_ran: bool = False
    """Whether the refusal certainly came before the provider could run any of its tools."""


_STALE_REASONING = (
    r"invalid_encrypted_content|invalid .?signature.? in .?thinking|invalid .?data.? in .?redacted_thinking"
    r"|bound to a different conversation|latest assistant message cannot be modified"
    r"|thought.?signature|required (following|.reasoning.) item|item with id .rs_"
)
_STALE_TOOL_BLOCKS = r"srvtoolu_|mcptoolu_|invalid .?encrypted_(content|index).? in"
_ABOUT_FILES = (
    r"image|audio|video|\bpdf\b|\bfile|document(?!ation)|media.?type|mime|multimodal|\bvision|inline.?data"
    r"|download"
)
_ABOUT_TEXT = r"special token|\b(messages|input|contents)(\.\d|\.?\[\d)"
_ABOUT_SETUP = r"schema|\btools\b|tokens|thinking|reasoning"
_SHORT = 1000
"""A size in bytes. Leaving out an item smaller than this would not make a request fit."""
_ABOUT_THINKING = r"thinking|reasoning|effort"
# A value that is out of range is the user's mistake, and says nothing of what the model takes.
_OUT_OF_RANGE = r"range|(less|greater) than|between \d|m(in|ax)imum|at (most|least)|[<>]=|(above|below)_m"
_DROPPABLE = {
    "temperature": r"temperature",
    "top_p": r"top.?p\b",
    "top_k": r"top.?k\b",
    "seed": r"seed\b",
    "presence_penalty": r"presence.?penalty|penalty is not",
    "frequency_penalty": r"frequency.?penalty|penalty is not",
    "logit_bias": r"logit.?bias",
    "stop_sequences": r"\bstop\b|stop.?sequences",
    "parallel_tool_calls": r"parallel.tool",
    "service_tier": r"service.?tier",
}


def repairs_for(failure: Failure, request: Negotiation) -> Iterator[Repair]:
    """The changes to try, likeliest first."""
    if failure.kind is ModelAuthenticationError or failure.mistake:
        return
    # A model's own name may hold a word such as "thinking".
    said = re.sub(rf"(?<!\w){re.escape(request.route.model.lower())}(?!\w)", "", failure.body[:4000].lower())
    yield from _format_repairs(failure, said, request)
    if failure.status in (400, 404, 422):
        yield from _state_repairs(said, request)
        if not re.search(r"schema|signature", said):  # a tool's parameter may share a setting's name
            yield from _setting_repairs(said, request)
    yield from _file_repairs(failure, said, request)
    yield from _unanswered_repairs(failure, said, request)


def _format_repairs(failure: Failure, said: str, request: Negotiation) -> Iterator[Repair]:
    if not request.route.may_use_responses:
        return
    if request.wire.format == "responses" and failure.status in (404, 405, 501):
        warning = "has no Responses API at this address, so it is asked through Chat Completions."
        yield Repair("chat", warning, {"tools_need_responses": False})
    elif request.wire.format == "chat" and re.search(NEEDS_RESPONSES, said) and "chat" not in request.repairs:
        overrides = {"tools_need_responses": True}
        if not request.wire.thinks(request.settings):
            overrides["thinks_by_default"] = True
        warning = "refused tools on Chat Completions, so it is asked through the Responses API."
        yield Repair("responses", warning, overrides)


def _refused(what: str, *, lasting: bool = True, option: str = "profile", **overrides: Any) -> Repair:
    advice = f" To skip the refused request, pass {option}={overrides} to LLM." if lasting else ""
    return Repair(what, f"refused {what}, so it is asked again without.{advice}", overrides, lasting=lasting)


def _setting_repairs(said: str, request: Negotiation) -> Iterator[Repair]:
    if re.search(NEEDS_RESPONSES, said):  # it names the effort, but that is not what it refuses
        return
    while_thinking = re.search(_ABOUT_THINKING, said)
    if re.search(r"tool.?choice|forc\w+ (a )?(tool|function)|function.?calling.?(mode|config)", said):
        if while_thinking:
            yield _refused("a forced tool", forced_tools="without_thinking")
        yield _refused("a forced tool", forced_tools="never")
        return
    yield from _field_repairs(said, request)
    named = [name for name, word in _DROPPABLE.items() if name in request.settings and re.search(word, said)]
    if named and (while_thinking or not re.search(_OUT_OF_RANGE, said)):
        what = " and ".join(named)
        if named == ["temperature", "top_p"] and "both" in said:
            yield _refused("top_p beside temperature", temperature_with_top_p=False)
        if while_thinking:
            yield _refused(what, sampling="without_thinking")
        yield _refused(what, unsupported_settings=(*request.wire.profile["unsupported_settings"], *named))
    if while_thinking and not named:
        yield from _thinking_repairs(said, request)


def _field_repairs(said: str, request: Negotiation) -> Iterator[Repair]:
    """Propose dropping the fields that Turnbuckle adds without being asked."""
    if limit := re.search(r"max_tokens.{0,3} \d+ (?:>|\\u003e) (\d+)", said):
        yield _lower_limit(int(limit[1]), lasting=True)
    sizes = re.search(r"context limit: (\d+) \+ \d+ (?:>|\\u003e) (\d+)", said)
    if sizes and (room := int(sizes[2]) - int(sizes[1])) >= 1024:
        yield _lower_limit(room, lasting=False)
    if "max_completion_tokens" in said and not re.search(rf"too large|{_OUT_OF_RANGE}", said):
        for field in ("max_completion_tokens", "max_tokens"):
            warning = f"refused the name of its output limit, so it is asked again with {field}."
            yield Repair("the limit's name", warning, {"max_tokens_field": field})
    if re.search(r"block.binding|binding.controls", said):
        yield _refused("to drop stale thinking itself", drop_stale_thinking=False)
    if "stream_options" in said:
        yield _refused("stream_options", option="dialect", stream_usage=False)
    if re.search(r"reasoning_content.{0,80}(passed back|missing)|missing.{0,20}reasoning_content", said):
        what = "a history that lacks reasoning_content"
        warning = f"refused {what}, so it is asked again with that field."
        yield Repair(what, warning, {"echo_reasoning": "reasoning_content"})
    elif re.search(r"reasoning_content|messages\W.{0,80}\breasoning\b", said):
        yield _refused("reasoning in the history", option="dialect", echo_reasoning="never")
    if re.search(r"encrypted.content", said) and not re.search(_STALE_REASONING, said):
        yield _refused("to encrypt its reasoning", encrypted_reasoning="never")
    if re.search(r"reasoning.summar", said):
        yield _refused("to summarise its reasoning", reasoning_summaries=False)


def _lower_limit(tokens: int, lasting: bool) -> Repair:
    warning = f"refused the default output limit, so it is asked again with {tokens:,} tokens."
    return Repair(f"a limit of {tokens}", warning, {"default_max_tokens": tokens}, lasting=lasting)


def _thinking_repairs(said: str, request: Negotiation) -> Iterator[Repair]:
    asked, efforts = request.settings.get("thinking"), request.wire.profile["efforts"]
    if "expected `thinking`" in said:  # the turn's earlier steps were taken without thinking
        yield _refused("to start thinking in mid-turn", lasting=False, efforts=())
        return
    if asked is False:
        yield _refused("thinking=False", thinking_off=False)
    if asked is None or not efforts:
        return
    effort = nearest("medium" if asked is True else asked or "minimal", efforts)
    if len(efforts) > 1 and re.search(rf"(?<![a-z]){effort}\b", said):
        others = tuple(other for other in efforts if other != effort)
        yield _refused(f"the effort {effort!r}", efforts=others)
    yield _refused("the thinking setting", efforts=())


def _state_repairs(said: str, request: Negotiation) -> Iterator[Repair]:
    """Propose dropping signed state, which is invalid once the account, tools or history change."""
    parts = [part for m in request.messages if isinstance(m, ModelResponse) for part in m.parts]
    if re.search(_STALE_REASONING, said):
        signed = [part for part in parts if _holds_reasoning(part)]
        warning = "refused its earlier reasoning, so it is asked again without."
        # Instructions that change at every step would otherwise have every request refused once.
        lesson = {"drop_stale_thinking": True} if "prefix_mismatch_behavior" in said else {}
        # Anthropic names the first stale block. The blocks before it are still good, and no later one is.
        if place := _place_named(said, request.body):
            named = to_json(place)
            starts = (i for i, part in enumerate(signed) if _signature(part) in named)
            if (first := next(starts, None)) is not None:
                yield _without_state("stale reasoning", warning, signed[first:])._replace(overrides=lesson)
        yield _without_state("all reasoning", warning, signed)
    elif re.search(_STALE_TOOL_BLOCKS, said):
        blocks = [part for part in parts if {"block", "citations"} & (part.provider_details or {}).keys()]
        warning = "refused the earlier results of its own tools, so it is asked again without."
        yield _without_state("its own tools' blocks", warning, blocks)


def _without_state(name: str, warning: str, parts: Iterable[ModelResponsePart]) -> Repair:
    return Repair(name, warning, leave_out=frozenset(map(state_key, parts)), nothing_ran=True)


def _holds_reasoning(part: ModelResponsePart) -> bool:
    details = part.provider_details or {}
    return isinstance(part, ThinkingPart) or "thought_signature" in details or "extra_content" in details


def _signature(part: ModelResponsePart) -> bytes:
    """Return the part's signature as it appears in a request, or a NUL, which no request holds."""
    return to_json(part.signature) if isinstance(part, ThinkingPart) and part.signature else b"\0"


def _file_repairs(failure: Failure, said: str, request: Negotiation) -> Iterator[Repair]:
    """Propose dropping the file that the refusal names, then files new to the model, then all files."""
    too_large = failure.status == 413
    about_files = too_large or re.search(_ABOUT_FILES, said)
    # llama.cpp answers an image that it cannot read with a 500, and OpenRouter with a 404.
    refused = failure.status in (400, 413, 415, 422) or (failure.status in (403, 404, 500) and about_files)
    if not refused or (failure.kind is ModelContextWindowExceededError and not too_large):
        return
    seen, unseen, prompt = _split(request.messages)
    attached = list(_files(prompt))
    old, new = ([file for file in _files(each) if file not in attached] for each in (seen, unseen))
    if place := _place_named(said, request.body):
        named = to_json(place)
        if any(_is_in(named, file) for file in attached):
            return  # The user can fix this error, so it must reach them.
        if found := [file for file in old + new if _is_in(named, file)]:
            yield _without_files(request, f"file {hash(named)}", found, nothing_ran=True)
    yield _without_files(request, "new files", new)
    if about_files:
        yield _without_files(request, "all files", old + new)


def _without_files(
    request: Negotiation, name: str, files: Sequence[Media | FilePart], nothing_ran: bool = False
) -> Repair:
    kinds = ", ".join(sorted({kind_of(f.content if isinstance(f, FilePart) else f) for f in files}))
    warning = f"refused a request with files ({kinds}), so it is asked again with a note in their place."
    return _without(request, name, warning, files, nothing_ran)


def _unanswered_repairs(failure: Failure, said: str, request: Negotiation) -> Iterator[Repair]:
    """Propose dropping the content that failed the last turn, since it would fail every later turn too.

    The candidates are what the provider has never accepted: its last response, and all that followed. They
    are left out only once a new prompt follows. Until then the error is raised, so that `Compaction` or the
    user can deal with it.
    """
    seen, unseen, prompt = _split(request.messages)
    if not (unseen and prompt) or re.search(OUT_OF_CREDIT, said):
        return
    parts = [part for message in unseen for part in message.parts]
    results = [part for part in parts if isinstance(part, ToolReturnPart | RetryPromptPart)]
    # A prompt that the user has just sent again has the same key, and must not be left out.
    current = [part.text for part in prompt[0].parts if isinstance(part, UserPromptPart)]
    prompts = [part for part in parts if isinstance(part, UserPromptPart) and part.text not in current]
    response = [part for m in seen[-1:] for part in m.parts if isinstance(part, TextPart | ToolCallPart)]
    suspects: Mapping[str, Sequence[Removable]] = {
        "results": results,
        "prompt": prompts,
        "response": response,
    }
    too_long = failure.kind is ModelContextWindowExceededError or "string_above_max_length" in said
    if too_long or failure.status == 413:
        suspects = {what: [p for p in found if len(to_json(p)) > _SHORT] for what, found in suspects.items()}
    elif failure.status not in (400, 403, 422):
        return
    elif not re.search(MODERATED, said) and not re.search(_ABOUT_TEXT, said):
        # The error does not blame the history, so make only one guess, and keep the user's messages.
        names_other_cause = any(re.search(word, said) for word in (_ABOUT_SETUP, *_DROPPABLE.values()))
        suspects = {"calls and results": response + results} if results and not names_other_cause else {}
    for what, found in suspects.items():
        warning = f"refused the last turn's {what}, so it is asked again with a note in that place."
        yield _without(request, what, warning, found)


def causes_of_withholding(messages: Sequence[ModelMessage], blames_request: bool) -> list[Removable]:
    """Return what to leave out after a provider withheld its answer. Each repeat leaves out more.

    If only the answer was filtered, the next answer may pass, so nothing is left out the first time. After
    that, everything since the last answer is left out, and then that answer too.
    """
    responses = [(i, message) for i, message in enumerate(messages) if isinstance(message, ModelResponse)]
    answered = max((i for i, each in responses if each.finish_reason != "content_filter"), default=-1)
    repeats = sum(i > answered for i, _ in responses) + blames_request
    if not repeats:
        return []
    start = answered + 1 if repeats == 1 else max(answered, 0)
    kinds = UserPromptPart | ToolReturnPart | RetryPromptPart | TextPart | ToolCallPart
    return [part for message in list(messages)[start:] for part in message.parts if isinstance(part, kinds)]


def _without(
    request: Negotiation,
    name: str,
    warning: str,
    items: Iterable[Removable],
    nothing_ran: bool = False,
) -> Repair:
    keys = frozenset(map(request.wire.history.key, items))
    return Repair(name, warning, leave_out=keys, nothing_ran=nothing_ran)


def _split(messages: Sequence[ModelMessage]) -> tuple[list[ModelMessage], ...]:
    """Split a history into the part that a model has answered, what followed, and the final prompt if any."""
    earlier = list(messages)
    has_prompt = earlier and any(isinstance(part, UserPromptPart) for part in earlier[-1].parts)
    prompt = [earlier.pop()] if has_prompt else []
    end = max((i + 1 for i, message in enumerate(earlier) if isinstance(message, ModelResponse)), default=0)
    return earlier[:end], earlier[end:], prompt


def _files(messages: Iterable[ModelMessage]) -> Iterator[Media | FilePart]:
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, FilePart):
            yield part
        elif isinstance(part, ToolReturnPart):
            yield from part.files
        elif isinstance(part, UserPromptPart):
            yield from (item for item in part.items if not isinstance(item, str))


def _is_in(encoded: bytes, file: Media | FilePart) -> bool:
    item = file.content if isinstance(file, FilePart) else file
    source = item.base64 if isinstance(item, BinaryContent) else item.url
    return to_json(source)[1:] in encoded


def _place_named(said: str, body: bytes) -> Any:
    """The piece of the request that a path such as `messages.3.content.1` or `input[3]` leads to."""
    path = re.search(r"\b(?:messages|input|contents)(?:\.\d|\.?\[\d)[\w.\[\]]*", said)
    if path is None:
        return None
    node, entered = json.loads(body), False
    for step in re.findall(r"\w+", path[0]):
        if isinstance(node, list) and step.isdecimal():
            if len(step) > 9 or int(step) >= len(node):
                return None
            node, entered = node[int(step)], True
        elif isinstance(node, dict) and isinstance(node.get(step), list):  # other steps name a block's type
            node = node[step]
    return node if entered else None
