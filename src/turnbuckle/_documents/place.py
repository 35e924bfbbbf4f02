"""Tracks a value's position in a file, so that an error can point at it without revealing variables."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from turnbuckle.exceptions import CapabilityValidationError, MissingExtraError, SpecError, UserError

Keys: TypeAlias = tuple[str | int, ...]

_PIECE = 6
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")


@dataclass
class Origin:
    """A document's file, line numbers and variables. A document that was built in Python has no file."""

    file: Path | None = None
    lines: dict[Keys, int] = field(default_factory=dict)
    spellings: dict[Keys, tuple[object, str]] = field(default_factory=dict)
    """Each number and boolean with its text, so that `007` stays `007` where text is wanted."""
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    """The name of each variable that was read, by its value."""
    has_variables: bool = True
    """False where `${NAME}` is only text."""


@dataclass(frozen=True)
class Place:
    origin: Origin
    keys: Keys = ()

    def __truediv__(self, key: str | int) -> Place:
        return Place(self.origin, (*self.keys, key))

    @property
    def folder(self) -> Path:
        """Where relative paths start."""
        return self.origin.file.parent if self.origin.file else Path.cwd()

    def spelling(self, value: object) -> str:
        read, text = self.origin.spellings.get(self.keys, (None, ""))
        return text if read is value else str(value)

    def expand(self, text: str, *, quote: Callable[[str], str] = str) -> str:
        """`text` with `${NAME}` and `${NAME:-default}` filled in. `$${NAME}` is the literal `${NAME}`."""

        def fill(match: re.Match[str]) -> str:
            escaped, name, default = match.groups()
            if escaped:
                return match[0][1:]
            if value := os.environ.get(name):
                self.origin.variables[value] = name
                return quote(value)
            if default is None and value is None:
                raise self.error(
                    f"The environment variable {name} is not set. Set it, give a default with "
                    f"${{{name}:-default}}, or write $${{{name}}} for the text itself."
                )
            return default or ""

        return _VARIABLE.sub(fill, text) if self.origin.has_variables else text

    def error(self, message: str) -> SpecError:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in self.keys)
        return SpecError(": ".join(filter(None, [self._position(), path.removeprefix("."), message])))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Re-raise errors from the block as errors at this position in the file."""
        try:
            yield
        except (SpecError, CapabilityValidationError, MissingExtraError):
            raise
        except Exception as error:
            message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            raise self.error(self._masked(message)) from None if self.origin.variables else error

    def _position(self) -> str:
        if self.origin.file is None:
            return ""
        holders = (self.keys[:length] for length in range(len(self.keys), 0, -1))
        line = next(filter(None, map(self.origin.lines.get, holders)), None)
        return f"{self.origin.file}:{line}" if line else str(self.origin.file)

    def _masked(self, message: str) -> str:
        """Hide variables' values in `message`.

        Parts of a value are hidden too, since it may have been cut or escaped.
        """
        for value, name in sorted(self.origin.variables.items(), key=lambda item: -len(item[0])):
            forms = {value, repr(value)[1:-1]}
            pieces = {form[at : at + _PIECE] for form in forms for at in range(len(form) - _PIECE + 1)}
            whole = (rf"(?<!\w){re.escape(form)}(?!\w)" for form in forms)
            pattern = re.compile(f"(?=({'|'.join([*whole, *map(re.escape, pieces)])}))", re.IGNORECASE)
            hidden = {at for match in pattern.finditer(message) for at in range(*match.span(1))}
            message = "".join(
                character if at not in hidden else "" if at - 1 in hidden else f"${{{name}}}"
                for at, character in enumerate(message)
            )
        return message
