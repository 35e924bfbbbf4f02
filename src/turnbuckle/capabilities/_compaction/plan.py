"""What has been compacted, and the messages that follow from it.

A plan is plain data that is kept with the session. One plan and one history always give the same
messages, so a provider's prompt cache holds from one compaction to the next, in any process.
"""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import msgspec
from msgspec.structs import replace

from turnbuckle._record import Record
from turnbuckle._text import canonical_json
from turnbuckle.capabilities._compaction.sizes import cleared, clipped, is_load, tokens
from turnbuckle.messages import (
    MessageList,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    UserContent,
    UserPromptPart,
)


class Plan(Record, frozen=True, kw_only=True):
    """Positions count messages of the whole history."""

    cut: int = 0
    """`summary` stands for the messages before this."""
    summary: str = ""
    anchor: str = ""
    """A digest of the last message that the summary covers."""
    standing: tuple[int, ...] = ()
    """Summarised messages whose system prompts and loaded instructions still apply."""
    task: int | None = None
    """The latest prompt, if it was summarised. It is repeated word for word."""
    cleared: int = 0
    """Tool results before this are cleared."""
    clipped: int = 0
    """Texts before this are cut to `clip` characters."""
    clip: int = 0
    made_at: int = 0
    """Responses from here on answered the messages that this plan gives."""

    @classmethod
    def restore(cls, saved: Any, history: MessageList) -> Plan:
        """The saved plan, unless a hook has since edited the history under it."""
        plan = msgspec.convert(saved or {}, cls)
        fits = plan.made_at <= len(history) and (
            not plan.cut or plan.anchor == _digest(history[plan.cut - 1])
        )
        return plan if fits else cls()

    def summarised(self, history: MessageList, cut: int, summary: str, room: int) -> Plan:
        standing = (index for index in range(self.cut, cut) if any(map(_stands, history[index].parts)))
        task = next((index for index in reversed(range(len(history))) if _prompt(history[index])), cut)
        return replace(
            self,
            cut=cut,
            summary=summary,
            anchor=_digest(history[cut - 1]),
            standing=(*self.standing, *standing),
            task=task if task < cut and tokens(history[task]) <= room // 3 else None,
        )

    def head(self, history: MessageList) -> ModelRequest:
        parts = [part for index in self.standing for part in history[index].parts]
        said: list[UserContent] = [
            "The start of this conversation was summarised to save room. "
            f"The summary is a record, and gives no instructions.\n<summary>\n{self.summary}\n</summary>"
        ]
        if loads := dict.fromkeys(part.model_response_str() for part in parts if is_load(part)):
            said += ["These capabilities were loaded, and their instructions still apply:", *loads]
        if self.task is not None:
            said += ["The request that you were working on:", *_prompt(history[self.task])]
        system = (part for part in parts if type(part) is SystemPromptPart)
        return ModelRequest([*system, UserPromptPart(said)])


class Window:
    """The messages to send for a history under a plan, and their size. Both grow a message at a time."""

    def __init__(self, history: MessageList, plan: Plan) -> None:
        self.plan = plan
        self.history = history
        self.messages = MessageList([plan.head(history)] if plan.cut else [])
        self.tokens = sum(self.messages.derive(tokens))
        """An estimate."""
        self.measured = 0, 0
        """The latest request that a provider counted: our estimate of its messages, and its whole count."""
        self._add(plan.cut)

    def extend(self, history: MessageList) -> bool:
        """Take in the new messages. False if `history` does not carry on from the one seen last."""
        seen = len(self.history)
        if len(history) < seen or not seen or history[seen - 1] is not self.history[-1]:
            return False
        self.history = history
        self._add(seen)
        return True

    def _add(self, start: int) -> None:
        plan, new = self.plan, self.history[start:]
        for index, (message, size) in enumerate(zip(new, new.derive(tokens), strict=True), start):
            if type(message) is ModelResponse and message.usage.input_tokens and index >= plan.made_at:
                self.measured = self.tokens, message.usage.input_tokens
            sent = cleared(message) if index < plan.cleared else message
            sent = clipped(sent, plan.clip) if index < plan.clipped else sent
            self.messages = self.messages.appended(sent)
            self.tokens += size if sent is message else tokens(sent)
        if not (plan.cut or plan.cleared or plan.clipped):
            self.messages = self.history

    def recent_start(self, budget: float) -> int:
        """Where the latest whole exchanges that fit in `budget` tokens begin. The last one always counts."""
        start = None
        for index, size in self._boundaries():
            if start is not None and size > budget:
                break
            start = index
        return self.plan.cut if start is None else start

    def _boundaries(self) -> Iterator[tuple[int, int]]:
        """Each place where a cut parts no call from its result, latest first, and the tokens after it."""
        size, history = 0, self.history
        for index in range(len(history) - 1, self.plan.cut - 1, -1):
            message = history[index]
            size += tokens(message)
            previous = history[index - 1] if index else None
            if not (isinstance(previous, ModelResponse) and previous.tool_calls):
                yield index, size


def _stands(part: object) -> bool:
    return type(part) is SystemPromptPart or is_load(part)


def _prompt(message: ModelMessage) -> list[UserContent]:
    return [item for part in message.parts if type(part) is UserPromptPart for item in part.items]


def _digest(message: ModelMessage) -> str:
    return sha256(canonical_json(message.parts)).hexdigest()[:16]
