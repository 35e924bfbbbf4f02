"""The `worker` command."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
from typing import Annotated, Any

from cyclopts import Parameter

from turnbuckle.cli._serving import connect, destinations_named, function_named, load_named, log_to_terminal
from turnbuckle.cli._terminal import say
from turnbuckle.exceptions import UserError
from turnbuckle.store import SQLiteStore
from turnbuckle.temporal import TemporalWorker

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def worker(
    *agents: Annotated[str, Parameter(help="Specs, `file.py:name` or `package.module:name`.")],
    temporal: str = "127.0.0.1:7233",
    namespace: str = "default",
    task_queue: str = "turnbuckle",
    tls: bool = False,
    store: str | None = None,
    deps: str | None = None,
    max_turns: int = 100,
    grace: float = 30,
    notify: str | None = None,
) -> None:
    """Run the turns that are submitted through Temporal, until stopped.

    Args:
        temporal: `host:port` of the Temporal server, 127.0.0.1:7233 by default. Reads `TEMPORAL_API_KEY`.
        namespace: Temporal's namespace.
        task_queue: Every worker on a queue needs the same agents and store.
        tls: Reach Temporal by TLS.
        store: A `postgresql://` URL. By default each agent's own, else `TURNBUCKLE_STORE`.
        deps: `file.py:name` of a function that makes a turn's deps from its agent's name and session's id.
        max_turns: Turns that may run here at once, 100 by default.
        grace: Seconds that running tool calls get to finish at shutdown, 30 by default.
        notify: `file.py:name` of a list of the `Webhook` and `Slack` destinations to send events to.
    """
    if not agents:
        raise UserError("Name an agent to run, as in: turnbuckle worker agent.yaml")
    loaded = load_named(agents)
    for agent in loaded:
        if not (chosen := store or agent._store or os.environ.get("TURNBUCKLE_STORE")):
            raise UserError("Workers need a store that they all share. Pass --store postgresql://...")
        agent.store = chosen
    if any(isinstance(agent.store, SQLiteStore) for agent in loaded):
        say("warning: with SQLite, every worker must be on this machine and use the same file.", "yellow")
    make_deps = function_named("--deps", deps)
    destinations = destinations_named(notify)
    log_to_terminal(
        {
            "turnbuckle.temporal": logging.INFO,
            "turnbuckle.notify": logging.INFO,
            "temporalio": logging.WARNING,
        }
    )

    async def work() -> None:
        client = await connect(temporal, namespace=namespace, task_queue=task_queue, tls=tls)
        running = TemporalWorker(
            client, loaded, deps=make_deps, max_turns=max_turns, grace=grace, notify=destinations
        )
        for agent in loaded:  # so that a wrong URL stops the worker now, and not each turn later
            await agent.store.sessions(limit=1)
        async with running:
            stopped = _stop_signal()
            say(f"Running {', '.join(str(agent.name) for agent in loaded)} on the task queue {task_queue}.")
            await stopped.wait()
            say(f"Stopping. Running tool calls have {grace:g} s to finish.")

    asyncio.run(work())


def _stop_signal() -> asyncio.Event:
    """Return an event that the first stop signal sets. A second signal ends the process at once."""
    stopped, loop = asyncio.Event(), asyncio.get_running_loop()

    def stop(*_: Any) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(stopped.set)

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    return stopped
