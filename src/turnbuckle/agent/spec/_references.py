"""Imports the object that `file.py:name` or `package.module:name` refers to."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from turnbuckle._documents.file import unreadable
from turnbuckle._text import did_you_mean
from turnbuckle.exceptions import UserError


def split(reference: str) -> tuple[str, str]:
    """Split a reference into its file or module and its name, which may be empty. `C:` does not split it."""
    home, colon, name = reference.strip().rpartition(":")
    if colon and all(part.isidentifier() for part in name.split(".")):
        return home, name
    return reference.strip(), ""


def is_python(home: str) -> bool:
    return home.lower().endswith(".py")


def locate(path: str | os.PathLike[str], folder: Path) -> Path:
    """Return `path` as an absolute path, without resolving links. Backslashes count as separators."""
    return Path(os.path.normpath(folder / Path(os.fspath(path).replace("\\", "/")).expanduser()))


def require(file: Path) -> None:
    try:
        file.stat()
    except OSError as error:
        raise UserError(unreadable(file, error)) from None


def resolve(reference: str, folder: Path) -> Any:
    home, name = split(reference)
    if not name:
        raise UserError(f"{reference!r:.80} names no object. Write 'file.py:name' or 'package.module:name'.")
    found: Any = module(home, folder)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise UserError(f"{home} has no {name!r}. {did_you_mean(part, public)}")
        found = getattr(found, part)
    return found


def module(home: str, folder: Path) -> ModuleType:
    """Import a file or module, once per process. Its folder is added to `sys.path`."""
    file = locate(home, folder) if is_python(home) else None
    if file:
        require(file)
    elif not all(part.isidentifier() for part in home.split(".")):
        raise UserError(f"{home!r:.80} is neither a .py file nor the name of a module.")
    # Append it, so that a nearby email.py or json.py cannot shadow the standard library's.
    if (beside := str(file.parent if file else folder)) not in sys.path:
        sys.path.append(beside)
    importlib.invalidate_caches()
    try:
        return _import_file(file.resolve()) if file else importlib.import_module(home)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not file and f"{home}.".startswith(f"{error.name}."):
            raise UserError(f"There is no module {home!r}. Install it, or name a .py file.") from None
        raise UserError(f"Importing {home} failed{_where(error)}: {type(error).__name__}: {error}") from error


def _import_file(file: Path) -> ModuleType:
    """Import a file under its own name if that name resolves to it, and otherwise under a unique name.

    Using its own name means that nearby files which import it get the same module.
    """
    if file.stem in sys.modules:
        known = getattr(sys.modules[file.stem], "__file__", None)
    else:
        found = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
        known = found.origin if found else None
    if known and Path(known).resolve() == file:
        return importlib.import_module(file.stem)
    name = f"_turnbuckle_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        if spec is None or spec.loader is None:
            raise ImportError("Python takes only files that end in a lower-case '.py'")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _where(error: BaseException) -> str:
    statements = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f" at {statements[0].filename}:{statements[0].lineno}" if statements else ""
