"""Reading what a person types, with line editing. Prompts go to stderr, since stdout is for answers."""

from __future__ import annotations

import sys
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.output import create_output

from turnbuckle.cli._terminal import say


class Interrupted(Exception):
    """Ctrl-C was pressed at a question. A `KeyboardInterrupt` inside a task would stop its whole loop."""


async def ask(question: str) -> str | None:
    """A line that was typed after the question appeared, or None at the end of input."""
    session = PromptSession[str](output=create_output(sys.stderr), interrupt_exception=Interrupted)
    clear_typeahead(session.input)
    with suppress(ImportError):
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    say(question, "bold")
    try:
        return (await session.prompt_async("? ", handle_sigint=False, set_exception_handler=False)).strip()
    except EOFError:
        return None
