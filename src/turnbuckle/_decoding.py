"""Text from files as editors and shells save them."""

from __future__ import annotations

import json

from turnbuckle.exceptions import UserError


def decode_text(data: bytes) -> str:
    """Decode UTF-8, -16 or -32, drop any byte-order mark, and convert every line ending to a line feed.

    A legacy encoding is refused, since it could only be guessed.
    """
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len((data[: error.start] + b".").splitlines())
        raise UserError(f"Line {line} is not {error.encoding.upper()} text. Save it as UTF-8.") from None
    return unix_lines(text.lstrip("\ufeff").rstrip("\x1a"))


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
