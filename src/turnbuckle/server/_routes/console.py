"""The routes that prepare text for the console: the conversation and diffs of a card, and Markdown."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from fastapi import Response
from msgspec import Struct
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from turnbuckle.host._queue import letters_in
from turnbuckle.messages import ModelMessage, TextPart, UserPromptPart
from turnbuckle.server import _markdown as markdown
from turnbuckle.server._depends import Body, Name, Reads, Served, SessionId, gives, new_router
from turnbuckle.server._diffs import Change, changes_of
from turnbuckle.server._replies import Refused, reply
from turnbuckle.server._screening import message_for_end_user
from turnbuckle.store import QueueStore
from turnbuckle.turn.envelope import is_from_user

router = new_router()

_MESSAGES_SHOWN = 5
_MESSAGES_SEARCHED = 1000
_CHARACTERS_SHOWN = 600
_MAX_MARKDOWN = 50_000


class Said(Struct):
    role: Literal["user", "model"]
    text: str


class CallContext(Struct):
    """`earlier` says that more was said before. `changed_arguments` are those that `changes` show in full."""

    conversation: list[Said]
    earlier: bool
    changes: list[Change]
    changed_arguments: list[str]


class Texts(Body):
    texts: Annotated[list[str], Field(max_length=500)]


class Documents(Struct):
    documents: list[list[markdown.Node | str]]


@router.get("/v1/call/context", responses=gives(CallContext))
async def get_call_context(
    caller: Reads, service: Served, session_id: SessionId, question_id: Name
) -> Response:
    """The last things that were said in a call's session, and the call as diffs if it writes files."""
    reader = await service.read(caller, session_id)
    if (call := reader.state.questions.get(question_id)) is None:
        raise Refused(404, "no_call", f"This session has no call {question_id!r}.")
    # What the user has written since the call asked, such as "never mind", is still in the queue.
    letters = (
        letters_in(await service.store.queued(session_id)) if isinstance(service.store, QueueStore) else []
    )
    since = [message for letter in letters for message in letter.exchange]
    messages = [*reader.state.messages[-_MESSAGES_SEARCHED - 1 :], *since]
    if caller.sees == "own":
        is_screened = service.is_screened(reader)
        messages = [] if reader.is_delegation else messages
        messages = [message_for_end_user(each, is_screened=is_screened) for each in messages]
    conversation, earlier = _conversation(messages)
    return reply(CallContext(conversation, earlier, *await run_in_threadpool(changes_of, call)))


def _conversation(messages: Sequence[ModelMessage]) -> tuple[list[Said], bool]:
    """Return the latest messages, always including the user's latest prompt, and whether more exist."""
    said = list(_latest_first(messages))
    shown = said[:_MESSAGES_SHOWN]
    if not any(each.role == "user" for each in shown):
        shown += [each for each in said if each.role == "user"][:1]
    return shown[::-1], len(shown) < len(said) or len(messages) > _MESSAGES_SEARCHED


def _latest_first(messages: Sequence[ModelMessage]) -> Iterator[Said]:
    for message in reversed(messages[-_MESSAGES_SEARCHED:]):
        for part in reversed(message.parts):
            if isinstance(part, UserPromptPart) and is_from_user(message):
                yield Said("user", _cut(part.text))
            elif isinstance(part, TextPart) and part.content.strip():
                yield Said("model", _cut(part.content))


def _cut(text: str) -> str:
    left_out = len(text) - _CHARACTERS_SHOWN
    return f"{text[:_CHARACTERS_SHOWN]}\u2026 ({left_out:,} more characters)" if left_out > 0 else text


@router.post("/v1/markdown", responses=gives(Documents))
def parse_markdown(_: Reads, body: Texts) -> Response:
    """Each text as a tree. HTML in it stays text, and a link or an image keeps its address only to show."""
    if sum(map(len, body.texts)) > _MAX_MARKDOWN:
        raise Refused(422, "invalid_request", f"Send at most {_MAX_MARKDOWN:,} characters at once.")
    return reply(Documents([markdown.parse(text) for text in body.texts]))
