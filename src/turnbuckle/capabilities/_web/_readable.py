"""Converts a page's bytes to text that a model can read."""

from __future__ import annotations

import codecs
import re
import sys
import warnings
from contextlib import suppress
from itertools import islice
from urllib.parse import urljoin

from turnbuckle.exceptions import ToolFailed

_MARKS = ((codecs.BOM_UTF8, "utf-8-sig"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_DECLARED = re.compile(
    rb"""<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*["']?\s*([\w.:-]+)""", re.IGNORECASE
)
# Browsers read each of these labels as a larger character set, and pages count on it.
_AS_BROWSERS_DO = {
    "ascii": "cp1252",
    "iso8859-1": "cp1252",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
}
_NOT_CHARSETS = ("idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape", "utf-7")
_TEXT = re.compile(r"text/.*|.*[/+](json|xml|yaml|x-yaml|toml|javascript|x-ndjson)")
_HTML = ("text/html", "application/xhtml+xml")
_UNSTATED = "application/octet-stream"
_MAX_ELEMENTS = 20_000  # limit the work, since a timeout cannot stop the parsing thread


def readable(body: bytes, media_type: str, charset: str | None, url: str) -> str:
    """HTML as Markdown, without menus and scripts, and other text as it is."""
    if not (_TEXT.fullmatch(media_type) or (media_type == _UNSTATED and b"\0" not in body[:1024])):
        raise ToolFailed(f"This is {media_type:.80}, not text.")
    text = decoded(body, charset)
    unlabelled_html = media_type == _UNSTATED and re.match(r"(?i)\s*<(!doctype html|html)", text)
    return _markdown(text, url) if media_type in _HTML or unlabelled_html else text


def decoded(body: bytes, charset: str | None) -> str:
    """Decode by the byte-order mark, else the header, else the page's declaration, else try UTF-8."""
    marked = next((name for mark, name in _MARKS if body.startswith(mark)), None)
    own = (found := _DECLARED.search(body[:4096])) and found[1].decode()
    # The declaration was readable as ASCII, so the page is not UTF-16.
    if own and own.lower().startswith("utf-16"):
        own = "utf-8"
    for label in filter(None, (marked, charset, own)):
        with suppress(LookupError, ValueError):
            if (name := codecs.lookup(label).name) not in _NOT_CHARSETS:
                return body.decode(_AS_BROWSERS_DO.get(name, name), "replace")
    try:  # a page that was cut off may end inside a character
        return codecs.getincrementaldecoder("utf-8")().decode(body)
    except UnicodeDecodeError:
        return body.decode("cp1252", "replace")


def _markdown(html: str, url: str) -> str:
    if "trafilatura" not in sys.modules:  # it loads urllib3's SOCKS module for downloads that are never made
        warnings.filterwarnings("ignore", "SOCKS support in urllib3")
    import trafilatura

    html = re.sub(r"^\s*<\?xml[^>]*>", "", html)  # the text is already decoded, so drop its declared encoding
    if excess := next(islice(re.finditer(r"<[A-Za-z]", html), _MAX_ELEMENTS, None), None):
        return f"{_markdown(html[: excess.start()], url)}\n\n[Cut off after {_MAX_ELEMENTS} elements.]"
    tree = trafilatura.load_html(html if re.search(r"(?i)<html", html[:4096]) else f"<html><body>{html}")
    if tree is None:
        return ""
    title = " ".join((tree.findtext(".//title") or "").split())
    base = next((_joined(url, each.get("href", "")) for each in tree.iter("base")), None) or url
    for link in tree.iter("a", "base"):
        link.set("href", address := _joined(base, link.get("href", "")))
        if not address:
            link.tag = "span"
    text = trafilatura.extract(tree, url, output_format="markdown", include_links=True, favor_recall=True)
    text = text or trafilatura.html2txt(tree)
    return f"# {title}\n\n{text}" if title and title not in text[: len(title) + 8] else text


def _joined(base: str, link: str) -> str:
    """The link as a full address, or nothing if it is not one."""
    try:
        return whole if (whole := urljoin(base, link.strip())).isprintable() else ""
    except ValueError:
        return ""
