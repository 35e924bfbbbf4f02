"""Ranks tools against a query, with BM25 over their names, descriptions and parameters."""

from __future__ import annotations

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from turnbuckle.schema.walk import Schema, walk
from turnbuckle.turn.definitions import ToolDefinition

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # BM25's usual k1 and b
_NAME_WEIGHT = 3

_CASE_CHANGE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Chinese and Japanese put no spaces between words, so each of their characters is a term.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_ENDING = re.compile(r"(?<=\w{3})(?:ies|ied|ing|ed|es|(?<!s)s|e|y)$")
_FILLER = re.compile(r"an?|and|are|by|for|from|i|in|is|it|me|my|of|on|or|that|the|this|to|with")


def _terms(text: str) -> list[str]:
    """Split a text or identifier into words, stemmed so that "invoices" matches "invoice"."""
    words = _WORD.findall(_CASE_CHANGE.sub(" ", text).casefold())
    return [_ENDING.sub("", _ENDING.sub("", word)) for word in words if not _FILLER.fullmatch(word)]


def _schema_texts(schema: Schema) -> Iterator[str]:
    for node in walk(schema):
        yield str(node.get("description", ""))
        yield from map(str, (*node.get("properties", ()), *node.get("enum", ())))


class Index:
    """A search index over a fixed list of tools."""

    def __init__(self, definitions: Sequence[ToolDefinition]) -> None:
        self._places = {each.name: place for place, each in enumerate(definitions)}
        self._names = list(self._places)
        documents = [
            _terms(each.name) * _NAME_WEIGHT
            + _terms(" ".join([each.description or "", *_schema_texts(each.parameters_json_schema)]))
            for each in definitions
        ]
        average = sum(map(len, documents)) / len(documents) or 1
        self._weights: dict[str, dict[int, float]] = defaultdict(dict)
        for place, document in enumerate(documents):
            damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * len(document) / average)
            for term, count in Counter(document).items():
                self._weights[term][place] = count / (count + damping)

    def best(self, query: str, limit: int) -> list[str]:
        """Return the tools that share a word with the query, best first. An exact name ranks highest."""
        scores: dict[int, float] = defaultdict(float)
        for term in dict.fromkeys(_terms(query)):
            weights = self._weights.get(term, {})
            rarity = math.log(1 + (len(self._names) - len(weights) + 0.5) / (len(weights) + 0.5))
            for place, weight in weights.items():
                scores[place] += rarity * weight
        if (named := self._places.get(query.strip())) is not None:
            scores[named] = math.inf
        ranked = heapq.nsmallest(limit, scores, key=lambda place: (-scores[place], place))
        return [self._names[place] for place in ranked]
