"""Code shared by `serve` and `worker`, the commands that keep several agents running."""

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
    from turnbuckle.notify import Destination
    from turnbuckle.temporal import TemporalClient


def load_named(references: Sequence[str]) -> list[Agent[Any, Any]]:
    """Load the agents. One with no name is named after its file."""
    agents = [load(reference) for reference in references]
    for reference, agent in zip(references, agents, strict=True):
        agent.name = agent.name or Path(reference.rpartition(".py:")[0] or reference).stem
    return agents


def named(option: str, reference: str, kind: type, described: str) -> Any:
    """Import the object that an option names as `file.py:name` or `package.module:name`."""
    found: object = resolve(reference, Path.cwd())
    if not isinstance(found, kind):
        raise UserError(f"{option} names {described}, and {reference} is a {type(found).__name__}.")
    return found


def function_named(option: str, reference: str | None) -> Callable[..., Any] | None:
    return named(option, reference, Callable, "a function") if reference else None  # type: ignore[arg-type]


def destinations_named(reference: str | None) -> Sequence[Destination]:
    return named("--notify", reference, list, "a list of Webhook and Slack objects") if reference else ()


async def connect(address: str, **options: Any) -> TemporalClient:
    from turnbuckle.temporal import TemporalClient

    # Remove it from the environment, so that programs that a tool starts cannot approve its calls.
    return await TemporalClient.connect(address, api_key=os.environ.pop("TEMPORAL_API_KEY", None), **options)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(redact_text(self.format(record)))


def log_to_terminal(levels: Mapping[str, int]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).addHandler(_Terminal())
        logging.getLogger(name).setLevel(level)
