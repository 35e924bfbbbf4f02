"""Runs one command, and turns any error into a short message and an exit status."""

from __future__ import annotations

import inspect
import io
import os
import signal
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from turnbuckle._text import did_you_mean
from turnbuckle.cli._terminal import STDIN, OutputClosed, say
from turnbuckle.exceptions import TurnbuckleError, TurnSuspended, UserError

FAILED, BAD_USAGE, SUSPENDED = 1, 2, 3
INTERRUPTED, OUTPUT_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE

_MAX_ERROR = 4000


def dispatch(homes: Mapping[str, str], arguments: Sequence[str], *, debug: bool) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _call(homes, *arguments) or 0
    except OutputClosed:
        with suppress(OSError):  # otherwise Python's final flush would print an error
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return OUTPUT_CLOSED
    except KeyboardInterrupt as interrupt:
        say("\n".join(["", "Interrupted.", *getattr(interrupt, "__notes__", ())]))
        return INTERRUPTED
    except Exception as error:
        if debug:
            say("".join(traceback.format_exception(error)))
        return explain(error)


def leave() -> None:
    """Prepare to exit. Python waits for a running tool's thread, so say so if that takes long."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    notice = threading.Timer(2, say, ["Waiting for a tool or server to stop. Ctrl-C leaves without it."])
    notice.daemon = True
    notice.start()


def explain(error: Exception) -> int:
    """Tell the user about `error`, and return the exit status that it calls for."""
    if isinstance(error, TurnbuckleError):
        message = f"{error!s:.{_MAX_ERROR}}"
    else:
        message = (
            f"{type(error).__name__}: {error!s:.{_MAX_ERROR}}\n{_origin(error)}--debug shows the traceback."
        )
    say(f"error: {message}", "red")
    for note in getattr(error, "__notes__", ()):
        say(note)
    if isinstance(error, TurnSuspended):
        return SUSPENDED
    return BAD_USAGE if isinstance(error, UserError) else FAILED


def _call(homes: Mapping[str, str], name: str, *arguments: str) -> int | None:
    from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

    if name not in homes:
        hint = f"To run an agent: turnbuckle run {name} PROMPT" if "." in name else did_you_mean(name, homes)
        raise UserError(f"Unknown command {name!r}. {hint}")
    app = App("turnbuckle", version_flags=(), default_parameter=Parameter(negative=(), show_default=False))
    app.command(resolve_name(homes[name]), name=name)
    tokens = [name, *(STDIN if argument == "-" else argument for argument in arguments)]
    try:
        command, bound, _ = app.parse_args(tokens, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        error.verbose = False
        problem = str(error).strip()
        if isinstance(error, UnusedCliTokensError):
            problem = f"Unexpected {error.unused_tokens}. Put quotes around text that has spaces."
        raise UserError(f"{problem}\nSee: turnbuckle {name} --help") from None
    status: Any = command(*bound.args, **bound.kwargs)
    if inspect.iscoroutine(status):
        from turnbuckle._sync import run_sync

        status = run_sync(status)
    return status if isinstance(status, int) else None


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    say(f"warning: {' '.join(str(message).split())}", "yellow")


def _origin(error: Exception) -> str:
    """Say where in the user's own code the error was raised, if it was."""
    libraries = (sys.modules["turnbuckle"].__path__[0], sysconfig.get_path("stdlib"), "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename:
            return f"Raised in {frame.name}, at {frame.filename}:{frame.lineno}. "
    return ""
