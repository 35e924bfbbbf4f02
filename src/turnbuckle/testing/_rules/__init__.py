"""The rules by which providers refuse a request, for `ScriptedAPI(strict=True)`.

They come from the vendors' SDKs and documentation, and from refusals that their users have reported. Nothing
here is shared with `turnbuckle.llm`, so that a mistake in its table of models cannot hide itself.
"""

from collections.abc import Callable, Iterator

from turnbuckle.testing._request import Request
from turnbuckle.testing._rules import anthropic, google, openai

_RULES: dict[str, Callable[[Request], Iterator[str]]] = {
    "openai-chat": openai.chat,
    "openai-responses": openai.responses,
    "anthropic": anthropic.messages,
    "google": google.generate_content,
}


def violation(request: Request) -> str | None:
    """Return the first reason why the provider would refuse `request`, starting with the field at fault."""
    try:
        return next(_RULES[request.format](request), None)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        return f"body: a field is missing or has the wrong type ({error!r})"
