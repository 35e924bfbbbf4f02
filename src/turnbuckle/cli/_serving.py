"""What `serve` and `worker` share, as commands that keep several agents running."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnbuckle.agent import Agent
from turnbuckle.agent.spec._references import resolve
from turnbuckle.cli._options import load
from turnbuckle.cli._terminal import say
from turnbuckle.exceptions import UserError
from turnbuckle.policy import redact_text

if TYPE_CHECKING:
    from turnbuckle.temporal import TemporalClient


def load_named(references: Sequence[str]) -> list[Agent[Any, Any]]:
    """An agent with no name takes its file's."""
    agents = [load(reference) for reference in references]
    for reference, agent in zip(references, agents, strict=True):
        agent.name = agent.name or Path(reference.rpartition(".py:")[0] or reference).stem
    return agents


def deps_function(reference: str) -> Callable[..., Any]:
    function: object = resolve(reference, Path.cwd())
    if not callable(function):
        raise UserError(f"--deps names a function, and {reference} is a {type(function).__name__}.")
    return function


async def connect(address: str, **options: Any) -> TemporalClient:
    from turnbuckle.temporal import TemporalClient

    # Taken out of the environment, so that the programs that a tool starts cannot approve its calls.
    return await TemporalClient.connect(address, api_key=os.environ.pop("TEMPORAL_API_KEY", None), **options)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(redact_text(self.format(record)))


def log_to_terminal(levels: Mapping[str, int]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).addHandler(_Terminal())
        logging.getLogger(name).setLevel(level)
