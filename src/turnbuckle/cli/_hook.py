"""The `hook` command. `turnbuckle hook RUNTIME` itself goes straight from `main` to the hook's client."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from turnbuckle.adapters.clis import _install
from turnbuckle.adapters.clis._dialects import dialect_of
from turnbuckle.adapters.clis._hook import Hook
from turnbuckle.adapters.clis._resident import Resident
from turnbuckle.cli._gate_options import NO_OPTIONS, GateOptions
from turnbuckle.cli._terminal import say, write_json
from turnbuckle.exceptions import UserError

app = App(help="Put the tool calls of Claude Code, Codex or Gemini CLI behind the gate.")

Runtime = Annotated[str, Parameter(help="`claude-code`, `codex` or `gemini-cli`.")]
UserOption = Annotated[bool, Parameter(help="Change your own settings, in place of this project's.")]


@app.default
def hook(runtime: Runtime, /, *, gate: GateOptions = NO_OPTIONS) -> None:
    """Answer one event of the CLI, which is read from standard input."""
    raise UserError(
        f"Put the CLI's name first, as in: turnbuckle hook {dialect_of(runtime).id} --policy FILE"
    )


@app.command
def install(
    runtime: Runtime, /, *, gate: GateOptions = NO_OPTIONS, user: UserOption = False, show: bool = False
) -> None:
    """Add the hook to the CLI's settings, or change its options there. Other settings are kept.

    Args:
        show: Only print the entries, as for managed settings.
    """
    dialect = dialect_of(runtime)
    if re.search(r"://[^/@]*:[^/]*@|://.*password=", gate.store or ""):
        raise UserError("A settings file is no place for a password. Set TURNBUCKLE_STORE, or use --server.")
    gate.open(runtime)  # check the options now, since a broken hook would block every call
    entries = _install.entries(dialect, gate.words(), gate.wait)
    if show:
        write_json({"hooks": entries})
        return
    path = _install.settings_file(dialect, user=user)
    changed = _install.install(path, dialect, entries)
    say(f"The hook is {'now' if changed else 'already'} in {path}. {dialect.advice}")
    if not (user or dialect.reads_parent_folders):
        say("A session that starts in a subfolder does not use it. --user covers every folder.")
    if (
        _install.is_installed(other := _install.settings_file(dialect, user=not user), dialect)
        and other != path
    ):
        say(f"warning: the hook is also in {other}. Uninstall one, or each call may count as its own repeat.")


@app.command
def uninstall(runtime: Runtime, /, *, user: UserOption = False) -> None:
    """Take the hook out of the CLI's settings. Other settings are kept."""
    dialect = dialect_of(runtime)
    path = _install.settings_file(dialect, user=user)
    say(f"The hook is {'no longer' if _install.install(path, dialect, {}) else 'not'} in {path}.")


@app.command(show=False)
async def resident(address: Path, runtime: Runtime, /, *, gate: GateOptions = NO_OPTIONS) -> None:
    """Keep the gate loaded for the hook, which starts this by itself."""
    dialect, open_session = dialect_of(runtime), gate.open(runtime)
    events = Hook(dialect, lambda id: open_session(gate.session or f"{runtime}-{id}"), gate.wait)
    await Resident(events, address).serve()
