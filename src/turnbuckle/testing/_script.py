"""The steps of a script: what the API does with one request, said without naming a wire format."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
Finish = Literal["stop", "tool_calls", "length", "content_filter"]


@dataclass(frozen=True)
class Call:
    """A tool call. `args` given as text is sent as it is, so it can be broken JSON.

    The API numbers calls that have no `id`. `namespace` and `custom` (a `custom_tool_call`, whose input
    is free text) exist in Responses alone.
    """

    name: str
    args: Mapping[str, Any] | str = field(default_factory=dict)
    id: str | None = None
    _: KW_ONLY
    namespace: str | None = None
    custom: bool = False

    @property
    def text(self) -> str:
        return self.args if isinstance(self.args, str) else json.dumps(dict(self.args))

    @property
    def value(self) -> Any:
        """The arguments as data, or their text where that is not JSON."""
        try:
            return json.loads(self.text or "{}")
        except ValueError:
            return self.text

    @property
    def fragments(self) -> list[str]:
        """The argument text in two halves, so that a client has to join them."""
        half = len(self.text) // 2
        return [part for part in (self.text[:half], self.text[half:]) if part]


@dataclass(frozen=True)
class Usage:
    """Token counts. `input` includes the cached ones and `output` includes `reasoning`."""

    input: int = 10
    output: int = 5
    _: KW_ONLY
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0


@dataclass(frozen=True)
class Error:
    """An HTTP error in the vendor's own shape, unless `body` replaces it."""

    status: int = 500
    message: str = "scripted error"
    _: KW_ONLY
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Json | str | bytes | None = None


@dataclass(frozen=True)
class Drop:
    """Close the connection without ending the response."""


@dataclass(frozen=True)
class Hold:
    """Send nothing more, and keep the connection open until the client leaves."""


@dataclass(frozen=True)
class Reply:
    """A model's answer: reasoning, then text, then calls.

    A string streams word by word. Any other iterable gives the deltas, and is read as they are sent, so a
    generator can wait between them. `then` takes the place of a stream's closing events; for a request
    that does not stream, it takes the place of the whole answer.
    """

    text: str | Iterable[str] = ""
    _: KW_ONLY
    calls: Sequence[Call] = ()
    reasoning: str = ""
    signature: str = "c2lnbmF0dXJl"  # base64, as Gemini's clients require
    finish: Finish | None = None
    usage: Usage = Usage()
    then: Error | Drop | Hold | None = None

    @property
    def deltas(self) -> Iterable[str]:
        return words(self.text) if isinstance(self.text, str) else self.text

    @property
    def reason(self) -> Finish:
        return self.finish or ("tool_calls" if self.calls else "stop")


@dataclass(frozen=True)
class Raw:
    """A response body, exactly as given. Each chunk is one write or, with `bytewise`, each byte is."""

    chunks: bytes | str | Iterable[bytes | str]
    _: KW_ONLY
    status: int = 200
    content_type: str = "text/event-stream"
    headers: Mapping[str, str] = field(default_factory=dict)
    bytewise: bool = False
    then: Drop | Hold | None = None

    @property
    def writes(self) -> Iterable[bytes]:
        for chunk in [self.chunks] if isinstance(self.chunks, bytes | str) else self.chunks:
            data = chunk.encode() if isinstance(chunk, str) else chunk
            yield from [bytes([byte]) for byte in data] if self.bytewise else [data]


def words(text: str) -> list[str]:
    return re.findall(r"\s*\S+|\s+", text)
