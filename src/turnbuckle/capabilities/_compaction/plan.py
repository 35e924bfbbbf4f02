"""Records what has been compacted (`Plan`), and derives the messages to send from it (`Window`).

A plan is plain data that is stored with the session. The same plan and history always give the same messages,
so a provider's prompt cache stays valid until the next compaction, in any process.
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
    """How to shorten a history. Each position is an index into the whole, uncompacted history."""

    cut: int = 0
    """`summary` replaces the messages before this position."""
    summary: str = ""
    anchor: str = ""
    """A digest of the last message that the summary covers."""
    standing: tuple[int, ...] = ()
    """The positions of summarised messages whose system prompts or loaded instructions still apply."""
    task: int | None = None
    """The position of the latest prompt, if it was summarised. That prompt is repeated word for word."""
    cleared: int = 0
    """Tool results before this position are cleared."""
    clipped: int = 0
    """Texts before this position are cut to `clip` characters."""
    clip: int = 0
    made_at: int = 0
    """The history's length when the plan was made. Later responses saw the compacted messages."""

    @classmethod
    def restore(cls, saved: Any, history: MessageList) -> Plan:
        """Return the saved plan, or an empty one if a hook has since edited the history that it covers."""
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
    """The messages to send for a history under a plan, and their size.

    The plan is fixed. `extend` only appends, so a step costs only its new messages.
    """

    def __init__(self, history: MessageList, plan: Plan) -> None:
        self.plan = plan
        self.history = history
        self.messages = MessageList([plan.head(history)] if plan.cut else [])
        self.tokens = sum(self.messages.derive(tokens))
        """The estimated size of `messages`."""
        self.measured = 0, 0
        """For the latest request that a provider counted: our estimate of its messages, and that count."""
        self._add(plan.cut)

    def extend(self, history: MessageList) -> bool:
        """Append the new messages. Return False if `history` does not continue the previous one."""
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
        """Return where the latest whole exchanges that fit in `budget` tokens begin. At least one is kept."""
        start = None
        for index, size in self._boundaries():
            if start is not None and size > budget:
                break
            start = index
        return self.plan.cut if start is None else start

    def _boundaries(self) -> Iterator[tuple[int, int]]:
        """Yield each position that separates no call from its result, latest first, and the tokens after."""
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
