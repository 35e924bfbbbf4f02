"""The ways in which a forgiving tool might read a piece of text."""

from __future__ import annotations

import re
import unicodedata
from urllib.parse import unquote

MAX_TARGET = 65_536
"""Longer text matches no pattern."""

_PARENT = r"(?<![^/\\\s=:])\.\.(?![^/\\\s;?#])"


def fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def loosely(text: str) -> str:
    """The text without differences of case, spacing and percent-encoding."""
    return " ".join(fold(unquote(text)).split())


def climbs(text: str) -> bool:
    """Whether the text has a `..` segment, by which a path could escape its prefix."""
    return ".." in text and re.search(_PARENT, text) is not None
