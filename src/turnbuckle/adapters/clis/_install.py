"""Adds the hook to a CLI's settings, or removes it. Everything else in the file is kept."""

from __future__ import annotations

import copy
import json
import math
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from turnbuckle._decoding import decode_text
from turnbuckle.adapters.clis import hook_client
from turnbuckle.adapters.clis._dialects import Dialect, Json
from turnbuckle.exceptions import UserError

_BEYOND_THE_WAIT = 50
"""Seconds that the CLI gives the hook beyond `--wait`. The hook gives up well before that."""
_OURS = r"(turnbuckle'? hook|turnbuckle/adapters/clis/hook_client\.py'?)"
_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*+"|(//|/\*)')


def settings_file(dialect: Dialect, *, user: bool) -> Path:
    return Path(dialect.user_folder() if user else dialect.folder).expanduser().absolute() / dialect.file


def entries(dialect: Dialect, options: Sequence[str], wait: float) -> dict[str, list[Json]]:
    """Return the entries that belong under `hooks` in the CLI's settings."""
    # This is `turnbuckle hook`, in a third of the time that the command takes to start.
    command = shlex.join([sys.executable, "-IS", hook_client.__file__, dialect.id, *options])
    timeout = (math.ceil(wait) + _BEYOND_THE_WAIT) * dialect.timeout_units
    # The shell supplies the exit status even if Python is missing or crashes. It prints a reason too, because
    # Codex and Gemini CLI ignore the status of a hook that printed nothing.
    before = f"{command} && exit 0; echo 'Turnbuckle blocked this call.' >&2; exit {hook_client.BLOCK}"
    # After a call there is nothing to block, and that status would hide the call's result or keep the agent
    # from stopping.
    after = {"command": f"{command} || exit 1"}
    hooks = {dialect.before: {"command": before, **dialect.blocking}}
    hooks |= dict.fromkeys((*dialect.after, dialect.stop), after)
    return {
        event: [{"hooks": [{"type": "command", **hook, "timeout": timeout}]}] for event, hook in hooks.items()
    }


def install(path: Path, dialect: Dialect, ours: dict[str, list[Json]]) -> bool:
    """Make `ours` the only entries of this hook in the file, and say whether that changed it."""
    text = _read(path)
    before = _parse(text, path, dialect)
    settings = copy.deepcopy(before)
    hooks = settings.setdefault("hooks", {})
    for event, groups in list(hooks.items()):
        if isinstance(groups, list) and groups != ours.get(event):
            hooks[event] = _without_ours(groups, dialect)
            if groups and not hooks[event] and event not in ours:
                del hooks[event]
    for event, groups in ours.items():
        if hooks.get(event) != groups:
            hooks[event] = [*hooks.get(event, []), *groups]
    if not hooks and before.get("hooks") != {}:
        del settings["hooks"]
    if settings != before:
        indent = re.search(r"\n([ \t]+)", text)
        _write(path, json.dumps(settings, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n")
    return settings != before


def is_installed(path: Path, dialect: Dialect) -> bool:
    return bool(re.search(rf"{_OURS} {dialect.id}\b", _read(path)))


def _without_ours(groups: list[Any], dialect: Dialect) -> list[Any]:
    kept = []
    for group in groups:
        hooks = group.get("hooks") if isinstance(group, dict) else None
        if not (hooks and isinstance(hooks, list)):
            kept.append(group)
        elif others := [hook for hook in hooks if not _is_ours(hook, dialect)]:
            kept.append(group | {"hooks": others})
    return kept


def _is_ours(hook: object, dialect: Dialect) -> bool:
    return isinstance(hook, dict) and bool(re.search(rf"{_OURS} {dialect.id}\b", str(hook.get("command"))))


def _read(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _parse(text: str, path: Path, dialect: Dialect) -> Json:
    by_hand = "Nothing was changed. `--show` prints the entries, for you to add by hand."
    try:
        settings = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        if any(found[1] for found in _COMMENT.finditer(text)):
            raise UserError(f"{path} has comments, which rewriting it would lose. {by_hand}") from None
        raise UserError(f"{path} is not valid JSON: {error}. {by_hand}") from None
    hooks = settings.get("hooks", {}) if isinstance(settings, dict) else None
    events = (dialect.before, *dialect.after, dialect.stop)
    if not (isinstance(hooks, dict) and all(isinstance(hooks.get(event, []), list) for event in events)):
        raise UserError(f'{path} must look like {{"hooks": {{"Event": [...]}}}}. {by_hand}')
    return settings  # type: ignore[no-any-return]


def _write(path: Path, text: str) -> None:
    """Replace the file atomically. A link to it, as dotfile managers make, stays a link."""
    real = path.resolve()
    draft = real.with_name(f"{real.name}.turnbuckle")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        if real.exists():
            shutil.copymode(real, draft)
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(real)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
