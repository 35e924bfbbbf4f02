"""The `turnbuckle` command. Only the subcommand that is named gets imported, so `--help` is instant.

To add a subcommand, add a line to `_COMMANDS`. The line names a Cyclopts `App`, or a sync or async function
whose signature and docstring Cyclopts reads. A command returns its exit status, or None for 0. It raises the
library's errors, and `_dispatch` turns those into a message and a status.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

__all__ = ["main"]

_COMMANDS = {
    "run": ("_run:run", "Run one turn of an agent."),
    "chat": ("_chat:chat", "Talk with an agent."),
    "plan": ("_plan:plan", "Show what a turn would use and may do, without calling a model."),
    "runtimes": ("_runtimes:runtimes", "Show each runtime's features and effects, side by side."),
    "doctor": ("_doctor:doctor", "Show what is installed and configured; probe a model or a CLI."),
    "pending": ("_answers:pending", "List the calls that wait for an answer."),
    "approve": ("_answers:approve", "Let a waiting call run."),
    "deny": ("_answers:deny", "Refuse a waiting call."),
    "report": ("_answers:report", "Say how a call ended, when that is unknown or it ran elsewhere."),
    "cancel": ("_answers:cancel", "Give up a turn that waits or crashed, to free its session."),
    "resume": ("_run:resume", "Carry on a turn that waits, crashed or failed."),
    "sessions": ("_sessions:app", "List, show, export, delete or copy sessions."),
    "receipts": ("_receipts:app", "List, export or verify receipts."),
    "policy": ("_policy:app", "Check a call against a policy, test one, or replay history under one."),
    "grants": ("_grants:app", "List or revoke the grants that approvers have stored."),
    "budgets": ("_budgets:budgets", "Show what each budget has spent and has left."),
    "serve": ("_serve:serve", "Serve agents over HTTP, with a console for approvals."),
    "hook": ("_hook:app", "Put Claude Code, Codex or Gemini CLI behind the gate."),
    "gateway": ("_gateway:gateway", "Serve the tools of other MCP servers, behind the gate."),
    "worker": ("_worker:worker", "Run the turns that are submitted through Temporal."),
    "mcp": ("_mcp:app", "Log in to an MCP server that uses OAuth, or log out."),
    "schema": ("_plan:schema", "Print the JSON Schema of spec files, for editors."),
}

_HELP = """\
Usage: turnbuckle COMMAND [ARGUMENTS]

Run agents that act, with approvals and an audit trail. For example:
  turnbuckle run agent.yaml "Where is order A-23?"

Commands:
{commands}

Options:
  --help     Show this, or after a command, its arguments.
  --version  Show the version.
  --debug    Show the traceback of an error.

Exit status: 0 done, 1 failed, 2 bad usage, spec or validation, 3 suspended."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if debug := "--debug" in arguments[: [*arguments, "--"].index("--")]:
        arguments.remove("--debug")
    match arguments:
        case [] | ["--help" | "-h", *_] | ["help"]:
            lines = (f"  {name:<10} {summary}" for name, (_, summary) in _COMMANDS.items())
            print(_HELP.format(commands="\n".join(lines)))
            return 0
        case ["--version", *_]:
            from turnbuckle._version import __version__

            print(f"turnbuckle {__version__}")
            return 0
        case ["hook", "claude-code" | "codex" | "gemini-cli", *options] if not {"--help", "-h"} & {*options}:
            # Skip Cyclopts, which loads too slowly to run at every tool call.
            from turnbuckle.adapters.clis import hook_client

            return hook_client.main(arguments[1:])
        case ["help", *command]:
            arguments = [*command, "--help"]

    from turnbuckle.cli._dispatch import dispatch, leave

    homes = {name: f"{__name__}.{home}" for name, (home, _) in _COMMANDS.items()}
    status = dispatch(homes, arguments, debug=debug)
    if argv is None:
        leave()
    return status
