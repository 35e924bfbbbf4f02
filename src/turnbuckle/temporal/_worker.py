"""A worker: agents, a shared store and a task queue."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from datetime import timedelta
from typing import Any, Self

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.worker import Worker

from turnbuckle.agent import Agent
from turnbuckle.agent._connections import keep_connected
from turnbuckle.exceptions import UserError
from turnbuckle.notify import Destination, Notifier
from turnbuckle.store import Store, open_store
from turnbuckle.temporal._activities import Activities
from turnbuckle.temporal._client import TemporalClient
from turnbuckle.temporal._errors import calling_temporal
from turnbuckle.temporal._progress import HEARTBEAT_SECONDS
from turnbuckle.temporal._wire import SHORT_QUEUE
from turnbuckle.temporal._workflow import TurnWorkflow
from turnbuckle.usage import UsageLimits


class TemporalWorker:
    """Runs the turns on a client's task queue, for as long as its `async with` block lasts.

    Every worker on a queue needs the same agents and store. `store` takes the place of the agents' own.
    `deps(agent_name, session_id)`, sync or async, is called each time that a turn starts or resumes here.
    At shutdown, tool calls that are running get `grace` seconds, and then their turns move elsewhere.
    `notify` lists the webhooks and Slack channels that are sent the events of the agents' stores.
    """

    def __init__(
        self,
        client: TemporalClient,
        agents: Iterable[Agent[Any, Any]],
        *,
        store: Store | str | os.PathLike[str] | None = None,
        deps: Callable[[str, str], Any] | None = None,
        usage_limits: UsageLimits | None = None,
        max_turns: int = 100,
        grace: float = 30,
        notify: Iterable[Destination] = (),
    ) -> None:
        if not (max_turns >= 1 and grace >= 0):
            raise UserError(f"A worker needs max_turns >= 1 and grace >= 0, not {max_turns} and {grace}.")
        shared = None if store is None else open_store(store)
        work = Activities(_by_name(agents, shared), shared, deps, usage_limits, grace)
        self._agents = list(work.agents.values())
        stores = dict.fromkeys(shared or agent.store for agent in work.agents.values())
        destinations = list(notify) if isinstance(notify, Iterable) else [notify]
        self._notifiers = [Notifier(each, destinations) for each in stores if destinations]
        self._temporal, self._running = client.temporal, AsyncExitStack()
        self._turns = Worker(
            client.temporal,
            task_queue=client.task_queue,
            workflows=[TurnWorkflow],
            activities=[work.advance],
            max_concurrent_activities=max_turns,
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
            # How long a workflow waits for the worker that has it cached. Replaying one costs little.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        )
        self._short = Worker(
            client.temporal,
            task_queue=SHORT_QUEUE.format(client.task_queue),
            activities=[work.look, work.record, work.close],
            graceful_shutdown_timeout=timedelta(seconds=grace),
        )

    async def __aenter__(self) -> Self:
        with calling_temporal():  # the SDK would find a wrong namespace only in the background
            request = DescribeNamespaceRequest(namespace=self._temporal.namespace)
            await self._temporal.workflow_service.describe_namespace(request)
        for notifier in self._notifiers:
            await self._running.enter_async_context(notifier)
        await self._running.enter_async_context(keep_connected(self._agents))
        await self._running.enter_async_context(self._short)
        await self._running.enter_async_context(self._turns)
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._running.__aexit__(*error)


def _by_name(agents: Iterable[Agent[Any, Any]], store: Store | None) -> dict[str, Agent[Any, Any]]:
    named: dict[str, Agent[Any, Any]] = {}
    for agent in agents:
        if not agent.name or agent.name in named:
            raise UserError(f"Turns are submitted to an agent by name, so give {agent!r} a name= of its own.")
        if not (store or agent.store).durable:
            raise UserError(
                f"The agent {agent.name!r} keeps its sessions in memory, where no other worker can take "
                "them over. Give it a shared store, such as store='postgresql://...'."
            )
        named[agent.name] = agent
    if not named:
        raise UserError("A worker needs at least one agent.")
    return named
