"""Handles a CLI's hook events by admitting and reporting calls at the gate."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from turnbuckle._text import to_json, to_plain
from turnbuckle.adapters._calls import admit_when_answered
from turnbuckle.adapters._words import in_words
from turnbuckle.adapters.clis._dialects import Dialect, Event, Json
from turnbuckle.exceptions import ToolFailed, UserError
from turnbuckle.gate._foreign import ForeignTool
from turnbuckle.gate._guard import GuardedSession
from turnbuckle.gate._request import Admission, Admitted, Denied, Waiting

REPORT_WITHIN = 1800.0
"""Seconds for a call to finish. They include any time that it spends at the CLI's own permission prompt."""
CHANGE_WITHIN = 300.0
"""Seconds for a model to make a call again with the arguments that an approver substituted."""
_NOT_MADE = "The model did not make the call as its approver had changed it."


class Reply(NamedTuple):
    """What the hook prints. Both are empty for a call that may run, so the CLI's own rules apply too."""

    output: str = ""
    objection: str = ""
    """The reason to block the call, which goes to standard error."""


class _Change(NamedTuple):
    """A call that was admitted with its approver's arguments, which the model has yet to use."""

    tool: ForeignTool
    original: Json
    admitted: Admitted
    deadline: float


class _Write(NamedTuple):
    """An admitted write that the CLI has not reported, and its files as they were before it."""

    attempt_id: str
    files: dict[str, object]


class Hook:
    """Answers the events of one CLI. `open_session` takes the id of the CLI's own session.

    A CLI sends no event for a patch that did not apply, or for an edit that its user declined. Each would
    end in doubt, so the hook notes the files of each write and later looks whether they have changed.
    """

    def __init__(self, dialect: Dialect, open_session: Callable[[str], GuardedSession], wait: float) -> None:
        self._dialect = dialect
        self._open_session = open_session
        self._wait = wait
        self._writes: dict[tuple[str, str | None], list[_Write]] = {}
        self._changes: dict[str, list[_Change]] = {}

    async def handle(self, data: bytes) -> Reply:
        try:
            event = msgspec.convert(to_plain(json.loads(data)), Event)  # msgspec refuses lone surrogates
        except (ValueError, RecursionError) as error:
            raise UserError(f"Its input is not an event of {self._dialect.id}: {error}.") from None
        session, dialect = self._open_session(event.session_id), self._dialect
        if event.hook_event_name == dialect.before:
            return await self._before(session, event)
        if event.hook_event_name in dialect.after:
            await self._after(session, event)
        elif event.hook_event_name == dialect.stop:
            await self._settle_writes(session, event, None)
            for change in self._changes.pop(event.session_id, []):
                await session.report(change.admitted.id, ToolFailed(_NOT_MADE))
        else:
            raise UserError(
                f"{event.hook_event_name!r:.80} is not an event that the {dialect.id} hook takes."
            )
        return Reply()

    async def _before(self, session: GuardedSession, event: Event) -> Reply:
        tool, args = self._dialect.tool(event), self._dialect.args(event)
        writes = tool.effects == ("file.write",)
        if writes:
            await self._settle_writes(session, event, tool.targets(args))
        admission = await self._admit(session, event, tool, args)
        if not isinstance(admission, Admitted) or admission.args != args:
            return self._refusal(session, tool.name, admission)
        if writes:
            files = {path: _version(path) for path in tool.targets(args)}
            self._writes.setdefault((event.session_id, event.agent_id), []).append(
                _Write(admission.id, files)
            )
        return Reply()

    async def _admit(self, session: GuardedSession, event: Event, tool: ForeignTool, args: Json) -> Admission:
        """Admit the call, unless the gate has admitted it already with its approver's arguments.

        A hook can ask its CLI to run other arguments, but a CLI that cannot parse that reply runs the
        original ones. So the call is refused, and the model is told to make the changed call itself.
        """
        changes = self._changes.get(event.session_id, [])
        for change in changes:
            if change.tool == tool and args in (change.original, change.admitted.args):
                is_late = time.monotonic() > change.deadline
                if is_late or args == change.admitted.args:
                    changes.remove(change)
                if not is_late:
                    return change.admitted
                await session.report(change.admitted.id, ToolFailed(_NOT_MADE))
                break
        admission = await admit_when_answered(
            session, tool, args, wait=self._wait, report_within=REPORT_WITHIN
        )
        if isinstance(admission, Admitted) and admission.args != args:
            change = _Change(tool, args, admission, time.monotonic() + CHANGE_WITHIN)
            self._changes.setdefault(event.session_id, []).append(change)
        return admission

    async def _after(self, session: GuardedSession, event: Event) -> None:
        tool, args = self._dialect.tool(event), self._dialect.args(event)
        if tool.effects == ("file.write",):
            self._take_writes(event, tool.targets(args))
        await session.report_call(tool.name, args, self._dialect.failure(event))

    async def _settle_writes(
        self, session: GuardedSession, event: Event, files: tuple[str, ...] | None
    ) -> None:
        """Report earlier unreported writes as failed if their files are unchanged.

        A write counts as over once its agent stops, or writes to one of the same `files` again.
        """
        for write in self._take_writes(event, files):
            if all(version and version == _version(path) for path, version in write.files.items()):
                await session.report(
                    write.attempt_id, ToolFailed("It was not reported, and changed no file.")
                )

    def _take_writes(self, event: Event, files: tuple[str, ...] | None) -> list[_Write]:
        open_writes = self._writes.pop(agent := (event.session_id, event.agent_id), [])
        taken = [write for write in open_writes if files is None or write.files.keys() & files]
        if left := [write for write in open_writes if write not in taken]:
            self._writes[agent] = left
        return taken

    def _refusal(self, session: GuardedSession, tool_name: str, ending: Admission) -> Reply:
        match ending:
            case Admitted():
                to_model = (
                    "This call did not run, because its approver changed it. Make the call again now, with "
                    f"exactly these arguments: {to_json(ending.args).decode()}"
                )
                to_person = "changed by its approver. The model has been given the new arguments."
            case Denied(reason):
                to_model, to_person = in_words(session.id, ending), f"denied. {reason}"
            case Waiting([question, *_]):
                to_model = in_words(session.id, ending)
                to_person = f"put in the inbox, as {question.id} in session {session.id}. {question.reason}"
            case _:
                to_person = "not run again, because a person has said how it ended"
                to_model = f"This call was {to_person}: {in_words(session.id, ending)}"
        output = self._dialect.refusal(to_model, f"Turnbuckle: a call of {tool_name} was {to_person}")
        return Reply(json.dumps(output), to_model)


def _version(path: str) -> object:
    """Return a value that differs after any write to the file, or None if that cannot be known."""
    try:
        found = Path(path).stat() if path.startswith("/") else None
    except FileNotFoundError:
        return "absent"
    except (OSError, ValueError):
        return None
    return found and (found.st_ino, found.st_size, found.st_ctime_ns)
