"""The one rule for how an effect is named, shared by tools and policies.

Rules match a name as a whole. Two effects in one string, or a pattern in place of a name, would match a
broad grant such as `file.*` and miss the denial of `file.write`.
"""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache

# A semicolon or bar is a legal character, except where it joins two dotted names.
_SEPARATOR = re.compile(r"[ ,\N{IDEOGRAPHIC COMMA}]|\.[^.;|]*[;|][^.]*\.")
_WILDCARD = re.compile(r"[*?\[]")


def pattern_fault(pattern: str) -> str | None:
    """Return why `pattern` is not an effect's name or a glob that can match one, or None if it is."""
    if not (pattern and pattern.isprintable()) or _SEPARATOR.search(unicodedata.normalize("NFKC", pattern)):
        return f"{pattern!r:.80} is not one effect name, such as 'file.write'. List each effect separately."
    if pattern.rfind("[") > pattern.rfind("]"):
        return f"{pattern!r:.80} has a '[' that is never closed."
    return None


@lru_cache(maxsize=1024)
def name_fault(name: str) -> str | None:
    """Return why `name` is not the name of one effect, or None if it is valid."""
    if not (fault := pattern_fault(name)) and _WILDCARD.search(name):
        return f"{name!r:.80} is a pattern. List effects by their exact names."
    return fault
