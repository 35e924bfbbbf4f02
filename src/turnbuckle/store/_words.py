"""Splits text into the words that notes are searched by, in the same way for every store.

The words are stored in the search indexes, so changing `words` needs a migration that rebuilds them. They
hold only letters, marks and digits, which is why a query can never be search syntax.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from functools import cache

MAX_NOTE_WORDS = 10_000
MAX_QUERY_WORDS = 200
_MAX_WORD_LENGTH = 24

_ACCENT = re.compile("[\u0300-\u036f]")
_UNSPACED = r"\u0e00-\u0eff\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3"
_INDIC = r"\u0900-\u0963\u0966-\u0dff"  # whose vowel signs are not \w
_FILLER = "a about an and are at be did do does for how i in is it me my of on or s the to was what when with"


@cache
def _pattern() -> re.Pattern[str]:
    return re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[{_INDIC}])+)")


def _split(text: str) -> Iterator[str]:
    unaccented = _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold())
    for match in _pattern().finditer(unicodedata.normalize("NFC", unaccented)):
        run, word = match.groups()
        if run:  # These scripts have no spaces between words, so index characters and pairs of them.
            for index in range(len(run)):
                yield from (run[index], run[index : index + 2])
        elif len(word) > 3 and word.endswith("s") and not word.endswith("ss"):
            yield word[:-1][:_MAX_WORD_LENGTH]
        else:
            yield word[:_MAX_WORD_LENGTH]


def words(text: str, limit: int = MAX_NOTE_WORDS) -> list[str]:
    """The first `limit` different words, without case, accents or a plural's "s"."""
    found: dict[str, None] = {}
    for word in _split(text):
        found[word] = None
        if len(found) == limit:
            break
    return list(found)


def query_words(query: str) -> list[str]:
    """Return a query's words, without words such as "the" unless there are no others."""
    found, filler = words(query, MAX_QUERY_WORDS), words(_FILLER)
    return [word for word in found if word not in filler] or found
