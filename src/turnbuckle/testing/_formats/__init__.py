"""The server's side of each wire format.

Nothing here is shared with `turnbuckle.llm`: shared code could put the same mistake on both sides of a test.
"""

from collections.abc import Iterator
from typing import Protocol

from turnbuckle.testing._formats import anthropic, chat, google, responses
from turnbuckle.testing._formats.common import Contents
from turnbuckle.testing._script import Error, Json, Reply


class Format(Protocol):
    def read(self, body: Json) -> Contents: ...

    def whole(self, reply: Reply, model: str, serial: int) -> Json: ...

    def stream(self, reply: Reply, model: str, serial: int, body: Json) -> Iterator[str]:
        """Server-sent events. With `reply.then` set they stop short, after its error event if it has one."""

    def error(self, error: Error) -> Json: ...


FORMATS: dict[str, Format] = {
    "openai-chat": chat,
    "openai-responses": responses,
    "anthropic": anthropic,
    "google": google,
}

_ENDINGS = {
    "/chat/completions": "openai-chat",
    "/responses": "openai-responses",
    "/messages": "anthropic",
    ":rawPredict": "anthropic",  # Claude on Vertex
    ":streamRawPredict": "anthropic",
    ":generateContent": "google",
    ":streamGenerateContent": "google",
}


def format_of(route: str) -> str | None:
    return next((name for ending, name in _ENDINGS.items() if route.endswith(ending)), None)
