"""Captures a turn's messages, so that they can be read even if the turn raises."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from turnbuckle.messages import ModelMessage

_unclaimed: ContextVar[list[list[ModelMessage]]] = ContextVar("capture")
"""The innermost block's list, until a turn takes it. The outer list is shared by copies of the context."""


@contextmanager
def capture_run_messages() -> Iterator[list[ModelMessage]]:
    """Yield a list that receives the messages of the first turn in the block, however that turn ends."""
    messages: list[ModelMessage] = []
    token = _unclaimed.set([messages])
    try:
        yield messages
    finally:
        _unclaimed.reset(token)


def claim_capture() -> list[ModelMessage] | None:
    return unclaimed.pop() if (unclaimed := _unclaimed.get(None)) else None
