"""Entries as JSON and strings as database text. Both come back exactly as they went in."""

from __future__ import annotations

import json
import re
from functools import cache

import msgspec

from turnbuckle._text import _plain
from turnbuckle.exceptions import StoreError
from turnbuckle.turn.journal import Entry

MAX_ENTRY_BYTES = 256 * 2**20

_encode = msgspec.json.Encoder(enc_hook=_plain).encode
_UNSTORABLE = re.compile(r"[\\\x00\ud800-\udfff]")
_ESCAPED = re.compile(r"\\u([0-9a-f]{4})")


def encode(entry: Entry) -> bytes:
    """Refuses an entry that could not be read back, since one would make its whole session unreadable."""
    try:
        try:
            data = _encode(entry)
        except UnicodeEncodeError:  # msgspec refuses lone surrogates
            plain = msgspec.to_builtins(entry, enc_hook=_plain, str_keys=True)
            data = json.dumps(plain, ensure_ascii=False).encode("utf-8", "surrogatepass")
        if len(data) > MAX_ENTRY_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_ENTRY_BYTES >> 20} MB")
        decode(data)
    except (TypeError, ValueError, RecursionError) as error:
        raise StoreError(f"This {type(entry).__name__} entry cannot be stored: {error}.") from None
    return data


def decode(data: bytes) -> Entry:
    """Raises `ValueError` if this is not an entry."""
    try:
        return _decoder().decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        entry: Entry = msgspec.convert(json.loads(data), Entry)
        return entry


@cache
def _decoder() -> msgspec.json.Decoder[Entry]:
    return msgspec.json.Decoder(Entry)


def escape(text: str) -> str:
    """Databases refuse or cut text that holds a NUL or a lone surrogate."""
    return _UNSTORABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)
