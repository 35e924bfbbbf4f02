"""Reads text files in their own encodings and line endings, so they can be written back byte for byte."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from turnbuckle._decoding import unix_lines
from turnbuckle._record import Record
from turnbuckle.exceptions import UserError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_LINE_END = re.compile(r"\r\n?|\n")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


class TextFile(Record, frozen=True):
    raw: str = ""
    """The text with its original line endings, and a surrogate for each byte that could not be decoded."""
    encoding: str = "utf-8"
    mark: bytes = b""

    @classmethod
    def decode(cls, data: bytes) -> TextFile | None:
        """Decode a file's bytes, or return None if they are not text."""
        mark, encoding = next((pair for pair in _MARKS if data.startswith(pair[0])), (b"", None))
        encoding = encoding or _guess_encoding(data)
        with suppress(UnicodeDecodeError):
            raw = data[len(mark) :].decode(encoding, "surrogateescape")
            if "\0" not in raw:
                return cls(raw, encoding, mark)
        return None

    def encode(self) -> bytes:
        """Raises `UnicodeEncodeError` for a character that the encoding lacks."""
        return self.mark + self.raw.encode(self.encoding, "surrogateescape")

    @property
    def text(self) -> str:
        """The text for display. Every line ends in a line feed, and undecodable bytes are replaced."""
        return _STRAY_BYTE.sub("\ufffd", unix_lines(self.raw))

    @property
    def _usual_ending(self) -> str | None:
        counts = Counter(_LINE_END.findall(self.raw))
        return max(counts, key=counts.__getitem__, default=None)

    def rewritten(self, text: str) -> TextFile:
        """Return a file that holds `text`, with this file's encoding and line endings."""
        ending = self._usual_ending
        return replace(self, raw=unix_lines(text).replace("\n", ending) if ending else text)

    def substituted(self, old: str, new: str) -> TextFile:
        """Replace each `old` in `self.text`. Everything else is kept, including mixed line endings."""
        usual = self._usual_ending or "\n"
        endings, lines = iter(_LINE_END.findall(self.raw)), unix_lines(self.raw)
        pieces, start = [], 0
        for kept in self.text.split(old):
            pieces.append(re.sub("\n", lambda _: next(endings), lines[start : start + len(kept)]))
            start += len(kept) + len(old)
            replaced = list(islice(endings, old.count("\n")))
            pieces.append(new.replace("\n", replaced[0] if replaced else usual))
        return replace(self, raw="".join(pieces[:-1]))


def read_text(file: Path, max_bytes: int, *, label: str = "", kind: str = "text") -> str:
    """Read a file that configures a capability. Raises `UserError` if it is not text, or is too large.

    `label` and `kind` describe the file in those errors.
    """
    try:
        with file.open("rb") as stream:
            data = stream.read(max_bytes + 1)
    except OSError as error:
        raise UserError(f"Cannot read {label}{file}: {error.strerror}.") from None
    if len(data) > max_bytes or (decoded := TextFile.decode(data)) is None:
        raise UserError(f"{file} must be {kind} of at most {max_bytes >> 20} MB.")
    return decoded.text


def _guess_encoding(data: bytes) -> str:
    if b"\0" in data:  # in UTF-16, every other byte of Latin text is zero
        even, odd = data[0:2000:2], data[1:2000:2]
        for encoding, low, high in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
            if high.count(0) > len(high) * 0.7 and not re.search(b"[\0-\x08]", low):
                return encoding
        return "utf-8"
    valid = data.decode("utf-8", "ignore")
    stray = len(data) - len(valid.encode())
    beyond_ascii = len(valid) - len(valid.encode("ascii", "ignore"))
    return "utf-8" if stray <= beyond_ascii else "cp1252"
