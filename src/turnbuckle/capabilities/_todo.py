"""`Todo`: a task list that the model keeps with the session."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import asdict, replace

from turnbuckle._record import Record
from turnbuckle._text import did_you_mean
from turnbuckle.capabilities.abstract import AbstractCapability
from turnbuckle.exceptions import ToolFailed
from turnbuckle.tools import Tool
from turnbuckle.toolsets import FunctionToolset
from turnbuckle.turn.run_context import RunContext, TurnServices
from turnbuckle.turn.session import SessionState

MAX_TASKS = 100
MAX_ID = 40
MAX_TITLE = 200
MAX_DEPENDENCIES = 20

Status: TypeAlias = Literal["pending", "in_progress", "completed", "cancelled"]

_KEY = "todo"
_CLOSED = ("completed", "cancelled")


class TodoItem(Record, frozen=True):
    id: str
    title: str = ""
    status: Status = "pending"
    parent: str = ""
    depends_on: tuple[str, ...] = ()


class TodoChange(msgspec.Struct):
    """A new task, or the fields to change of the task with this id."""

    id: str
    title: str | None = None
    status: Status | None = None
    parent: str | None = None
    depends_on: list[str] | None = None


Tasks: TypeAlias = Mapping[str, TodoItem]


class Todo(AbstractCapability[Any]):
    """Adds the tools `read_todos`, `write_todos` and `remove_todos`, which need no grant or approval.

    A task can start only when its own and its parents' dependencies are closed. It can complete only after
    its subtasks. A call that would break these rules, or make a cycle, changes nothing.
    """

    description = "Plan a long task as a list, with subtasks and dependencies."

    def __init__(
        self, *, id: str | None = None, description: str | None = None, defer_loading: bool | None = None
    ) -> None:
        super().__init__(id=id, description=description, defer_loading=defer_loading)
        self._locks: WeakKeyDictionary[TurnServices, asyncio.Lock] = WeakKeyDictionary()

    @staticmethod
    def items(source: RunContext[Any] | SessionState) -> list[TodoItem]:
        """Return the tasks of a running turn, or of a session from `turnbuckle.sessions.read`."""
        if isinstance(source, RunContext):
            saved = source.turn.get_value(_KEY, builtin=True)
        else:
            saved = source.builtin_values.get(_KEY)
        return msgspec.convert(saved or [], list[TodoItem])

    def get_instructions(self) -> str:
        return (
            "Plan work of several steps with write_todos, and update each task's status as you go. "
            "The list lasts for the whole conversation: read_todos shows where you were."
        )

    def get_toolset(self) -> FunctionToolset[Any]:
        functions = {"read_todos": self._read, "write_todos": self._write, "remove_todos": self._remove}
        return FunctionToolset(
            Tool(function, name=name, idempotent=True).replace(brings_grant=True)  # type: ignore[arg-type]
            for name, function in functions.items()
        )

    def _tasks(self, ctx: RunContext[Any]) -> dict[str, TodoItem]:
        return {task.id: task for task in self.items(ctx)}

    async def _read(self, ctx: RunContext[Any]) -> str:
        """Show the task list."""
        return _shown(self._tasks(ctx))

    async def _write(self, ctx: RunContext[Any], tasks: list[TodoChange]) -> str:
        """Add or change tasks. Those that you leave out stay as they are.

        Args:
            tasks: Choose a short id for each. `parent` is the id of the task that it is part of, and
                `depends_on` lists those that must be finished before it starts.
        """
        async with self._locks.setdefault(ctx.turn, asyncio.Lock()):
            before = self._tasks(ctx)
            after = dict(before)
            for change in tasks:
                given = {name: value for name, value in asdict(change).items() if value is not None}
                after[change.id] = replace(after.get(change.id) or TodoItem(change.id), **given)
            _check_shape(after)
            _check_order(before, after)
            await ctx.turn.set_value(_KEY, list(after.values()), builtin=True)
        return _shown(after)

    async def _remove(self, ctx: RunContext[Any], ids: list[str]) -> str:
        """Remove tasks, with their subtasks.

        Args:
            ids: The tasks to remove.
        """
        async with self._locks.setdefault(ctx.turn, asyncio.Lock()):
            before = self._tasks(ctx)
            _check_known(before, ids)
            kept = [id for id in before if not any(task.id in ids for task in _lineage(before, id))]
            after = {
                id: replace(before[id], depends_on=tuple(on for on in before[id].depends_on if on in kept))
                for id in kept
            }
            await ctx.turn.set_value(_KEY, list(after.values()), builtin=True)
        return _shown(after)


def _lineage(tasks: Tasks, id: str) -> Iterator[TodoItem]:
    while id:
        yield tasks[id]
        id = tasks[id].parent


def _needs(tasks: Tasks, id: str) -> list[str]:
    return list(dict.fromkeys(on for task in _lineage(tasks, id) for on in task.depends_on))


def _subtasks(tasks: Tasks, id: str) -> list[str]:
    return [task.id for task in tasks.values() if task.parent == id]


def _open(tasks: Tasks, ids: list[str]) -> str:
    return ", ".join(id for id in ids if tasks[id].status not in _CLOSED)


def _refusal(problem: str) -> ToolFailed:
    return ToolFailed(f"{problem} Nothing was changed.")


def _check_known(tasks: Tasks, ids: list[str]) -> None:
    for id in ids:
        if id not in tasks:
            raise _refusal(f"There is no task {id!r:.80}. {did_you_mean(id, tasks)}")


def _check_shape(tasks: Tasks) -> None:
    if len(tasks) > MAX_TASKS:
        raise _refusal(f"The list holds {MAX_TASKS} tasks at most. Remove finished ones.")
    for id, task in tasks.items():
        if not (0 < len(id) <= MAX_ID and id.isprintable()):
            raise _refusal(f"An id is 1 to {MAX_ID} characters on one line, not {id!r:.80}.")
        if not task.title.strip() or len(task.title) > MAX_TITLE:
            raise _refusal(f"Task {id!r} needs a title of 1 to {MAX_TITLE} characters.")
        if len(task.depends_on) > MAX_DEPENDENCIES:
            raise _refusal(f"Task {id!r} can depend on {MAX_DEPENDENCIES} others at most.")
    for task in tasks.values():
        _check_known(tasks, [*task.depends_on, *filter(None, [task.parent])])
    try:
        # Check for cycles of parents first, since `_needs` follows parents.
        TopologicalSorter({id: _subtasks(tasks, id) for id in tasks}).prepare()
        TopologicalSorter({id: _needs(tasks, id) + _subtasks(tasks, id) for id in tasks}).prepare()
    except CycleError as error:
        raise _refusal(f"That makes a cycle: {' waits for '.join(reversed(error.args[1]))}.") from None


def _check_order(before: Tasks, after: Tasks) -> None:
    for id, task in after.items():
        moved = id not in before or before[id].status != task.status
        if moved and task.status in ("in_progress", "completed") and (ids := _open(after, _needs(after, id))):
            raise _refusal(f"Task {id!r} has to wait for {ids}.")
        if task.status == "completed" and (ids := _open(after, _subtasks(after, id))):
            raise _refusal(f"Task {id!r} cannot be completed while it has open subtasks: {ids}.")


def _shown(tasks: Tasks) -> str:
    def lines(parent: str, indent: str) -> Iterator[str]:
        for task in (tasks[id] for id in _subtasks(tasks, parent)):
            waits = _open(tasks, list(task.depends_on))
            title = " ".join(task.title.split()) + (f" (waits for {waits})" if waits else "")
            yield f"{indent}[{task.status}] {task.id}: {title}"
            yield from lines(task.id, indent + "  ")

    return "\n".join(lines("", "")) or "The list is empty."
