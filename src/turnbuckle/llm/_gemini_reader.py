"""Reads Gemini responses. A stream is a series of whole responses, each holding the next parts."""

from __future__ import annotations

from typing import Any

import msgspec

from turnbuckle._text import new_id
from turnbuckle.llm._failures import from_payload, stopped
from turnbuckle.llm._reader import Reader, Shape, Slot, arguments, decode, invalid, unknown_stop
from turnbuckle.messages import (
    Emit,
    ModelResponse,
    NativeToolCallPart,
    NativeToolReturnPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)
from turnbuckle.usage import RequestUsage

_WITHHELD = (
    "SAFETY",
    "RECITATION",
    "BLOCKLIST",
    "PROHIBITED_CONTENT",
    "SPII",
    "LANGUAGE",
    "MODEL_ARMOR",
    "ESCALATION",
)
_STATUS_OF_ERROR = {
    **dict.fromkeys(("MALFORMED_RESPONSE", "TOO_MANY_TOOL_CALLS", "OTHER", "IMAGE_OTHER"), 500),
    "MISSING_THOUGHT_SIGNATURE": 400,
    "NO_IMAGE": 422,
    "PUP_LIMITED_DISABLED": 451,  # the account is limited for breaking Google's use policy
}
_NOT_OFFERED = "You called a tool that is not on offer, so nothing ran. Use only the tools that are declared."
_MALFORMED = "Your tool call could not be parsed, so it did not run. Make it again, with valid arguments."


class _Camel(Shape, rename="camel"):
    pass


class _Call(_Camel):
    name: str
    id: str | None = None
    args: Any = None


class _Blob(_Camel):
    mime_type: str
    data: str


class _Part(_Camel):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _Call | None = None
    inline_data: _Blob | None = None
    executable_code: dict[str, Any] | None = None
    code_execution_result: dict[str, Any] | None = None
    tool_call: dict[str, Any] | None = None
    tool_response: dict[str, Any] | None = None


class _Content(_Camel):
    parts: list[_Part] | None = None


class _Grounding(_Camel):
    web_search_queries: list[str] | None = None
    grounding_chunks: list[Any] | None = None


class _Candidate(_Camel):
    content: _Content | None = None
    finish_reason: str | None = None
    continuation_token: str | None = None
    grounding_metadata: _Grounding | None = None
    url_context_metadata: dict[str, Any] | None = None


class _Usage(_Camel):
    prompt_token_count: int = 0
    tool_use_prompt_token_count: int = 0
    cached_content_token_count: int = 0
    candidates_token_count: int = 0
    thoughts_token_count: int = 0


class _Feedback(_Camel):
    block_reason: str | None = None


class _Response(_Camel):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: _Feedback | None = None
    model_version: str | None = None
    response_id: str | None = None
    error: Any = None


_RESPONSE = msgspec.json.Decoder(_Response, strict=False)
_BODY: msgspec.json.Decoder[_Response | list[_Response]] = msgspec.json.Decoder(
    _Response | list[_Response], strict=False
)


class GeminiReader(Reader):
    """Reads one Gemini response, which may be spread over several requests."""

    def __init__(self, provider: str, model: str, emit: Emit | None) -> None:
        super().__init__(provider, model, emit)
        self._counts = [_Usage()]
        """The token counts of each request that the response took."""
        self._token: str | None = None
        """The latest continuation token. A stream may send it before its stop reason."""
        self._queries: set[str] = set()
        self._native_id = ""
        self._reported: dict[str, tuple[Any, Any]] = {}
        """Searches and fetches that show only in the metadata: their arguments and results."""

    def read_body(self, data: bytes) -> None:
        body = decode(_BODY, data)
        for response in body if isinstance(body, list) else [body]:
            self._read(response)
        if not self.slots and not self.finish_reason:
            raise invalid("a response with no `candidates`. Check the address")

    def read_event(self, data: bytes) -> None:
        self._read(decode(_RESPONSE, data))

    def _read(self, response: _Response) -> None:
        if response.error:
            raise from_payload(response.error)
        self.response_id = response.response_id or self.response_id
        self.model = response.model_version or self.model
        self._counts[-1] = response.usage_metadata or self._counts[-1]
        if response.prompt_feedback and (reason := response.prompt_feedback.block_reason):
            self.finish_reason, self.details["finish_reason"] = "content_filter", reason
            self.blames_request = True
        if not response.candidates:
            return
        candidate = response.candidates[0]
        for part in (candidate.content and candidate.content.parts) or ():
            slot = self._read_part(part)
            if slot and part.thought_signature:
                slot.note(thought_signature=part.thought_signature)
                # A signed part must be sent back unchanged, so nothing more may be added to it.
                self.end(slot)
        if (grounding := candidate.grounding_metadata) and grounding.web_search_queries:
            self._queries.update(filter(None, grounding.web_search_queries))
            self._reported["web_search"] = (
                {"queries": grounding.web_search_queries},
                grounding.grounding_chunks,
            )
        if candidate.url_context_metadata:
            self._reported["web_fetch"] = (None, candidate.url_context_metadata)
        self._token = candidate.continuation_token or self._token
        if (reason := candidate.finish_reason) and reason != "FINISH_REASON_UNSPECIFIED":
            self._read_finish(reason)

    def _read_finish(self, reason: str) -> None:
        if reason == "STOP":
            self.finish_reason = "stop"
        elif reason in ("MAX_TOKENS", "CONTINUATION"):
            self.finish_reason = "length"
            self.continuation = self._token if reason == "CONTINUATION" else None
        elif reason.endswith(_WITHHELD):
            self.finish_reason, self.details["finish_reason"] = "content_filter", reason
        elif reason == "UNEXPECTED_TOOL_CALL":
            self.note_mistake(_NOT_OFFERED)
        elif reason == "MALFORMED_FUNCTION_CALL":  # often a sampling accident, which a plain retry fixes
            raise stopped(reason, mistake=_MALFORMED)
        elif reason in _STATUS_OF_ERROR:
            raise stopped(reason, _STATUS_OF_ERROR[reason])
        else:
            raise unknown_stop(reason)

    def expect_continuation(self) -> None:
        super().expect_continuation()
        self._counts.append(_Usage())
        self._token = None

    def _read_part(self, part: _Part) -> Slot | None:
        if part.text:
            return self.write(ThinkingPart if part.thought else TextPart, part.text)
        if call := part.function_call:
            args, call_id = arguments(call.args), call.id or new_id("call")
            return self.start(ToolCallPart(call.name, args, call_id, provider_name=self.provider))
        if part.inline_data:  # a draft made while thinking is not part of the answer
            return None if part.thought else self.add_file(part.inline_data.data, part.inline_data.mime_type)
        if use := part.executable_code or part.tool_call:
            self._native_id = str(use.get("id") or new_id("call"))
            key, given = ("toolCall", use.get("args")) if part.tool_call else ("executableCode", use)
            slot = self.start(NativeToolCallPart(_tool(use), arguments(given), self._native_id))
        elif use := part.code_execution_result or part.tool_response:
            key, result = (
                ("toolResponse", use.get("response")) if part.tool_response else ("codeExecutionResult", use)
            )
            worked, call_id = (
                use.get("outcome", "OUTCOME_OK") == "OUTCOME_OK",
                str(use.get("id") or self._native_id),
            )
            slot = self.start(
                NativeToolReturnPart(_tool(use), result, call_id, "success" if worked else "failed")
            )
        elif part.thought_signature:  # a stream signs its text in a last, empty part
            last = self.slots[-1] if self.slots else None
            unsigned = last and type(last.part) is TextPart and not last.ended
            return last if unsigned else self.start(ThinkingPart("", provider_name=self.provider))
        else:
            return None
        slot.update(provider_name=self.provider, provider_details={"part": {key: use}})
        return slot

    def response(self) -> ModelResponse:
        seen = {slot.part.tool_name for slot in self.slots if type(slot.part) is NativeToolCallPart}
        for name, (args, result) in self._reported.items():
            if name not in seen:
                self.add_native_use(name, args, result, new_id("call"))
        counts = self._counts
        # Before Gemini 3, a request pays for one search however many it makes.
        searches = min(len(self._queries), 1) if "gemini-2" in self.model else len(self._queries)
        self.usage = RequestUsage(
            input_tokens=sum(each.prompt_token_count + each.tool_use_prompt_token_count for each in counts),
            output_tokens=sum(each.candidates_token_count + each.thoughts_token_count for each in counts),
            cache_read_tokens=sum(each.cached_content_token_count for each in counts),
            output_reasoning_tokens=sum(each.thoughts_token_count for each in counts),
            web_searches=searches,
        )
        return super().response()


def _tool(use: dict[str, Any]) -> str:
    kind = str(use.get("toolType", "CODE_EXECUTION"))
    return "web_search" if "GOOGLE_SEARCH" in kind else "web_fetch" if kind == "URL_CONTEXT" else kind.lower()
