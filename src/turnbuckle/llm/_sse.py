"""Server-sent events, framed as bytes, so that only CR and LF end a line and no character is split."""

from __future__ import annotations


class EventStream:
    """Turns pieces of a body into the data of its events, in time linear in its length."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, piece: bytes) -> list[bytes]:
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        end = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
        if not end:
            self._unfinished.append(piece)
            return []
        lines = b"".join([*self._unfinished, piece[:end]]).splitlines()
        self._unfinished = [piece[end:]]
        events, data = [], self._data
        for line in lines:
            if line[:5] == b"data:":
                value = line[5:].strip()
                # Some servers omit the blank line between events. In valid JSON a bracket never follows `}`,
                # so this is a new event.
                if data and data[-1][-1:] == b"}" and value[:1] in (b"{", b"["):
                    events.append(b"\n".join(data))
                    data.clear()
                if value:
                    data.append(value)
            elif not line:
                if data:
                    events.append(b"\n".join(data))
                    data.clear()
            elif line[:6] == b"error:":  # llama.cpp's own field
                events.append(b'{"error":%b}' % line[6:])
        return events
