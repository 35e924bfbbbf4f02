"""Waiting for work that must not be left half done."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

SHUT_DOWN = "The server was shut down before the turn ended."
"""A turn that is cancelled with this message keeps it as its reason, and is listed as needing attention."""


async def finish(future: Future[T] | asyncio.Future[T]) -> T:
    """Await the future. A cancellation is delayed until it is done, so that no write is left in flight."""
    done = asyncio.wrap_future(future)
    cancellation = None
    while not done.done():
        try:
            await asyncio.wait([done])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation from done.exception()
    return done.result()
