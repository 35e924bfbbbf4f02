"""Errors on their way into Temporal's history, and out of its client."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from temporalio.service import RPCError

from turnbuckle.exceptions import TurnbuckleError
from turnbuckle.policy import redact_text

_MAX_MESSAGE = 4000


class TemporalError(TurnbuckleError):
    """Temporal could not be reached, or refused a request."""


@contextmanager
def calling_temporal() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        raise TemporalError(f"Temporal answered {error.status.name}: {describe(error.message)}") from error


def describe(error: object) -> str:
    """Text that is safe to keep: short, valid UTF-8, and with no key in it."""
    foreign = isinstance(error, BaseException) and not isinstance(error, TurnbuckleError)
    text = f"{type(error).__name__}: {error}" if foreign else str(error)
    return redact_text(text)[:_MAX_MESSAGE].encode(errors="replace").decode()
