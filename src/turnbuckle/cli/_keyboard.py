"""Reads what a person types, with line editing. Prompts never go to a pipe that carries answers."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from turnbuckle.cli._terminal import say

_LOCAL_MODES = 3
"""Their place in what `termios.tcgetattr` returns."""


class Interrupted(Exception):
    """Ctrl-C was pressed at a question. A `KeyboardInterrupt` inside a task would stop its whole loop."""


async def ask(question: str) -> str | None:
    """Return a line that was typed after the question appeared, or None at the end of input."""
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


@contextmanager
def typing_kept() -> Iterator[None]:
    """Keep what is typed or pasted during a turn for the next prompt, unseen and with a paste in one piece.

    An echoed line would move the cursor under the text that is being redrawn.
    """
    with ExitStack() as stack:
        with suppress(ImportError):
            import termios

            modes = termios.tcgetattr(sys.stdin)
            stack.callback(termios.tcsetattr, sys.stdin, termios.TCSANOW, list(modes))
            modes[_LOCAL_MODES] &= ~termios.ECHO
            termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        output = create_output(sys.stderr)
        stack.callback(output.flush)
        stack.callback(output.disable_bracketed_paste)
        output.enable_bracketed_paste()
        output.flush()
        yield


class Prompter:
    """Reads a chat's prompts. What is pasted stays one prompt, however many lines it has."""

    def __init__(self, history: Path | None, commands: Sequence[str]) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        # With nothing typed, Ctrl-C keeps its usual meaning.
        has_text = Condition(lambda: bool(self._session.default_buffer.text))
        keys.add("c-c", filter=has_text)(lambda event: event.current_buffer.reset())
        self._session: PromptSession[str] = PromptSession(
            [("bold ansigreen", "you> ")],
            history=_history(history),
            completer=WordCompleter(list(commands), sentence=True),
            complete_style=CompleteStyle.READLINE_LIKE,
            key_bindings=keys,
            output=create_output(always_prefer_tty=True),
        )

    def lines(self) -> Iterator[str]:
        """Yield each prompt, until Ctrl-D."""
        with suppress(EOFError):
            while True:
                yield self._session.prompt()


def _history(file: Path | None) -> History:
    if file is None:
        return InMemoryHistory()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)
    except OSError as error:
        say(
            f"warning: what you type is not kept, since {file} cannot be written: {error.strerror}.", "yellow"
        )
        return InMemoryHistory()
    return FileHistory(file)
