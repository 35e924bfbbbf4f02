"""The commands that run one turn: `run` and `resume`."""

from __future__ import annotations

import sys
from contextlib import chdir, nullcontext
from pathlib import Path

from turnbuckle import messages, sessions
from turnbuckle._sync import run_sync
from turnbuckle._text import new_id
from turnbuckle.cli._driver import Driver, footer
from turnbuckle.cli._flags import NO_FLAGS, TurnFlags
from turnbuckle.cli._options import AgentArgument, SessionArgument, Where, load, read_text
from turnbuckle.cli._people import Who
from turnbuckle.cli._sessions import is_standalone
from turnbuckle.cli._terminal import STDIN, say
from turnbuckle.exceptions import UserError
from turnbuckle.turn.pending import DeferredToolRequests, ToolOutcome

_BY_ADDRESS: dict[str, type[messages.ImageUrl | messages.AudioUrl | messages.VideoUrl]] = {
    "image": messages.ImageUrl,
    "audio": messages.AudioUrl,
    "video": messages.VideoUrl,
}


def run(
    agent: AgentArgument,
    prompt: str | None = None,
    /,
    *,
    session: str | None = None,
    attach: list[str] | None = None,
    flags: TurnFlags = NO_FLAGS,
) -> int:
    """Run one turn of an agent. The answer goes to stdout, and progress to stderr.

    Args:
        prompt: What to ask. Without it, or with `-`, it is read from standard input.
        session: Add the turn to this session, or start one with this id.
        attach: An image, audio file or document, by path or URL. Repeat it for more.
    """
    files = [_attachment(name) for name in attach or ()]
    if prompt == STDIN or (prompt is None and not sys.stdin.isatty()):
        prompt = read_text(STDIN).strip()
    words = [prompt] if prompt and prompt.strip() else []
    if not (words or files):
        raise UserError("There is no prompt. Give it after the agent, in quotes, or on standard input.")
    loaded = load(agent, **flags.overrides)
    where, session = Where.choose(flags.store, loaded), new_id("run") if session is None else session
    driver = Driver(loaded, where, session, flags)
    status = driver.start([*words, *files] if files else words[0])
    if driver.result and status == 0 and sys.stderr.isatty():
        say(f"session {session} · " * where.store.durable + footer(driver.result), "dim")
    return status


def _attachment(name: str) -> messages.UserContent:
    if not name.lower().startswith(("http://", "https://")):
        return messages.BinaryContent.from_path(Path(name).expanduser())
    if not (media_type := messages.DocumentUrl(name).guess_media_type()):
        raise UserError("The URL to attach does not end in a file type, such as .png. Download it first.")
    return _BY_ADDRESS.get(media_type.partition("/")[0], messages.DocumentUrl)(name)


def resume(
    session: SessionArgument,
    /,
    agent: str | None = None,
    *,
    reply: str | None = None,
    flags: TurnFlags = NO_FLAGS,
) -> int:
    """Carry on a turn that waits, crashed or failed. For one that is complete, print its answer.

    Args:
        agent: By default the one that the session began with, on the same model and runtime.
        reply: A file with the reply to a prompt that was handed off, or `-` for standard input.
    """
    named = load(agent, **flags.overrides) if agent and flags.store is None else None
    where = Where.choose(None, named) if named else Where.existing(flags.store, None)
    state = run_sync(sessions.read(where.store, session, principal=flags.who.as_principal()))
    if is_standalone(state):
        raise UserError(
            f"Session {session!r} belongs to a Gate, so there is no agent to resume. "
            "Its program acts on each answer when it makes that call again."
        )
    if not (source := agent or (state.turn and state.turn.source)):
        raise UserError(
            f"Session {session!r} does not say where its agent is. Name it: "
            + where.command("resume", session, "file.py:name")
        )
    flags = flags.after(state)
    answers = {} if reply is None else _reply(state.pending, reply, flags.who)
    # Resume in the folder where the turn began, since approved commands and paths are relative to it.
    folder = None if agent or state.status == "completed" else state.turn and state.turn.folder
    if folder and not Path(folder).is_dir():
        raise UserError(
            f"The turn began in {folder}, which is gone. To carry on in this folder, name the agent:\n  "
            + where.command("resume", session, source)
        )
    with chdir(folder) if folder else nullcontext():
        return Driver(load(source, **flags.overrides), where, session, flags).resume(answers)


def _reply(pending: DeferredToolRequests, file: str, who: Who) -> dict[str, ToolOutcome]:
    prompts = [call.id for call in pending if call.kind == "handoff"]
    if not prompts:
        raise UserError("No prompt in this session waits for a reply. Leave --reply out.")
    if len(prompts) > 1:
        raise UserError(f"Several prompts wait ({', '.join(prompts)}). Answer each with `report --file`.")
    if not (text := read_text(file).strip()):
        raise UserError("The reply is empty. Paste the whole answer into it.")
    return {prompts[0]: ToolOutcome(text, **who.signature())}
