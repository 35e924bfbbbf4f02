"""Applies a capability's masking to the failure reasons that the gate records.

The gate commits a failure's receipt before any hook sees the error, so it must be given the masks beforehand.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

reason_masks: ContextVar[tuple[Callable[[str], str], ...]] = ContextVar("reason_masks", default=())
"""The masks in force. They are set around a call, so they also cover its nested calls and delegations."""


def masked(reason: str) -> str:
    for mask in reason_masks.get():
        reason = mask(reason)
    return reason
