"""InvokeModel streams Anthropic's events inside AWS's binary frames. botocore takes the frames apart."""

from __future__ import annotations

import msgspec
from botocore.eventstream import EventStreamBuffer, EventStreamMessage, ParserError

from turnbuckle.llm._failures import Failure, from_payload
from turnbuckle.llm._reader import Reader, invalid

_STATUS_OF_EXCEPTION = {
    "validationexception": 400,
    "modeltimeoutexception": 408,
    "throttlingexception": 429,
    "serviceunavailableexception": 503,
}


class _Chunk(msgspec.Struct):
    event: bytes = msgspec.field(name="bytes")


class EventStreamSink:
    """Hands each event to `reader` as the server-sent event that Anthropic's own API would have sent."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._frames = EventStreamBuffer()

    @property
    def complete(self) -> bool:
        return self._reader.complete

    def feed(self, data: bytes) -> bool:
        if not data:
            return self._reader.feed(b"")
        self._frames.add_data(data)
        try:
            return any(self._read(frame) for frame in self._frames)
        except (ParserError, msgspec.DecodeError):
            raise invalid("a stream that is not in Bedrock's format") from None

    def _read(self, frame: EventStreamMessage) -> bool:
        if frame.headers.get(":message-type") != "event":
            raise _failure(frame)
        if frame.headers.get(":event-type") != "chunk":
            return False
        event = msgspec.json.decode(frame.payload, type=_Chunk).event
        return self._reader.feed(b"".join(b"data: %b\n" % line for line in event.splitlines()) + b"\n")


def _failure(frame: EventStreamMessage) -> Failure:
    kind = str(frame.headers.get(":exception-type") or frame.headers.get(":error-code"))
    said = frame.headers.get(":error-message") or frame.payload.decode(errors="replace")
    return from_payload({"code": _STATUS_OF_EXCEPTION.get(kind.lower(), 500), "message": f"{kind} {said}"})
