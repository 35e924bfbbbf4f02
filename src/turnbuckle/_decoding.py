"""Text from files as editors and shells save them."""

from __future__ import annotations

import json

from turnbuckle.exceptions import UserError


def decode_text(data: bytes) -> str:
    """UTF-8, -16 or -32, with any byte-order mark dropped and every line ending made a line feed.

    An older encoding is refused, since which one it is could only be guessed.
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
