"""What a capability hides from the model is also hidden in the reasons that the gate records.

The gate commits a failure's receipt before any hook sees the error, so it has to be told beforehand.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

reason_masks: ContextVar[tuple[Callable[[str], str], ...]] = ContextVar("reason_masks", default=())
"""Set around a call, so it also covers the calls and handoffs inside that one."""


def masked(reason: str) -> str:
    for mask in reason_masks.get():
        reason = mask(reason)
    return reason
