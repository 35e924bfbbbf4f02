"""Encodes entries as JSON and strings as database text. Both decode to exactly what went in."""

from __future__ import annotations

import json
import re
from functools import cache
from hashlib import blake2b
from typing import Any, TypeVar, cast

import msgspec

from turnbuckle._text import _plain
from turnbuckle.exceptions import StoreError, UserError
from turnbuckle.turn.journal import Entry, Receipted
from turnbuckle.turn.receipt import with_unknown_fields

T = TypeVar("T")

MAX_ENTRY_BYTES = 256 * 2**20
UNREADABLE = (TypeError, ValueError, RecursionError, UserError)
"""The errors that decoding a damaged row can raise. `UserError` comes from an invalid `Principal`."""

_ENTRY = cast(type[Entry], Entry)
_encode = msgspec.json.Encoder(enc_hook=_plain).encode
_UNSTORABLE = re.compile(r"[\\\x00\ud800-\udfff]")
_ESCAPED = re.compile(r"\\u([0-9a-f]{4})")


def encode(entry: Entry) -> bytes:
    """Encode an entry. Refuse one that could not be decoded, since it would break its whole session."""
    try:
        data = dump(entry)
        if len(data) > MAX_ENTRY_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_ENTRY_BYTES >> 20} MB")
        load(data, _ENTRY)
    except UNREADABLE as error:
        raise StoreError(f"This {type(entry).__name__} entry cannot be stored: {error}.") from None
    return data


def decode(data: bytes) -> Entry:
    """Decode an entry. Raises one of `UNREADABLE` if the data is not one."""
    entry = load(data, _ENTRY)
    # Decoding drops unknown fields, but the receipt's hash covers them.
    if type(entry) is Receipted and dump(entry) != data:
        return Receipted(with_unknown_fields(entry.receipt, json.loads(data)["receipt"]))
    return entry


def dump(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # msgspec refuses lone surrogates
        plain = msgspec.to_builtins(value, enc_hook=_plain, str_keys=True)
        return json.dumps(plain, ensure_ascii=False).encode("utf-8", "surrogatepass")


def load(data: bytes, kind: type[T]) -> T:
    decoder: msgspec.json.Decoder[T] = _decoder(kind)  # type: ignore[arg-type]
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.convert(json.loads(data), kind)


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def digest(*names: str) -> str:
    """A short key for names that together may be too long for an index."""
    return blake2b("\0".join(map(escape, names)).encode(), digest_size=16).hexdigest()


def escape(text: str) -> str:
    """Escape NULs and lone surrogates, which databases refuse or truncate at."""
    return _UNSTORABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text) if "\\" in text else text
