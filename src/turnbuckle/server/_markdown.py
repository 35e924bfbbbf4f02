"""Markdown as a tree of plain nodes. The console builds elements from it, so no HTML is made or parsed."""

from __future__ import annotations

from collections.abc import Iterable

from markdown_it import MarkdownIt
from markdown_it.token import Token
from msgspec import Struct


class Node(Struct, omit_defaults=True):
    """`tag` is an HTML element's name, or "link" or "image", whose `address` is only to be shown."""

    tag: str
    children: list[Node | str] = []
    address: str | None = None
    align: str | None = None
    start: int | None = None


_MAX_DEPTH = 16
"""Unclosed brackets cost the parser time in proportion to how deep it may go."""

# A reference's definition is not rendered, so it would hide its text from whoever reads the message.
_PARSER = MarkdownIt("js-default", {"maxNesting": _MAX_DEPTH + 1}).disable("reference")


def parse(text: str) -> list[Node | str]:
    """Parse Markdown. Text that nests too deeply is returned unparsed, so that none of it is dropped."""
    try:
        return _nodes(_PARSER.parse(text), 0)
    except RecursionError:
        return [Node("pre", [text])]


def _nodes(tokens: Iterable[Token], depth: int) -> list[Node | str]:
    path = [Node("root")]
    for token in tokens:
        if depth + len(path) > _MAX_DEPTH:
            raise RecursionError
        if token.hidden:  # the paragraphs of a tight list
            continue
        if token.nesting < 0:
            path.pop()
        elif token.nesting > 0:
            path[-1].children.append(node := _opened(token))
            path.append(node)
        else:
            path[-1].children += _leaves(token, depth + len(path))
    return path[0].children


def _opened(token: Token) -> Node:
    if token.type == "link_open":
        return Node("link", address=None if token.markup == "autolink" else _address(token, "href"))
    start, style = token.attrs.get("start"), str(token.attrs.get("style", ""))
    return Node(token.tag, align=style.partition(":")[2] or None, start=None if start is None else int(start))


def _leaves(token: Token, depth: int) -> list[Node | str]:
    match token.type:
        case "inline":
            return _nodes(token.children or (), depth)
        case "image":
            return [Node("image", _nodes(token.children or (), depth), _address(token, "src"))]
        case "fence" | "code_block":
            return [Node("pre", [Node("code", [token.content])])]
        case "code_inline":
            return [Node("code", [token.content])]
        case "softbreak" | "hardbreak" | "hr":
            return [Node(token.tag)]
    return [token.content] if token.content else []


def _address(token: Token, name: str) -> str:
    return " ".join(str(token.attrs[key]) for key in (name, "title") if key in token.attrs)
