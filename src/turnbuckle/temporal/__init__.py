"""Runs turns on many workers. Temporal schedules, retries and waits; only the journal says what happened."""

from importlib.util import find_spec

from turnbuckle.exceptions import MissingExtraError

if not find_spec("temporalio"):
    raise MissingExtraError("Running turns on Temporal", "temporal")

from turnbuckle.temporal._client import TemporalClient, TurnOutcome
from turnbuckle.temporal._errors import TemporalError
from turnbuckle.temporal._worker import TemporalWorker

__all__ = ["TemporalClient", "TemporalError", "TemporalWorker", "TurnOutcome"]
