"""The regular expressions in a schema, which JSON Schema defines to be ECMAScript's."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

_LOOKAROUND_OR_BACKREFERENCE = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?(?:<?[=!]|P=)|\\[1-9])")


@lru_cache(maxsize=1024)
def searcher(pattern: str) -> Callable[[str], object]:
    """A function that says whether a text contains a match. Raises `ValueError` for an invalid pattern.

    Schemas written in Python often use its syntax, such as `(?P<name>...)` or `\\Z`, so that is tried
    second. ECMAScript's legacy mode comes last, because it reads any unknown escape as a plain letter.
    """
    import regress

    with suppress(regress.RegressError):
        return _on_any_text(regress.Regex(pattern, "u").find)
    if is_python(pattern):
        return re.compile(pattern).search
    try:
        return _on_any_text(regress.Regex(pattern).find)
    except regress.RegressError as error:
        raise ValueError(str(error)) from None


def _on_any_text(find: Callable[[str], object]) -> Callable[[str], object]:
    """Wrap `find` to accept any text, since regress cannot be given a lone surrogate."""
    return lambda text: find(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def is_python(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def is_portable(pattern: str) -> bool:
    """Whether OpenAI accepts the pattern.

    It refuses those that Python cannot compile or that need backtracking.
    """
    return is_python(pattern) and not _LOOKAROUND_OR_BACKREFERENCE.search(pattern)
